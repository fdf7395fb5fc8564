"""What the Adam operators promise beyond one step's values."""

import pytest
import torch

import opkiln
from py_tests.table import OPERATORS, each_operator
from py_tests.table.optim import SETTINGS, many_arguments, state_for
from py_tests.table.row import Make, assert_same, tensors_of

each_adam = each_operator(lambda row: row.name.startswith("adam"))
MANY = OPERATORS["adam_update_many"]


def snapshot(arguments):
    return {name: tensor.clone() for name, tensor in tensors_of(arguments).items()}


@each_adam
def test_a_refused_call_changes_nothing(row, device):
    for changes, _ in row.invalid(Make(device)):
        arguments = row.sample(Make(device), 4, 6) | changes
        before = snapshot(arguments)
        with pytest.raises(RuntimeError, match="opkiln::"):
            row.op(**arguments)
        assert_same(tensors_of(arguments), before)
        assert all(
            tensor._version == 0
            for name, tensor in tensors_of(arguments).items()
            if name.startswith("params")
        )


@pytest.mark.parametrize("update", [opkiln.adam_update, opkiln.adamw_update])
def test_epsilon_does_not_vanish_in_float16(update, device):
    params = Make(device, torch.float16).normal(5000)
    before, grads, m, v = params.clone(), *(torch.zeros_like(params) for _ in range(3))
    update(params, grads, m, v, 1e-3, 0.9, 0.999, 1e-8, 0.0, 1)
    assert_same((params, m, v), (before, grads, grads))


def test_a_parameter_cannot_be_updated_while_autograd_records(device):
    state = state_for(Make(device), (5,))
    state["params"].requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        opkiln.adam_update(**state, lr=0.1, **SETTINGS, step=1)


def test_an_update_before_backward_is_caught(device):
    state = state_for(Make(device), (5,))
    p = state["params"].requires_grad_()
    y = (p * p).sum()
    with torch.no_grad():
        opkiln.adamw_update(**state, lr=0.1, **SETTINGS, step=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.sanitize
def test_interleaved_views_of_one_buffer(device):
    state = state_for(Make(device), (3000,))
    buffer = torch.stack(list(state.values()), dim=1)
    for tensors in (state.values(), buffer.unbind(1)):
        opkiln.adam_update(*tensors, lr=0.1, **SETTINGS, step=2)
    assert_same(buffer.unbind(1), list(state.values()))


@pytest.mark.sanitize
def test_an_overflow_skips_the_step(device):
    arguments = MANY.sample(Make(device), 4, 3000) | {"found_inf": torch.ones((), device=device)}
    arguments["grads_1"][0, 0] = torch.inf
    before = snapshot(arguments)
    MANY.op(**arguments)
    assert_same(tensors_of(arguments), before)


@pytest.mark.cuda
@pytest.mark.parametrize("step", [0.0, -3.0, torch.nan])
def test_a_bad_step_on_the_gpu_changes_nothing(step):
    row = OPERATORS["adam_update.tensor"]
    arguments = row.sample(Make("cuda"), 4, 600) | {"step": torch.tensor(step, device="cuda")}
    assert_same(row.run(arguments), [arguments[name] for name in row.written])


def test_changing_steps_and_rates_do_not_recompile(device):
    row = OPERATORS["adamw_update.tensor"]
    compiled = torch.compile(row.function, fullgraph=True)
    for turn in range(3):
        arguments = row.sample(Make(device), 4, 60)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_same(row.run(arguments, compiled), row.run(arguments))


def bfloat16_state(device, size):
    state = state_for(Make(device, torch.bfloat16), (size,))
    return many_arguments(Make(device), [state]) | {"rounding_seed": 5}


@pytest.mark.sanitize
def test_stochastic_rounding_picks_a_neighbour_without_bias(device):
    arguments = bfloat16_state(device, 200003)
    names = ("params_0", "m_0", "v_0")
    for name, value in zip((*names, "grads_0"), (1.0, -0.3, 0.7, 0.9), strict=True):
        arguments[name].fill_(value)
    wide = arguments | {name: arguments[name].float() for name in (*names, "grads_0")}
    for (ours,), (exact,) in zip(MANY.run(arguments)[:3], MANY.run(wide)[:3], strict=True):
        low, high = ours.unique().tolist()
        assert low < exact[0] < high
        assert torch.nextafter(ours.min(), ours.max()) == high
        assert abs(ours.double().mean() - exact[0]) < 5 * (high - low) / 2 / len(ours) ** 0.5


def test_rounding_noise_depends_on_seed_step_and_place_alone(device):
    arguments = bfloat16_state(device, 9001)
    expected = MANY.run(arguments)
    shifted = torch.cat([arguments["grads_0"][:1], arguments["grads_0"]])[1:]
    assert_same(MANY.run(arguments | {"grads_0": shifted}), expected)

    def moment(given, place=0):  # which does not depend on the step but for its rounding
        return MANY.run(given)[1][place]

    twice = arguments | {
        k: [v[0], v[0].clone()] for k, v in arguments.items() if isinstance(v, list)
    }
    for other in (
        moment(arguments | {"rounding_seed": 6}),
        moment(arguments | {"steps_0": arguments["steps_0"] + 1}),
        moment(twice, place=1),
    ):
        assert 0.25 < (other != expected[1][0]).float().mean() < 0.4


def test_stochastic_rounding_keeps_infinities_and_nan(device):
    arguments = bfloat16_state(device, 3000) | {"weight_decay": 0.0}
    special = (
        torch.tensor([torch.inf, -torch.inf, torch.nan]).repeat(1000).to(device, torch.bfloat16)
    )
    assert_same(MANY.run(arguments | {"params_0": special})[0], [special])
