"""Generation for one batch of requests: chunked prefill, then one step for all at a time."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opkiln.llm.decoder import PAGE_SIZE, Batch, Decoder
from opkiln.sampling import sample_seeded, sample_tokens_seeded


@dataclass(frozen=True)
class Request:
    """A prompt and how to go on from it. The settings are those of `opkiln.sample`."""

    prompt: Sequence[int]
    max_tokens: int = 256
    """Generation also ends where the model's context does."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """Without one, it is drawn from torch's generator."""
    stop: Collection[int] | None = None
    """Tokens that end the request, by default the model's own. The one that does is its last."""


def stream(
    decoder: Decoder, requests: Sequence[Request], chunk: int = 2048
) -> Iterator[dict[int, int]]:
    """Yields each step's new tokens, by the place of each request that has not ended.

    Prompts are read `chunk` tokens at a time, which bounds the memory for activations.
    """
    if chunk < 1:
        raise ValueError(f"chunk must be at least 1, but is {chunk}")
    for place, request in enumerate(requests):
        _check(decoder, request, "the prompt" if len(requests) == 1 else f"prompt {place}")
    return _stream(decoder, requests, chunk)


def generate(decoder: Decoder, requests: Sequence[Request], chunk: int = 2048) -> list[list[int]]:
    """The new tokens of each request."""
    results: list[list[int]] = [[] for _ in requests]
    for step in stream(decoder, requests, chunk):
        for place, token in step.items():
            results[place].append(token)
    return results


def _check(decoder: Decoder, request: Request, name: str) -> None:
    context, vocabulary = decoder.shape.context, decoder.shape.vocabulary
    if not 0 < len(request.prompt) < context:
        raise ValueError(
            f"{name} has {len(request.prompt):,} tokens, but must have from 1 to {context - 1:,}"
            " to fit the model's context"
        )
    if not 0 <= min(request.prompt) <= max(request.prompt) < vocabulary:
        raise ValueError(f"{name} has a token outside the model's vocabulary of {vocabulary:,}")
    if request.max_tokens < 1:
        raise ValueError(f"max_tokens must be at least 1, but is {request.max_tokens}")
    for setting in ("temperature", "top_p", "min_p"):
        if math.isnan(getattr(request, setting)):
            raise ValueError(f"{setting} must be a number, but is nan")


@torch.inference_mode()
def _stream(decoder: Decoder, requests: Sequence[Request], chunk: int) -> Iterator[dict[int, int]]:
    if not requests:
        return
    run = _Run(decoder, requests)
    left = dict(enumerate(run.counts))
    stops = [decoder.shape.end_tokens if r.stop is None else r.stop for r in requests]
    for tokens in run.steps(chunk):
        yield {place: tokens[place] for place in left}
        left = {
            place: count - 1
            for place, count in left.items()
            if count > 1 and tokens[place] not in stops[place]
        }
        if not left:
            return


class _Run:
    """A batch's state, all on the device, so that a step needs nothing from the host."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request]) -> None:
        self.decoder, self.requests = decoder, requests
        self.lengths = torch.tensor([len(request.prompt) for request in requests])
        self.counts = [min(r.max_tokens, decoder.shape.context - len(r.prompt)) for r in requests]

        # Each request gets its pages at the start. One that ends early idles at its last position.
        ends = self.lengths + torch.tensor(self.counts) - 1
        pages = (ends + PAGE_SIZE - 1) // PAGE_SIZE
        self.first_pages = pages.cumsum(0) - pages
        self.caches = decoder.new_caches(int(pages.sum()))
        self.page_table = self._move(self.first_pages[:, None] + torch.arange(int(pages.max())))
        # The position, slot and sequence length of each row of `tokens`, which all advance as one.
        self.origins = torch.stack([0 * pages, self.first_pages * PAGE_SIZE, 0 * pages + 1])
        self.places = self._move(self.origins.clone())
        self.last_places = self._move(self.origins + ends - 1)
        self.tokens = self._move(torch.zeros_like(pages))

        drawn = torch.randint(2**63 - 1, (len(requests),)).tolist()
        seeds = [
            (d if r.seed is None else r.seed) % 2**63 for r, d in zip(requests, drawn, strict=True)
        ]
        self.seeds = self._move(torch.tensor(seeds))
        vocabulary = decoder.shape.vocabulary
        top_k = self._move(torch.tensor([min(max(r.top_k, 0), vocabulary) for r in requests]))
        temperature, top_p, min_p = (
            self._move(torch.tensor([getattr(r, name) for r in requests], dtype=torch.float32))
            for name in ("temperature", "top_p", "min_p")
        )
        self.settings = (temperature, top_k, top_p, min_p)
        suppressed = [token for token in decoder.shape.suppressed_tokens if token < vocabulary]
        self.suppressed = self._move(torch.tensor(suppressed)) if suppressed else None

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.decoder.head(states)
        if self.suppressed is not None:
            logits.index_fill_(1, self.suppressed, -math.inf)
        return logits

    def _move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.decoder.device)

    def steps(self, chunk: int) -> Iterator[list[int]]:
        count = max(self.counts)
        replay = self._capture() if self.tokens.is_cuda and count > 1 else None
        self._prefill(chunk)
        for _ in range(count - 1):
            if replay:
                yield replay()
            else:
                yield self.tokens.tolist()
                self._accept(self._draw())
        yield self.tokens.tolist()

    def _prefill(self, chunk: int) -> None:
        """Reads the prompts, laid end to end, and draws the first token of each."""
        tokens = torch.tensor([token for request in self.requests for token in request.prompt])
        ends = self.lengths.cumsum(0)
        owners = torch.repeat_interleave(self.lengths)
        positions = torch.arange(len(tokens)) - (ends - self.lengths)[owners]
        slots = self.first_pages[owners] * PAGE_SIZE + positions
        last_states = []
        for begin in range(0, len(tokens), chunk):
            part = slice(begin, begin + chunk)
            some = slice(int(owners[begin]), int(owners[part][-1]) + 1)
            bounds = torch.cat([torch.tensor([0]), (ends[some] - begin).clamp(max=chunk)])
            batch = Batch(
                self._move(positions[part]),
                self._move(slots[part]),
                self.page_table[some],
                self._move(positions[part][bounds[1:] - 1] + 1),
                self._move(bounds),
            )
            finished = self._move(ends[(ends > begin) & (ends <= part.stop)] - begin - 1)
            last_states.append(
                self.decoder.states(self._move(tokens[part]), batch, self.caches)[finished]
            )

        logits = self._logits(torch.cat(last_states))
        self.places.copy_(self.origins + self.lengths - 1)
        first, logprobs = sample_seeded(logits, self.seeds, self.places[0], *self.settings)
        if logprobs.isnan().any():
            raise ValueError(f"the model's logits are not finite in {self.decoder.dtype}")
        self._accept(first)

    def _draw(self) -> Tensor:
        positions, slots, lengths = self.places
        batch = Batch(positions[:, None], slots[:, None], self.page_table, lengths)
        logits = self._logits(self.decoder.states(self.tokens[:, None], batch, self.caches)[:, 0])
        return sample_tokens_seeded(logits, self.seeds, positions, *self.settings)

    def _accept(self, tokens: Tensor) -> None:
        self.tokens.copy_(tokens)
        torch.minimum(self.places + 1, self.last_places, out=self.places)

    def _capture(self) -> Callable[[], list[int]]:
        """A function that starts a step on the GPU, and returns the tokens of the one before."""
        self._draw()  # cuBLAS cannot start up in a capture. The prefill overwrites this step.
        graph, copied = torch.cuda.CUDAGraph(), torch.cuda.Event(external=True)
        on_host = torch.empty_like(self.tokens, device="cpu", pin_memory=True)
        with torch.cuda.device(self.decoder.device):
            main, side = torch.cuda.Stream(), torch.cuda.Stream()
            with torch.cuda.graph(graph, stream=main):
                # Between two replays, the copy would leave the GPU idle for 10 us.
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    on_host.copy_(self.tokens, non_blocking=True)
                    copied.record()
                tokens = self._draw()
                main.wait_stream(side)
                self._accept(tokens)

        def replay() -> list[int]:
            graph.replay()
            copied.synchronize()
            return on_host.tolist()

        return replay
