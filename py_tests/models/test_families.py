"""Gemma, Mistral 3, Phi-3 and Qwen3-VL beside transformers, on files of llama.cpp's converter."""

import shutil

import pytest
import torch

from opkiln import llm
from opkiln.gguf_file import GgufError, GgufFile
from py_tests.support.stand_ins import KINDS, stand_in
from py_tests.support.tiny_models import (
    assert_scores_match,
    logits_in_pieces,
    prompts,
    rewritten,
    tuned,
)
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("stand_ins")]


def each_kind(kinds=KINDS):
    cases = [(kind, "cpu") for kind in kinds]
    cases += [pytest.param(k, "cuda", marks=pytest.mark.cuda) for k in kinds]
    return pytest.mark.parametrize(("kind", "device"), cases)


def copy_of(kind, path):
    model, source = stand_in(kind)
    shutil.copy(source, path)
    return model


@each_kind()
def test_logits_match_transformers(kind, device):
    (model, path), tokens = stand_in(kind), torch.randint(300, (3, 120))
    ends = [1, 3, 70, 71, 72, 80, 120]
    expected = model(tokens).logits[:, [end - 1 for end in ends]]
    ours = logits_in_pieces(llm.Decoder(path, device, torch.float32), tokens, ends)
    torch.testing.assert_close(ours, expected, rtol=0, atol=5e-4)
    # In 16 bits it is no further off than transformers is.
    theirs = model.bfloat16()(tokens).logits[:, [end - 1 for end in ends]]
    ours = logits_in_pieces(llm.Decoder(path, device, torch.bfloat16), tokens, ends)
    assert (ours - expected).abs().median() < 1.25 * (theirs - expected).abs().median()


@each_kind()
def test_the_engine_scores_as_transformers_does(kind, device):
    model, path = stand_in(kind)
    engine = llm.Engine(llm.Decoder(path, device, torch.float32), chunk=32)
    requests = [llm.Request(prompt, 20, stop=(), logprobs=0) for prompt in prompts(150, 3, 41)]
    assert_scores_match(model, engine.run(requests))


@each_kind(["gemma3", "gemma4-e2b", "mistral3", "phi3"])
def test_an_adapter_gives_pefts_scores(kind, device, tmp_path):
    model, path = stand_in(kind)
    model, decoder = tuned(model, tmp_path), llm.Decoder(path, device, torch.float32)
    request = llm.Request(*prompts(50), 5, logprobs=0, adapter=llm.Adapter(decoder, tmp_path))
    assert_scores_match(model, llm.Engine(decoder).run([request]))


def test_a_factor_that_llama_cpp_ignores_is_not_converted(tmp_path):
    model, path = stand_in("gemma4-e2b")
    tuned(model, tmp_path)
    with pytest.raises(GgufError, match=r"leave out 'model\.per_layer_model_projection'"):
        llm.convert_adapter(path, tmp_path, tmp_path / "adapter.gguf")


@each_kind(["gemma4-e2b", "gemma4-moe", "mistral3", "phi3-long"])
def test_the_decoder_compiles(kind, device):
    decoder = llm.Decoder(stand_in(kind)[1], device, torch.float32)
    tokens, ends = torch.randint(300, (2, 90)), [20, 87, 90]
    compiled = torch.compile(decoder, fullgraph=True, dynamic=True)
    torch.testing.assert_close(
        logits_in_pieces(decoder, tokens, ends, compiled),
        logits_in_pieces(decoder, tokens, ends),
        rtol=0,
        atol=1e-4,
    )


def test_long_rope_follows_each_sequences_length(device):
    model, path = stand_in("phi3-long")
    decoder = llm.Decoder(path, device, torch.float32)
    engine, (whole,) = llm.Engine(decoder, chunk=24), prompts(100)
    # They start alike. One stays short, one outgrows the 64 tokens, and two are long at once.
    requests = [llm.Request(whole[:size], 20, stop=(), logprobs=0) for size in (40, 55, 100, 65)]
    for result in engine.run(requests):
        tokens = torch.tensor([[*result.prompt, *result.tokens]])
        for place, logprob in enumerate(result.logprobs, len(result.prompt)):
            expected = model(tokens[:, :place]).logits[0, -1].log_softmax(0)[tokens[0, place]]
            assert logprob == pytest.approx(expected.item(), abs=5e-4)
    assert engine.stats.preemptions == 1

    # The decoder takes the short factors if the caches have room for no more.
    inputs = torch.tensor([whole[:60]]), torch.tensor([0]), torch.arange(4)[None]
    ours = decoder(*(each.to(device) for each in inputs), decoder.new_caches(4)).cpu()
    torch.testing.assert_close(ours, model(inputs[0]).logits[:, -1], rtol=0, atol=5e-4)


def test_long_rope_keeps_its_factors_as_a_page_table_grows(device):
    (model, path), tokens = stand_in("phi3-long"), torch.randint(300, (1, 100))
    decoder = llm.Decoder(path, device, torch.float32)
    caches = decoder.new_caches(7)
    for first, end, pages in ((0, 40, 3), (40, 100, 7)):
        inputs = tokens[:, first:end], torch.tensor([first]), torch.arange(pages)[None]
        ours = decoder(*(each.to(device) for each in inputs), caches).cpu()
    torch.testing.assert_close(ours, model(tokens).logits[:, -1], rtol=0, atol=5e-4)


def test_yarn_scales_only_the_part_of_a_head_that_rotates(path, device):
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
    rope = yarn | {"rope_theta": 1e4, "partial_rotary_factor": 0.25}
    model, tokens = tiny_qwen35(path, (), rope_parameters=rope), torch.randint(300, (2, 60))
    settings = {"type": "yarn", "factor": 16.0, "original_context_length": 128}
    path = rewritten(path, settings={f"rope.scaling.{k}": v for k, v in settings.items()})
    ours = logits_in_pieces(llm.Decoder(path, device, torch.float32), tokens, [60])
    torch.testing.assert_close(ours, model(tokens).logits[:, -1:], rtol=0, atol=2e-4)


def test_gemmas_large_activations_stay_finite(path, device):
    """The stream of a real Gemma 3 passes 65,504, since its norms have large weights."""
    model, tokens = copy_of("gemma3", path), torch.randint(300, (2, 40))
    tensors = {}
    for index, layer in enumerate(model.model.layers):
        weight = layer.post_attention_layernorm.weight
        tensors[f"blk.{index}.post_attention_norm.weight"] = weight.add_(1).mul_(3e4) + 1
    path, expected = rewritten(path, tensors=tensors), model(tokens).logits[:, -1:]
    for dtype in (None, torch.bfloat16):
        ours = logits_in_pieces(llm.Decoder(path, device, dtype), tokens, [40])
        assert (ours - expected).norm() < 0.1 * expected.norm()
    (result,) = llm.Engine(llm.Decoder(path, device, torch.float16)).run([llm.Request([5, 6], 2)])
    assert "not finite in float16" in result.error


def test_late_layers_may_have_keys_that_they_do_not_read(path):
    model, tokens = copy_of("gemma4-e2b", path), torch.randint(300, (2, 40))
    file = GgufFile(path)
    tensors = {
        f"blk.3.attn_{part}.weight": file.dense(f"blk.0.attn_{part}.weight") for part in "kv"
    }
    tensors["blk.3.attn_k_norm.weight"] = torch.ones(32)
    parts = ["blk.4.attn_q.weight", "blk.0.attn_k.weight", "blk.0.attn_v.weight"]
    tensors |= {parts[0]: None, "blk.4.attn_qkv.weight": torch.cat([*map(file.dense, parts)])}
    ours = logits_in_pieces(llm.Decoder(rewritten(path, tensors=tensors)), tokens, [40])
    torch.testing.assert_close(ours, model(tokens).logits[:, -1:], rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gemma3", {"attention.causal": False}, "attends in both directions"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping, which opkiln does"),
        ("gemma3", {"attention.sliding_window_pattern": [True]}, "1 attention.slid.* for 7 blocks"),
        ("gemma4", {"attention.sliding_window_pattern": None}, "no list for gemma4.attention"),
        ("gemma4", {"attention.head_count_kv": [2, 0, 1, 2, 2, 1]}, "no positive .* for block 1"),
        ("gemma4", {"attention.shared_kv_layers": 4}, "no earlier block whose keys block 2"),
        ("gemma4", {"rope.dimension_count_swa": 16}, "rotates only part of a head"),
        ("mistral3", {"rope.scaling.original_context_length": None}, "original_context_length"),
        ("phi3", {"rope.scaling.type": "longrope"}, "has longrope RoPE scaling"),
        ("qwen3vl", {"rope.dimension_sections": [4, 4, 4, 4]}, "a fourth section"),
    ],
)
def test_a_header_that_cannot_run(kind, settings, message, path):
    copy_of(kind, path)
    with pytest.raises(GgufError, match=message):
        llm.Decoder(rewritten(path, settings=settings))
