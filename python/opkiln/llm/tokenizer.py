"""Builds a tokenizer from a GGUF file's header, and from nothing else.

All three kinds of vocabulary are BPE: over bytes ("gpt2"), or over characters with bytes as the
fallback, where the merges are listed ("gemma4") or follow from SentencePiece's scores ("llama").
"""

import os
from collections.abc import Iterator
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from opkiln.gguf_file import GgufFile
from opkiln.llm.pretokenizers import PRETOKENIZERS, Pretokenizer
from opkiln.llm.vocabulary import PREFIX, TokenType, Vocabulary, end_tokens_by_name

_SPACE = "\u2581"  # SentencePiece's
_KNOWN_KEYS = {
    *("model", "pre", "tokens", "token_type", "scores", "merges", "eos_token_ids"),
    *("add_bos_token", "add_eos_token", "add_space_prefix", "metaspace.prepend_scheme"),
    *("remove_extra_whitespaces", "precompiled_charsmap", "suppress_tokens"),
    *("normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents"),
    # These serve pairs of sentences, or tidy up decoded text, which here comes back as it was.
    *("add_sep_token", "token_type_count", "clean_spaces"),
}


def load_tokenizer(path: str | os.PathLike[str] | GgufFile) -> Any:
    """The tokenizer that a GGUF file describes, as one of transformers, with its chat template."""
    from transformers import PreTrainedTokenizerFast  # It takes seconds to import.

    vocabulary = Vocabulary(path if isinstance(path, GgufFile) else GgufFile(path))
    _check(vocabulary)
    rule = _pretokenizer(vocabulary)
    names = {
        f"{name}_token": vocabulary.tokens[token]
        for name, role in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
        if (token := vocabulary.special(role)) is not None
    }
    # Gemma 4 needs its start token, and early files of it say otherwise.
    add_bos = vocabulary.value("add_bos_token", bool, rule.add_bos) or vocabulary.model == "gemma4"
    add_eos = vocabulary.value("add_eos_token", bool, False)
    for role, is_added in (("bos", add_bos), ("eos", add_eos)):
        if is_added and f"{role}_token" not in names:
            raise vocabulary.error(f"adds a token to each text, but has no {PREFIX}{role}_token_id")
    backend: Any = _backend(vocabulary, rule)
    # transformers would copy it through JSON, which takes longer than building it.
    backend.__deepcopy__ = lambda _memo: backend
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(vocabulary.file, names["bos_token"] if add_bos else None),
        add_bos_token=add_bos,
        add_eos_token=add_eos,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        end_token_ids=vocabulary.end_tokens,
        **names,
    )
    del backend.__deepcopy__
    return tokenizer


def stop_tokens(tokenizer: Any) -> set[int]:
    """The tokens that end a reply, for any tokenizer of transformers."""
    named = {tokenizer.eos_token_id, *tokenizer.init_kwargs.get("end_token_ids", ())} - {None}
    return named | end_tokens_by_name(tokenizer.get_vocab())


def check_tokenizer_fits(tokenizer: Any, file: GgufFile) -> None:
    """Refuses a tokenizer from elsewhere whose numbers mean other tokens to the file's model."""
    size = file.shape("token_embd.weight")[0]
    # An embedding may be padded, and may lack a tokenizer's last few tokens for images.
    if abs(len(tokenizer) - size) > size // 100:
        raise ValueError(f"it has {len(tokenizer):,} tokens, and the model has {size:,}")
    vocabulary, theirs = Vocabulary(file), tokenizer.get_vocab()
    types = vocabulary.per_token("token_type", int)
    for index, (token, type) in enumerate(zip(vocabulary.tokens, types, strict=False)):
        if type == TokenType.NORMAL and theirs.get(token, index) != index:
            raise ValueError(
                f"it gives {token!r} the number {theirs[token]}, and the model {index}"
            )


def _check(vocabulary: Vocabulary) -> None:
    if not vocabulary.tokens:
        raise vocabulary.error("has no vocabulary")
    if vocabulary.model not in ("gpt2", "llama", "gemma4"):
        raise vocabulary.error(
            f"has a tokenizer of the kind {vocabulary.model!r}, not gpt2, llama or gemma4"
        )
    if len(vocabulary.ids) < len(vocabulary.tokens):
        twice = next(t for index, t in enumerate(vocabulary.tokens) if vocabulary.ids[t] != index)
        raise vocabulary.error(f"has the token {twice!r} twice")
    for key in vocabulary.file.metadata_keys():
        name = key.removeprefix(PREFIX)
        if name == key or name in _KNOWN_KEYS or name.endswith("_token_id"):
            continue
        if vocabulary.file.metadata(key) is not False:  # To ignore it could give wrong tokens.
            raise vocabulary.error(f"has the setting {key}, which opkiln does not know")


def _pretokenizer(vocabulary: Vocabulary) -> Pretokenizer:
    if vocabulary.model != "gpt2":
        return Pretokenizer((), add_bos=True)
    name = vocabulary.value("pre", str, "default")
    if name == "default":
        if vocabulary.file.metadata("general.architecture") != "qwen2":
            raise vocabulary.error(f"does not name its pre-tokenizer in {PREFIX}pre")
        name = "qwen2"
    if name not in PRETOKENIZERS:
        raise vocabulary.error(f"has the pre-tokenizer {name!r}, which opkiln does not know")
    return PRETOKENIZERS[name]


def _chat_template(file: GgufFile, start: str | None) -> str | dict[str, str] | None:
    """`start` is the token that every text needs first, which some templates leave out."""
    key, templates = "tokenizer.chat_template", {}
    for name in file.metadata_keys():
        if (name == key or name.startswith(f"{key}.")) and (text := str(file.metadata(name))):
            if start is not None and "bos_token" not in text and start not in text:
                text = "{{ bos_token }}" + text
            templates[name[len(key) + 1 :] or "default"] = text
    return templates if templates.keys() - {"default"} else templates.get("default")


def _backend(vocabulary: Vocabulary, rule: Pretokenizer) -> Tokenizer:
    types, over_bytes = vocabulary.types, vocabulary.model == "gpt2"
    unknown = None if over_bytes else vocabulary.special("unknown")
    merges = _merges_by_score if vocabulary.model == "llama" else _listed_merges
    backend = Tokenizer(
        models.BPE(
            vocabulary.ids,
            list(merges(vocabulary, types)),
            unk_token=None if unknown is None else vocabulary.tokens[unknown],
            byte_fallback=not over_bytes,
            ignore_merges=rule.ignore_merges,
        )
    )
    added = _added_tokens(vocabulary, types)
    steps = list(_normalizers(vocabulary, rule))
    if over_bytes:
        _split_into_bytes(backend, vocabulary, rule, added)
    else:
        steps += _mark_spaces(backend, vocabulary)
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    backend.add_tokens(added)
    return backend


def _listed_merges(vocabulary: Vocabulary, types: list[int]) -> Iterator[tuple[str, str]]:
    ids, merges = vocabulary.ids, vocabulary.array("merges", str)
    control = int(TokenType.CONTROL)
    words = {token for token, type in zip(vocabulary.tokens, types, strict=True) if type != control}
    if not merges:
        raise vocabulary.error(f"has no {PREFIX}merges")
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left + right in words and left in ids and right in ids:
            yield left, right


def _merges_by_score(vocabulary: Vocabulary, types: list[int]) -> Iterator[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token, the leftmost among equals."""
    tokens, ids = vocabulary.tokens, vocabulary.ids
    scores = vocabulary.per_token("scores", float, int)
    words = [index for index, type in enumerate(types) if type == TokenType.NORMAL]
    if len({scores[index] for index in words} if scores else ()) <= 1:
        # A file made from a tokenizer.json has lost its scores. Tokens are numbered in their order,
        # except for runs of spaces, which come last.
        scores = [-i if token.strip(_SPACE) else -len(tokens) for i, token in enumerate(tokens)]
    # Equal scores are those of runs. Taking the longer left part first grows a run from its left.
    ranked = sorted(
        (-scores[index], -cut, index)
        for index in words
        for cut in range(1, len(tokens[index]))
        if tokens[index][:cut] in ids and tokens[index][cut:] in ids
    )
    return ((tokens[index][:-cut], tokens[index][-cut:]) for _, cut, index in ranked)


def _added_tokens(vocabulary: Vocabulary, types: list[int]) -> list[AddedToken]:
    """The tokens that are found by name, before the text is cut up."""
    file = vocabulary.file
    model = f"{file.metadata('general.name')} {file.metadata('general.architecture')}".lower()
    # Phi-3's markers swallow the white space after them, which no key records.
    is_phi3 = vocabulary.model == "llama" and ("phi3" in model or "phi-3" in model)
    kinds = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
    return [
        AddedToken(
            token,
            special=type != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, type in zip(vocabulary.tokens, types, strict=True)
        if type in kinds
    ]


def _normalizers(vocabulary: Vocabulary, rule: Pretokenizer) -> Iterator[normalizers.Normalizer]:
    if charsmap := vocabulary.array("precompiled_charsmap", int):
        yield normalizers.Precompiled(bytes(byte % 256 for byte in charsmap))
    if vocabulary.value("normalizer.nfc", bool, rule.nfc):
        yield normalizers.NFC()
    if vocabulary.value("normalizer.lowercase", bool):
        yield normalizers.Lowercase()
    if vocabulary.value("normalizer.strip_accents", bool):
        yield from (normalizers.NFD(), normalizers.StripAccents())
    if vocabulary.value("remove_extra_whitespaces", bool):
        yield normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")


def _split_into_bytes(
    backend: Tokenizer, vocabulary: Vocabulary, rule: Pretokenizer, added: list[AddedToken]
) -> None:
    if vocabulary.value("add_space_prefix", bool):
        raise vocabulary.error(f"has {PREFIX}add_space_prefix, which its tokenizer cannot take")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # An added token is stored as plain text, but a letter such as "\xf8" also spells a byte.
    from_bytes = decoders.ByteLevel()
    respelled = [
        decoders.Replace(Regex(rf"\A{_literal(name)}\z"), to_bytes.pre_tokenize_str(name)[0][0])
        for name in (token.content for token in added)
        if from_bytes.decode([name]) != name
    ]
    backend.decoder = decoders.Sequence([*respelled, from_bytes]) if respelled else from_bytes


def _literal(text: str) -> str:
    return "".join(rf"\x{{{ord(letter):x}}}" for letter in text)


def _mark_spaces(backend: Tokenizer, vocabulary: Vocabulary) -> list[normalizers.Normalizer]:
    """Sets up SentencePiece's spaces, and returns the last steps of the normalizer."""
    scheme = vocabulary.value("metaspace.prepend_scheme", str)
    if scheme not in (None, "always", "first", "never"):
        raise vocabulary.error(f"has {scheme!r} for {PREFIX}metaspace.prepend_scheme")
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    has_prefix = vocabulary.value("add_space_prefix", bool, vocabulary.model == "llama")
    if scheme is not None:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        has_prefix = scheme != "never"
    elif has_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", left=int(has_prefix))])
    return steps
