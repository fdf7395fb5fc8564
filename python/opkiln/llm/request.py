"""What goes into the engine, and what comes out."""

import numbers
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

from opkiln.llm.adapter import Adapter

Finish = Literal["stop", "length", "error"]
Mask = Tensor | Callable[[list[int]], Tensor | None]
_INTEGERS = ("max_tokens", "top_k", "n", "prompt_logprobs")
_REALS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(frozen=True)
class Request:
    """A prompt and how to go on from it. The sampler's settings are those of `opkiln.sample`."""

    prompt: Sequence[int] | str | Sequence[Mapping[str, Any]]
    """Tokens, a text to go on from, or the messages of a chat."""
    max_tokens: int = 256
    """Generation also ends where the model's context does."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """Without one, it is drawn from torch's generator."""
    stop: Collection[int | str] | int | str | None = None
    """Tokens that end the request in place of the model's own, and strings that end it too."""
    _: KW_ONLY
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    n: int = 1
    logprobs: int | None = None
    """Asks for each token's log-probability, and for this many of the likeliest beside it."""
    prompt_logprobs: bool = False
    mask: Mask | None = None
    """The tokens that may be drawn, or a function that gives them for the reply so far."""
    adapter: Adapter | None = None
    template_options: Mapping[str, Any] | None = None
    """For a chat's template, such as `tools` or `enable_thinking`."""


class Output(NamedTuple):
    """One step of one sample."""

    request: int
    sample: int
    token: int | None
    text: str
    finish: Finish | None
    error: str | None = None
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None
    prompt_logprobs: list[float] | None = None
    reasoning: str = ""


@dataclass
class Result:
    """One whole sample. `request` is its request's place among those given."""

    request: int
    sample: int
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish: Finish | None = None
    error: str | None = None
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    reasoning: str = ""

    @property
    def message(self) -> dict[str, str]:
        """The reply as a chat's next message."""
        return {"role": "assistant", "content": self.text}

    def extend(self, output: Output) -> None:
        self.text += output.text
        self.reasoning += output.reasoning
        self.finish, self.error = output.finish, output.error
        if output.token is not None:
            self.tokens.append(output.token)
        if output.logprob is not None:
            self.logprobs.append(output.logprob)
            self.top_logprobs.append(output.top_logprobs or {})
        if output.prompt_logprobs:
            self.prompt_logprobs = output.prompt_logprobs


def _wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, but is {repr(value)[:60]}")


def _integer(name: str, value: Any, wanted: str = "a whole number") -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise _wrong_type(name, wanted, value) from None


def _clamped(value: int) -> int:
    return max(-(2**62), min(value, 2**62))


def _real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) and not (
        isinstance(value, Tensor) and value.numel() == 1
    ):
        raise _wrong_type(name, "a number", value)
    return float(value)


def tokens_of(prompt: Any) -> list[int]:
    """A copy of a prompt that is neither text nor messages."""
    try:
        tokens = list(map(operator.index, prompt.tolist() if hasattr(prompt, "tolist") else prompt))
    except TypeError:
        raise _wrong_type("prompt", "tokens, a text or a list of messages", prompt) from None
    return list(map(_clamped, tokens)) if max(map(abs, tokens), default=0) > 2**62 else tokens


def stops_of(stop: Any) -> tuple[list[int] | None, list[str]]:
    """The tokens, where None means the model's own, and the strings."""
    if stop is None:
        return None, []
    stop = stop.tolist() if hasattr(stop, "tolist") else stop
    items = (
        list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    )
    strings = [item for item in items if isinstance(item, str)]
    if any("\ud800" <= letter <= "\udfff" for text in strings for letter in text):
        raise ValueError("a string in stop has half of a surrogate pair, which is not text")
    tokens = [
        _clamped(_integer("stop", item, "tokens and strings"))
        for item in items
        if not isinstance(item, str)
    ]
    return (None if strings and not tokens else tokens), strings


def _check_kind(request: Request, name: str, kinds: Any, wanted: str) -> None:
    if (value := getattr(request, name)) is not None and not isinstance(value, kinds):
        raise _wrong_type(name, wanted, value)


def settings_of(request: Request) -> tuple[Any, ...]:
    """Its numbers, as the runtime takes them."""
    _check_kind(request, "logit_bias", Mapping, "a dict from tokens to numbers")
    _check_kind(request, "template_options", Mapping, "a dict")
    _check_kind(request, "adapter", Adapter, "an llm.Adapter")
    _check_kind(request, "mask", (Tensor, Callable), "a tensor or a function")
    seed, logprobs, bias = request.seed, request.logprobs, request.logit_bias or {}
    return (
        [_clamped(_integer(name, getattr(request, name))) for name in _INTEGERS],
        [_real(name, getattr(request, name)) for name in _REALS],
        None if seed is None else _integer("seed", seed) % 2**63,
        None if logprobs is None or logprobs is False else _clamped(_integer("logprobs", logprobs)),
        [_clamped(_integer("a key of logit_bias", token)) for token in bias],
        [_real("a value of logit_bias", value) for value in bias.values()],
    )
