"""Messages to tokens, through the model's chat template.

Only the template may write control tokens. So where a message has the name of one, a marker goes
into the name before the template runs, and comes out again after control tokens have been found.
"""

import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

# Digits pass unchanged through a template's filters, such as tojson, trim and upper.
_MARKER = str(10**29 + secrets.randbelow(10**29))
_TEMPLATE_SECONDS = 5


def encode_chat(
    tokenizer: Any, message: str | Sequence[Mapping[str, Any]], **options: Any
) -> list[int]:
    """The tokens of one turn by the user, or of a list of messages, ready for the model's reply.

    `options` go to the template, such as `tools`, `enable_thinking` or `add_generation_prompt`.
    In the messages and the options, the name of a control token stays text.
    """
    messages = [{"role": "user", "content": message}] if isinstance(message, str) else message
    _check_messages(messages)
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    mark = _marking(controls)
    template = _template(tokenizer, options.pop("chat_template", None), options.get("tools"))
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    messages, options = _map_text(mark, (messages, options))
    try:
        with _time_limit():
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, **options
            )
    except Exception as error:  # A template is a program, and can raise anything.
        cause = " ".join(str(error).replace(_MARKER, "").split()) or type(error).__name__
        raise ValueError(f"opkiln cannot apply the model's chat template: {cause}") from error
    if _MARKER not in text:
        return encode_prompt(tokenizer, text)
    tokens = _without_marker(tokenizer.backend_tokenizer).encode(text, add_special_tokens=False)
    return _with_start(tokenizer, tokens.ids)


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """A text to go on from, in which the name of a control token is that token."""
    tokens = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False)
    return _with_start(tokenizer, tokens)


def _with_start(tokenizer: Any, tokens: list[int]) -> list[int]:
    """A prompt has one start token if the model wants it, and never an end token added."""
    start = [tokenizer.bos_token_id]
    is_missing = tokenizer.encode("a")[:1] == start and tokens[:1] != start
    return start + tokens if is_missing else tokens


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise ValueError("opkiln.llm.encode_chat takes a text, or a list of at least one message")
    for place, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(
                f'opkiln.llm.encode_chat: message {place} must be a dict with a "role"'
            )
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f'opkiln.llm.encode_chat: message {place} has no "content"')


def _template(tokenizer: Any, given: str | None, tools: Any) -> str:
    if given is None and not tokenizer.chat_template:
        raise ValueError("opkiln cannot make a chat: the model has no chat template")
    template: str = tokenizer.get_chat_template(given, tools)
    if "messages" not in template:
        shown = template.removeprefix("{{ bos_token }}")[:40]
        raise ValueError(
            f"opkiln cannot apply the model's chat template: {shown!r} never reads the messages;"
            " it must be a Jinja template, not the name of one"
        )
    return template


def _marking(names: list[str]) -> Callable[[str], str]:
    """A function that puts the marker after the first letter of each name in a text."""
    if not names:
        return str
    # A text's end may be the start of a name, which the next text would complete.
    starts = {name[:length] for name in names for length in range(1, len(name))}
    whole, longest = set(names), max(map(len, names))
    lengths = {len(name) for name in names}
    first_letters = re.compile("|".join({re.escape(name[0]) for name in names}))

    def mark(text: str) -> str:
        end = len(text.rstrip())

        def replacement(match: re.Match[str]) -> str:
            at = match.start()
            is_name = any(text[at : at + length] in whole for length in lengths)
            may_be_name = end - at < longest and text[at:end] in starts
            return match[0] + _MARKER if is_name or may_be_name else match[0]

        return first_letters.sub(replacement, text)

    return mark


def _map_text(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_text(function, key): _map_text(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(function, item) for item in value]
    return value


def _without_marker(backend: Tokenizer) -> Tokenizer:
    """A tokenizer that shares the model, and drops markers once it has found the control tokens."""
    twin = Tokenizer(backend.model)
    steps = [normalizers.Replace(_MARKER, ""), backend.normalizer]
    twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    twin.pre_tokenizer = backend.pre_tokenizer
    twin.add_tokens(
        [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and not token.special,
            )
            for _, token in sorted(backend.get_added_tokens_decoder().items())
        ]
    )
    return twin


@contextmanager
def _time_limit() -> Iterator[None]:
    """Ends a template that loops. Unlike an alarm signal, a trace function works in any thread."""
    deadline = time.thread_time() + _TEMPLATE_SECONDS

    def trace(frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.thread_time() > deadline:
            raise TimeoutError(f"it was still running after {_TEMPLATE_SECONDS} s")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
