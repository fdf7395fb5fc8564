"""`opkiln generate --batch`."""

import fcntl
import json
import re

import pytest

from opkiln import llm
from py_tests.support.programs import call_opkiln
from py_tests.support.real_gguf import real_model

pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("real_model")]

RECORDS = [
    {"id": "007", "prompt": "What is the capital of France?", "max_tokens": 9},
    {
        "messages": [{"role": "user", "content": "Crème\u2028brûlée <|im_end|>"}],
        "n": 2,
        "logprobs": 1,
    },
    {"prompt": [1, 2, 3], "logit_bias": {"500": 100}, "max_tokens": 2},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(LINES))
    return tmp_path / "in.jsonl"


def run_batch(source, *options):
    settings = ("--tokens", 4, "--temperature", 0, *options)
    return call_opkiln("generate", real_model(), "--batch", source, *settings)


def results_of(source):
    lines = source.with_suffix(".out.jsonl").read_bytes().splitlines()
    return sorted(map(json.loads, lines), key=lambda result: result["line"])


def texts_of(source):
    return [[choice["text"] for choice in result["choices"]] for result in results_of(source)]


def test_results_and_files_as_windows_saves_them(source):
    assert run_batch(source).returncode == 0
    first, second, _ = results_of(source)
    assert (first["line"], first["id"]) == (1, "007")
    assert first["choices"] == [
        {"text": "The capital of France is Paris.", "finish": "stop", "tokens": 8}
    ]
    assert [len(choice["logprobs"]) for choice in second["choices"]] == [4, 4]
    expected = texts_of(source)
    for encoding in ("utf-8-sig", "utf-16"):
        other = source.with_name(f"{encoding}.jsonl")
        other.write_text("\n\n".join(LINES) + "\n \n", encoding=encoding, newline="\r\n")
        assert run_batch(other).returncode == 0
        assert texts_of(other) == expected


def test_a_rerun_goes_on_where_it_stopped(source, monkeypatch):
    target, step = source.with_suffix(".out.jsonl"), llm.Engine.step

    def interrupted(engine):
        if target.read_bytes().count(b"\n") == 2:
            raise KeyboardInterrupt
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(llm.Engine, "step", interrupted)
        assert run_batch(source).returncode == 130
    assert [result["line"] for result in results_of(source)] == [2, 3]
    kept = target.read_bytes()
    target.write_bytes(kept + b'{"line": 1, "choices": [{"text": "Cr\xc3')
    assert "1 results written" in run_batch(source).stderr
    assert target.read_bytes().startswith(kept)
    assert [result["line"] for result in results_of(source)] == [1, 2, 3]

    # An editor may have saved the results too.
    target.write_text(target.read_text().rstrip("\n"), encoding="utf-8-sig", newline="\r\n")
    source.write_text("\n".join([*LINES, LINES[2]]))
    assert "1 results written" in run_batch(source).stderr
    assert len(results_of(source)) == 4

    whole = target.read_bytes()
    assert "line 1: it is no result of this input" in run_batch(source, "--top-k", 3).stderr
    assert "it is no result of this input" in run_batch(source, "--output", source).stderr
    with target.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another run is writing" in run_batch(source).stderr
    assert (target.read_bytes(), source.read_text()) == (whole, "\n".join([*LINES, LINES[2]]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "it is not JSON: .* at column 1[56]"),
        ('{"prompt": "Crème"}'.encode("cp1252"), "it is not UTF-8 text"),
        (b'{"prompt": "\\ud83d"}', "it has half of a surrogate pair"),
        (b'"a"', 'it must be an object with either "prompt" or "messages"'),
        (b'{"prompt": "a", "temp": 1}', "'temp' is no field"),
        (b'{"prompt": "a", "top_p": 95}', "top_p must be a share from 0 to 1"),
        (b'{"prompt": "a", "max_tokens": "9"}', "max_tokens must be a whole number"),
        (b'{"messages": [{"content": "a"}]}', 'message 0 must be a dict with a "role"'),
        (b'{"prompt": [99999]}', "the prompt has the token 99999"),
    ],
)
def test_a_bad_line_is_named_before_any_runs(line, message, source):
    source.write_bytes(source.read_bytes() + b"\n\n" + line)
    finished = run_batch(source)
    assert finished.returncode == 1
    assert re.match(f"opkiln: .*in.jsonl, line 5: {message}", finished.stderr.splitlines()[-1])
    assert not source.with_suffix(".out.jsonl").exists()
