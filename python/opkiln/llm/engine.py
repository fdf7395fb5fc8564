"""The C++ engine, with a tokenizer and chat template before it."""

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor
from tqdm import tqdm

from opkiln._hub import local_path
from opkiln._native import native, reading
from opkiln.llm.chat import encode_chat, encode_prompt
from opkiln.llm.decoder import Decoder
from opkiln.llm.request import Output, Request, Result, settings_of, stops_of, tokens_of
from opkiln.llm.tokenizer import load_tokenizer, stop_tokens

# `as_completed` keeps this many batches of requests in the engine, and takes the rest as they end.
_BATCHES_AHEAD = 2
# In the order of llm::DraftSource.
_DRAFT_SOURCES = ("auto", None, "ngram")


def progress_bar(total: int | None, is_shown: bool) -> Any:
    """Of requests. It appears only on a terminal, and only once the job has proved long."""
    disable = None if is_shown else True
    return tqdm(total=total, unit="request", leave=False, delay=3, disable=disable)


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    used_pages: int
    cache_bytes: int
    graphs: int
    computed_tokens: int
    reused_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass
class _Live:
    """A request that has not ended."""

    prompt: list[int]
    open: set[int]
    """The samples that have not."""
    mask: Callable[[list[int]], Tensor | None] | None
    # These are kept by sample, and only where Python has a use for them.
    replies: dict[int, dict[int, int]] = field(default_factory=dict)  # each step's token
    texts: dict[int, Any] = field(default_factory=dict)


def _draft_source(model: Any, draft: Any) -> tuple[int, Any]:
    if draft in _DRAFT_SOURCES:
        return _DRAFT_SOURCES.index(draft), None
    if isinstance(draft, Decoder):
        return 0, draft._model()
    if not isinstance(draft, str | os.PathLike):
        raise TypeError(
            f'draft must be "auto", "ngram", None, an llm.Decoder or a file, but is {draft!r}'
        )
    with reading():
        return 0, model.load_draft(os.fsencode(local_path(draft)))


class Engine:
    """Serves many requests on one model, by continuous batching.

    `memory` is the cache's budget in bytes, `chunk` the most tokens of prompts in a step, and
    `max_batch` the most samples that run at once. `tokenizer` replaces the file's own. With
    `cache_dtype=torch.float8_e4m3fn`, keys and values are kept in 8 bits.

    `draft` is for speculative decoding: "auto" for any MTP head in the file, None, "ngram", a
    smaller decoder, or the file of a smaller model or of a head. `draft_tokens` fixes how many a
    step drafts; by default it is as many as pay.
    """

    def __init__(
        self,
        decoder: Decoder,
        *,
        tokenizer: Any = None,
        memory: int | None = None,
        chunk: int = 2048,
        max_batch: int = 512,
        cache_dtype: torch.dtype | None = None,
        draft: str | os.PathLike[str] | Decoder | None = "auto",
        draft_tokens: int | None = None,
    ) -> None:
        if not isinstance(decoder, Decoder):
            raise TypeError(f"an Engine takes an llm.Decoder, but got {type(decoder).__name__}")
        self._shape, self._tokenizer, self._max_batch = decoder.shape, tokenizer, max_batch
        self._ends = None
        if tokenizer is not None and "end_token_ids" not in tokenizer.init_kwargs:  # not a file's
            self._ends = sorted(self._shape.end_tokens | stop_tokens(tokenizer))
        budget = None if memory is None else int(memory)
        like = None if cache_dtype is None else torch.empty(0, dtype=cache_dtype)
        model = decoder._model()
        source = _draft_source(model, draft)
        self._native = native("Engine").of(
            model, budget, chunk, max_batch, like, *source, draft_tokens
        )
        self._live: dict[int, _Live] = {}
        self._stale_masks: set[tuple[int, int]] = set()
        self._steps = 0
        self._undelivered: list[Output] = []
        self._lock = threading.RLock()

    @property
    def tokenizer(self) -> Any:
        """It is built from the model's file when it is first needed."""
        if self._tokenizer is None:
            self._tokenizer = load_tokenizer(self._shape.path)
        return self._tokenizer

    @property
    def busy(self) -> bool:
        """Whether any request has not ended."""
        return bool(self._live or self._undelivered)

    @property
    def stats(self) -> Stats:
        return Stats(*self._native.stats())

    def encode(self, request: Request) -> list[int]:
        """The tokens of the request's prompt."""
        prompt: Any = request.prompt
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return encode_chat(self.tokenizer, prompt, **request.template_options or {})
        if request.template_options:
            raise ValueError("template_options need a prompt that is a list of messages")
        return (
            encode_prompt(self.tokenizer, prompt) if isinstance(prompt, str) else tokens_of(prompt)
        )

    def add(self, request: Request) -> int:
        """Returns the request's number. A bad one raises an error that names the field."""
        if not isinstance(request, Request):
            raise TypeError(f"a request must be an llm.Request, but is {type(request).__name__}")
        settings = settings_of(request)
        prompt, (ends, strings) = self.encode(request), stops_of(request.stop)
        function = request.mask if callable(request.mask) else None
        mask = function([]) if function else request.mask
        adapter = request.adapter and request.adapter._native
        with self._lock:
            ends = self._ends if ends is None else ends
            number = self._native.add(prompt, *settings, ends, strings, mask, adapter)
            self._live[number] = _Live(prompt, set(range(request.n)), function)
        return number

    def _add_at(self, place: int, request: Request) -> int:
        try:
            return self.add(request)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"request {place}: {error}") from error

    def cancel(self, request: int) -> bool:
        """Ends a request with no further output. Returns whether it had not ended."""
        with self._lock:
            was_live = self._live.pop(request, None) is not None
            self._undelivered = [each for each in self._undelivered if each.request != request]
            self._native.cancel(request)
        return was_live

    def set_mask(self, request: int, mask: Tensor | None, sample: int = 0) -> None:
        """For the sample's next tokens. None allows all."""
        self._native.set_mask(request, sample, mask)

    def step(self) -> list[Output]:
        """At most one token for each sample. There are none while only prompts are read."""
        outputs: list[Output] = []
        try:
            with self._lock:
                outputs, self._undelivered = self._undelivered, []
                outputs = outputs or self._renew_masks()
                if not outputs:
                    self._live, self._steps, outputs = self._advance()
            return outputs
        except BaseException:
            self._undelivered = outputs
            raise

    def _advance(self) -> tuple[dict[int, _Live], int, list[Output]]:
        """The next state and the outputs. If it is interrupted, another call gives the same."""
        outputs = [Output(*fields) for fields in self._native.step(self._steps)]
        for output in outputs:
            if output.request not in self._live:  # An interrupt cut `add` or `cancel` short.
                self._native.cancel(output.request)
            elif output.finish or self._live[output.request].mask:
                self._follow(output)
        outputs = [output for output in outputs if output.request in self._live]
        if not self._shape.has_text and self._tokenizer is not None:
            outputs = [self._with_text(output) for output in outputs]
        live = self._live
        if ended := {o.request for o in outputs if o.finish and not live[o.request].open}:
            live = live.copy()
            for number in ended:
                del live[number]
        return live, self._steps + 1, outputs

    def _follow(self, output: Output) -> None:
        live = self._live[output.request]
        if output.finish:
            live.open.discard(output.sample)
        elif output.token is not None:
            live.replies.setdefault(output.sample, {})[self._steps] = output.token
            self._stale_masks.add((output.request, output.sample))

    def _with_text(self, output: Output) -> Output:
        """For a file that has no vocabulary of its own."""
        if output.token is None:
            return output
        texts = self._live[output.request].texts
        stream = texts.setdefault(output.sample, DecodeStream(skip_special_tokens=True))
        return output._replace(
            text=stream.step(self.tokenizer.backend_tokenizer, output.token) or ""
        )

    def _renew_masks(self) -> list[Output]:
        """A function that fails ends its own request, and spares the others."""
        failures = []
        for request, sample in sorted(self._stale_masks):
            if (live := self._live.get(request)) and live.mask:
                try:
                    self.set_mask(request, live.mask(list(live.replies[sample].values())), sample)
                except Exception as error:
                    cause = f"the mask failed: {type(error).__name__}: {error}"
                    failures += [Output(request, i, None, "", "error", cause) for i in live.open]
                    self.cancel(request)
            self._stale_masks.remove((request, sample))
        return failures

    def as_completed(
        self, requests: Iterable[Request], shows_progress: bool = True
    ) -> Generator[list[Result], None, None]:
        """Yields each request's samples when the last has ended. It must be the engine's only user.

        Requests are taken from `requests` as there is room. A long job shows a bar on a terminal.
        """
        return self._completed(requests, shows_progress, _BATCHES_AHEAD * self._max_batch)

    def _completed(
        self, requests: Iterable[Request], shows_progress: bool, ahead: float
    ) -> Generator[list[Result], None, None]:
        if self.busy:
            raise ValueError("the engine has other requests, whose outputs would be lost")
        total = len(requests) if isinstance(requests, Sequence) else None
        waiting, results = enumerate(requests), dict[int, list[Result]]()
        bar = progress_bar(total, shows_progress)
        try:
            while True:
                while len(results) < ahead and (one := next(waiting, None)):
                    number = self._add_at(*one)
                    live = self._live[number]
                    results[number] = [Result(one[0], i, live.prompt) for i in sorted(live.open)]
                if not results:
                    return
                outputs = self.step()
                for output in outputs:
                    results[output.request][output.sample].extend(output)
                for number in dict.fromkeys(each.request for each in outputs if each.finish):
                    if number not in self._live:
                        for result in (samples := results.pop(number)):
                            result.prompt_logprobs = samples[0].prompt_logprobs
                        bar.update()
                        yield samples
        finally:
            bar.close()
            self._cancel_all()

    def _cancel_all(self) -> None:
        self._undelivered = []
        for number in list(self._live):
            self.cancel(number)

    def run(self, requests: Iterable[Request], shows_progress: bool = True) -> list[Result]:
        """A result for each sample of each request, in order. All are checked before any runs."""
        groups = self._completed(list(requests), shows_progress, ahead=math.inf)
        groups_in_order = sorted(groups, key=lambda samples: samples[0].request)
        return [result for samples in groups_in_order for result in samples]

    def release_memory(self) -> None:
        """Gives the cache back to torch's allocator. Requests that run are read again."""
        self._native.release_memory()
