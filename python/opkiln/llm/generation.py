"""Tokens for a list of requests, on an engine that stays with the decoder between calls."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager

from opkiln.llm.decoder import Decoder, idle_engines
from opkiln.llm.engine import Engine, progress_bar
from opkiln.llm.request import Request

# An idle engine keeps its graphs, and its cache up to this size. A larger one goes back to torch.
_KEPT_CACHE_BYTES = 2**30


class GenerationError(ValueError):
    """Some requests ended with an error. The others ran to their ends."""

    def __init__(self, errors: dict[int, str]) -> None:
        super().__init__(
            "; ".join(f"request {place}: {e}" for place, e in list(errors.items())[:3])
        )
        self.errors = errors
        self.tokens: list[list[int]] = []
        """From `generate`: what each request had drawn."""

    def __reduce__(self) -> tuple[object, ...]:
        return GenerationError, (self.errors,), vars(self)


def stream(
    decoder: Decoder, requests: Iterable[Request], chunk: int = 2048
) -> Iterator[dict[int, int]]:
    """Yields each step's new tokens, by the places of the requests that got one.

    Prompts are read `chunk` tokens at a time, which bounds the memory for activations.
    """
    steps = _steps(decoder, list(requests), chunk, shows_progress=False)
    next(steps)
    return steps


def generate(decoder: Decoder, requests: Iterable[Request], chunk: int = 2048) -> list[list[int]]:
    """The new tokens of each request."""
    requests = list(requests)
    results: list[list[int]] = [[] for _ in requests]
    try:
        with closing(_steps(decoder, requests, chunk, shows_progress=True)) as steps:
            for step in steps:
                for place, token in step.items():
                    results[place].append(token)
    except GenerationError as error:
        error.tokens = results
        raise
    return results


@contextmanager
def _engine_of(decoder: Decoder, chunk: int) -> Iterator[Engine]:
    """A thread takes the idle engine out while it uses it, so another makes its own."""
    use = (chunk, decoder.dtype, [weight.data_ptr() for weight in decoder._weights()])
    made_for, engine = idle_engines.pop(decoder, (None, None))
    if engine is None or made_for != use:
        engine = Engine(decoder, chunk=chunk)
    try:
        yield engine
    finally:
        engine._cancel_all()
        # With a prefix from an earlier call, the same call could give other last bits.
        engine._native.forget_prefixes()
        if engine.stats.cache_bytes > _KEPT_CACHE_BYTES:
            engine.release_memory()
        idle_engines[decoder] = use, engine


def _steps(
    decoder: Decoder, requests: list[Request], chunk: int, shows_progress: bool
) -> Generator[dict[int, int], None, None]:
    """Its first step is empty, and comes once the requests have been checked and copied."""
    errors = {}
    with _engine_of(decoder, chunk) as engine:
        places = {engine._add_at(place, request): place for place, request in enumerate(requests)}
        if any(request.n != 1 for request in requests):
            raise ValueError("n must be 1 here; llm.Engine gives several samples")
        yield {}
        with progress_bar(len(requests), shows_progress) as bar:
            while engine.busy:
                step = {}
                for output in engine.step():
                    if output.token is not None:
                        step[places[output.request]] = output.token
                    if output.error:
                        errors[places[output.request]] = output.error
                    if output.finish:
                        bar.update()
                if step:
                    yield step
    if errors:
        raise GenerationError(errors)
