"""Every operator under opcheck, torch.compile, torch.export and TorchScript."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import opkiln
from py_tests.support.torchscript import needs_torchscript
from py_tests.table import OPERATORS, each_operator
from py_tests.table.row import Make, assert_same, first_of, floats_of, tensors_of

pytestmark = pytest.mark.whole_program


def with_gradients(row, arguments):
    for tensor in floats_of(arguments).values():
        tensor.requires_grad_(row.derivatives > 0)
    return arguments


def script_calling(row, arguments, body="return {call}"):
    """Compiles a TorchScript function of the operator's arguments and a weight `w`."""
    call = f"torch.ops.opkiln.{row.base_name}({', '.join(f'{name}={name}' for name in arguments)})"
    first = call + ("[0]" if len(row.op._schema.returns) > 1 else "")
    types = {argument.name: argument.type.annotation_str for argument in row.op._schema.arguments}
    typed = [f"{name}: {types[name]}" for name in arguments]
    source = f"def run(w, {', '.join(typed)}):\n    {body.format(call=call, first=first)}\n"
    return torch.jit.CompilationUnit(source).run


@each_operator()
def test_opcheck(row, device):
    make = Make(device)
    for arguments in (row.sample(make, 4, 33), *list(row.variants(make))[-1:]):
        names = [argument.name for argument in row.op._schema.arguments]
        ordered = dict(with_gradients(row, arguments))
        leading = [ordered.pop(name) for name in names[:1]]
        torch.library.opcheck(row.op, tuple(leading), ordered)


@pytest.fixture
def state_rows_stand_alone(row):
    """Dynamo would tie the 3 rows of a convolution's state to the first batch of 3."""
    with torch.fx.experimental._config.patch(use_duck_shape=row.name != "causal_conv1d"):
        yield


@each_operator()
@pytest.mark.usefixtures("state_rows_stand_alone")
def test_compiles_once_for_all_sizes(row, device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(row.function, backend=counter, fullgraph=True, dynamic=True)
    counts = set()  # A float argument makes the first call reach the back end twice.
    for size in ((3, 50), (7, 1031), (12, 9)):
        arguments = with_gradients(row, row.sample(Make(device), *size))
        result = row.run(arguments, compiled) if row.written else compiled(**arguments)
        counts.add(counter.frame_count)
        row.check(result, **arguments)
        if row.derivatives > 0:
            inputs = list(floats_of(arguments).values())
            ours = torch.autograd.grad(first_of(result).sum(), inputs)
            eager = torch.autograd.grad(first_of(row.op(**arguments)).sum(), inputs)
            for name, a, b in zip(floats_of(arguments), ours, eager, strict=True):
                slack = 2e-6 * b.abs().max().item() if name in row.finished_by_torch else 0
                torch.testing.assert_close(a, b, rtol=0, atol=slack, equal_nan=True)
    assert counts in ({1}, {2})


@each_operator()
def test_exported_program_survives_saving_and_other_sizes(row, device):
    class Module(torch.nn.Module):
        def forward(self, tensors):
            return row.op(**example | tensors)

    example = row.sample(Make(device), 3, 50)
    # Every size that differs between samples is dynamic.
    sizes = {name: t.shape for name, t in tensors_of(row.sample(Make(device), 9, 70)).items()}
    shapes = {
        name: [
            torch.export.Dim.DYNAMIC if a != b else None
            for a, b in zip(t.shape, sizes[name], strict=True)
        ]
        for name, t in tensors_of(example).items()
    }
    program = torch.export.export(Module(), (tensors_of(example),), dynamic_shapes=(shapes,))
    arguments = row.sample(Make(device), 7, 130)
    for exported in (program, program.run_decompositions()):
        file = io.BytesIO()
        torch.export.save(exported, file)
        loaded = torch.export.load(file).module()
        assert_same(
            row.run(arguments, lambda run=loaded, **given: run(tensors_of(given))),
            row.run(arguments),
        )


def test_aotinductor_runs_every_operator(tmp_path):
    rows = [row for row in OPERATORS.values() if not row.is_random]
    samples = [row.sample(Make("cpu"), 3, 50) for row in rows]
    for name in ("gguf_dequantize", "gguf_embedding"):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            rows.append(OPERATORS[name])
            samples.append(rows[-1].sample(Make("cpu"), 3, 50) | {"dtype": dtype})
    for changes in ({"biases": None}, {"biases": []}):
        rows.append(OPERATORS["gguf_normed_linear"])
        samples.append(rows[-1].sample(Make("cpu"), 3, 50) | changes)

    class Module(torch.nn.Module):
        def forward(self, inputs):
            calls = zip(rows, samples, inputs, strict=True)
            return [row.run(sample | tensors) for row, sample, tensors in calls]

    inputs = [tensors_of(sample) for sample in samples]
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(Module(), (inputs,)), package_path=str(tmp_path / "all.pt2")
    )
    assert_same(torch._inductor.aoti_load_package(package)(inputs), Module()(inputs))


@needs_torchscript
@each_operator()
def test_torchscript_survives_saving(row, device):
    arguments = row.sample(Make(device), 4, 60)
    loaded = torch.jit.load(io.BytesIO(script_calling(row, arguments).save_to_buffer()))
    for _ in range(3):  # The optimiser steps in after the first calls.
        assert_same(row.run(arguments | {"w": torch.ones(1)}, loaded), row.run(arguments))


@needs_torchscript
@each_operator()
def test_python_function_can_be_scripted(row, device):
    arguments = row.sample(Make(device), 4, 60)
    assert_same(row.run(arguments, torch.jit.script(row.function)), row.run(arguments))


@pytest.mark.parametrize("compiler", ["inductor", "torchscript"])
@each_operator(lambda row: row.is_random)
def test_two_random_calls_are_not_merged(row, compiler, device):
    def difference(w, **arguments):
        first, second = (tree_leaves(row.op(**arguments))[0] for _ in range(2))
        return w * (first - second)

    arguments = row.sample(Make(device), 200, 60)
    if compiler == "inductor":
        function = torch.compile(difference, fullgraph=True)
    else:
        function = script_calling(row, arguments, "return w * ({first} - {first})")
    w = torch.ones(200, device=device, requires_grad=True)
    results = [function(w=w, **arguments) for _ in range(3)]
    assert all(result.count_nonzero() > 100 for result in results)
    assert not torch.equal(results[1], results[2])


@pytest.mark.parametrize("is_scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_numbers_as_settings_compile_and_script(is_scripted, device):
    def step(logits, temperature: float):
        return opkiln.sample(logits, temperature, top_k=1, top_p=0.9)[0]

    logits = Make(device).normal(5, 100)
    function = torch.jit.script(step) if is_scripted else torch.compile(step, fullgraph=True)
    for temperature in (0.5, 0.7, 1.3):
        assert torch.equal(function(logits, temperature), logits.argmax(dim=1))


def test_manual_seed_reproduces_compiled_draws(device):
    compiled = torch.compile(opkiln.sample, fullgraph=True)
    logits = Make(device).normal(100, 50)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(compiled(logits)[0])
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_compiled_code_sees_the_real_memory_order(device):
    def block(x, bias):
        return opkiln.gelu_forward(opkiln.vector_add(x, bias)) * 2

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for shape in ((2, 3, 5, 7), (4, 6, 9, 8)):
        x = Make(device).normal(*shape).contiguous(memory_format=torch.channels_last)
        bias = Make(device).normal(shape[1], 1, 1)
        assert_same(compiled(x, bias), block(x, bias))
