"""The registered operators against the table, and against what has been released."""

import torch

import opkiln
from py_tests.support.programs import ROOT
from py_tests.table import OPERATORS


def registered():
    schemas = torch._C._jit_get_all_schemas()
    return {(s.name, s.overload_name): s for s in schemas if s.name.startswith("opkiln::")}


def released():
    lines = (ROOT / "py_tests/stored/schemas.txt").read_text().splitlines()
    return {(s.name, s.overload_name): s for s in map(torch._C.parse_schema, lines)}


def test_every_operator_has_a_row_and_a_python_function():
    names = {".".join(filter(None, key)).removeprefix("opkiln::") for key in registered()}
    names.remove("_gguf_expand")  # what gguf_dequantize and gguf_embedding are made of
    names.remove("_gguf_cross_entropy_with_gradient")  # what autograd calls
    names.remove("_gguf_lora_linear")  # what opkiln.hf gives PEFT's layers
    names.remove("_decoder")  # what llm.Decoder calls
    for name in (name for name, row in OPERATORS.items() if row.written):
        names.remove(f"_{name}")  # the form that tracers record
    assert names == set(OPERATORS)
    assert {name.replace(".", "_") for name in names} <= set(opkiln.__all__)


def test_released_programs_still_run():
    today = registered()
    for key, schema in released().items():
        assert key in today, f"{schema} is gone"
        assert today[key].is_backward_compatible_with(schema), f"{today[key]} breaks {schema}"


def test_every_schema_is_on_record():
    assert registered().keys() == released().keys(), "add it to py_tests/stored/schemas.txt"
