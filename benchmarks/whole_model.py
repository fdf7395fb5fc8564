"""A model under measurement: its requests, the check of its tokens, and the time of a step."""

import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import llama_cpp_peer
from benchmarks.llama_cpp_peer import Sizes
from benchmarks.report import Row
from opkiln import hf, llm

ROUNDS = 3
METHOD = f"median of {ROUNDS} runs of wall-clock time after one more, from token ids to token ids"
CONTEXT, STEPS, TOP_K = 512, 128, 50
# Past this many tokens, a reference in float32 would take longer than the benchmark.
_MOST_FOR_FLOAT32 = 4096


class Subject:
    def __init__(self, path: Path, device: str) -> None:
        self.path, self.decoder = path, llm.Decoder(path, device)

    def requests(self, batch: int, length: int, count: int, **more: Any) -> list[llm.Request]:
        prompts = torch.randint(self.decoder.shape.vocabulary, (batch, length)).tolist()
        return [llm.Request(each, count, 0.8, TOP_K, 0.95, stop=(), **more) for each in prompts]

    def reference(self, dtype: torch.dtype = torch.float32) -> Any:
        return hf.from_gguf(self.decoder, dtype=dtype)

    @torch.no_grad()
    def check(self, requests: list[Any], replies: list[list[int]], reference: Any = None) -> None:
        """The first and last requests' tokens must be in transformers' top k, within rounding."""
        if [len(reply) for reply in replies] != [request.max_tokens for request in requests]:
            raise AssertionError("a reply has the wrong length")
        is_long = len(requests[0].prompt) > _MOST_FOR_FLOAT32
        reference = reference or self.reference(self.decoder.dtype if is_long else torch.float32)
        for place in {0, len(requests) - 1}:
            count = len(replies[place])
            tokens = torch.tensor(
                [[*requests[place].prompt, *replies[place]]], device=reference.device
            )
            logits = (
                reference(tokens[:, :-1], logits_to_keep=count, use_cache=False).logits[0].float()
            )
            lowest = logits.topk(TOP_K).values[:, -1] - logits.std(1) / 4
            if not (logits.gather(1, tokens[0, -count:, None])[:, 0] >= lowest).all():
                raise AssertionError(
                    f"request {place} of {len(requests)} has tokens that are wrong"
                )

    def microseconds(
        self, engine: llm.Engine, batch: int, length: int, steps: int, **more: Any
    ) -> float:
        """Of a step in which the whole batch decodes, or with no steps to the first token."""
        rounds = []
        for _ in range(1 + ROUNDS):
            # Prompts are read in turn, so the first requests need more tokens to stay to the end.
            extra = batch * length // 2048 if steps and batch > 1 else 0
            requests = self.requests(batch, length, 1 + steps + extra, **more)
            start, times = time.perf_counter(), []
            for request in requests:
                engine.add(request)
            while engine.busy:
                if len(engine.step()) == batch:
                    times.append(time.perf_counter())
            rounds.append((times[-1] - times[0]) / (len(times) - 1) if steps else times[0] - start)
        return round(statistics.median(rounds[1:]) * 1e6, 1)

    def _measure(self, sizes: Sizes) -> tuple[float, int]:
        """Microseconds, and on a GPU the bytes beyond the file and the cache."""
        requests = self.requests(sizes.batch, sizes.length, 1 + sizes.steps)
        self.check(requests, [result.tokens for result in llm.Engine(self.decoder).run(requests)])
        if self.decoder.device.type != "cuda":
            return self.microseconds(llm.Engine(self.decoder), *sizes), 0
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        engine = llm.Engine(self.decoder)
        microseconds = self.microseconds(engine, *sizes)
        needed = self.path.stat().st_size + engine.stats.cache_bytes
        beyond = torch.cuda.max_memory_reserved() - needed
        engine.release_memory()
        torch.cuda.empty_cache()
        return microseconds, beyond

    def rows(self, table: str, cases: Sequence[Sizes], stated: Sequence[int] = ()) -> Iterator[Row]:
        """`stated` has llama.cpp's rates."""
        for index, peer in enumerate(llama_cpp_peer.model(self.path, cases)):
            batch, length, steps = cases[index]
            microseconds, beyond = self._measure(cases[index])
            label, tokens = (
                (f"decode, batch {batch}", batch) if steps else (f"prompt of {length:,}", length)
            )
            quoted = {"llama.cpp": tokens * 1e6 / stated[index]} if stated else {}
            yield Row(table, label, beyond, 0, {"opkiln": microseconds} | peer, quoted, tokens)
