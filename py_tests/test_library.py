"""Loading the library, and the checks around it."""

import shutil
import sys
from pathlib import Path

import opkiln
from benchmarks import report
from py_tests.test_examples import ROOT, run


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


def test_performance_page_shows_the_recorded_results():
    assert report.PAGE.read_text() == report.page(), "run ./dev bench --report"


def test_python_examples_in_the_docs_run():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    blocks = [
        part.split("```")[0] for page in pages for part in page.read_text().split("```python\n")[1:]
    ]
    assert blocks
    for block in blocks:
        exec(block, {})
