"""What every operator promises in eager mode."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from py_tests.support.layouts import LAYOUTS, spread
from py_tests.table import OPERATORS, each_operator, each_operator_and_dtype
from py_tests.table.row import Make, assert_same, first_of, tensors_of


@pytest.mark.sanitize
@each_operator_and_dtype()
def test_values(row, dtype, device):
    for arguments in row.samples(Make(device, dtype)):
        before = {name: tensor.clone() for name, tensor in tensors_of(arguments).items()}
        result = row.run(arguments)
        row.check(result, **arguments)
        assert_same(tensors_of(arguments), before)
        assert_same(row.run(arguments), result)


@pytest.mark.cuda
@pytest.mark.racecheck
@each_operator()
def test_small_calls(row):
    """These take each family's usual kernels through the slow sanitizers."""
    make = Make("cuda", row.dtypes[:3][-1])
    for arguments in (row.sample(make, 3, 264), row.sample(Make("cuda", row.dtypes[0]), 5, 83)):
        row.check(row.run(arguments), **arguments)


@pytest.mark.sanitize
@each_operator_and_dtype()
def test_each_operand_in_each_layout(row, dtype, device):
    arguments = row.sample(Make(device, dtype), 5, 83)
    for name, tensor in tensors_of(arguments).items():
        for layout in (layout for layout in LAYOUTS if row.takes(name, layout)):
            view = layout(tensor)
            result = row.run(arguments | {name: view})
            dense = arguments | {name: view.clone(memory_format=torch.contiguous_format)}
            if row.ignores_layout:
                assert_same(result, row.run(dense))
            else:
                row.check(result, **dense)


@each_operator()
def test_more_rows_than_a_grid_dimension(row, device):
    arguments = row.sample(Make(device), 65537, 3)
    row.check(row.run(arguments), **arguments)


@each_operator_and_dtype()
def test_meta_gives_the_real_shapes_and_strides(row, dtype, device):
    def describe(result):
        return [(t.shape, t.stride(), t.dtype) for t in tree_leaves(result)]

    def on_meta(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")

    samples = row.samples(Make(device, dtype))
    plain = row.sample(Make(device, dtype), 5, 8)
    for layout in LAYOUTS:
        views = {k: layout(t) for k, t in tensors_of(plain).items() if row.takes(k, layout)}
        samples.append(plain | views)
    for arguments in samples:
        meta = arguments | {name: on_meta(t) for name, t in tensors_of(arguments).items()}
        assert describe(row.run(meta)) == describe(row.run(arguments))


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@each_operator()
def test_errors_name_the_operator_the_argument_and_the_cause(row, device):
    make = Make(device)
    cases = list(row.invalid(make))
    assert cases
    for changes, message in cases:
        with pytest.raises(RuntimeError, match=f"opkiln::{row.base_name}: .*{message}"):
            row.op(**row.sample(make, 4, 6) | changes)


@each_operator(lambda row: len(tensors_of(row.sample(Make("meta"), 4, 6))) > 1)
def test_operands_on_different_devices_are_refused(row, device):
    arguments = row.sample(Make(device), 4, 6)
    for name, tensor in tensors_of(arguments).items():
        stray = tensor.to("meta" if device == "cpu" else "cpu")
        with pytest.raises(
            RuntimeError, match=f"opkiln::{row.base_name}: .* must be on the device of"
        ):
            row.op(**arguments | {name: stray})


@each_operator()
def test_python_function_is_the_operator(row, device):
    arguments = row.sample(Make(device), 4, 60)
    assert_same(row.run(arguments, row.function), row.run(arguments))


@each_operator(lambda row: row.written)
def test_autograd_notices_what_is_written(row, device):
    for name in row.written:
        arguments = row.sample(Make(device), 4, 6)
        tensor = first_of(arguments[name])
        loss = (torch.ones_like(tensor, requires_grad=True) * tensor).sum()
        row.op(**arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.cuda
@each_operator()
def test_runs_on_the_current_stream_without_waiting_for_it(row):
    arguments = row.sample(Make("cuda"), 4, 600)
    expected = row.run(arguments)
    late = {name: torch.zeros_like(t) for name, t in tensors_of(arguments).items()}
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        row.run(arguments)  # A stream's first allocation may wait for the device.
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        for name, tensor in late.items():
            tensor.copy_(arguments[name])
        result = row.run(arguments | late)
    assert not side.query()
    side.synchronize()
    assert_same(result, expected)


@pytest.mark.cuda
@each_operator()
def test_graph_replay_follows_its_inputs(row):
    arguments = row.sample(Make("cuda"), 4, 40000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = row.op(**arguments) if not row.written else row.run(arguments)
    for _ in range(2):
        for name, fresh in tensors_of(row.sample(Make("cuda"), 4, 40000)).items():
            arguments[name].copy_(fresh)
        graph.replay()
        row.check(result, **arguments)


@pytest.mark.cuda
@pytest.mark.racecheck
@pytest.mark.parametrize("name", ["vector_add", "matmul", "top_k_sampling_from_probs"])
def test_small_calls_of_the_rarer_kernels(name):
    """Strided operands, a product in float64, and enough rows for a second sampling kernel."""
    row, make = OPERATORS[name], Make("cuda", torch.float64 if name == "matmul" else torch.float32)
    arguments = row.sample(make, *((133, 128256) if row.is_random else (5, 83)))
    if name == "vector_add":
        arguments["a"] = spread(arguments["a"])
    if row.is_random:
        arguments["top_k"].fill_(5)
    row.check(row.run(arguments), **arguments)
