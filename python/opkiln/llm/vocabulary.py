"""A GGUF file's tokens, for building its tokenizer. The C++ runtime has the rules about them."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from opkiln._native import native, reading
from opkiln.gguf_file import GgufError, GgufFile

PREFIX = "tokenizer.ggml."


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


def end_tokens_by_name(ids: Mapping[str, int]) -> set[int]:
    """The tokens of a vocabulary whose names say that they end a reply."""
    names = list(ids)
    return {ids[names[place]] for place in native("Vocabulary").end_tokens_by_name(names)}


class Vocabulary:
    """The `tokenizer.ggml.*` keys. A file that has none gets an empty one."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        with reading():
            rules = native("Vocabulary").of(file._native)
        self._facts: dict[str, Any] = rules.facts()
        self.end_tokens: list[int] = self._facts["end_tokens"]
        self.types: list[int] = rules.types()
        """Each token's type, corrected where converters have got it wrong."""
        self.model: str | None = self.value("model", str)
        self.tokens = [
            token or f"[EMPTY_{index}]" for index, token in enumerate(self.array("tokens", str))
        ]
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def error(self, cause: str) -> GgufError:
        return GgufError(f"{self.file.path} {cause}")

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.file.metadata(PREFIX + key)
        if value is not None and not isinstance(value, kind):
            found = type(value).__name__
            raise self.error(f"must have a {kind.__name__} for {PREFIX}{key}, but has a {found}")
        return default if value is None else value

    def array(self, key: str, *kinds: type) -> list[Any]:
        values: list[Any] = self.value(key, list, [])
        if values and not isinstance(values[0], kinds):
            raise self.error(f"must have {kinds[0].__name__} values in {PREFIX}{key}")
        return values

    def per_token(self, key: str, *kinds: type) -> list[Any]:
        """An array with a value for each token, or an empty one."""
        values = self.array(key, *kinds)
        if 0 < len(values) < len(self.tokens):
            raise self.error(
                f"has {len(self.tokens):,} tokens, but {len(values):,} values in {PREFIX}{key}"
            )
        return values[: len(self.tokens)]

    def special(self, role: str) -> int | None:
        """The token for "bos", "eos", "unknown" or "padding"."""
        return self._facts[role]
