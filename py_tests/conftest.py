import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import opkiln
from py_tests.table import FAMILIES

# Or each process that compiles first builds and loads a probe for every instruction set.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# The same examples on every run, so that a failure can be repeated.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=120,
    suppress_health_check=list(HealthCheck),
)
# --hypothesis-profile=long, with --hypothesis-seed=N to repeat a run.
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=3000
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", help="run only part I/N of the selected tests")
    parser.addoption(
        "--family", action="append", choices=FAMILIES, help="leave out other families' own tests"
    )


def _row_of(item):
    return item.callspec.params.get("row") if hasattr(item, "callspec") else None


def _family_of(item):
    """By the test's row of the table, or else by its file's name. None for a shared test."""
    row = _row_of(item)
    for family, rows in FAMILIES.items():
        if any(row is own for own in rows) or item.path.name.startswith(f"test_{family}"):
            return family
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if families := config.getoption("family"):
        items[:] = [item for item in items if _family_of(item) in (None, *families)]
    part, parts = map(int, config.getoption("shard").split("/"))
    items[:] = items[part - 1 :: parts]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (
        opkiln.BUILD.architectures and torch.cuda.is_available()
    ):
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()  # A dozen workers share the card.
