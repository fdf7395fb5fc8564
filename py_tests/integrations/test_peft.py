"""PEFT's methods and options on a packed model, beside the dense one."""

import peft
import pytest
import torch
import transformers

from opkiln import hf
from py_tests.support.tiny_models import tiny_model, tuned

pytestmark = pytest.mark.whole_program
SOME = {"target_modules": ["q_proj", "down_proj"]}
ENDS = ["lm_head", "embed_tokens"]
CONFIGS = {
    "dora": lambda: peft.LoraConfig(use_dora=True, **SOME),
    "pissa": lambda: peft.LoraConfig(init_lora_weights="pissa", **SOME),
    "olora": lambda: peft.LoraConfig(init_lora_weights="olora", **SOME),
    "saved modules": lambda: peft.LoraConfig(modules_to_save=ENDS, **SOME),
    "embedding": lambda: peft.LoraConfig(target_modules=ENDS),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[3, 7], **SOME),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "saved norm": lambda: peft.LoraConfig(modules_to_save=["model.norm"], **SOME),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **SOME),
    "loha": lambda: peft.LoHaConfig(**SOME),
    "vera": lambda: peft.VeraConfig(r=8, **SOME),
    "oft": lambda: peft.OFTConfig(oft_block_size=16, **SOME),
}


def both(kind, folder, device):
    dense = tiny_model(kind, folder / "model.gguf").to(device)
    return hf.from_gguf(folder / "model.gguf", device, torch.float32), dense


def trained(base, config, tokens):
    """After two steps, with the second one's gradients."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_logits(first, second, tokens):
    torch.testing.assert_close(first(tokens).logits, second(tokens).logits, rtol=0, atol=3e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])  # The first has a tied head.
@pytest.mark.parametrize("name", CONFIGS)
def test_a_method_trains_saves_and_merges_as_on_the_dense_model(name, kind, tmp_path, device):
    tokens = torch.randint(20, (2, 30), device=device)
    (ours, gradients), (theirs, expected) = (
        trained(base, CONFIGS[name](), tokens) for base in both(kind, tmp_path, device)
    )
    torch.testing.assert_close(gradients, expected, rtol=2e-3, atol=1e-5)
    assert isinstance(ours.base_model.model.model.layers[0].mlp.up_proj.weight, hf.GgufTensor)

    ours.save_pretrained(tmp_path / "adapter")
    for base in both(kind, tmp_path, device):
        again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert_same_logits(again, theirs, tokens)

    merged, dense = ours.merge_and_unload(), theirs.merge_and_unload()
    assert_same_logits(merged, dense, tokens)
    merged.save_pretrained(tmp_path / "merged")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_logits(again.to(device), dense, tokens)


@pytest.mark.parametrize("safe", [False, True])
def test_merging_gives_dense_layers(safe, tmp_path, device):
    tokens = torch.randint(300, (2, 30), device=device)
    model, _ = trained(both("llama", tmp_path, device)[0], peft.LoraConfig(**SOME), tokens)
    expected, merged = model(tokens).logits, model.merge_and_unload(safe_merge=safe)
    assert type(merged.model.layers[1].self_attn.q_proj.weight) is torch.nn.Parameter
    torch.testing.assert_close(merged(tokens).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_new_token(kind, tmp_path, device):
    tokens, results = torch.randint(295, 302, (2, 30), device=device), []
    for base in both(kind, tmp_path, device):
        torch.manual_seed(0)
        base.resize_token_embeddings(302)
        results.append(trained(base, peft.LoraConfig(modules_to_save=ENDS, **SOME), tokens)[1])
    torch.testing.assert_close(*results, rtol=2e-3, atol=1e-5)


def test_preparing_for_kbit_training_turns_checkpointing_on(tmp_path, device):
    tiny_model("llama", tmp_path / "model.gguf")
    base = hf.from_gguf(tmp_path / "model.gguf", device, torch.bfloat16)
    base = peft.prepare_model_for_kbit_training(base).train()
    assert base.is_gradient_checkpointing
    _, gradients = trained(base, peft.LoraConfig(**SOME), torch.randint(300, (2, 9), device=device))
    assert all(gradient.abs().max() > 0 for gradient in gradients.values())


def test_transformers_own_calls_for_adapters(tmp_path, device):
    tokens, (model, dense) = (
        torch.randint(300, (2, 9), device=device),
        both("llama", tmp_path, device),
    )
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, **SOME))
    model.save_pretrained(tmp_path / "adapter")
    dense.load_adapter(str(tmp_path / "adapter"))
    assert_same_logits(model, dense, tokens)


@pytest.mark.filterwarnings("ignore:Could not find a config file")
def test_saving_an_adapter_tells_the_hub_nothing(tmp_path, monkeypatch):
    tiny_model("llama", tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.file_download.get_hf_file_metadata", lambda url, **_: asked.append(url)
    )
    tuned(hf.from_gguf("model.gguf"), tmp_path / "adapter")
    assert asked == []
