"""LoRA adapters in the engine, beside PEFT."""

import json

import gguf
import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.tiny_models import assert_scores_match, prompts, rewritten, tiny_model, tuned
from tools.convert import Type, finish

pytestmark = pytest.mark.whole_program


def logprobs_of(decoder, adapter, prompt):
    """Those of the whole vocabulary at three steps, which are the logits but for a constant."""
    request = llm.Request(prompt, 3, temperature=0, logprobs=300, adapter=adapter)
    (result,) = llm.Engine(decoder).run([request])
    rows = [[step[token] for token in range(300)] for step in result.top_logprobs]
    return result.tokens, torch.tensor(rows)


def assert_as_peft(decoder, adapter, model, tolerance=1e-4):
    (prompt,) = prompts(21)
    reply, ours = logprobs_of(decoder, adapter, prompt)
    tokens = torch.tensor([prompt + reply[:-1]], device=model.device)
    expected = model(tokens).logits[0, 20:].log_softmax(1).cpu()
    torch.testing.assert_close(ours, expected.detach(), rtol=0, atol=tolerance)
    assert (logprobs_of(decoder, None, prompt)[1][0] - ours[0]).abs().max() > max(
        0.05, 3 * tolerance
    )


def as_gguf(model, path, alpha=8.0):
    """The form that llama.cpp's convert_lora_to_gguf.py writes."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], 2)
    for source, values in model.base_model.model.named_parameters():
        module, _, factor = source.partition(".lora_")
        if factor:
            if config.model_type == "llama" and factor[0] == "B" and module[-6] in "qk":
                values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            name = f"{names.get_name(module)}.weight.lora_{factor[0].lower()}"
            writer.add_tensor(name, values.flatten(0, -2).numpy())
    finish(writer)
    return path


@pytest.mark.parametrize("kind", ["llama", "llama-biased", "llama-head-100", "qwen2", "qwen3"])
def test_each_form_gives_pefts_logits(kind, path, tmp_path, device):
    model = tuned(tiny_model(kind, path), tmp_path / "adapter")
    decoder = llm.Decoder(path, device, torch.float32)
    for source in (tmp_path / "adapter", str(as_gguf(model, tmp_path / "lora.gguf")), model):
        assert_as_peft(decoder, llm.Adapter(decoder, source), model)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.03), (torch.bfloat16, 0.25)])
def test_in_16_bits(dtype, tolerance, path, device):
    model, decoder = tuned(tiny_model("llama", path)), llm.Decoder(path, device, dtype)
    assert_as_peft(decoder, llm.Adapter(decoder, model), model, tolerance)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {
            "rank_pattern": {"k_proj": 9},
            "alpha_pattern": {"v_proj": 30, r"layers\.1\..*up_proj": 1},
        },
        {"target_modules": ["k_proj", "gate_proj"], "layers_to_transform": [1]},
        {"target_modules": ["lm_head", "o_proj"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_pefts_options(options, path, tmp_path):
    model = tuned(tiny_model("llama-3.1", path), tmp_path / "adapter", **options)
    decoder = llm.Decoder(path)
    for source in (tmp_path / "adapter", model):
        assert_as_peft(decoder, llm.Adapter(decoder, source), model)


def test_a_live_adapter_is_a_copy_of_that_moment(path, device):
    tiny_model("qwen2", path)
    model = tuned(hf.from_gguf(path, device, torch.float32))
    decoder = llm.Decoder(path, device, torch.float32)
    first = llm.Adapter(decoder, model)
    before = logprobs_of(decoder, first, [1, 2])[1]
    for name, parameter in model.named_parameters():
        parameter.mul_(-1 if "lora_B" in name else 1)
    assert_as_peft(decoder, llm.Adapter(decoder, model), model)
    assert torch.equal(logprobs_of(decoder, first, [1, 2])[1], before)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "has the option use_dora"),
        ({"lora_bias": True}, "has the option lora_bias"),
        ({"init_lora_weights": "pissa"}, "has init_lora_weights 'pissa'"),
        ({"modules_to_save": ["norm"]}, "has the tensor .*norm.weight"),
        ({"target_modules": ["embed_tokens"]}, "has the tensor .*embed_tokens"),
    ],
)
def test_what_would_differ_from_peft_is_refused_by_name(options, message, path, tmp_path):
    tuned(tiny_model("qwen2", path), tmp_path / "adapter", **options)
    with pytest.raises(GgufError, match=f"adapter {message}"):
        llm.Adapter(llm.Decoder(path), tmp_path / "adapter")


def test_an_adapter_of_another_model(path, tmp_path):
    model = tuned(tiny_model("qwen2", path), tmp_path / "adapter")
    adapter = llm.Adapter(llm.Decoder(path), model)
    tiny_model("qwen3", other := tmp_path / "other.gguf")
    decoder = llm.Decoder(other)
    for source, message in (
        (
            tmp_path / "adapter",
            r"k_proj' has the factors \[64, 4\] .* model's layer is \[128, 128\]",
        ),
        (as_gguf(model, tmp_path / "lora.gguf"), "general.architecture is 'qwen2', not 'qwen3'"),
        (path, "is no LoRA adapter for this model: its general.type"),
        (tmp_path, "adapter_config.json: No such file"),
    ):
        with pytest.raises(GgufError, match=message):
            llm.Adapter(decoder, source)
    with pytest.raises(ValueError, match="adapter was loaded for another model"):
        llm.generate(decoder, [llm.Request([1], adapter=adapter)])


def test_files_as_an_editor_saves_them_and_damaged_ones(path, tmp_path):
    folder = tmp_path / "Adapter ä"
    model, decoder = tuned(tiny_model("qwen2", path), folder), llm.Decoder(path)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    text = json.dumps(json.loads(config.read_text()) | {"note": 'ä "\U0001f600"'}, indent="\t")
    config.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_as_peft(decoder, llm.Adapter(decoder, folder), model)

    whole = weights.read_bytes()
    for size in (0, 5, 300, len(whole) - 1):
        weights.write_bytes(whole[:size])
        with pytest.raises(GgufError, match="cut short"):
            llm.Adapter(decoder, folder)
    weights.write_bytes(whole)
    config.write_text('{\n"r": 4,\n}')
    with pytest.raises(GgufError, match=r"adapter_config\.json is not JSON in UTF-8, at line 3"):
        llm.Adapter(decoder, folder)


@pytest.mark.parametrize("merges", [False, True])
def test_a_converted_adapter_is_for_the_files_own_tensors(merges, path, tmp_path):
    model, target = tiny_model("llama-3.1", path, lambda _: Type.Q8_0), tmp_path / "adapter.gguf"
    options = {"target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"], "use_rslora": True}
    model = tuned(model, tmp_path / "peft", rank_pattern={"v_proj": 2}, **options)
    if merges:
        file, names = GgufFile(path), [f"blk.1.attn_{part}.weight" for part in "qkv"]
        merged = torch.cat([file.packed(name).data for name in names]), Type.Q8_0
        path = rewritten(path, tensors=dict.fromkeys(names) | {"blk.1.attn_qkv.weight": merged})
    llm.convert_adapter(path, tmp_path / "peft", target)
    assert all(name.rpartition(".")[0] in GgufFile(path) for name in GgufFile(target))
    decoder = llm.Decoder(path)
    request = llm.Request(*prompts(30), 8, logprobs=0, adapter=llm.Adapter(decoder, target))
    assert_scores_match(model, llm.Engine(decoder).run([request]))


def test_a_conversion_that_fails_writes_nothing(path, tmp_path):
    tuned(tiny_model("llama", path), tmp_path / "peft", target_modules=["lm_head"])
    before = path.read_bytes(), sorted(tmp_path.iterdir())
    with pytest.raises(GgufError, match=r"llama\.cpp cannot apply 'lm_head'"):
        llm.convert_adapter(path, tmp_path / "peft", tmp_path / "adapter.gguf")
    with pytest.raises(FileExistsError, match="is no adapter to replace"):
        llm.convert_adapter(path, tmp_path / "peft", path)
    assert (path.read_bytes(), sorted(tmp_path.iterdir())) == before
