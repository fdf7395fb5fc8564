"""Tokenizers built from a header, beside the models' own and llama.cpp's."""
# ruff: noqa: RUF001

import copy
import unicodedata

import pytest
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from opkiln import llm
from opkiln.gguf_file import GgufError
from py_tests.support import real_vocabularies as real
from py_tests.support.real_gguf import real_model
from py_tests.support.real_vocabularies import (
    header_of,
    llama_cpp_file,
    llama_cpp_tokens,
    write_header,
)
from py_tests.support.varied_texts import varied_texts
from tools.convert import DEMO_MODEL

pytestmark = pytest.mark.whole_program

TEXTS = varied_texts()


def encoded(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def assert_agrees(tokenizer, texts, expected):
    for text, ours, theirs in zip(texts, encoded(tokenizer, texts), expected, strict=True):
        assert ours == theirs, text


def assert_decodes_back(tokenizer, texts):
    assert tokenizer.batch_decode(encoded(tokenizer, texts)) == texts


def controls_of(tokenizer):
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if token.special][:40]


def with_controls(names):
    forms = ("{}", "a{}b", " {} x", "{}\n\n{}", "{}{}word", "<{}>")
    return [form.replace("{}", name) for name in names for form in forms]


@pytest.mark.parametrize(
    "name",
    [
        *("llama-spm", "llama-bpe", "qwen2", "qwen35", "phi-3", "gemma-4"),
        *("deepseek-coder", "gpt-2", "mpt", "starcoder"),
    ],
)
def test_llama_cpps_vocabularies(name):
    path = llama_cpp_file(name)
    tokenizer = llm.load_tokenizer(path)
    # llama.cpp keeps what each model's own tokenizer gave for some texts.
    given = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert_agrees(
        tokenizer, given[: len(lines)], [[int(word) for word in line.split()] for line in lines]
    )

    # Qwen 2 was trained on NFC, which llama.cpp leaves out.
    texts = [unicodedata.normalize("NFC", text) for text in TEXTS] if name == "qwen2" else TEXTS
    assert_decodes_back(tokenizer, texts)
    separator = "<s>" if name == "phi-3" else tokenizer.eos_token
    texts = texts + with_controls(set(controls_of(tokenizer)) - {separator})
    number = tokenizer.convert_tokens_to_ids(separator)
    assert_agrees(tokenizer, texts, llama_cpp_tokens(path, texts, (separator, number)))


def test_smollm_is_its_own_tokenizer_json():
    tokenizer = llm.load_tokenizer(real_model())
    assert isinstance(tokenizer, transformers.PreTrainedTokenizerBase)
    assert tokenizer.encode("Total:\n\n1. one")[:4] == [17647, 42, 1116, 33]
    original = Tokenizer.from_file(hf_hub_download(DEMO_MODEL, "tokenizer.json"))
    texts = TEXTS + with_controls(controls_of(tokenizer))
    assert_agrees(tokenizer, texts, [each.ids for each in original.encode_batch(texts)])
    assert_decodes_back(tokenizer, texts)


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(lambda: real.from_sentencepiece("tokenizer.model.v1"), id="mistral-v1"),
        pytest.param(
            lambda: real.from_sentencepiece("mistral_instruct_tokenizer_240323.model.v3"),
            id="mistral-v3",
        ),
        real.tekken,
        real.llama_4,
    ],
)
def test_the_makers_own_encoders(source, tmp_path):
    header, encode = source()
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", header))
    assert_agrees(tokenizer, TEXTS, map(encode, TEXTS))
    assert_decodes_back(tokenizer, TEXTS)


def test_a_sentencepiece_file_that_has_lost_its_scores(tmp_path):
    header, encode = real.from_sentencepiece("tokenizer.model.v1")
    header["scores"] = [-1000.0] * len(header["tokens"])
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", header))
    assert_agrees(tokenizer, TEXTS, map(encode, TEXTS))


def test_gemma_3s_form(tmp_path):
    """Gemma 4's tokens by their scores, with runs of white space as user-defined tokens."""
    header = header_of(llama_cpp_file("gemma-4")) | {"model": "llama", "merges": None}
    tokens, types = header["tokens"], header["token_type"]
    header["scores"] = [-float(index) for index in range(len(tokens))]
    for index, token in enumerate(tokens):
        if not token.strip("\n") or (len(token) > 1 and not token.strip("▁")):
            tokens[index], types[index] = token.replace("▁", " "), 4
    path = write_header(tmp_path / "v.gguf", header)
    tokenizer = llm.load_tokenizer(path)
    assert_agrees(tokenizer, TEXTS, llama_cpp_tokens(path, TEXTS, ("<eos>", 1)))
    assert_decodes_back(tokenizer, TEXTS)


def test_control_tokens_outside_ascii(tmp_path):
    """As DeepSeek's distills rename Qwen's."""
    header = header_of(llama_cpp_file("qwen2")) | {"pre": "deepseek-r1-qwen"}
    names = ["<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<｜begin▁of▁sentence｜>"]
    header["tokens"][151643:151647] = names
    header |= {"bos_token_id": 151646, "add_bos_token": True}
    template = real.llama_cpp_template("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B")
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", header, template))
    assert len(tokenizer) == 151936
    assert tokenizer.encode("".join(names)) == [151646, 151643, 151644, 151645, 151646]
    assert tokenizer.decode([151644, 151646]) == names[1] + names[3]
    assert llm.encode_chat(tokenizer, "Hi")[:4] == [151646, 151644, 13048, 151645]
    assert llm.encode_chat(tokenizer, names[2]).count(151645) == 1
    assert llm.stop_tokens(tokenizer) >= {151643}


def test_llama_3_starts_once_and_ends_at_either_end_token(tmp_path):
    header = header_of(llama_cpp_file("llama-bpe"))
    assert "add_bos_token" not in header
    template = real.llama_cpp_template("meta-llama-Llama-3.1-8B-Instruct")
    for text in (template, template.replace("{{- bos_token }}", "")):
        tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", header, text))
        assert tokenizer.encode("Hello") == [128000, 9906]
        chat = llm.encode_chat(tokenizer, "Hello")
        assert (chat[0], chat.count(128000)) == (128000, 1)
        turn = [{"role": "user", "content": "Hello"}]
        assert tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"] == chat
    for text in ("Hello", "<|begin_of_text|>Hello"):
        assert llm.encode_prompt(tokenizer, text) == [128000, 9906]
    assert llm.stop_tokens(tokenizer) == {128001, 128009}


def test_qwen_normalizes_as_its_own_tokenizer_does():
    header = header_of(llama_cpp_file("qwen2"))
    own = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(header["tokens"])},
        merges=[tuple(merge.split(" ")) for merge in header["merges"]],
    )
    texts = [unicodedata.normalize("NFD", text) for text in TEXTS] + ["<s>a</s>"]
    assert_agrees(llm.load_tokenizer(llama_cpp_file("qwen2")), texts, encoded(own, texts))


SMALL = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "A", "e", "é", "▁a", "<|x|>"],
    "token_type": [2, 3, 3, 1, 1, 1, 1, 1, 1, 3],
}
BYTES = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}


@pytest.mark.parametrize(
    ("keys", "text", "tokens"),
    [
        ({}, "a<|x|>a", [1, 8, 9, 8]),
        ({"add_bos_token": False, "add_eos_token": True}, "a", [8, 2]),
        ({"add_space_prefix": False}, "a a", [1, 4, 8]),
        ({"metaspace.prepend_scheme": "first"}, "a<|x|>a", [1, 8, 9, 4]),
        ({"metaspace.prepend_scheme": "never"}, "a", [1, 4]),
        ({"remove_extra_whitespaces": True}, "  a   a ", [1, 8, 8]),
        ({"normalizer.nfc": True}, "e\u0301", [1, 3, 7]),
        ({"normalizer.lowercase": True}, "A", [1, 8]),
        ({"normalizer.strip_accents": True}, "é", [1, 3, 6]),
        ({"bos_token_id": 9, "padding_token_id": 2**32 - 1, "add_mask_token": False}, "a", [9, 8]),
    ],
    ids=str,
)
def test_every_key_counts(keys, text, tokens, tmp_path):
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", SMALL | keys))
    assert tokenizer.encode(text) == tokens
    assert llm.encode_prompt(tokenizer, text)[-1] != 2


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"model": "no_vocab"}, "has no vocabulary"),
        (SMALL | {"model": "bert"}, "tokenizer of the kind 'bert'"),
        (BYTES | {"pre": "kimi-k2"}, "has the pre-tokenizer 'kimi-k2'"),
        (BYTES | {"pre": None}, "does not name its pre-tokenizer"),
        (BYTES | {"merges": None}, "has no tokenizer.ggml.merges"),
        (BYTES | {"add_bos_token": True}, "has no tokenizer.ggml.bos_token_id"),
        (BYTES | {"tokens": ["a", "b", "a"]}, "has the token 'a' twice"),
        (BYTES | {"tokens": [b"\xff"]}, "not UTF-8 in tokenizer.ggml.tokens"),
        (SMALL | {"token_type": [1]}, "has 10 tokens, but 1 values in tokenizer.ggml.token_type"),
        (SMALL | {"dna_auto_tags": True}, "has the setting tokenizer.ggml.dna_auto_tags"),
        (SMALL | {"add_bos_token": "yes"}, "must have a bool for tokenizer.ggml.add_bos_token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(header, message, tmp_path):
    with pytest.raises(GgufError, match=f"v.gguf .*{message}"):
        llm.load_tokenizer(write_header(tmp_path / "v.gguf", header))


@pytest.mark.parametrize(
    ("names", "keys", "ends"),
    [
        (["<|end|>", "<|user|>"], {}, {"<|end|>", "</s>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {"<|return|>", "<|call|>", "</s>"}),
        (["<eos>", "<end_of_turn>"], {"eos_token_id": 10}, {"<eos>", "<end_of_turn>"}),
        (["<|file_sep|>", "<|y|>"], {"eot_token_id": 9}, {"<|file_sep|>", "<|x|>", "</s>"}),
    ],
    ids=["Phi", "gpt-oss", "Gemma", "named"],
)
def test_end_tokens(names, keys, ends, tmp_path):
    more = {"tokens": SMALL["tokens"] + names, "token_type": SMALL["token_type"] + [3] * len(names)}
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", SMALL | more | keys))
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    for each in (tokenizer, copy.deepcopy(tokenizer), saved):
        assert set(each.convert_ids_to_tokens(llm.stop_tokens(each))) == ends
        assert each.encode("a<|x|>a") == [1, 8, 9, 8]


def test_files_beside_the_model_have_no_effect(tmp_path):
    transformers.AutoTokenizer.from_pretrained(DEMO_MODEL).save_pretrained(tmp_path)
    template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer = llm.load_tokenizer(write_header(tmp_path / "v.gguf", SMALL, template))
    assert (tokenizer.encode("a"), tokenizer.chat_template) == ([1, 8], template)
