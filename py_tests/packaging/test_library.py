"""Loading the library, and the checks around it."""

import re
import shutil
import sys
from dataclasses import replace
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
import torch
from scikit_build_core.build import prepare_metadata_for_build_wheel

import opkiln
from opkiln import _info
from py_tests.support.programs import ROOT, run
from tools import gpu_check

pytestmark = pytest.mark.whole_program


def test_load_library_alone_gives_everything():
    program = f"""
import sys, torch
torch.ops.load_library({opkiln.library_path()!r})
def step(x):
    y = torch.ops.opkiln.gelu_forward(x)
    return y.sum(), torch.ops.opkiln.sample(y, top_k=torch.tensor([1]))[0]
x = torch.tensor([[0.0, 9.0]], requires_grad=True)
loss, token = torch.compile(step, fullgraph=True, backend="aot_eager")(x)
loss.backward()
print(x.grad.tolist(), token.tolist(), "opkiln" in sys.modules)
"""
    assert run(sys.executable, "-c", program).stdout == "[[0.5, 1.0]] [1] False\n"


def test_another_torch_version_is_refused_in_plain_words(tmp_path):
    package = shutil.copytree(Path(opkiln.__file__).parent, tmp_path / "opkiln")
    record = package / "lib" / "opkiln-build.json"
    record.write_text(record.read_text().replace(f'"{opkiln.BUILD.torch}"', '"2.3"'))
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import opkiln"
    assert (
        "opkiln was built for torch 2.3, but"
        in run(sys.executable, "-c", program, check=False).stderr
    )


def test_gpu_check_fails_without_a_gpu():
    finished = run(sys.executable, "-m", "tools.gpu_check", check=False)
    assert finished.returncode == 1
    assert "needs a GPU" in finished.stderr


def test_a_step_of_gpu_check_has_its_log_while_it_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "echo 1 failed; cp build/gpu-check/hopper-memcheck-1-3.log seen; exit 1"
    outcome = gpu_check.run(gpu_check.Step("hopper: memcheck 1/3", ["sh", "-c", script], {}))
    assert (outcome["passed"], outcome["summary"]) == (False, "1 failed")
    assert Path("seen").read_text() == "1 failed\n"


def test_info_names_the_build_and_the_kernels_in_use(device):
    output = run(sys.executable, "-m", "opkiln", "info", device=device).stdout
    assert f"opkiln {opkiln.__version__}, built for torch {opkiln.BUILD.torch}" in output
    assert opkiln.library_path() in output
    assert all(f"sm_{name}" in output for name in opkiln.BUILD.architectures)
    assert bool(re.search(r"cuda:0: .*, \w+ kernels", output)) == (device == "cuda")


@pytest.mark.parametrize(
    ("built", "card", "path"),
    [
        ("80 90a", (9, 0), "hopper"),
        ("80 90a", (8, 6), "portable"),
        ("80 90a", (12, 0), "cluster"),
        ("80", (12, 0), "portable"),
        ("80 100", (9, 0), None),
        ("80 90a", (7, 5), None),
        ("86", (8, 0), None),
        ("86", (9, 0), "portable"),
        ("89 120", (9, 0), None),
    ],
)
def test_which_cards_a_build_serves(built, card, path, monkeypatch):
    monkeypatch.setattr(_info, "BUILD", replace(opkiln.BUILD, architectures=tuple(built.split())))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.delenv("OPKILN_PORTABLE", raising=False)
    monkeypatch.delenv("OPKILN_EMULATE", raising=False)
    assert _info.cuda_path() == path


KERNELS_IN_USE = """
import opkiln, torch
x, data = torch.ones(64, 4096, device="cuda"), torch.zeros(14336, 2304, device="cuda").byte()
with torch.profiler.profile() as profile:
    opkiln.sample(x), opkiln.gguf_linear(x.half(), data, 12), torch.cuda.synchronize()
print(*(event.name for event in profile.events()))
"""


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("card", "words"),
    [
        ("rtx3090", ["sample_by_block", "MmaSync"]),
        ("rtx5090", ["sample_by_cluster", "MmaSync"]),
        ("voodoo", ['must be a100, rtx3090 or rtx5090, but is "voodoo"']),
    ],
)
def test_an_emulated_card_gets_its_own_kernels(card, words, monkeypatch):
    if _info.cuda_path() == "portable":
        pytest.skip("needs a card with clusters")
    monkeypatch.setenv("OPKILN_EMULATE", card)
    finished = run(sys.executable, "-c", KERNELS_IN_USE, device="cuda", check=False)
    assert all(word in finished.stdout + finished.stderr for word in words)


def test_a_wheel_needs_the_torch_that_it_is_built_against(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    metadata = PathDistribution(tmp_path / prepare_metadata_for_build_wheel(str(tmp_path)))
    assert f"torch=={opkiln.BUILD.torch}.*" in metadata.requires
    assert metadata.version == opkiln.__version__


def test_includes_go_one_way():
    layers = ["kernels", "ops", "registration"]
    for level, layer in enumerate(layers):
        for path in filter(Path.is_file, (ROOT / layer).rglob("*")):
            included = set(re.findall(r'#include ["<](\w+)/', path.read_text()))
            assert not included & {*layers[level + 1 :]}, path
            assert layer == "registration" or "opkiln" not in included, path
            assert path.suffix not in (".cu", ".cuh") or not included & {"ATen", "c10", "torch"}, (
                path
            )


def test_no_test_imports_another():
    for path in (ROOT / "py_tests").rglob("*.py"):
        assert not re.search(r"^from py_tests\S*\.test_", path.read_text(), re.MULTILINE), path
