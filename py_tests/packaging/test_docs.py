"""The examples, links and tables of the README and docs/."""

import re

import pytest

import opkiln
from benchmarks import report
from py_tests.support.programs import ROOT, run
from py_tests.support.real_gguf import real_model

pytestmark = pytest.mark.whole_program

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(language):
    pattern = re.compile(f"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    blocks = [block for page in PAGES for block in pattern.findall(page.read_text())]
    assert blocks
    return blocks


def test_python_examples_run():
    for block in blocks_of("python"):
        exec(block, {})


@pytest.mark.xdist_group("real_model")
def test_examples_that_need_a_model_run_on_the_cpu(tmp_path, monkeypatch):
    for name in ("model.gguf", real_model().name):
        (tmp_path / name).symlink_to(real_model())
    monkeypatch.chdir(tmp_path)
    for block in blocks_of("py"):
        exec(block.replace('"cuda"', '"cpu"'), {})


@pytest.mark.xdist_group("real_model")
def test_the_cpp_examples_build_against_the_installed_package(tmp_path):
    sources, (linking,) = blocks_of("cpp"), blocks_of("cmake")
    includes, bodies = zip(*(source.split("\n\n", 1) for source in sources), strict=True)
    main = "".join(f"{{\n{body}}}\n" for body in bodies).replace("at::kCUDA", "at::kCPU")
    main = main.replace("model.gguf", str(real_model()))
    lines = [*includes, "#include <iostream>", f"int main() {{\n{main}}}\n"]
    (tmp_path / "app.cpp").write_text("\n".join(lines))
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
        + linking
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={opkiln.__path__[0]}")
    run("cmake", "--build", tmp_path)
    assert re.fullmatch(r".+\[4\]", run(tmp_path / "app").stdout, re.DOTALL)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
                assert anchor in anchors, (page.name, path, anchor)


def test_performance_page_shows_the_recorded_results():
    assert report.PAGE.read_text() == report.page(), "run ./dev bench --report"
