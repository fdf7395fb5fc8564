"""The engine: its schedule never changes a request's tokens, and each setting does what it says."""

import dataclasses
import math
import random
import sys
from collections import Counter

import pytest
import torch

from opkiln import llm
from py_tests.support.memory import no_memory_left
from py_tests.support.programs import ROOT
from py_tests.support.tiny_models import prompts, tiny_model, tuned
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = pytest.mark.whole_program


@pytest.fixture
def model(request, tmp_path):
    if getattr(request, "param", None) == "qwen35":
        return tiny_qwen35(tmp_path / "model.gguf")
    return tiny_model("llama", tmp_path / "model.gguf", max_position_embeddings=2000)


@pytest.fixture
def decoder(model, tmp_path, device):
    return llm.Decoder(tmp_path / "model.gguf", device, torch.float32)


def pages(decoder, count):
    return sum(cache.nbytes for cache in decoder.new_caches(count, count // 2))


def random_request(draw, starts, adapters):
    prompt = (
        draw.choice(starts)[: draw.choice([0, 16, 33, 48, 70])] + prompts(draw.randint(1, 30))[0]
    )
    extras = draw.choice(
        [
            {},
            {"temperature": 0},
            {"top_k": 20, "top_p": 0.9},
            {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
            {"logprobs": 2, "prompt_logprobs": True},
            {"n": 3},
            {"stop": range(0, 300, 20)},
            {"mask": lambda reply: torch.arange(300) % 7 != sum(reply) % 7},
        ]
    )
    seed, adapter = draw.getrandbits(32), draw.choice(adapters)
    return llm.Request(prompt, draw.randint(1, 60), seed=seed, adapter=adapter, **extras)


each_schedule = pytest.mark.parametrize(
    ("budget", "chunk", "max_batch"), [(None, 2048, 512), (14, 24, 512), (25, 1, 5), (40, 50, 512)]
)


def run_mixed(budget, chunk, max_batch, model, decoder, **changes):
    """Yields each request, its results and whether it was cancelled."""
    draw = random.Random(chunk)
    lora = [
        tuned(model, seed=i, r=1 + i, target_modules=["q_proj", "up_proj"][i % 2 :])
        for i in range(10)
    ]
    adapters = [*(llm.Adapter(decoder, each) for each in lora), *[None] * 5]
    starts = prompts(70, 70)
    requests = [
        dataclasses.replace(random_request(draw, starts, adapters), **changes) for _ in range(60)
    ]
    memory = budget and pages(decoder, budget)
    engine = llm.Engine(decoder, memory=memory, chunk=chunk, max_batch=max_batch)

    waiting, results, cancelled = requests[::-1], {}, set()
    while waiting or engine.busy:
        for _ in range(min(len(waiting), draw.choice([0, 0, 0, 1, 1, 7]))):
            number = engine.add(request := waiting.pop())
            results[number] = [llm.Result(number, i, request.prompt) for i in range(request.n)]
        if results and draw.random() < 0.1 and engine.cancel(number := draw.choice(list(results))):
            cancelled.add(number)
        if draw.random() < 0.01:
            engine.release_memory()
        for output in engine.step():
            assert output.request not in cancelled
            results[output.request][output.sample].extend(output)
        assert engine.stats.cache_bytes <= (memory or math.inf)
        assert engine.stats.running <= max_batch

    stats = engine.stats
    assert (stats.used_pages, stats.running, stats.waiting) == (0, 0, 0)
    assert cancelled
    assert stats.reused_tokens > 0
    assert stats.preemptions > 0 or budget is None
    for number, request in enumerate(requests):
        yield request, results[number], number in cancelled


@each_schedule
def test_each_request_gets_the_tokens_that_it_gets_alone(budget, chunk, max_batch, model, decoder):
    for request, results, is_cancelled in run_mixed(budget, chunk, max_batch, model, decoder):
        for ours, alone in zip(results, llm.Engine(decoder).run([request]), strict=True):
            if is_cancelled:
                assert ours.tokens == alone.tokens[: len(ours.tokens)]
                continue
            assert (ours.tokens, ours.finish) == (alone.tokens, alone.finish)
            assert ours.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
            assert ours.prompt_logprobs == pytest.approx(alone.prompt_logprobs, abs=1e-4)


@each_schedule
@pytest.mark.parametrize("model", ["qwen35"], indirect=True)
def test_each_token_comes_from_its_own_recurrent_state(budget, chunk, max_batch, model, decoder):
    """Every token is scored again in one pass, since a recomputed state rounds differently, and
    that can swap two tokens that tie in a draw.
    """
    for request, results, _ in run_mixed(budget, chunk, max_batch, model, decoder, logprobs=0):
        for ours in (result for result in results if result.tokens):
            whole = [*request.prompt, *ours.tokens]
            scoring = llm.Request(whole, 0, prompt_logprobs=True, adapter=request.adapter)
            (alone,) = llm.Engine(decoder).run([scoring])
            scores = [*ours.prompt_logprobs, *ours.logprobs]
            assert ours.finish != "error"
            assert len(ours.logprobs) == len(ours.tokens)
            assert scores == pytest.approx(alone.prompt_logprobs[-len(scores) :], abs=1e-4)


def test_no_page_leaks_over_100_000_requests(device):
    decoder = llm.Decoder(ROOT / "py_tests/stored/1/model.gguf", device, torch.float32)
    engine, draw, ended = (
        llm.Engine(decoder, memory=pages(decoder, 500)),
        random.Random(0),
        Counter(),
    )
    starts = [[draw.randrange(16) for _ in range(40)] for _ in range(400)]
    for number in range(100_000):
        prompt = draw.choice(starts)[: draw.randint(1, 40)]
        count, stop = (60, ()) if number % 20_000 < 500 else (draw.randint(1, 6), 0)
        engine.add(llm.Request(prompt, count, seed=number, stop=stop))
        if number % 9 == 0:
            ended["cancelled"] += engine.cancel(number - draw.randrange(200))
        while number % 500 == 499 and engine.stats.waiting > 100:
            ended.update(output.finish for output in engine.step())
    while engine.busy:
        ended.update(output.finish for output in engine.step())
    assert ended["stop"] + ended["length"] + ended["cancelled"] == 100_000
    assert (engine.stats.pages, engine.stats.used_pages) == (500, 0)
    assert engine.stats.preemptions > 0
    # Every page can be had again.
    assert engine.run([llm.Request([1] * (500 * 16), 1)])[0].finish == "length"


def tokens_computed(engine, *requests):
    before = engine.stats.computed_tokens
    results = engine.run(requests)
    return engine.stats.computed_tokens - before, results


def test_a_shared_prefix_is_read_once_and_belongs_to_its_adapter(model, decoder):
    engine, (system, first, second) = llm.Engine(decoder, chunk=100), prompts(320, 5, 6)
    requests = [llm.Request(system + each, 1) for each in (first, second)]
    assert tokens_computed(engine, *requests)[0] == 320 + 5 + 6

    count, samples = tokens_computed(engine, llm.Request(prompts(163)[0], 1, 5.0, n=8))
    assert count == 160 + 8 * 3
    assert len({sample.tokens[0] for sample in samples}) > 4

    (turn,) = engine.run([llm.Request(system, 50)])
    assert tokens_computed(engine, llm.Request(system + turn.tokens + first, 1))[0] == 2 + 5

    adapted = dataclasses.replace(requests[0], adapter=llm.Adapter(decoder, tuned(model)))
    assert [tokens_computed(engine, adapted)[0] for _ in range(2)] == [325, 5]


def test_a_prompt_is_read_in_chunks_beside_a_running_reply(decoder):
    engine, (short, long) = llm.Engine(decoder, chunk=50), prompts(3, 500)
    running = engine.add(llm.Request(short, 100))
    engine.step()
    engine.add(llm.Request(long, 1))
    steps = [[output.request for output in engine.step()] for _ in range(12)]
    assert all(running in step for step in steps)
    assert [len(step) for step in steps].index(2) in (9, 10)


def test_the_cache_is_small_for_a_small_job_and_grows_for_a_large_one(decoder):
    engine, (prompt,) = llm.Engine(decoder), prompts(5)
    assert engine.stats.pages == 0
    number = engine.add(request := llm.Request(prompt, 10**9, seed=0))
    tokens = [output.token for _ in range(20) for output in engine.step()]
    assert engine.stats.pages == 64
    for each in prompts(*[900] * 4):
        engine.add(llm.Request(each, 9))
    tokens += [o.token for _ in range(20) for o in engine.step() if o.request == number]
    assert 4 * 57 < engine.stats.pages < 8 * 57
    assert [tokens] == llm.generate(decoder, [dataclasses.replace(request, max_tokens=40)])


def test_a_request_that_cannot_fit_the_budget(decoder):
    engine = llm.Engine(decoder, memory=pages(decoder, 3))
    with pytest.raises(ValueError, match=r"the prompt needs [\d,]+ bytes of cache, but memory is"):
        engine.add(llm.Request([1] * 49))
    long, short = engine.run([llm.Request([1] * 40, 30), llm.Request([2], 5)])
    assert (len(long.tokens), long.finish, short.finish) == (9, "error", "length")
    assert long.error == "the request has reached 49 tokens, and the cache has memory for 48"
    with pytest.raises(ValueError, match="memory must be at least"):
        llm.Engine(decoder, memory=100)


def test_penalties_and_biases_follow_their_definitions(model, decoder):
    prompt, bias = [7, 8, 9, 7] * 3, {5: 3.0, 7: 1.5, 11: -math.inf}
    settings = [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5, "frequency_penalty": 0.3},
        {"presence_penalty": -0.8, "logit_bias": bias},
        {"logit_bias": bias, "frequency_penalty": 0.6, "presence_penalty": 0.2},
        {},
    ]
    requests = [llm.Request(prompt, 30, temperature=0, **each) for each in settings]
    replies = llm.generate(decoder, requests)
    assert len(set(map(tuple, replies))) == len(replies)
    for request, reply in zip(requests, replies, strict=True):
        for step, logits in enumerate(model(torch.tensor([prompt + reply])).logits[0, 11:-1]):
            seen, penalty = list({*prompt, *reply[:step]}), request.repetition_penalty
            logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
            for token, count in Counter(reply[:step]).items():
                logits[token] -= request.presence_penalty + request.frequency_penalty * count
            for token, shift in (request.logit_bias or {}).items():
                logits[token] += shift
            assert logits.argmax() == reply[step]


def test_logprobs_are_the_models_own(model, decoder):
    (prompt,), engine = prompts(600), llm.Engine(decoder, chunk=500)
    settings = {"temperature": 2.0, "top_k": 9, "repetition_penalty": 1.5, "prompt_logprobs": True}
    engine.run([llm.Request(prompt, 1)])  # A known prefix must be scored too.
    plain, *results = engine.run(
        [
            llm.Request([1], 5),
            *(llm.Request(prompt, 6, logprobs=k, n=2, **settings) for k in (0, 3)),
        ]
    )
    assert (plain.logprobs, plain.prompt_logprobs) == ([], [])
    for result in results:
        tokens = torch.tensor(prompt + result.tokens)
        exact = model(tokens[None, :-1]).logits[0].log_softmax(1)
        chosen = exact.gather(1, tokens[1:, None])[:, 0].tolist()
        assert result.prompt_logprobs + result.logprobs == pytest.approx(chosen, abs=2e-4)
        for ours, row in zip(result.top_logprobs, exact[599:], strict=True):
            values, likeliest = row.topk(3 if result.request == 2 else 0)
            assert list(ours) == likeliest.tolist()
            assert list(ours.values()) == pytest.approx(values.tolist(), abs=2e-4)


def test_masks(decoder):
    def counting(reply):
        return torch.arange(300) == (reply[-1] + 1 if reply else 290)

    def failing(reply):
        return None if len(reply) < 2 else 1 / 0

    bits = torch.tensor([[0, 1 << 3, *[0] * 6, -(2**31), 0]], dtype=torch.int32)
    masks = (counting, bits, failing, None)
    counted, fixed, failed, free = llm.Engine(decoder).run(
        llm.Request([1], 20, 9.0, mask=mask) for mask in masks
    )
    assert counted.tokens == list(range(290, 300))
    assert "the mask and logit_bias allow no token" in counted.error
    assert set(fixed.tokens) == {35, 287}
    assert (len(failed.tokens), failed.finish) == (2, "error")
    assert "the mask failed: ZeroDivisionError" in failed.error
    assert (len(free.tokens), free.finish) == (20, "length")


def test_an_interrupted_step_loses_no_output(decoder):
    """The interrupt strikes at each line of `step` in turn."""
    request = llm.Request([1, 2], 4, seed=0, n=2, mask=lambda reply: torch.arange(300) > len(reply))
    expected = [result.tokens for result in llm.Engine(decoder).run([request])]

    def strike(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.endswith("engine.py"):
            return None
        lines -= event == "line"
        if lines == 0 and event == "line":
            raise KeyboardInterrupt
        return strike

    for target in range(1, 1000):
        engine, replies, lines = llm.Engine(decoder), [[], []], target
        engine.add(request)
        while engine.busy:
            try:
                sys.settrace(strike)
                outputs = engine.step()
            except KeyboardInterrupt:
                continue
            finally:
                sys.settrace(None)
            for output in outputs:
                replies[output.sample].append(output.token)
        assert replies == expected, target
        if lines > 0:
            break


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_graphs_are_captured_once_for_each_class_and_kept(decoder):
    engine, counts = llm.Engine(decoder), []
    for batch in (1, 1, 17, 23, 1):
        engine.run([llm.Request(prompt, 6) for prompt in prompts(*[3] * batch)])
        counts.append(engine.stats.graphs)
    assert counts == [1, 1, 2, 2, 2]


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_a_step_that_runs_out_of_memory_loses_no_request(decoder):
    requests = [llm.Request(prompt, 9, seed=0) for prompt in prompts(5, 1500)]
    engine, replies = llm.Engine(decoder), [[], []]
    engine.add(requests[0])
    outputs = engine.step()
    engine.add(requests[1])
    with no_memory_left(), pytest.raises(torch.OutOfMemoryError):
        engine.step()
    while engine.busy:
        outputs += engine.step()
    for output in outputs:
        replies[output.request].append(output.token)
    assert replies == llm.generate(decoder, requests)
