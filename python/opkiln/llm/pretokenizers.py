"""What each value of `tokenizer.ggml.pre` stands for: how text is cut up before BPE.

The patterns are those that the models were trained with.
"""

from typing import NamedTuple


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each one cuts up the pieces that the one before it left."""
    ignore_merges: bool = False
    """A piece that is a token already stays whole."""
    add_bos: bool = False
    """The default for a header that does not say."""
    nfc: bool = False
    """Likewise, for Unicode normalization."""


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """The form of GPT-4's pattern."""
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    """The form of GPT-4o's, in which a capital starts a word."""
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo exaone4": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r exaone minerva-7b": Pretokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3": Pretokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, add_bos=True
    ),
    "dbrx smaug-bpe": Pretokenizer((_words(_THREE_DIGITS),)),  # Phi-4 is the first
    "qwen2 deepseek-r1-qwen": Pretokenizer((_words(_DIGIT),), nfc=True),
    "qwen35": Pretokenizer((_words(_DIGIT, r"\p{L}\p{M}"),)),
    "stablelm2 megrez": Pretokenizer((_words(_DIGIT),)),
    "tekken pixtral": Pretokenizer((_cased_words(_DIGIT),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4": Pretokenizer(
        (_cased_words(_THREE_DIGITS, f"{_SUFFIX}?"),), ignore_merges=True
    ),
    "deepseek-coder": Pretokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "deepseek-v3": Pretokenizer(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}
PRETOKENIZERS = {name: rule for names, rule in _BY_NAMES.items() for name in names.split()}
