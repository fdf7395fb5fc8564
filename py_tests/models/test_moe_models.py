"""Mixtures of experts beside transformers, and gpt-oss's channels."""

import io

import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.real_vocabularies import llama_cpp_template
from py_tests.support.tiny_models import logits_in_pieces, prompts, rewritten, with_tokenizer
from py_tests.support.tiny_moe import ARCHITECTURES, tiny_moe

pytestmark = pytest.mark.whole_program
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


@each_architecture
def test_logits_match_transformers(architecture, device, path):
    model, tokens = tiny_moe(architecture, path), torch.randint(300, (3, 120))
    ends = [1, 3, 70, 71, 72, 80, 120]
    places = [end - 1 for end in ends]
    expected = model(tokens).logits[:, places]
    ours = logits_in_pieces(llm.Decoder(path, device, torch.float32), tokens, ends)
    packed = hf.from_gguf(path, device, torch.float32)(tokens.to(device)).logits[:, places].cpu()
    torch.testing.assert_close((ours, packed), (expected, expected), rtol=0, atol=2e-4)
    # Rounding may change an expert here and there, which a median passes over.
    error = logits_in_pieces(llm.Decoder(path, device, torch.bfloat16), tokens, ends) - expected
    assert error.abs().median() < expected.std() / 20


@each_architecture
def test_the_engine_gives_transformers_greedy_tokens(architecture, device, path):
    model = tiny_moe(architecture, path)
    requests = [llm.Request(prompt, 12, temperature=0) for prompt in prompts(90, 3, 41)]
    for result in llm.Engine(llm.Decoder(path, device, torch.float32), chunk=32).run(requests):
        logits = model(torch.tensor([[*result.prompt, *result.tokens]])).logits[0]
        assert logits[-13:-1].argmax(1).tolist() == result.tokens


@pytest.mark.parametrize("architecture", ["qwen35moe", "gpt-oss"])
def test_the_decoder_compiles_and_stores(architecture, path):
    tiny_moe(architecture, path)
    decoder, tokens, ends = llm.Decoder(path), torch.randint(300, (2, 50)), [20, 47, 50]
    expected = logits_in_pieces(decoder, tokens, ends)
    torch.save(decoder.state_dict(), file := io.BytesIO())
    decoder.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    compiled = torch.compile(decoder, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(logits_in_pieces(decoder, tokens, ends, compiled), expected)


def test_experts_stay_a_view_of_the_file(path):
    tiny_moe("qwen3moe", path)
    file = GgufFile(path)
    state = llm.Decoder(file).state_dict()
    for part in ("gate", "up", "down"):
        stored = file.packed(f"blk.2.ffn_{part}_exps.weight").data
        assert state[f"layers.2.experts.{part}.weight"].data_ptr() == stored.data_ptr()


def test_each_expert_has_its_own_scale(path):
    model, tokens = tiny_moe("qwen35moe", path), torch.randint(300, (2, 30))
    scales = {
        "blk.0.ffn_down_exps.scale": torch.rand(8) + 0.5,
        "blk.1.ffn_gate_up_exps.scale": torch.rand(8) + 0.5,
    }
    first, second = (layer.mlp.experts for layer in model.model.layers[:2])
    for weight, scale in zip((first.down_proj, second.gate_up_proj), scales.values(), strict=True):
        weight *= scale[:, None, None]
    path, expected = rewritten(path, tensors=scales), model(tokens).logits[:, -1:]
    ours = logits_in_pieces(llm.Decoder(path), tokens, [30])
    packed = hf.from_gguf(path)(tokens).logits[:, -1:]
    torch.testing.assert_close((ours, packed), (expected, expected), rtol=0, atol=2e-4)


def test_gradients_pass_through_packed_experts(path):
    dense, inputs = tiny_moe("gpt-oss", path), torch.randn(2, 30, 128, requires_grad=True)
    labels = torch.randint(300, (2, 30))
    gradients = [
        torch.autograd.grad(model(inputs_embeds=inputs, labels=labels).loss, inputs)
        for model in (hf.from_gguf(path), dense)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert_used_count": 9}, "uses 9 of 8 experts"),
        ({"expert_used_count": None}, "no positive number for qwen3moe.expert_used_count"),
        ({"expert_count": 7}, r"has shape \[8, 128\], but the header calls for \[7, 128\]"),
        ({"expert_group_count": 2}, "chooses its experts in groups"),
        ({"expert_weights_scale": 2.5}, "expert_weights_scale, which opkiln does not know"),
    ],
)
def test_a_header_that_cannot_run(settings, message, path):
    tiny_moe("qwen3moe", path)
    with pytest.raises(GgufError, match=message):
        llm.Decoder(rewritten(path, settings=settings))


@pytest.fixture
def harmony(path):
    """An engine, and a function that makes it reply with a given text."""
    from tokenizers.pre_tokenizers import ByteLevel

    tiny_moe("gpt-oss", path)
    controls = [f"<|{name}|>" for name in ("start", "channel", "message", "end", "constrain")]
    controls += ["<|call|>", "<|return|>"]
    letters = [*sorted(ByteLevel.alphabet()), "an"]
    header = {
        "model": "gpt2",
        "pre": "gpt-4o",
        "tokens": letters + controls,
        "token_type": [1] * len(letters) + [3] * len(controls),
        "merges": ["a n"],
        "eos_token_id": len(letters) + len(controls) - 1,
    }
    template = llama_cpp_template("openai-gpt-oss-120b")
    engine = llm.Engine(llm.Decoder(with_tokenizer(path, path.with_name("chat"), header, template)))

    def reply(text, prompt=({"role": "user", "content": "Hi"},), **options):
        tokens = llm.encode_prompt(engine.tokenizer, text)
        request = llm.Request(
            prompt, len(tokens), mask=lambda done: torch.arange(300) == tokens[len(done)], **options
        )
        return engine.run([request])[0]

    return engine, reply


def test_reasoning_is_apart_from_the_answer(harmony):
    engine, reply = harmony
    whole = (
        "<|channel|>analysis<|message|>Say é.<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    result = reply(whole + "Café. Bye<|return|>", stop=".")
    assert (result.reasoning, result.text, result.finish) == ("Say é.", "Café", "stop")
    messages = [{"role": "user", "content": "Hi"}, result.message, {"role": "user", "content": "?"}]
    turn = engine.tokenizer.decode(llm.encode_chat(engine.tokenizer, messages))
    assert "<|start|>assistant<|channel|>final<|message|>Café<|end|><|start|>user" in turn


def test_other_forms_of_a_reply(harmony):
    _, reply = harmony
    call = "<|channel|>commentary to=functions.sun <|constrain|>json<|message|>{}<|call|>"
    assert reply(call).text == "to=functions.sun\n{}"
    assert reply('{"masked": 1}<|return|>').text == '{"masked": 1}'
    assert reply("<|channel|>analy").text == ""
    assert reply(" upon a time", "Once").text == " upon a time"
    begun = reply("ll.<|end|>", "<|start|>assistant<|channel|>analysis<|message|>We")
    assert (begun.reasoning, begun.text) == ("ll.", "")
