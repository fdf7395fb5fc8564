"""The network and what it makes of a file's header, on small random models beside transformers."""

import copy
import io
import pickle
import shutil
import subprocess

import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.tiny_models import KINDS, all_logits, prompts, rewritten, tiny_model, tuned
from tools.convert import Type

pytestmark = pytest.mark.whole_program


@pytest.mark.parametrize("kind", KINDS)
def test_logits_match_transformers(kind, path, device):
    model, tokens = tiny_model(kind, path), torch.randint(300, (2, 70))
    expected = model(tokens).logits
    ours = all_logits(llm.Decoder(path, device, torch.float32), tokens)
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    for dtype in (torch.bfloat16, torch.float16):
        error = all_logits(llm.Decoder(path, device, dtype), tokens) - expected
        theirs = tiny_model(kind, path).to(dtype)(tokens).logits - expected
        assert error.square().mean() < theirs.square().mean()


def assert_logits(path, model, device):
    """From the decoder, from the engine in chunks, and from transformers on packed weights."""
    tokens, decoder = torch.randint(300, (1, 70)), llm.Decoder(path, device, torch.float32)
    expected = model(tokens).logits
    packed = hf.from_gguf(path, device, torch.float32)(tokens.to(device)).logits.cpu()
    for ours in (all_logits(decoder, tokens), packed):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    (result,) = llm.Engine(decoder, chunk=40).run([llm.Request(tokens[0], 0, prompt_logprobs=True)])
    scores = expected[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    assert result.prompt_logprobs == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["llama-biased", "qwen2"])
def test_a_merged_qkv(kind, path, device):
    model, tensors = tiny_model(kind, path, lambda _: Type.Q8_0), {}
    for layer in range(2):
        for part in ("weight", "bias"):
            names = [f"blk.{layer}.attn_{letter}.{part}" for letter in "qkv"]
            data, types = zip(*map(GgufFile(path).packed, names), strict=True)
            tensors |= dict.fromkeys(names)
            tensors[f"blk.{layer}.attn_qkv.{part}"] = torch.cat(data), types[0]
    merged = rewritten(path, tensors=tensors)
    assert_logits(merged, model, device)

    decoder, adapted, (prompt,) = (
        llm.Decoder(merged, device, torch.float32),
        tuned(model),
        prompts(9),
    )
    request = llm.Request(prompt, 8, temperature=0, adapter=llm.Adapter(decoder, adapted))
    (reply,) = llm.generate(decoder, [request])
    assert adapted(torch.tensor([prompt + reply])).logits[0, 8:-1].argmax(1).tolist() == reply


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_bias_on_the_head(is_tied, path, device):
    model, bias = tiny_model("qwen2", path, tie_word_embeddings=is_tied), torch.randn(300)
    model.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
    assert_logits(rewritten(path, tensors={"output.bias": bias}), model, device)


@pytest.mark.parametrize("kind", ["llama", "llama-head-100", "qwen2-yarn"])
def test_the_attention_factor(kind, path, device):
    model = tiny_model(kind, path)
    model.model.rotary_emb.attention_scaling *= 1.2
    assert_logits(rewritten(path, settings={"rope.scaling.attn_factor": 1.2}), model, device)


def test_a_factor_that_cancels_yarns_scale(path):
    model = tiny_model("qwen2-yarn", path)
    model.model.rotary_emb.attention_scaling = 1
    cancelling = {"rope.scaling.yarn_attn_factor": 0.8782488562869419}  # DeepSeek-R1-0528-Qwen3's
    assert_logits(rewritten(path, settings=cancelling), model, "cpu")


def test_a_sliding_window(path, device):
    model = tiny_model("llama", path)
    mask = torch.ones(70, 70).tril().triu(-19).log()[None, None]
    windowed = rewritten(path, settings={"attention.sliding_window": 20})
    assert_logits(windowed, lambda tokens: model(tokens, attention_mask=mask), device)


def test_a_model_in_parts_as_llama_cpp_splits_it(path):
    if shutil.which("llama-gguf-split") is None:
        pytest.skip("needs llama.cpp's llama-gguf-split on PATH")
    model = tiny_model("llama", path)
    options = ("--split-max-tensors", "12", "--no-tensor-first-split")
    subprocess.run(["llama-gguf-split", *options, path, path.with_name("m")], check=True)
    first, second, third = sorted(path.parent.glob("m-*"))
    assert list(GgufFile(first)) == list(GgufFile(path))
    assert len(list(GgufFile(second))) == 12
    assert_logits(first, model, "cpu")

    with pytest.raises(GgufError, match="is part 2 of a model in 3 parts; name the first"):
        llm.Decoder(second)
    with pytest.raises(GgufError, match="only if its name ends in -00001-of-00003"):
        llm.Decoder(shutil.copy(first, path.with_name("renamed.gguf")))
    third.replace(second)
    with pytest.raises(GgufError, match=r"00002-of-00003\.gguf is not part 2 of 3"):
        llm.Decoder(first)
    second.unlink()
    with pytest.raises(GgufError, match=r"00002-of-00003\.gguf is missing"):
        llm.Decoder(first)


@pytest.mark.parametrize("start", [30, 32, 2**40, 2**63 - 1, -1])
def test_a_row_that_starts_outside_its_table_is_nan_and_writes_nothing(start, decoder):
    device, tokens = decoder.device, torch.randint(300, (2, 3), device=decoder.device)
    table, caches = torch.arange(4, device=device).view(2, 2), decoder.new_caches(4)
    expected = decoder(tokens, torch.tensor([0, 0], device=device), table, caches)
    caches = [cache.zero_() for cache in caches]
    logits = decoder(tokens, torch.tensor([0, start], device=device), table, caches)
    assert torch.equal(logits[0], expected[0])
    assert logits[1].isnan().all()
    assert not any(cache[1:].any() for cache in caches)


@pytest.mark.parametrize("load", [llm.Decoder, hf.from_gguf])
def test_tied_embeddings_are_held_once_after_a_move(load, path, device):
    tiny_model("llama", path, vocab_size=20000)
    model = load(path).to("meta" if device == "cpu" else device)
    held = [*model.buffers(), *model.parameters()]
    tables = {id(each) for each in held if each.dim() == 2 and len(each) == 20000}
    assert len(tables) == 1


def test_a_cast_changes_the_activations_and_rounds_no_frequency(path, device):
    tiny_model("llama-biased", path)
    tokens, cast = torch.randint(300, (1, 90)), llm.Decoder(path).to(device, torch.bfloat16)
    assert torch.equal(
        all_logits(cast, tokens), all_logits(llm.Decoder(path, device, torch.bfloat16), tokens)
    )


def test_loading_in_inference_mode(decoder, path):
    requests = [llm.Request(prompts(5)[0], 9, seed=1)]
    with torch.inference_mode():
        inside = llm.Decoder(path, decoder.device, torch.float32)
        replies = llm.generate(inside, requests)
        assert GgufFile(path).dense("output_norm.weight").equal(inside.output_norm.cpu())
    assert llm.generate(inside, requests) == replies == llm.generate(decoder, requests)


def test_a_copy_and_a_pickle_need_no_file(decoder, path):
    requests = [llm.Request(prompts(5)[0], 9, seed=1)]
    expected = llm.generate(decoder, requests)
    path.unlink()
    for twin in (copy.deepcopy(decoder), pickle.loads(pickle.dumps(decoder))):
        assert llm.generate(twin, requests) == expected


def test_an_exported_decoder_survives_saving(decoder):
    table = torch.arange(2, device=decoder.device)[None]
    inputs = table.clone(), table[0, :1].clone(), table
    file = io.BytesIO()
    torch.export.save(torch.export.export(decoder, (*inputs, decoder.new_caches(2))), file)
    ours, eager = ([cache.zero_() for cache in decoder.new_caches(2)] for _ in range(2))
    assert torch.equal(torch.export.load(file).module()(*inputs, ours), decoder(*inputs, eager))
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architecture": "mamba"},
            "has architecture 'mamba'; opkiln runs gemma3, gemma4, gpt-oss",
        ),
        ({"keys": {"general.type": "adapter"}}, "is an adapter, not a model"),
        ({"keys": {"prism.hadamard.version": 1}}, "has the setting prism.hadamard.version"),
        ({"settings": {"expert_count": 8}}, "no positive number for llama.expert_used_count"),
        ({"settings": {"attention.causal": False}}, "llama.attention.causal is 0"),
        ({"settings": {"pooling_type": 1}}, "llama.pooling_type is 1"),
        ({"settings": {"logit_scale": 0.5}}, "has the setting llama.logit_scale, which opkiln"),
        ({"settings": {"block_count": None}}, "has no positive number for llama.block_count"),
        ({"settings": {"block_count": 2**30}}, "has no tensor 'blk.2.attn_norm.weight'"),
        ({"settings": {"attention.head_count": [4, 4]}}, "must have a number for llama.attention"),
        ({"settings": {"attention.head_count_kv": 3}}, "has 4 heads on 3 KV heads"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "has longrope RoPE scaling"),
        (
            {"settings": {"rope.scaling.type": "yarn", "rope.scaling.yarn_attn_factor": 1.5}},
            "has 1.5 for llama.rope.scaling.yarn_attn_factor",
        ),
        ({"settings": {"rope.dimension_count": 16}}, "rotates only part of a head"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "has no tensor 'blk.1.ffn_up.weight'"),
        (
            {"tensors": {"output_norm.weight": torch.ones(5)}},
            r"has shape \[5\], but the header calls for \[128",
        ),
        (
            {"tensors": {"blk.0.attn_sinks.weight": torch.ones(4)}},
            "does not use: 'blk.0.attn_sinks.weight'",
        ),
    ],
)
@pytest.mark.parametrize("load", [llm.Decoder, hf.from_gguf])
def test_a_model_that_cannot_run_is_refused_by_name(load, changes, message, path):
    tiny_model("llama", path)
    with pytest.raises(GgufError, match=f"changed.gguf.* {message}"):
        load(rewritten(path, **changes))


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_scales_beside_the_weights(kind, path, device):
    """As NVFP4 and F8_E4M3 files have them, here on some of the matrices that are joined."""
    model, tensors = tiny_model(kind, path, tie_word_embeddings=False), {}
    for place, (stored, name) in enumerate(
        {
            "blk.0.attn_k": "model.layers.0.self_attn.k_proj",
            "blk.0.attn_output": "model.layers.0.self_attn.o_proj",
            "blk.0.ffn_up": "model.layers.0.mlp.up_proj",
            "blk.1.ffn_gate": "model.layers.1.mlp.gate_proj",
            "output": "lm_head",
        }.items()
    ):
        scale = torch.tensor([0.5 + place / 5])
        model.get_submodule(name).weight *= scale
        tensors |= {f"{stored}.scale": scale, f"{stored}.input_scale": torch.ones(1) * 9}
    scaled = rewritten(path, tensors=tensors)
    assert_logits(scaled, model, device)
    layer = GgufFile(scaled).linear("output").half()
    assert torch.equal(layer.scale, scale.expand(300))
