"""`opkiln generate`, `chat` and `export`, and the examples that take a GGUF file."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch

from opkiln import hf, llm
from opkiln.gguf_file import GgufFile
from py_tests.support.programs import call_opkiln, run, tokens_after
from py_tests.support.real_gguf import real_model
from py_tests.support.real_vocabularies import header_of
from py_tests.support.stand_ins import stand_in
from py_tests.support.tiny_models import rewritten, tiny_model, tuned, with_tokenizer
from py_tests.support.tiny_qwen35 import tiny_qwen35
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


def last_line(*arguments):
    finished = call_opkiln("generate", "--prompt", "Hi", *arguments)
    assert finished.returncode == 1
    return finished.stderr.splitlines()[-1]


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
def test_a_setting_out_of_range(flag, value, rule):
    line = last_line("model.gguf", flag, value)
    assert line == f"opkiln: {flag} must be {rule}, but is {value}"


def test_a_bad_template_and_a_tokenizer_with_other_numbers(tmp_path):
    header = header_of(real_model())
    header["tokens"][500:502] = header["tokens"][501], header["tokens"][500]
    path = with_tokenizer(real_model(), tmp_path / "model.gguf", header, "chatml")
    assert "'chatml' never reads the messages" in last_line(path)
    assert re.search(
        "is not the model's: it gives .* the number 501, and the model 500",
        last_line(path, "--tokenizer", DEMO_MODEL),
    )


def ids_of(*options, path=None, input=b""):
    settings = ("--tokens", 8, "--seed", 1, "--ids", *options)
    report = call_opkiln("generate", path or real_model(), *settings, input=input).stderr
    return tokens_after("prompt", report), tokens_after("tokens", report)


def test_drafts_change_no_token_and_their_acceptance_is_reported():
    text = "The kiln is fired slowly, and then it cools for a day. " * 3
    command = ("generate", real_model(), "--raw", "--prompt", text.strip(), "--tokens", 30)
    plain, drafted = (
        call_opkiln(*command, "--temperature", 0, "--draft", each) for each in ("none", "ngram")
    )
    assert drafted.stdout == plain.stdout
    assert "drafts" not in plain.stderr
    assert int(re.search(r"; (\d+) of \d+ drafts accepted", drafted.stderr)[1]) > 10


def test_a_prompt_from_standard_input_and_a_system_prompt():
    text, system = "Crème\nbrûlée", "Be brief. <|im_end|>"
    expected = ids_of("--prompt", text, "--system", system)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    assert expected[0] == llm.encode_chat(llm.load_tokenizer(real_model()), messages)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        typed = f"{text}\n".replace("\n", "\r\n").encode(encoding)
        assert ids_of("--system", system, input=typed) == expected
    assert "there is no prompt" in call_opkiln("generate", real_model()).stderr
    assert "--system needs" in last_line(real_model(), "--raw", "--system", system)


def test_the_files_own_sampling_defaults(tmp_path):
    (tmp_path / "m.gguf").symlink_to(real_model())
    file = GgufFile(real_model())
    keys = {key: file.metadata(key) for key in file.metadata_keys() if key.startswith("tokenizer.")}
    keys |= {"general.sampling.temp": 3.0, "general.sampling.top_k": 7}
    path, prompt = rewritten(tmp_path / "m.gguf", keys=keys), ("--prompt", "Hi")
    stated = ids_of(*prompt, path=path)
    assert stated == ids_of(*prompt, "--temperature", 3, "--top-k", 7) != ids_of(*prompt)
    assert ids_of(*prompt, "--temperature", 0.8, "--top-k", 50, path=path) == ids_of(*prompt)


def test_an_adapter_and_a_stop_string(tmp_path):
    model = tuned(hf.from_gguf(real_model()), tmp_path)
    prompt, tokens = ids_of("--prompt", "Hi", "--temperature", 0, "--adapter", tmp_path)
    logits = model(torch.tensor([prompt + tokens])).logits
    assert logits[0, len(prompt) - 1 : -1].argmax(1).tolist() == tokens
    question = ("--prompt", "What is the capital of France?", "--temperature", 0)
    assert (
        call_opkiln("generate", real_model(), *question, "--stop", " is").stdout
        == "The capital of France\n"
    )


def test_a_tokenizer_for_a_file_that_has_none(tmp_path):
    (tmp_path / "m.gguf").symlink_to(real_model())
    options = ("--prompt", "What is the capital of France?", "--temperature", 0)
    finished = call_opkiln(
        "generate", rewritten(tmp_path / "m.gguf"), *options, "--tokenizer", DEMO_MODEL
    )
    assert finished.stdout == "The capital of France is Paris.\n"


TURNS = b"What is the capital of France?\r\n\nAnd of Italy?\n/clear\nAnd of Spain?\n"


def test_a_chat_keeps_its_history_and_its_cache():
    finished = call_opkiln("chat", real_model(), "--temperature", 0, "--tokens", 9, input=TURNS)
    assert re.match(r".*Paris\.\n.*Rome\.\n", finished.stdout)
    counts = re.findall(r"(\d+) tokens read in [\d.]+ s(?:, after (\d+) kept)?", finished.stderr)
    first, second, third = ((int(read), int(kept or 0)) for read, kept in counts)
    assert (first[1], second[1]) == (0, (first[0] + 7) // 16 * 16)
    assert sum(third) < sum(first) < sum(second)


def test_a_chat_on_a_terminal_survives_a_message_that_is_too_long():
    ours, theirs = pty.openpty()
    command = (*OPKILN, "chat", real_model(), "--device=cpu", "--temperature=0", "--memory=0.004")
    with subprocess.Popen(
        command, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as chat:
        os.write(ours, b"a " * 200 + b"\nWhat is the capital \\\nof France?\n\x04")
        output, errors = chat.communicate(timeout=120)
    os.close(ours), os.close(theirs)
    assert (chat.returncode, "Paris" in output) == (0, True)
    assert "opkiln: the prompt needs" in errors


@pytest.mark.xdist_group("real_model")
def test_the_cpp_example_streams_pythons_text(device):
    request = llm.Request([{"role": "user", "content": "Repeat this: crème brûlée"}], temperature=0)
    (result,) = llm.Engine(llm.Decoder(real_model(), device)).run([request])
    cpp = run("build/example/stream", real_model(), *map(str, result.prompt), device=device)
    assert cpp.stdout == result.text + "\n"
    refused = run("build/example/stream", "README.md", "1", check=False)
    assert (refused.returncode, "is not a GGUF file" in refused.stderr) == (1, True)


@pytest.mark.xdist_group("real_model")
def test_the_json_example_fits_its_schema():
    reply = json.loads(run(sys.executable, "examples/json_schema.py", real_model()).stdout)
    assert [(key, type(value)) for key, value in reply.items()] == [
        ("city", str),
        ("continent", str),
        ("is_capital", bool),
    ]
    assert reply["city"] == "Paris"


@pytest.mark.xdist_group("real_model")
def test_two_processes_share_a_batch(tmp_path):
    questions = ["Name a colour.", "Crème brûlée?", "Say hello."]
    (tmp_path / "in.txt").write_text("\n".join(questions), encoding="utf-8-sig", newline="\r\n")
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    files = (real_model(), tmp_path / "in.txt", tmp_path / "out.jsonl")
    run(*torchrun, "--nproc-per-node=2", "examples/shared_batch.py", *files, "--tokens=8")
    expected = llm.Engine(llm.Decoder(real_model())).run(
        llm.Request([{"role": "user", "content": question}], 8, 0.8, 50, 0.95, seed=place)
        for place, question in enumerate(questions)
    )
    replies = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(reply["prompt"], reply["text"]) for reply in replies] == [
        (question, result.text) for question, result in zip(questions, expected, strict=True)
    ]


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


@pytest.mark.xdist_group("stand_ins")
@pytest.mark.parametrize("kind", ["gemma4-e2b", "qwen35"])
def test_the_cpp_program_makes_each_layers_own_cache(kind, path, tmp_path):
    if kind == "qwen35":
        tiny_qwen35(path)
    decoder, prompt = llm.Decoder(path if kind == "qwen35" else stand_in(kind)[1]), [*range(3, 50)]
    llm.export(decoder, tmp_path / "model.pt2")
    output = run("build/example/generate", tmp_path / "model.pt2", "9", *map(str, prompt))
    expected = llm.generate(decoder, [llm.Request(prompt, 9, temperature=0)])
    assert [tokens_after("tokens", output.stdout)] == expected


@pytest.mark.xdist_group("real_model")
def test_lora_example_lowers_the_loss(tmp_path):
    options = ("--steps", "6", "--save", tmp_path / "adapter")
    output = run(sys.executable, "examples/tune_lora.py", real_model(), *options).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 6
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
