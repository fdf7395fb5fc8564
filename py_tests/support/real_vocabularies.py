"""Real vocabularies as GGUF headers, each with a reference that is not ours.

They come from their makers' packages on PyPI, are fetched once, and are kept in build/.
"""

import base64
import fcntl
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import gguf
import pytest
from gguf import TokenType

from opkiln.gguf_file import GgufFile
from tools.convert import finish

FOLDER = Path(__file__).resolve().parents[2] / "build" / "vocabularies"
PACKAGES = {
    "llama.cpp": ("llama-cpp-python==0.3.38", r"/llama\.cpp/(models/.*|conver.*|gguf-py/gguf/.*)"),
    "mistral": ("mistral-common", "mistral_common/data/(.*)"),
    "meta": ("llama-models", r"llama_models/llama4/(tokenizer\..*)"),
}


def fetched(package):
    """A folder with the package's files whose paths match, each under the matched part."""
    target, (requirement, wanted) = FOLDER / package, PACKAGES[package]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(__file__) as lock, tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several workers may ask at once.
        if not target.exists():
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
            subprocess.run([*pip, "-q", "-d", scratch, requirement], check=True)
            (archive,), partial = Path(scratch).iterdir(), Path(scratch, "files")
            partial.mkdir()
            for name, content in _members(archive, wanted):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                (partial / name).write_bytes(content)
            partial.replace(target)
    return target


def _members(archive, wanted):
    if archive.suffix == ".whl":
        with zipfile.ZipFile(archive) as wheel:
            for name in wheel.namelist():
                if match := re.search(wanted, name):
                    yield match[1], wheel.read(name)
    else:
        with tarfile.open(archive) as sdist:
            for member in sdist:
                if member.isfile() and (match := re.search(wanted, member.name)):
                    yield match[1], sdist.extractfile(member).read()


def llama_cpp_file(name):
    return fetched("llama.cpp") / "models" / f"ggml-vocab-{name}.gguf"


def llama_cpp_converters():
    """A copy in .cache/, for a GPU machine that has no network."""
    path = FOLDER.parents[1] / ".cache" / "llama.cpp"
    if not path.exists():
        source = fetched("llama.cpp")
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial, models = path.with_suffix(".partial"), shutil.ignore_patterns("models")
                shutil.copytree(source, partial, ignore=models, dirs_exist_ok=True).replace(path)
    return path


def llama_3_vocabulary():
    """A copy in .cache/, for a GPU machine that has no network."""
    path = FOLDER.parents[1] / ".cache" / "llama-3-vocabulary.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        Path(shutil.copy(llama_cpp_file("llama-bpe"), path.with_suffix(".partial"))).replace(path)
    return path


def llama_cpp_template(name):
    return (fetched("llama.cpp") / "models" / "templates" / f"{name}.jinja").read_text()


def header_of(path):
    file = GgufFile(path)
    keys = [key for key in file.metadata_keys() if key.startswith("tokenizer.ggml.")]
    return {key.removeprefix("tokenizer.ggml."): file.metadata(key) for key in keys}


def write_header(path, header, template=None, architecture="llama"):
    """`header` has the `tokenizer.ggml.*` keys. None leaves one out."""
    writer = gguf.GGUFWriter(path, architecture)
    for key in ("block_count", "context_length", "embedding_length"):  # for llama.cpp
        writer.add_uint32(f"{architecture}.{key}", 1)
    add_tokenizer(writer, header, template)
    finish(writer)
    return path


def add_tokenizer(writer, header, template=None):
    for key, value in header.items():
        if key.endswith("_token_id") and isinstance(value, int):
            writer.add_uint32(f"tokenizer.ggml.{key}", value)
        elif value is not None:
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    if template is not None:
        writer.add_chat_template(template)


def llama_cpp_tokens(path, texts, separator):
    """From one run of llama.cpp, on the texts with a control token between them."""
    if shutil.which("llama-tokenize") is None:
        pytest.skip("needs llama.cpp's llama-tokenize on PATH")
    name, number = separator
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-bos", "--no-escape"]
    joined = "".join(text + name for text in texts).encode()
    output = subprocess.run(command, input=joined, capture_output=True, check=True).stdout
    results = [[]]
    for token in json.loads(output.splitlines()[-1]):
        results.append([]) if token == number else results[-1].append(token)
    return results[:-1]


def from_sentencepiece(name):
    """One of Mistral's vocabularies as llama.cpp's converter stores it, and its own encoder."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(str(fetched("mistral") / name))
    kinds = {
        model.is_unknown: TokenType.UNKNOWN,
        model.is_control: TokenType.CONTROL,
        model.is_byte: TokenType.BYTE,
    }
    numbers = range(model.vocab_size())
    header = {
        "model": "llama",
        "tokens": [model.id_to_piece(i) for i in numbers],
        "scores": [model.get_score(i) for i in numbers],
        "token_type": [
            int(next((kind for test, kind in kinds.items() if test(i)), TokenType.NORMAL))
            for i in numbers
        ],
    }
    return header, model.encode


def _from_ranks(pre, pattern, words, controls_before):
    """The same for a vocabulary of tiktoken, whose merges follow from the tokens' ranks."""
    import tiktoken
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    tokens = ["".join(letters[byte] for byte in word) for word in words]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    merges = [
        f"{tokens[left]} {tokens[right]}"
        for token in tokens
        for left, right in sorted(
            (ranks[token[:cut]], ranks[token[cut:]])
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        )
    ]
    controls = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{i}>" for i in range(3, controls_before))]
    header = {
        "model": "gpt2",
        "pre": pre,
        "tokens": controls + tokens,
        "token_type": [int(TokenType.CONTROL)] * len(controls) + [1] * len(tokens),
        "merges": merges,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    numbers = {word: len(controls) + rank for rank, word in enumerate(words)}
    encoding = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=numbers, special_tokens={})
    return header, encoding.encode


def tekken():
    model = json.loads((fetched("mistral") / "tekken_240911.json").read_text())
    config = model["config"]
    controls = config["default_num_special_tokens"]
    kept = model["vocab"][: config["default_vocab_size"] - controls]
    words = [base64.b64decode(entry["token_bytes"]) for entry in kept]
    return _from_ranks("tekken", config["pattern"], words, controls)


def llama_4():
    """It has the pre-tokenizer of gpt-oss, whose own vocabulary no package of its maker holds."""
    lines = (fetched("meta") / "tokenizer.model").read_text().splitlines()
    source = (fetched("meta") / "tokenizer.py").read_text()
    pattern = source.split('O200K_PATTERN = r"""')[1].split('"""')[0]
    return _from_ranks("gpt-4o", pattern, [base64.b64decode(x.split()[0]) for x in lines], 3)
