"""Runs the examples as their users would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SLOPES = "slopes of GELU: -0.0833 0.5000 1.0833"


def run(*command, device="cpu", check=True):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    finished = subprocess.run(
        command, cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True
    )
    assert not check or finished.returncode == 0, finished.stderr
    return finished


def tokens_after(label, output):
    return [int(token) for token in re.search(f"^{label}: (.*)", output, re.MULTILINE)[1].split()]


def test_python_and_cpp_tours(device, tmp_path):
    head = tmp_path / "head.pt"
    python = run(sys.executable, "examples/tour.py", head, device=device).stdout
    cpp = run("build/example/tour", head, device=device).stdout
    for output in (python, cpp):
        assert f"device: {device}" in output
        assert SLOPES in output
        assert len(tokens_after("tokens", output)) == 4
    assert set(tokens_after("tokens", cpp)) <= {997, 998, 999}
    assert len(tokens_after("tokens from TorchScript", cpp)) == 4
    assert "LongType{4}" in run("build/example/run_script", head).stdout


def test_cpp_example_loads_no_python():
    libraries = [line.split()[0] for line in run("ldd", "build/example/tour").stdout.splitlines()]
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
