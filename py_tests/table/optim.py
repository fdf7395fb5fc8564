"""Adam and AdamW, with torch.optim in float64 as their reference."""

import torch
from torch.optim.adam import adam

from py_tests.table.elementwise import assert_rounded
from py_tests.table.row import FLOATS, Operator, WithLists

SETTINGS = {"beta1": 0.9, "beta2": 0.95, "epsilon": 1e-3, "weight_decay": 0.1}
WRITABLE = ("misaligned", "spread", "padded", "transposed")


def check_one(
    result, params, grads, m, v, lr, step, beta1, beta2, epsilon, weight_decay, **options
):
    p, g, first, second = (t.detach().to(torch.float64, copy=True) for t in (params, grads, m, v))
    pushed = g.abs() + weight_decay * p.abs()
    adam(
        *([t] for t in (p, g, first, second)),
        [],
        [torch.tensor(float(step) - 1, dtype=torch.float64)],
        foreach=False,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=float(lr),
        weight_decay=weight_decay,
        eps=epsilon,
        maximize=options.get("maximize", False),
        decoupled_weight_decay=options["decoupled"],
    )
    magnitudes = (4 * (p - params).abs() + float(lr), m.abs() + pushed, (1 - beta2) * pushed**2)
    for ours, old, exact, magnitude in zip(
        result, (params, m, v), (p, first, second), magnitudes, strict=True
    ):
        assert ours.dtype == old.dtype
        assert_rounded(ours, exact, magnitude)


def check_many(result, params, grads, m, v, steps, grad_scale=1, found_inf=0, **settings):
    assert not found_inf
    for *ours, taken, p, g, first, second, before in zip(
        *result, params, grads, m, v, steps, strict=True
    ):
        assert taken == before + 1
        check_one(ours, p, g.double() / grad_scale, first, second, step=taken, **settings)


def state_for(make, shape, moments=None):
    wide = make.as_dtype(moments or make.dtype)
    return {
        "params": make.normal(*shape),
        "grads": make.normal(*shape),
        "m": wide.normal(*shape),
        "v": wide.uniform(*shape, low=0.1),
    }


def many_arguments(make, states):
    lists = {name: [state[name] for state in states] for name in ("params", "grads", "m", "v")}
    numbers = make.as_dtype(torch.float32)
    steps = [numbers.uniform(1, high=9).floor() for _ in states]
    return WithLists(lists | {"steps": steps, "lr": numbers.uniform(1, high=0.1)} | SETTINGS)


def _shared_errors(make, place=""):
    key, label = (f"_{place}", rf"\[{place}\]") if place else ("", "")
    yield {f"params{key}": make.integers(4, 6)}, f"params{label} must be float16, .* but is int64"
    yield {f"grads{key}": make.normal(24)}, f"grads{label} must have the shape of params{label}"
    yield {f"m{key}": make.normal(4, 6).half()}, f"m{label} must have the dtype of params{label}"
    yield {f"v{key}": make.normal(6, 4)}, f"v{label} must have the shape of m{label}"
    yield {f"m{key}": make.normal(6).expand(4, 6)}, f"m{label} is written, so its elements must not"
    both = make.normal(5, 6)
    yield {f"m{key}": both[:4], f"v{key}": both[1:]}, f"v{label} must not share elements with m"
    yield {"beta2": 1.0}, r"beta2 must be in \[0, 1\), but is 1"
    yield {"epsilon": -1.0}, "epsilon must be finite and at least 0"
    yield {"weight_decay": float("nan")}, "weight_decay must be finite and at least 0"


def _single(name):
    takes_tensors = name.endswith(".tensor")

    def sample(make, *shape, moments=None):
        lr, step = 0.05, 3
        if takes_tensors:
            lr = make.as_dtype(torch.float32).uniform(1, high=0.1)
            step = make.integers(1, low=1, high=9)
        return state_for(make, shape, moments) | {"lr": lr} | SETTINGS | {"step": step}

    def variants(make):
        yield sample(make, 9) | {"beta1": 0.0, "weight_decay": 0.0}
        if takes_tensors:
            for dtype in (torch.int32, torch.float32, torch.float64):
                lr, step = torch.tensor(0.01, dtype=torch.float64), torch.tensor(70000, dtype=dtype)
                yield sample(make, 9) | {"lr": lr.to(make.device), "step": step.to(make.device)}
        yield sample(make, 3, 1500, moments=torch.promote_types(make.dtype, torch.float32))

    def invalid(make):
        yield from _shared_errors(make)
        number = torch.tensor if takes_tensors else lambda value: value
        yield {"step": number(0)}, "step must be at least 1, but is 0"
        yield {"lr": number(-1.0)}, "lr must be finite and at least 0, but is -1"
        if takes_tensors:
            yield {"lr": make.normal(2)}, r"lr must have one element, but has shape \[2\]"

    def check(result, **arguments):
        check_one(result, decoupled=name.startswith("adamw"), **arguments)

    layouts = dict.fromkeys(("params", "m", "v"), WRITABLE)
    return Operator(
        name, sample, check, invalid, variants, (*FLOATS, torch.float64), layouts=layouts
    )


def _many_sample(make, rows, columns):
    return many_arguments(make, [state_for(make, (columns,)), state_for(make, (rows, columns))])


def _many_variants(make):
    yield many_arguments(make, [])
    yield many_arguments(make, [state_for(make, (size * 37 % 300,)) for size in range(131)])
    half = make.as_dtype(torch.float16)
    mixed = [
        state_for(make, (2, 2100)),
        state_for(half, (9,)),
        state_for(half, (2100,), torch.float32),
    ]
    scale = make.as_dtype(torch.float32).uniform(1).mul(0).add(4)
    options = {"decoupled": True, "maximize": True, "grad_scale": scale, "found_inf": scale * 0}
    yield many_arguments(make, mixed) | options


def _many_errors(make):
    yield from _shared_errors(make, place="1")
    yield {"v": []}, r"v must have as many tensors as params \(2\), but has 0"
    yield {"steps_1": make.integers(1)}, r"steps\[1\] must be float32, but is int64"
    yield (
        dict.fromkeys(("steps_0", "steps_1"), make.normal(1)),
        r"steps\[1\] must not share elements with steps\[0\]",
    )
    both = make.normal(4, 6)
    yield (
        {"params_1": both, "grads_0": both[2]},
        r"grads\[0\] must not share elements with params\[1\]",
    )


ROWS = [
    *map(_single, ("adam_update", "adamw_update", "adam_update.tensor", "adamw_update.tensor")),
    Operator(
        "adam_update_many",
        _many_sample,
        lambda result, decoupled=False, **rest: check_many(result, decoupled=decoupled, **rest),
        _many_errors,
        _many_variants,
        (*FLOATS, torch.float64),
        layouts={f"{name}_{i}": WRITABLE for name in ("params", "m", "v") for i in (0, 1)},
    ),
]
