"""`hf.from_gguf` on every family, beside the dense model."""

import copy

import pytest
import torch
import transformers

from opkiln import hf, llm
from py_tests.support import stand_ins, tiny_models, tiny_moe
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("stand_ins")]
KINDS = [
    *("llama-3.1", "llama-biased", "qwen2-yarn", "qwen3", "qwen35"),
    *(f"moe:{name}" for name in tiny_moe.ARCHITECTURES),
    *(kind for kind in stand_ins.KINDS if kind != "gemma3-27b"),
]
each_kind = pytest.mark.parametrize("kind", KINDS)


def dense_and_path(kind, folder):
    path = folder / "model.gguf"
    if kind in stand_ins.KINDS:
        return stand_ins.stand_in(kind)
    if kind.startswith("moe:"):
        return tiny_moe.tiny_moe(kind.removeprefix("moe:"), path), path
    return tiny_qwen35(path) if kind == "qwen35" else tiny_models.tiny_model(kind, path), path


def loss_and_gradients(model, tokens, **options):
    model = tiny_models.tuned(model, **options).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", [*KINDS, "gemma3-27b"])
def test_the_loss_and_an_adapters_gradients_are_the_dense_models(kind, tmp_path):
    (dense, path), tokens = dense_and_path(kind, tmp_path), torch.randint(300, (2, 80))
    packed = hf.from_gguf(path)
    assert type(packed) is type(dense)
    assert packed.num_parameters() == dense.num_parameters()
    for model in (packed, hf.from_gguf(llm.Decoder(path))):
        ours, theirs = (loss_and_gradients(each, tokens, lora_alpha=1) for each in (model, dense))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


@each_kind
def test_save_pretrained_writes_the_dense_model(kind, tmp_path):
    (dense, path), tokens = dense_and_path(kind, tmp_path), torch.randint(300, (2, 80))
    packed = hf.from_gguf(path)
    packed.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.state_dict(), dense.state_dict())
    for length in (30, 80):
        expected = dense(tokens[:, :length]).logits
        torch.testing.assert_close(again(tokens[:, :length]).logits, expected, rtol=0, atol=2e-4)
    assert isinstance(packed.lm_head.weight, hf.GgufTensor)


@each_kind
def test_a_decoder_shares_every_packed_weight(kind, tmp_path):
    decoder = llm.Decoder(dense_and_path(kind, tmp_path)[1])
    packed, alone = hf.from_gguf(decoder), hf.from_gguf(decoder.shape.path)
    held = {tensor.untyped_storage().data_ptr() for tensor in decoder.buffers()}
    for name, weight in packed.named_parameters():
        if isinstance(weight, hf.GgufTensor) and "shared_expert_gate" not in name:  # one row
            assert {part.untyped_storage().data_ptr() for part, *_ in weight.parts()} <= held, name

    state, tokens = copy.deepcopy(packed.state_dict()), torch.randint(300, (2, 9))
    torch.testing.assert_close(state, alone.state_dict(), rtol=0, atol=0)
    for tensor in decoder.buffers():
        tensor.zero_()
    packed.load_state_dict(state)
    torch.testing.assert_close(packed(tokens).logits, alone(tokens).logits)


@pytest.mark.parametrize("kind", ["moe:qwen35moe", "moe:gpt-oss", "gemma4-moe"])
def test_lora_on_experts_gets_the_dense_models_gradients(kind, tmp_path):
    (dense, path), tokens = dense_and_path(kind, tmp_path), torch.randint(300, (2, 30))
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    ours, theirs = (
        loss_and_gradients(model, tokens, target_modules=[], lora_alpha=1, **options)
        for model in (hf.from_gguf(path), dense)
    )
    assert len(ours[1]) == 4 * dense.config.num_hidden_layers
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("kind", ["llama-3.1", "llama-biased", "qwen2-yarn", "gemma4"])
def test_the_config_has_the_true_scaling(kind, tmp_path):
    dense, path = dense_and_path(kind, tmp_path)
    ours = hf.from_gguf(path).config.rope_parameters
    assert {key: ours[key] for key in dense.config.rope_parameters} == dense.config.rope_parameters


@pytest.mark.parametrize("kind", ["llama-biased", "qwen35", "phi3", "gemma4-moe"])
def test_every_tensor_goes_to_the_device(kind, tmp_path):
    path = dense_and_path(kind, tmp_path)[1]
    for model in (hf.from_gguf(path, "meta"), hf.from_gguf(llm.Decoder(path, "meta"))):
        for tensor in (*model.parameters(), *model.buffers()):
            is_packed = isinstance(tensor, hf.GgufTensor)
            assert all(
                t.is_meta for t in (tensor.inner_tensors().values() if is_packed else [tensor])
            )
