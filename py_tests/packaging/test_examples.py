"""Runs the examples as their users would."""

import gzip
import re
import sys
from importlib.resources import files

import pytest

from py_tests.support.programs import run, tokens_after
from py_tests.support.torchscript import needs_torchscript

pytestmark = pytest.mark.whole_program

SLOPES = "slopes of GELU: -0.0833 0.5000 1.0833"


@pytest.mark.parametrize("is_scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_python_and_cpp_tours(is_scripted, device, tmp_path):
    head = [tmp_path / "head.pt"] if is_scripted else []
    python = run(sys.executable, "examples/tour.py", *head, device=device).stdout
    cpp = run("build/example/tour", *head, device=device).stdout
    for output in (python, cpp):
        assert f"device: {device}" in output
        assert SLOPES in output
        assert len(tokens_after("tokens", output)) == 4
    assert set(tokens_after("tokens", cpp)) <= {997, 998, 999}
    if is_scripted:
        assert len(tokens_after("tokens from TorchScript", cpp)) == 4
        assert "LongType{4}" in run("build/example/run_script", *head).stdout


@pytest.fixture
def digits(tmp_path):
    packed = files("sklearn.datasets.data") / "digits.csv.gz"
    path = tmp_path / "digits.csv"
    path.write_bytes(gzip.decompress(packed.read_bytes()).replace(b"\n", b"\r\n") + b"\r\n")
    return path


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_training_follows_stock_pytorch(language, digits, device):
    command = {
        "python": (sys.executable, "examples/train_digits.py"),
        "cpp": ("build/example/train_digits", digits),
    }[language]
    curves = []
    for options in ((), ("--stock",)):
        output = run(*command, *options, device=device).stdout
        epochs = re.findall(r"loss ([\d.]+), held out ([\d.]+)%", output)
        assert f"device: {device}" in output
        assert len(epochs) == 8
        assert float(epochs[-1][1]) > 95
        curves.append([float(loss) for loss, _ in epochs])
    assert curves[0] == pytest.approx(curves[1], rel=0.02)


def test_training_names_a_bad_line(digits):
    digits.write_bytes(digits.read_bytes() + b"1,2,3")
    finished = run("build/example/train_digits", digits, check=False)
    assert finished.returncode == 1
    assert "line 1799: expected 64 pixels and a digit" in finished.stderr


@pytest.mark.parametrize("program", ["generate", "stream", "tour", "train_digits"])
def test_cpp_example_loads_no_python(program):
    listing = run("ldd", f"build/example/{program}").stdout
    libraries = [line.split()[0] for line in listing.splitlines()]
    assert "libopkiln.so" in libraries
    assert not [name for name in libraries if "python" in name]


def test_greedy_demo_matches_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt = "openai-community/gpt2", "Crème brûlée is"
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = AutoModelForCausalLM.from_pretrained(name).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False
    )
    options = ("--prompt", prompt, "--tokens", "12", "--temperature", "0")
    output = run(sys.executable, "examples/generate.py", *options).stdout
    assert output.startswith(tokenizer.decode(ids[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--prompt", ""), "The prompt has 0 tokens"),
        (("--model", "/no/such/folder"), "Cannot load"),
    ],
)
def test_demo_names_what_is_wrong(options, message):
    finished = run(sys.executable, "examples/generate.py", *options, check=False)
    assert finished.returncode == 1
    assert message in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr
