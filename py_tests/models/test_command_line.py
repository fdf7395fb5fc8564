"""`opkiln generate`, `opkiln export`, and the examples that take a GGUF file."""

import re
import sys

import pytest
import torch

from opkiln import cli, llm
from py_tests.support.programs import run, tokens_after
from py_tests.support.real_gguf import real_model
from py_tests.support.real_vocabularies import header_of
from py_tests.support.tiny_models import tiny_model, with_tokenizer
from tools.convert import DEMO_MODEL

pytestmark = pytest.mark.whole_program

OPKILN = (sys.executable, "-m", "opkiln")


def test_demo_answers_and_reports_its_speed():
    prompt = ("--prompt", "What is the capital of France?")
    finished = run(sys.executable, "-m", "tools.demo", *prompt, "--temperature", "0")
    assert "Paris" in finished.stdout
    assert "<|" not in finished.stdout
    assert "Loading" in finished.stderr
    assert re.search(r"generated on cpu, [\d.]+ tokens/s\n$", finished.stderr)


def test_raw_text_goes_on_and_a_seed_repeats():
    command = (*OPKILN, "generate", real_model(), "--raw", "--prompt", "Crème brûlée 窯", "--ids")
    first, second = (run(*command, "--tokens", "9", "--seed", "7") for _ in range(2))
    assert first.stdout.startswith("Crème brûlée 窯")
    assert first.stdout == second.stdout
    assert len(tokens_after("tokens", first.stderr)) == 9


def assert_one_line(message, *arguments):
    finished = run(*OPKILN, "generate", *arguments, check=False)
    assert (finished.returncode, finished.stdout) == (1, "")
    assert "Traceback" not in finished.stderr
    assert re.match(f"opkiln: .*{message}", finished.stderr.splitlines()[-1].strip())


def test_mistakes_get_one_line(tmp_path):
    path = tmp_path / "model.gguf"
    assert_one_line("No such file .*model.gguf", path, "--prompt", "Hi")
    tiny_model("llama", path)
    assert_one_line("model.gguf has no vocabulary; --tokenizer", path, "--prompt", "Hi")
    wrong = ("--prompt", "Hi", "--tokenizer", DEMO_MODEL)
    assert_one_line("not the model's: it has 49,152 tokens, and the model has 300", path, *wrong)
    assert_one_line("there is no device 'cuda'", path, "--prompt", "Hi", "--device", "cuda")
    path.write_bytes(path.read_bytes()[:-1000])
    assert_one_line("model.gguf cannot be read: it is cut short", path, "--prompt", "Hi")
    assert_one_line(
        "prompt has 9,0.. tokens, but must .* 8,191", real_model(), "--prompt", "a " * 9000
    )


def last_line(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["opkiln", "generate", "--prompt", "Hi", *map(str, arguments)])
    assert cli.main() == 1
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flag", "value", "rule"),
    [
        ("--top-p", "95", "a share from 0 to 1"),
        ("--min-p", "5", "a share from 0 to 1"),
        ("--top-p", "nan", "a share from 0 to 1"),
        ("--temperature", "-1", "0 or more"),
        ("--tokens", "0", "at least 1"),
    ],
)
def test_a_setting_out_of_range(flag, value, rule, capsys, monkeypatch):
    line = last_line(capsys, monkeypatch, "model.gguf", flag, value)
    assert line == f"opkiln: {flag} must be {rule}, but is {value}"


def test_a_bad_template_and_a_tokenizer_with_other_numbers(tmp_path, capsys, monkeypatch):
    header = header_of(real_model())
    header["tokens"][500:502] = header["tokens"][501], header["tokens"][500]
    path = with_tokenizer(real_model(), tmp_path / "model.gguf", header, "chatml")
    assert "'chatml' never reads the messages" in last_line(capsys, monkeypatch, path)
    assert re.search(
        "is not the model's: it gives .* the number 501, and the model 500",
        last_line(capsys, monkeypatch, path, "--tokenizer", DEMO_MODEL),
    )


def test_the_whole_of_smollm_exports_and_answers_from_cpp(tmp_path):
    run(*OPKILN, "export", real_model(), tmp_path / "model.pt2")
    options = ("--prompt", "What is the capital of France?", "--temperature", "0", "--ids")
    python = run(*OPKILN, "generate", real_model(), *options)
    prompt, tokens = (tokens_after(label, python.stderr) for label in ("prompt", "tokens"))
    assert "Paris" in python.stdout
    assert tokens[-1] == 2
    cpp = run("build/example/generate", tmp_path / "model.pt2", "256", *map(str, prompt))
    assert tokens_after("tokens", cpp.stdout) == tokens


def test_the_cpp_program_gives_the_same_greedy_tokens(tmp_path, device):
    path, package = tmp_path / "model.gguf", tmp_path / "model.pt2"
    tiny_model("qwen3", path)
    run(*OPKILN, "export", path, package, device=device)
    decoder = llm.Decoder(path, device)
    for prompt in ([7], torch.randint(300, (37,)).tolist()):
        output = run("build/example/generate", package, "25", *map(str, prompt), device=device)
        expected = llm.generate(decoder, [llm.Request(prompt, 25, temperature=0)])
        assert [tokens_after("tokens", output.stdout)] == expected
    refused = run("build/example/generate", package, "100", "7", device=device, check=False)
    assert (refused.returncode, refused.stderr) == (
        1,
        'generate: "100" is not a number from 1 to 99\n',
    )


@pytest.mark.xdist_group("real_model")
def test_lora_example_lowers_the_loss(tmp_path):
    options = ("--steps", "6", "--save", tmp_path / "adapter")
    output = run(sys.executable, "examples/tune_lora.py", real_model(), *options).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 6
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
