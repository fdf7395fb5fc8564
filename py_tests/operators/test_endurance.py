"""Many threads at once, running out of memory, and long runs."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln import llm
from py_tests.support.memory import no_memory_left
from py_tests.support.tiny_models import tiny_model
from py_tests.table import OPERATORS
from py_tests.table.row import Make, assert_same, tensors_of


def test_threads_on_their_own_streams_get_single_threaded_results(device):
    """Threads run one operator in different sizes at once, and so in different launch plans."""
    sizes = [(1, 4096), (9, 600), (40, 4099), (3, 40000)]

    def run(row, arguments):
        seeded = {"generator": torch.Generator(device).manual_seed(1)} if row.is_random else {}
        return row.run(arguments | seeded)

    def repeat(row, arguments):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else nullcontext():
            results = [run(row, arguments) for _ in range(20 if stream else 2)]
        torch.get_device_module(device).synchronize()
        return results

    with ThreadPoolExecutor(len(sizes)) as pool:
        for row in OPERATORS.values():
            samples = [row.sample(Make(device, row.dtypes[:3][-1]), *size) for size in sizes]
            expected = [run(row, arguments) for arguments in samples]
            torch.get_device_module(device).synchronize()
            for results, one in zip(
                list(pool.map(repeat, [row] * len(sizes), samples)), expected, strict=True
            ):
                assert_same([results[0], results[-1]], [one, one])


@pytest.mark.cuda
def test_out_of_memory_is_torchs_error_and_the_next_call_works():
    for row in OPERATORS.values():
        arguments = row.sample(Make("cuda", row.dtypes[0]), 40, 4099)
        expected = row.run(arguments)
        if row.written and len(expected) == len(row.written):
            continue  # It needs no memory.
        before = {name: tensor.clone() for name, tensor in tensors_of(arguments).items()}
        with no_memory_left(), pytest.raises(torch.OutOfMemoryError):
            row.op(**arguments)
        assert_same(tensors_of(arguments), before)
        assert_same(row.run(arguments), expected)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.cuda
@pytest.mark.alone
@pytest.mark.parametrize("is_graphed", [True, False], ids=["graph", "eager"])
def test_ten_thousand_decode_steps_do_not_grow_memory(is_graphed, tmp_path):
    steps = 10_000
    tiny_model("llama", tmp_path / "model.gguf", max_position_embeddings=steps + 200)
    decoder = llm.Decoder(tmp_path / "model.gguf", "cuda")

    def eager():
        table = torch.arange(steps // 16 + 13, device="cuda")[None]
        caches, tokens, starts = decoder.new_caches(table.numel()), table[:, :1], table[0, :1]
        while True:
            tokens, starts = (
                opkiln.sample(decoder(tokens, starts, table, caches))[0][None],
                starts + 1,
            )
            yield

    def graphed():
        """A first request has grown the cache, and captured a graph for each width of table."""
        engine, request = llm.Engine(decoder), llm.Request([1], steps + 101)
        engine.run([llm.Request([1] * (steps + 101), 1)])
        engine.run([request])
        engine.add(request)
        while True:
            yield engine.step()

    run = graphed() if is_graphed else eager()

    def memory_after(count):
        for _ in range(count):
            next(run)
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), resident_bytes()

    gc.collect()
    early, late = memory_after(100), memory_after(steps)
    assert late[0] <= early[0]
    assert late[1] <= early[1]
    assert late[2] - early[2] < 100 * steps  # A leaked tensor takes more on each step.
