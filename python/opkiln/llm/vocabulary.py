"""A GGUF file's tokens, and the one rule for which of them end a reply."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from opkiln.gguf_file import GgufError, GgufFile

PREFIX = "tokenizer.ggml."

# A header names one or two end tokens, and a model may use others. llama.cpp knows them by name.
_END_NAMES = (
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),  # Llama 3 and 4
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),  # Qwen, SmolLM and Phi
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),  # gpt-oss and Solar
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("</s>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)
# In code models, what follows one of these is another file or padding.
_END_NAMES_BY_ROLE = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# Older converters stored some control tokens, and the embedding's padding, as user-defined.
_CONTROL_LOOK = re.compile(r"<[|\uff5c].*[|\uff5c]>|<start_of_turn>")
_PADDING_LOOK = re.compile(r"\[PAD\d+\]")


def end_tokens_by_name(ids: Mapping[str, int]) -> set[int]:
    """The tokens of a vocabulary whose names say that they end a reply."""
    names = {name for name in _END_NAMES if name in ids}
    names.update(name for group in _END_NAMES_BY_ROLE.values() for name in group if name in ids)
    if names & {"<|call|>", "<|calls|>"} and names & {"<|return|>", "<|flush|>"}:
        names.discard("<|end|>")  # It ends the reasoning, and the answer follows.
    if names & {"<end_of_turn>", "<|tool_response>"}:
        names.discard("</s>")  # To Gemma it is an HTML tag.
    return {ids[name] for name in names}


class Vocabulary:
    """The `tokenizer.ggml.*` keys. A file that has none gets an empty one."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.model: str | None = self.value("model", str)
        self.tokens = [
            token or f"[EMPTY_{index}]" for index, token in enumerate(self.array("tokens", str))
        ]
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def error(self, cause: str) -> GgufError:
        return GgufError(f"{self.file.path} {cause}")

    def value(self, key: str, kind: type, default: Any = None) -> Any:
        try:
            value = self.file.metadata(PREFIX + key)
        except UnicodeDecodeError as error:
            raise self.error(f"has text that is not UTF-8 in {PREFIX}{key}") from error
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
        """The token for "bos", "eos", "padding" and so on. One past the vocabulary means none."""
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        for token in (self.value(f"{role}_token_id", int), usual.get(role)):
            if token is not None and token >= 0 and (token < len(self.tokens) or not self.tokens):
                return token
        return None

    def _listed(self, key: str) -> set[int]:
        return {token for token in self.array(key, int) if 0 <= token < len(self.tokens)}

    def end_tokens(self) -> set[int]:
        named = (self.special(role) for role in ("eos", "eot", "eom", *_END_NAMES_BY_ROLE))
        ends = {token for token in named if token is not None}
        return ends | self._listed("eos_token_ids") | end_tokens_by_name(self.ids)

    def suppressed_tokens(self) -> set[int]:
        """Those that the model must never draw."""
        return self._listed("suppress_tokens")

    def token_types(self) -> list[int]:
        """Each token's `gguf.TokenType`, corrected where converters have got it wrong."""
        types = self.per_token("token_type", int) or [TokenType.NORMAL] * len(self.tokens)
        for index in [index for index, type in enumerate(types) if type != TokenType.NORMAL]:
            if _PADDING_LOOK.fullmatch(self.tokens[index]):
                types[index] = TokenType.UNUSED
            elif types[index] == TokenType.USER_DEFINED and _CONTROL_LOOK.fullmatch(
                self.tokens[index]
            ):
                types[index] = TokenType.CONTROL
        # Qwen has an ordinary token of this name.
        controls = self.end_tokens() - {self.ids.get("</s>")}
        for token in (*controls, self.special("bos"), self.special("eos")):
            if token is not None:
                types[token] = TokenType.CONTROL
        return types
