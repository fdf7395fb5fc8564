"""SmolLM2 in a Q4_K_M file by llama.cpp, beside transformers and llama.cpp themselves."""

import re
import subprocess
import sys
from pydoc_data.topics import topics

import gguf
import pytest
import torch
import transformers

from opkiln import hf, llm
from opkiln.gguf_file import GgufFile
from py_tests.support.programs import run
from py_tests.support.real_gguf import cut_model, real_model
from py_tests.support.real_vocabularies import header_of
from py_tests.support.tiny_models import all_logits, tuned, with_tokenizer
from py_tests.support.tiny_qwen35 import tiny_qwen35

pytestmark = [pytest.mark.whole_program, pytest.mark.xdist_group("real_model")]

# A chapter of the Python manual, with single spaces.
TEXT = " ".join(topics["execmodel"].split())


@pytest.fixture(scope="module")
def tokenizer():
    return llm.load_tokenizer(real_model())


@pytest.fixture(scope="module")
def decoder():
    return llm.Decoder(real_model())


def test_logits_match_transformers_on_the_dequantized_weights(decoder, tokenizer):
    path = real_model()
    tokens = torch.tensor([tokenizer.encode(TEXT)[:200]])
    with torch.no_grad():
        dense = transformers.AutoModelForCausalLM.from_pretrained(
            path.parent, gguf_file=path.name, dtype=torch.float32
        )
        assert all(parameter.is_floating_point() for parameter in dense.parameters())
        expected = dense(tokens).logits
    for ours in (all_logits(decoder, tokens), hf.from_gguf(path)(tokens).logits):
        torch.testing.assert_close(ours, expected, rtol=0, atol=2e-3)


def llama_cpp(program, *arguments):
    report = subprocess.run([program, *arguments], capture_output=True, text=True, check=True)
    return report.stdout + report.stderr


def assert_perplexity(path, text, chunks):
    report = llama_cpp(
        "llama-perplexity", "-m", path, "-f", text, "-c", "256", "--chunks", str(chunks)
    )
    theirs = float(re.search(r"PPL = ([\d.]+)", report)[1])
    options = (text, "--context", "256", "--chunks", str(chunks))
    output = run(sys.executable, "examples/perplexity.py", path, *options).stdout
    ours = float(re.fullmatch(rf"perplexity: ([\d.]+) on {127 * chunks} tokens\n", output)[1])
    print(f"perplexity: opkiln {ours:.4f}, llama.cpp {theirs}")
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize(("mix", "chunks"), [("Q4_K_M", 6), ("IQ3_M", 2), ("IQ2_M", 2)])
def test_perplexity_is_within_a_percent_of_llama_cpps(mix, chunks, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    path, text = real_model(), ("-f", tmp_path / "text", "-c", "256", "--chunks")
    if mix != "Q4_K_M":
        importance, source, path = tmp_path / "imatrix.gguf", path, tmp_path / "model.gguf"
        llama_cpp("llama-imatrix", "-m", source, *text, "1", "-o", importance)
        llama_cpp(
            "llama-quantize", "--allow-requantize", "--imatrix", importance, source, path, mix
        )
        types = {
            gguf.GGMLQuantizationType(GgufFile(path).packed(n).type).name for n in GgufFile(path)
        }
        assert {"IQ3_M": "IQ3_S", "IQ2_M": "IQ2_S"}[mix] in types
    assert_perplexity(path, tmp_path / "text", chunks)


def test_a_random_qwen35_has_llama_cpps_perplexity(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 256}
    tiny_qwen35(tmp_path / "bare.gguf", (), vocab_size=49152, layer_types=kinds, **sizes)
    path = with_tokenizer(tmp_path / "bare.gguf", tmp_path / "model.gguf", header_of(real_model()))
    assert_perplexity(path, tmp_path / "text", 2)


@pytest.mark.cuda
def test_the_whole_model_gives_the_cpus_greedy_tokens_on_a_gpu(decoder):
    questions = ("What is a kiln for?", "Count from one to twenty.", f"Summarize: {TEXT[:900]}")
    requests = [llm.Request([{"role": "user", "content": q}], 48, temperature=0) for q in questions]
    ours = llm.Engine(llm.Decoder(real_model(), "cuda", torch.float32), chunk=100).run(requests)
    assert ours == llm.Engine(decoder).run(requests)


def test_an_adapter_on_the_whole_model_gives_pefts_logprobs(decoder, tokenizer, tmp_path):
    model, tokens = (
        tuned(hf.from_gguf(real_model()), tmp_path, lora_alpha=1),
        tokenizer.encode(TEXT)[:60],
    )
    requests = [
        llm.Request(tokens, 0, prompt_logprobs=True, adapter=adapter)
        for adapter in (llm.Adapter(decoder, tmp_path), None)
    ]
    ours, plain = (result.prompt_logprobs for result in llm.Engine(decoder).run(requests))
    ids = torch.tensor(tokens)
    expected = (
        model(ids[None, :-1]).logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()
    )
    assert ours == pytest.approx(expected, abs=2e-3)
    assert plain != pytest.approx(expected, abs=0.1)


def test_the_whole_model_compiles(decoder):
    compiled, table = (
        torch.compile(decoder, fullgraph=True, dynamic=True),
        torch.arange(4).view(2, 2),
    )
    ours, eager = ([cache.zero_() for cache in decoder.new_caches(4)] for _ in range(2))
    for start, length in ((0, 9), (9, 5)):
        inputs = torch.randint(49152, (2, length)), torch.full((2,), start), table
        torch.testing.assert_close(compiled(*inputs, ours), decoder(*inputs, eager))
    torch.testing.assert_close(ours, eager)


@pytest.mark.parametrize(
    ("dtype", "bound"), [(torch.float32, 1e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
)
def test_real_weights_on_each_device_agree_with_float32_on_the_cpu(dtype, bound, device):
    tokens = torch.randint(4096, (3, 150))
    expected = all_logits(llm.Decoder(cut_model()), tokens)
    decoder = llm.Decoder(cut_model(), device, dtype)
    # A long chunk, a short one and single tokens take different kernels.
    table, caches = torch.arange(30, device=device).view(3, 10), decoder.new_caches(30)
    for begin, end in ((0, 130), (130, 148), (148, 149), (149, 150)):
        starts = torch.full((3,), begin, device=device)
        logits = decoder(tokens[:, begin:end].to(device), starts, table, caches).float().cpu()
        assert (logits - expected[:, end - 1]).norm() < bound * expected[:, end - 1].norm()


def test_the_policy_gradient_example_samples_from_the_model_that_it_trains():
    options = ("--steps", "3", "--samples", "4", "--tokens", "12")
    output = run(sys.executable, "examples/policy_gradient.py", real_model(), *options).stdout
    gaps = [float(gap) for gap in re.findall(r"differ by ([\d.]+)", output)]
    assert len(gaps) == 3
    assert max(gaps) < 0.01
