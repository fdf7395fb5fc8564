"""`llm.generate` and `llm.stream`: their results, and the company that they keep in a process."""

import dataclasses
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufFile
from py_tests.support.tiny_models import (
    all_logits,
    prompts,
    rewritten,
    tiny_model,
    with_tokenizer,
)
from tools.convert import Type

pytestmark = pytest.mark.whole_program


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
    ("fields", "message"),
    [
        ({"prompt": []}, "the prompt has 0 tokens, but must have from 1 to 99"),
        ({"prompt": [1] * 100}, "the prompt has 100 tokens"),
        ({"prompt": [300]}, "the prompt has the token 300, outside the model's vocabulary of 300"),
        ({"prompt": [2**80]}, "the prompt has the token .* outside"),
        ({"prompt": [1.5]}, "prompt must be tokens, a text or a list of messages"),
        ({"prompt": [[1, 2]]}, "prompt must be tokens"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"max_tokens": 2.5}, "max_tokens must be a whole number, but is 2.5"),
        ({"top_p": float("nan")}, "top_p must be a number"),
        ({"temperature": "hot"}, "temperature must be a number, but is 'hot'"),
        ({"seed": "1"}, "seed must be a whole number"),
        ({"stop": [1.5]}, "stop must be tokens and strings"),
        ({"stop": ["."]}, "a string in stop needs a vocabulary"),
        ({"stop": "\ud83d"}, "a string in stop has half of a surrogate pair"),
        ({"stop": ""}, "a string in stop must be UTF-8 of 1 to"),
        ({"repetition_penalty": 0}, "repetition_penalty must be positive"),
        ({"presence_penalty": float("inf")}, "presence_penalty must be at most"),
        ({"logit_bias": {300: 1}}, "logit_bias has the token 300"),
        ({"logit_bias": {1: float("inf")}}, "logit_bias must have finite numbers or -inf"),
        ({"logit_bias": [1]}, "logit_bias must be a dict"),
        ({"n": 0}, "n must be from 1 to 4,096"),
        ({"logprobs": 301}, "logprobs must be from 0 to 300"),
        ({"mask": torch.ones(299, dtype=torch.bool)}, r"mask must be bool \[300\] or int32 \[10\]"),
        ({"adapter": "folder"}, "adapter must be an llm.Adapter"),
        ({"template_options": {"tools": []}}, "template_options need a prompt that is a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("device", ["cpu"])
def test_a_bad_request_is_refused_at_once_by_its_field(fields, message, decoder):
    with pytest.raises((ValueError, TypeError), match=f"^request 1: {message}"):
        llm.stream(decoder, [llm.Request([1]), llm.Request(**{"prompt": [1]} | fields)])
    assert len(llm.generate(decoder, [llm.Request([1], 2)])[0]) == 2


def test_requests_as_people_write_them(decoder):
    (prompt,) = prompts(6)
    (free,) = llm.generate(decoder, [llm.Request(prompt, 9, seed=1)])
    cut = free[: free.index(free[4]) + 1]
    requests = (
        llm.Request(tokens, np.int32(9), np.float32(1), seed=np.int64(1), stop=stop)
        for tokens, stop in (
            (np.array(prompt), free[4]),
            (torch.tensor(prompt), torch.tensor([free[4]])),
            (tuple(prompt), np.int64(free[4])),
        )
    )
    assert llm.generate(decoder, requests) == [cut] * 3

    steps = llm.stream(decoder, [llm.Request(prompt, 9, seed=1)])
    prompt.clear()
    assert [step[0] for step in steps] == free


@pytest.mark.parametrize("fault", ["a NaN block", "a float16 overflow"])
def test_logits_that_are_not_finite_at_the_fourth_token_end_that_request_alone(fault, path, device):
    tiny_model("qwen2", path)
    requests = [llm.Request(prompt, 8, temperature=0) for prompt in prompts(3, 4)]
    spoiled, spared = llm.generate(llm.Decoder(path, device, torch.float16), requests)
    assert spoiled[2] not in [*spoiled[:2], *spared, *requests[0].prompt, *requests[1].prompt]
    table = GgufFile(path).dense("token_embd.weight")
    table[spoiled[2], :32] = torch.nan if fault == "a NaN block" else 1e5
    decoder = llm.Decoder(
        rewritten(path, tensors={"token_embd.weight": table}), device, torch.float16
    )
    with pytest.raises(llm.GenerationError, match=r"request 0: .*not finite in float16") as caught:
        llm.generate(decoder, requests)
    assert caught.value.tokens == [spoiled[:3], spared]


def test_changed_weights_are_used(decoder):
    requests = [llm.Request(prompts(40)[0], 9, seed=1)]
    engine, before = llm.Engine(decoder), llm.generate(decoder, requests)
    assert engine.run(requests)[0].tokens == before[0]
    norm = decoder.get_buffer("layers.0.attn_norm").neg_()
    after = llm.generate(decoder, requests)
    assert engine.run(requests)[0].tokens == after[0] != before[0]
    norm.data = -norm
    assert llm.generate(decoder, requests) == before


@pytest.fixture
def jobs(decoder):
    """Lists of requests, of sizes that take different graphs, with their results."""
    lists = [
        [llm.Request(prompt, 20, seed=size) for prompt in prompts(*range(1, size))]
        for size in (2, 4, 7, 12)
    ]
    return [
        (requests, [result.tokens for result in llm.Engine(decoder).run(requests)])
        for requests in lists
    ]


def test_four_threads_on_one_decoder(decoder, jobs):
    def repeat(job):
        return [llm.generate(decoder, job[0]) for _ in range(4)] == [job[1]] * 4

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, jobs))


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_beside_another_threads_cuda_work(decoder, jobs):
    has_ended = threading.Event()

    def work():
        rounds = 0
        while not has_ended.is_set():
            x = torch.randn(300 + rounds % 50 * 40, 300, device="cuda")
            assert (x.T @ x).trace().item() > 0
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        try:
            for requests, expected in jobs * 3:
                engine = llm.Engine(decoder)
                assert [result.tokens for result in engine.run(requests)] == expected
                assert engine.stats.graphs > 0
        finally:
            has_ended.set()
    assert other.result() > 0


def test_an_interrupt_at_any_moment(decoder, jobs):
    """Each round has a new engine, so on a GPU some of them strike during a capture."""
    requests, expected = jobs[1]
    streams = torch.get_device_module(decoder.device)
    before = streams.current_stream()
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for round in range(1, 25):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, round * 2e-4)
                llm.generate(decoder, requests, chunk=100 + round)
                signal.setitimer(signal.ITIMER_REAL, 0)
            assert streams.current_stream() == before
            assert llm.generate(decoder, requests, chunk=100 + round) == expected
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_another_stream_between_steps(decoder, jobs):
    (requests, expected), streams = jobs[2], [torch.cuda.Stream() for _ in range(3)]
    results, steps = [[] for _ in requests], llm.stream(decoder, requests)
    for index in range(20):
        with torch.cuda.stream(streams[index % 3]):
            torch.cuda._sleep(10**6 * (index % 2))
            for place, token in next(steps).items():
                results[place].append(token)
    assert results == expected


def test_autocast_and_a_default_device_change_nothing(decoder, jobs):
    with torch.autocast(decoder.device.type), torch.device(decoder.device):
        assert llm.generate(decoder, jobs[1][0], chunk=99) == jobs[1][1]


@pytest.mark.cuda
def test_forty_calls_on_a_bf16_file_take_no_more_memory_and_leave_the_cache_alone(path):
    tiny_model("llama", path, lambda _: Type.BF16)
    decoder = llm.Decoder(path, "cuda")

    def memory_after(calls):
        for call in range(calls):  # Another chunk makes a new engine.
            llm.generate(decoder, [llm.Request(prompts(40)[0], 9)], chunk=50 + call // 2 % 2)
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    early = memory_after(4)
    assert early[1] - early[0] > 2**27
    assert memory_after(40) == early
