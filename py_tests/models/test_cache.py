"""The engine's cache: windowed layers, float8, and the memory that `opkiln info` predicts."""

import random
import re
import shutil
import sys

import pytest
import torch

from opkiln import llm
from py_tests.support.programs import run
from py_tests.support.stand_ins import stand_in
from py_tests.support.tiny_models import assert_scores_match, prompts, rewritten

pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("stand_ins")]
# Some layers are windowed, some of those share their keys, or all are windowed.
each_kind = pytest.mark.parametrize("kind", ["gemma3", "gemma4-e2b", "phi3"])
FLOAT8 = torch.float8_e4m3fn


def load(kind, device):
    model, path = stand_in(kind)
    return model, llm.Decoder(path, device, torch.float32)


def requests_for(*prompts, count=1, **options):
    return [llm.Request(prompt, count, stop=(), logprobs=0, **options) for prompt in prompts]


def tokens_read(engine, model, *prompts, **options):
    """Of the prompts. Also returns the first reply."""
    before = engine.stats.reused_tokens
    results = engine.run(requests_for(*prompts, **options))
    assert_scores_match(model, results)
    total = sum(len(result.prompt) for result in results)
    return total - (engine.stats.reused_tokens - before), results[0].tokens


def test_a_long_context_costs_what_its_global_layers_do(device):
    _, decoder = load("gemma3", device)
    engine, length = llm.Engine(decoder, chunk=64), 8000
    engine.run(requests_for(*prompts(length), count=5))
    one_layer = decoder.new_caches(length // 16)[0].nbytes * 2
    assert one_layer < engine.stats.cache_bytes < 2 * one_layer  # of 7 layers


@each_kind
def test_the_predicted_memory_holds_a_prompt_or_a_reply(kind, device):
    model, decoder = load(kind, device)
    memory = decoder.shape.cache_bytes(2600, torch.float32)
    engine = llm.Engine(decoder, memory=memory)
    for length in (2590, 2200):
        tokens_read(engine, model, *prompts(length), count=2600 - length)
        assert engine.stats.cache_bytes <= memory
    assert engine.stats.preemptions <= 1
    with pytest.raises(ValueError, match="the prompt needs"):
        llm.Engine(decoder, memory=memory - 1).add(*requests_for(*prompts(2600)))


@each_kind
def test_a_chats_next_turn_goes_on_from_the_reply_or_from_the_prompt(kind, device):
    (model, decoder), (first, more, other) = load(kind, device), prompts(299, 20, 2000)
    engine = llm.Engine(decoder, chunk=64, memory=10**8)
    read, reply = tokens_read(engine, model, first, count=100)
    assert read == 299
    tokens_read(engine, model, other)  # Its window slides over many pages.
    assert tokens_read(engine, model, first + reply + more)[0] == 419 - 384
    # As when a template drops the reasoning.
    assert tokens_read(engine, model, first[:-14] + more)[0] == 305 - 272


@each_kind
def test_samples_and_a_common_start_are_read_once(kind, device):
    (model, decoder), (system, *users) = load(kind, device), prompts(200, *[1500] * 6)
    engine = llm.Engine(decoder, chunk=64)
    assert tokens_read(engine, model, users[0][:300], count=3, n=5)[0] == 300 + 4 * 12
    together = [system + user for user in users[:3]]
    assert tokens_read(engine, model, *together, count=3)[0] == 1700 + 2 * (1700 - 192)
    # One at a time, the window before the fork has gone by the time that the second shows it.
    engine.release_memory()
    reads = [tokens_read(engine, model, system + user)[0] for user in users[3:]]
    assert reads == [1700, 1700, 1700 - 192]


def test_memory_moves_between_the_two_kinds_of_page(device):
    model, decoder = load("gemma3", device)
    memory = decoder.shape.cache_bytes(2000, torch.float32) // 3
    engine = llm.Engine(decoder, memory=memory, chunk=32)

    def most_at_once():
        for request in requests_for(*prompts(*[3] * 100), count=12):
            engine.add(request)
        most = 0
        while engine.busy:
            most = max(most, len(engine.step()))
            assert engine.stats.cache_bytes <= memory
        return most

    assert most_at_once() >= 15
    tokens_read(engine, model, *prompts(3600), count=20)
    assert most_at_once() >= 15
    (result,) = engine.run(requests_for(*prompts(3800), count=1000))
    assert result.finish == "error"
    assert len(result.tokens) > 20


@pytest.mark.parametrize("kind", ["gemma3", "gemma4-e2b", "phi3", "phi3-long"])
@pytest.mark.parametrize("seed", range(3))
def test_requests_that_branch_and_are_cancelled_in_little_memory(seed, kind, device):
    (model, decoder), draw = load(kind, device), random.Random(seed)
    memory = decoder.shape.cache_bytes(draw.choice([400, 700]), torch.float32)
    engine = llm.Engine(decoder, memory=memory, chunk=draw.choice([7, 48, 500]))
    texts, live, done = prompts(250, 90), {}, []
    while len(done) < 40:
        if len(live) < 12 and draw.random() < 0.3:
            text = draw.choice(texts)
            prompt = text[: draw.randint(1, 250)] + prompts(draw.choice([0, 3, 60]))[0]
            if kind == "phi3-long" and len(prompt) <= 64:  # One pass has one kind of factors.
                prompt = prompt[:4]
            (request,) = requests_for(prompt, count=draw.randint(1, 60))
            number = engine.add(request)
            live[number] = llm.Result(number, 0, prompt)
        if live and draw.random() < 0.02:
            engine.cancel(live.pop(draw.choice(list(live))).request)
        for output in engine.step():
            live[output.request].extend(output)
            if output.finish:
                done.append(result := live.pop(output.request))
                texts.append([*result.prompt, *result.tokens])
        assert engine.stats.cache_bytes <= memory
    assert_scores_match(model, done)
    assert engine.stats.reused_tokens > 0


def scores(path, tokens, device="cpu", **options):
    engine = llm.Engine(llm.Decoder(path, device, torch.float32), chunk=50, **options)
    (result,) = engine.run([llm.Request(tokens, 0, prompt_logprobs=True)])
    return torch.tensor(result.prompt_logprobs), engine.stats.cache_bytes


@pytest.mark.parametrize("kind", ["gemma4-e2b", "mistral3", "phi3-long"])
def test_a_float8_cache_is_close_in_a_quarter_of_the_memory(kind, device):
    path, (tokens,) = stand_in(kind)[1], prompts(200)
    exact, wide = scores(path, tokens, device)
    ours, narrow = scores(path, tokens, device, cache_dtype=FLOAT8)
    assert 4 * narrow == wide
    assert 0 < (ours - exact).abs().mean() < exact.std() / 8


def test_a_float8_cache_takes_the_files_scales(path):
    shutil.copy(stand_in("mistral3")[1], path)
    file, (tokens,) = llm.decoder.GgufFile(path), prompts(100)
    # The same model, with keys too large and values too small for 8 bits.
    factors = {"attn_q": 2**-10, "attn_k": 2**10, "attn_v": 2**-12, "attn_output": 2**12}
    tensors = {f"blk.1.{k}.weight": file.dense(f"blk.1.{k}.weight") * v for k, v in factors.items()}
    scales = {f"blk.1.attn_{k}.{k}_scale": torch.tensor([factors[f"attn_{k}"] * 1.0]) for k in "kv"}
    scaled = rewritten(path, tensors=tensors | scales)
    for options in ({}, {"cache_dtype": FLOAT8}):
        expected = scores(path, tokens, **options)[0]
        torch.testing.assert_close(scores(scaled, tokens, **options)[0], expected)


def test_a_cache_dtype_that_cannot_run(decoder):
    with pytest.raises(ValueError, match="float8_e4m3fn or the model's float32, but is float16"):
        llm.Engine(decoder, cache_dtype=torch.float16)


def info(*arguments):
    return run(sys.executable, "-m", "opkiln", "info", *arguments, check=False)


def test_info_describes_a_file_and_its_memory(path):
    shutil.copy(stand_in("gemma4-moe")[1], path)
    path = rewritten(path, settings={"context_length": 10**7})
    output = info(path, "--context", str(10**7)).stdout
    for words in (
        "family: gemma4",
        "type F32: ",
        "3 of 8 experts",
        "runs: yes",
        "--tok",
    ):
        assert words in output
    # Two global layers with one head of 64, and 2 MB of windows.
    assert re.search(r"10,000,000 tokens: 11\.25 GB in all, of which 10\.25 GB of cache", output)
    assert "of which 2.57 GB" in info(path, "--cache-dtype", "float8").stdout.splitlines()[-1]


def test_info_says_why_a_file_does_not_run(path):
    shutil.copy(stand_in("phi3")[1], path)
    finished = info(rewritten(path, "mamba"))
    assert finished.returncode == 1
    assert finished.stdout.splitlines()[1::2] == ["family: mamba", "runs: no"]
    assert "has architecture 'mamba'; opkiln runs gemma3," in finished.stderr
