"""Packed models and the logits processor, inside transformers and PEFT."""

import pytest
import torch
import transformers

import opkiln
from opkiln import hf
from py_tests.support.tiny_models import KINDS, rewritten, tiny_model

pytestmark = pytest.mark.whole_program


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_greedy_tokens_match_the_dense_model(kind, tmp_path, device):
    dense = tiny_model(kind, tmp_path / "model.gguf").to(device)
    packed = hf.from_gguf(tmp_path / "model.gguf", device, torch.float32)
    assert type(packed) is type(dense)
    assert all(p.dim() == 1 or isinstance(p, hf.GgufTensor) for p in packed.parameters())
    tokens = torch.randint(300, (2, 60), device=device)
    torch.testing.assert_close(packed(tokens).logits, dense(tokens).logits, rtol=0, atol=1e-4)
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 9, "eos_token_id": 299}
    assert torch.equal(packed.generate(tokens, **options), dense.generate(tokens, **options))


def test_lora_gets_the_dense_models_gradients_and_reloads(tmp_path):
    import peft

    path, tokens = tmp_path / "model.gguf", torch.randint(300, (2, 30))
    models = []
    for base in (tiny_model("llama", path), hf.from_gguf(path)):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        models.append(peft.get_peft_model(base, config))
        models[-1](input_ids=tokens, labels=tokens).loss.backward()
    gradients = [{n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in models]
    assert len(gradients[0]) == 2 * 7 * 2
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)

    models[1].save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(hf.from_gguf(path), tmp_path / "adapter")
    assert torch.equal(again(tokens).logits, models[1](tokens).logits)


def test_processor_keeps_what_transformers_warpers_keep(device):
    scores = 3 * torch.randn(6, 5000, device=device)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(40),
            transformers.TopPLogitsWarper(0.9),
            transformers.MinPLogitsWarper(0.05),
        ]
    )
    torch.testing.assert_close(
        hf.FilterLogits(0.7, 40, 0.9, 0.05)(None, scores), theirs(None, scores)
    )


def test_generate_draws_within_the_processors_support(tmp_path, device):
    tiny_model("qwen2", tmp_path / "model.gguf")
    model = hf.from_gguf(tmp_path / "model.gguf", device)
    output = model.generate(
        torch.randint(300, (4, 5), device=device),
        logits_processor=[hf.FilterLogits(top_k=2)],
        do_sample=True,
        top_k=0,
        max_new_tokens=10,
        output_logits=True,
        return_dict_in_generate=True,
    )
    for logits, tokens in zip(output.logits, output.sequences[:, 5:].T, strict=True):
        assert opkiln.filter_logits(logits, top_k=2).gather(1, tokens[:, None]).isfinite().all()


def test_generate_applies_only_the_filters_that_were_asked_for(tmp_path, device):
    path, tokens = tmp_path / "model.gguf", torch.randint(300, (1, 5), device=device)
    tiny_model("qwen2", path)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    options |= {"logits_processor": [hf.FilterLogits(5.0)], "do_sample": True}
    for file, kept in ((path, 300), (rewritten(path, keys={"general.sampling.top_k": 7}), 7)):
        (scores,) = hf.from_gguf(file, device).generate(tokens, **options).scores
        assert scores.isfinite().sum() == kept
