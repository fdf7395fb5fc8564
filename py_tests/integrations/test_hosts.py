"""opkiln under the GGUF loaders of transformers and diffusers, and under lm-eval."""

import gguf
import pytest
import torch
import transformers

from opkiln import hf, llm
from opkiln.gguf_file import GgufFile
from py_tests.support.real_gguf import real_model
from py_tests.support.tiny_models import rewritten
from py_tests.support.tiny_moe import tiny_moe
from py_tests.support.tiny_qwen35 import tiny_qwen35
from tools.convert import Type, finish

pytestmark = pytest.mark.whole_program


@pytest.mark.parametrize(
    ("kind", "device"),
    [("dense", "cpu"), ("moe", "cpu"), pytest.param("dense", "cuda", marks=pytest.mark.cuda)],
)
def test_transformers_own_loader_stays_packed(kind, device, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.gguf.kernels._gguf_kernel", False)
    path = tmp_path / "model.gguf"
    layers = {"layer_types": ["linear_attention", "full_attention"] * 2}
    if kind == "dense":
        tiny_qwen35(path, (), **layers)
    else:
        tiny_moe("qwen35moe", path, merged_layers=(), **layers)
        merged = "blk.1.ffn_gate_up_exps.weight"  # transformers reads no merged tensor.
        gate, up = GgufFile(path).dense(merged).chunk(2, 1)
        apart = {merged.replace("_up", ""): gate.clone(), merged.replace("gate_", ""): up.clone()}
        path = rewritten(path, tensors=apart | {merged: None}, name="apart.gguf")
    tokens = {"tokenizer.ggml.tokens": [str(token) for token in range(300)]}
    file = GgufFile(path)  # transformers has few types, and wants one for gate and up.
    tensors = {
        name: (torch.tensor(gguf.quants.quantize(file.dense(name).numpy(), Type.Q8_0)), Type.Q8_0)
        for name in file
        if file.packed(name).type > Type.F16 or "_exps" in name
    }
    path = rewritten(path, settings={"full_attention_interval": 2}, keys=tokens, tensors=tensors)
    dense = hf.from_gguf(path).dequantize()
    hf.use_gguf_kernels()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, attn_implementation="sdpa", device_map=device
    )
    mlp = model.model.layers[0].mlp
    assert (mlp.down_proj.weight if kind == "dense" else mlp.experts.down_proj).dtype == torch.uint8
    for length in (3, 40):
        tokens = torch.randint(300, (2, length))
        ours = model(tokens.to(device)).logits.cpu()
        torch.testing.assert_close(ours, dense(tokens).logits, rtol=0, atol=2e-4)


def test_a_flux_with_a_lora_gives_diffusers_own_result(tmp_path, device):
    diffusers = pytest.importorskip("diffusers")
    import peft

    from opkiln.diffusion import use_gguf_linear

    kind = diffusers.FluxTransformer2DModel
    sizes = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 12, 12)}
    dense = kind(
        num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2, **sizes
    )
    dense.save_config(tmp_path)
    writer = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux")
    for name, tensor in dense.state_dict().items():
        type = Type.F32 if tensor.dim() == 1 else Type.Q5_0 if "attn" in name else Type.Q8_0
        writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), type), raw_dtype=type)
    finish(writer)
    theirs = kind.from_single_file(
        str(tmp_path / "flux.gguf"),
        config=str(tmp_path),
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    ).to(device)
    theirs.add_adapter(
        peft.LoraConfig(target_modules=["to_q", "proj_mlp"], init_lora_weights=False)
    )
    inputs = {
        "hidden_states": torch.randn(2, 16, 64),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(5, 3),
    }

    def result_and_gradients():
        result = theirs(**{name: each.to(device) for name, each in inputs.items()}).sample
        factors = [each for each in theirs.parameters() if each.requires_grad]
        return result, torch.autograd.grad(result.square().mean(), factors)

    expected = result_and_gradients()
    use_gguf_linear(theirs)
    with torch.profiler.profile() as profile:
        ours = result_and_gradients()
    assert "opkiln::gguf_linear" in {event.name for event in profile.events()}
    assert ours[0].__class__ is torch.Tensor
    # diffusers dequantizes in float16.
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-3)
    with pytest.raises(ValueError, match="has no GGUF layers"):
        use_gguf_linear(dense)


@pytest.mark.xdist_group("real_model")
def test_lm_eval_scores_as_the_engine_does():
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    path, texts = real_model(), ("A kiln is", " an oven for clay")
    harness = HFLM(hf.from_gguf(path), tokenizer=llm.load_tokenizer(path))
    ((score, _),) = harness.loglikelihood([Instance("loglikelihood", {}, texts, 0)])
    request = llm.Request("".join(texts), 0, prompt_logprobs=True)
    (result,) = llm.Engine(llm.Decoder(path)).run([request])
    count = len(harness.tok_encode(texts[1]))
    assert score == pytest.approx(sum(result.prompt_logprobs[-count:]), abs=1e-2)
