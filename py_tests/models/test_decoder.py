"""The decoder and its generation loop, on small random models beside transformers."""

import dataclasses

import gguf
import numpy as np
import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufError
from py_tests.support.tiny_models import KINDS, all_logits, tiny_model, with_tokenizer
from tools.convert import finish

pytestmark = pytest.mark.whole_program


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def decoder(path, device):
    tiny_model("qwen3", path)
    return llm.Decoder(path, device, torch.float32)


def prompts(*lengths):
    return [torch.randint(300, (length,)).tolist() for length in lengths]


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


@pytest.mark.parametrize("chunk", [1, 7, 33, 2048])
@pytest.mark.parametrize("kind", ["llama-3.1", "qwen2", "qwen3"])
def test_greedy_tokens_of_a_ragged_batch_match_transformers(kind, chunk, path, device):
    model, batch, counts = tiny_model(kind, path), prompts(1, 33, 16, 5), (20, 3, 17, 1)
    requests = [
        llm.Request(p, count, temperature=0) for p, count in zip(batch, counts, strict=True)
    ]
    results = llm.generate(llm.Decoder(path, device, torch.float32), requests, chunk)
    assert tuple(map(len, results)) == counts
    for prompt, result in zip(batch, results, strict=True):
        logits = model(torch.tensor([prompt + result])).logits
        assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == result


def test_each_request_keeps_its_own_settings_and_seed(decoder):
    (prompt,) = prompts(9)
    settings = (
        {"seed": 1},
        {"seed": 2**70 + 2},
        {"seed": -1, "temperature": 1.5, "top_k": 3},
        {"seed": 1, "top_p": 0.5, "min_p": 0.3},
        {"top_k": 1},
        {"temperature": 0},
    )
    requests = [llm.Request(prompt, 12, **each) for each in settings]
    together = llm.generate(decoder, requests)
    assert together == [llm.generate(decoder, [request])[0] for request in requests]
    assert together[4] == together[5]
    assert len({tuple(tokens) for tokens in together}) == 5
    logits = all_logits(decoder, torch.tensor([prompt + together[2]]))[0, 8:-1]
    assert (logits.topk(3).indices == torch.tensor(together[2])[:, None]).any(1).all()


def test_without_a_seed_torchs_generator_decides(decoder):
    requests, runs = [llm.Request(prompts(4)[0], 8)] * 2, []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(llm.generate(decoder, requests))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def test_a_stop_token_and_the_context_end_a_request(decoder):
    short, long = (llm.Request(prompt, 30, seed=0) for prompt in prompts(5, 97))
    free, cut = llm.generate(decoder, [short, long])
    assert (len(free), len(cut)) == (30, 3)
    stopping = dataclasses.replace(short, stop={free[6]})
    assert llm.generate(decoder, [stopping, short]) == [free[: free.index(free[6]) + 1], free]
    assert llm.generate(decoder, []) == []


def test_the_decoder_and_transformers_follow_the_files_rules_for_tokens(path, device):
    tiny_model("qwen2", path)
    (prompt,) = prompts(7)
    request = llm.Request(prompt, 12, temperature=0)
    (free,) = llm.generate(llm.Decoder(path, device, torch.float32), [request])
    names = [f"t{index}" for index in range(300)]
    unused = next(token for token in range(300) if token not in free)
    names[unused], names[free[5]] = "<|end_of_text|>", "<|eot_id|>"

    def generated(**keys):
        header = {"tokens": names, "eos_token_id": unused} | keys
        copy = with_tokenizer(path, path.with_name(f"{len(keys)}.gguf"), header)
        decoder = llm.Decoder(copy, device, torch.float32)
        ours, endless = llm.generate(decoder, [request, dataclasses.replace(request, stop=())])
        model = hf.from_gguf(copy, device, torch.float32)
        theirs = model.generate(torch.tensor([prompt], device=device), max_new_tokens=12)
        assert theirs[0, 7:].tolist() == ours
        assert len(endless) == 12
        return ours

    assert generated() == free[: free.index(free[5]) + 1]
    assert not set(generated(suppress_tokens=free[:3])) & set(free[:3])


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (llm.Request([]), "prompt 1 has 0 tokens, but must have from 1 to 99"),
        (llm.Request([1] * 100), "prompt 1 has 100 tokens"),
        (llm.Request([300]), "outside the model's vocabulary of 300"),
        (llm.Request([1], max_tokens=0), "max_tokens must be at least 1"),
        (llm.Request([1], top_p=float("nan")), "top_p must be a number"),
    ],
)
def test_a_bad_request_is_refused_at_once(request_, message, decoder):
    with pytest.raises(ValueError, match=message):
        llm.stream(decoder, [llm.Request([1]), request_])


def test_logits_that_are_not_finite_are_reported(decoder):
    decoder.output_norm[0] = torch.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        llm.generate(decoder, [llm.Request([1, 2])])


def rewritten(path, architecture="llama", settings=(), tensors=(), parts=0):
    """A copy of a Llama's file with changes. None takes an entry out."""
    reader, copy = gguf.GGUFReader(path), path.with_name("changed.gguf")
    writer = gguf.GGUFWriter(copy, architecture)
    writer.add_uint16("split.count", parts)  # A merged file keeps the key, as 0.
    own = {k[6:]: field.contents() for k, field in reader.fields.items() if k.startswith("llama.")}
    for key, value in (own | dict(settings)).items():
        if value is not None:
            writer.add_key_value(f"llama.{key}", value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, shape in dict(tensors).items():
        if shape is not None:
            writer.add_tensor(name, np.ones(shape, np.float32))
    finish(writer)
    return copy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "gemma3"}, "has architecture 'gemma3'; opkiln runs llama, qwen2, qwen3"),
        ({"parts": 3}, "is one of 3 parts of a model"),
        ({"settings": {"expert_count": 8}}, "is a mixture of experts"),
        ({"settings": {"block_count": None}}, "has no positive number for llama.block_count"),
        ({"settings": {"block_count": 2**30}}, "has no tensor 'blk.2.attn_norm.weight'"),
        ({"settings": {"rope.scaling.type": "yarn"}}, "has yarn RoPE scaling"),
        ({"settings": {"rope.dimension_count": 16}}, "rotates only part of a head"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "has no tensor 'blk.1.ffn_up.weight'"),
        (
            {"tensors": {"output_norm.weight": 5}},
            r"has shape \[5\], but the header calls for \[128",
        ),
        ({"tensors": {"blk.0.attn_sinks.weight": 4}}, "does not use: 'blk.0.attn_sinks.weight'"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(changes, message, path):
    tiny_model("llama", path)
    with pytest.raises(GgufError, match=f"changed.gguf.* {message}"):
        llm.Decoder(rewritten(path, **changes))
