"""Routing and experts, with a float64 loop over the experts as their reference."""

import torch

import opkiln
from py_tests.support.gguf_reference import Type, product_and_bound, random_weight, values_of
from py_tests.table.gguf import GATES, gated_and_bound
from py_tests.table.row import FLOATS, Operator, WithLists


def check_route(result, logits, top_k, renormalize=True):
    weights, ids = result
    assert weights.dtype == torch.promote_types(logits.dtype, torch.float32)
    expected = logits.detach().double().argsort(dim=1, descending=True, stable=True)[:, :top_k]
    torch.testing.assert_close(ids, expected)
    chosen = logits.detach().double().gather(1, ids)
    exact = chosen.softmax(1) if renormalize else logits.detach().double().softmax(1).gather(1, ids)
    # In float64 the reference's own sum rounds as much as the operator's, at each of its terms.
    slack = 16 * torch.finfo(weights.dtype).eps + logits.shape[1] ** 0.5 * 2**-52
    torch.testing.assert_close(weights.double(), exact, rtol=slack, atol=1e-30, equal_nan=True)


def _route(make, tokens, experts):
    return {"logits": make.normal(tokens, experts + 3), "top_k": 3, "renormalize": False}


def _route_variants(make):
    yield {"logits": make.normal(4, 5), "top_k": 5, "renormalize": False}
    yield {"logits": make.normal(4, 1), "top_k": 1}
    yield {"logits": make.normal(6, 256), "top_k": 8}


def _invalid_route(make):
    yield {"logits": make.normal(9)}, r"logits must be \[tokens, experts\]"
    yield {"logits": make.integers(4, 9)}, "logits must be .*float64, but is int64"
    for top_k in (0, 10):
        yield {"top_k": top_k}, f"top_k must be from 1 to the 9 experts, but is {top_k}"


def random_experts(make, experts, rows, columns, type=Type.Q5_0):
    data = random_weight(type, experts * rows, columns)
    return data.view(experts, rows, data.shape[1]).to(make.device).clone()


def _matrix(data, type, scale, expert):
    values = values_of(data[expert], type).double()
    return values if scale is None else values * scale[expert, :, None]


def _by_expert(ids, experts, width, compute):
    """`compute(expert, pairs)` gives the exact results of a mask's pairs, and their bounds."""
    exact, bound = torch.zeros(2, *ids.shape, width, dtype=torch.float64, device=ids.device)
    exact[(ids < -1) | (ids >= experts)] = torch.nan
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        pairs = ids == expert
        exact[pairs], bound[pairs] = compute(expert, pairs)
    return exact, bound


def _assert_within(result, exact, bound, like):
    assert (result.dtype, result.shape) == (like.dtype, exact.shape)
    assert torch.equal(result.isnan(), exact.isnan())
    assert (((result.double() - exact).abs() <= bound) | exact.isnan()).all()


def _for_each_pair(x, ids):
    return x if x.dim() == 3 else x[:, None].expand(-1, ids.shape[1], -1)


def check_expert_linear(result, x, data, type, ids, bias=None, scale=None):
    def compute(expert, pairs):
        added = None if bias is None else bias[expert]
        matrix = _matrix(data, type, scale, expert)
        return product_and_bound(_for_each_pair(x, ids)[pairs], matrix, added)

    _assert_within(result, *_by_expert(ids, len(data), data.shape[1], compute), x)


def check_expert_backward(result, grad_output, data, type, ids, scale=None):
    def compute(expert, pairs):
        return product_and_bound(grad_output[pairs], _matrix(data, type, scale, expert).T)

    columns = values_of(data[:, :0], type).shape[-1]
    _assert_within(result, *_by_expert(ids, len(data), columns, compute), grad_output)


def _weighted_sum(x, ids, weights, data, types, biases=None, activation="silu", scales=None):
    def compute(expert, pairs):
        matrices = list(
            map(_matrix, data, types, [None, None, None, *(scales or ())][-3:], [expert] * 3)
        )
        added = [bias[expert] for bias in biases] if biases else [None] * 3
        inputs = _for_each_pair(x, ids)[pairs]
        gate, up = (product_and_bound(inputs, matrices[i], added[i]) for i in (0, 1))
        hidden, error = gated_and_bound(gate, up, activation, x.dtype)
        exact, bound = product_and_bound(hidden, matrices[2], added[2], x.dtype)
        return exact, bound + error @ matrices[2].abs().T

    each, bounds = _by_expert(ids, len(data[0]), x.shape[1], compute)
    factors = weights.detach().double()[..., None]
    return (each * factors).sum(1), (bounds * factors.abs()).sum(1)


def _assert_total(result, exact, bound, residual, x):
    exact, stored = (
        exact + (0 if residual is None else residual.detach().double()),
        torch.finfo(x.dtype),
    )
    _assert_within(result, exact, bound + stored.eps * exact.abs().clamp(min=stored.tiny), x)


def check_experts(result, x, *routed, residual=None, **rest):
    _assert_total(result, *_weighted_sum(x, *routed, **rest), residual, x)


def check_layer(
    result,
    x,
    norm_weight,
    epsilon,
    router,
    router_type,
    top_k,
    residual=None,
    router_bias=None,
    router_norm_weight=None,
    shared_data=None,
    shared_types=None,
    shared_gate=None,
    **rest,
):
    """The norms and the routing come from operators that have references of their own."""
    own = norm_weight if router_norm_weight is None else router_norm_weight
    wide, x = (
        opkiln.rms_norm(x.float(), own.float(), epsilon),
        opkiln.rms_norm(x, norm_weight, epsilon),
    )
    bias = None if router_bias is None else router_bias.float()
    weights, ids = opkiln.moe_route(opkiln.gguf_linear(wide, router, router_type, bias), top_k)
    exact, bound = _weighted_sum(x, ids, weights, **rest)
    if shared_data:
        (both, down), (first, last) = shared_data, shared_types
        share = opkiln.gguf_linear(wide, shared_gate.float()[None], Type.F32).sigmoid()
        data, activation = (
            [both[None, ::2], both[None, 1::2], down[None]],
            rest.get("activation", "silu"),
        )
        more = _weighted_sum(x, ids[:, :1] * 0, share, data, [first, first, last], None, activation)
        exact, bound = exact + more[0], bound + more[1]
    _assert_total(result, exact, bound, residual, x)


def _whole(columns):
    return -(-columns // 32) * 32


def _ids(make, tokens, k=2, experts=5):
    return make.integers(tokens, k, low=-1, high=experts)


def linear_arguments(make, tokens, columns, rows=11, type=Type.Q5_0):
    return {
        "x": make.normal(tokens, _whole(columns)),
        "data": random_experts(make, 5, rows, _whole(columns), type),
        "type": int(type),
        "ids": _ids(make, tokens),
        "bias": make.normal(5, rows),
    }


def _linear_variants(make):
    yield linear_arguments(make, 3, 64, rows=0) | {"bias": None}
    yield linear_arguments(make, 3, 64) | {"x": make.normal(3, 2, 64), "bias": None}
    yield linear_arguments(make, 6, 256, 37, Type.Q4_K) | {"ids": _ids(make, 6, 4).int()}


def _invalid_operands(make):
    yield {"ids": make.normal(4, 2)}, "ids must be int32 or int64"
    yield {"ids": make.integers(4)}, r"ids must be \[tokens, k\]"


def _invalid_weight(make):
    data = random_experts(make, 5, 11, 32)
    yield from _invalid_operands(make)
    yield {"data": data[0]}, r"data must be \[experts, rows, bytes_per_row\]"
    yield {"data": data[..., 1:]}, "a row of data must be whole Q5_0 blocks"
    yield {"type": 99}, "type must be one of"
    yield {"scale": make.normal(5)}, r"scale must have one value for each of the 5 x \d+ rows"


def _invalid_linear(make):
    yield from _invalid_weight(make)
    for shape in ((32,), (5, 32), (4, 33), (4, 3, 32)):
        yield {"x": make.normal(*shape)}, r"x must be \[tokens, columns\] or .*\[4, 2, 32\] here"
    yield {"bias": make.normal(11)}, r"bias must be \[experts, rows\], which is \[5, 11\] here"
    yield {"bias": make.normal(5, 11).half()}, "bias must have the dtype of x"


def _backward(make, tokens, rows):
    return {
        "grad_output": make.normal(tokens, 2, rows),
        "data": random_experts(make, 5, rows, 64),
        "type": int(Type.Q5_0),
        "ids": _ids(make, tokens),
    }


def _invalid_backward(make):
    yield from _invalid_weight(make)
    yield {"grad_output": make.normal(4, 6)}, r"grad_output must be \[tokens, k, rows\]"


def mlp_arguments(
    make, tokens, width, hidden=32, types=(Type.Q5_0, Type.Q8_0, Type.Q4_1), experts=5
):
    width = _whole(width)
    shapes = (hidden, width), (hidden, width), (width, hidden)
    return WithLists(
        x=make.normal(tokens, width),
        ids=_ids(make, tokens),
        weights=make.uniform(tokens, 2),
        data=[
            random_experts(make, experts, *shape, type)
            for shape, type in zip(shapes, types, strict=True)
        ],
        types=list(map(int, types)),
        residual=make.normal(tokens, width),
    )


def _mlp_variants(make):
    for activation, hidden in zip([*GATES, "silu"], (64, 64, 64, 0), strict=True):
        biases = [make.normal(5, rows, scale=4) for rows in (hidden, hidden, 32)]
        options = {"biases": biases, "activation": activation}
        yield mlp_arguments(make, 3, 32, hidden) | options
    yield mlp_arguments(make, 5, 64) | {"residual": None}
    for tokens in (1, 4):
        yield mlp_arguments(make, tokens, 256, 256, [Type.Q4_K] * 3)


def _invalid_mlp(make):
    yield from _invalid_operands(make)
    yield {"x": make.normal(5, 32)}, "ids must have a row for each of the 5 tokens"
    yield {"weights": make.normal(4, 3)}, "weights must have the shape of ids"
    yield {"types": [6, 8]}, "must each have gate, up and down, but their lengths are 3, 2, 0 and 0"
    yield {"data_1": random_experts(make, 4, 32, 32, Type.Q8_0)}, r"they hold .*\[4, 32, 32\] and"
    yield {"data_2": random_experts(make, 5, 32, 64, Type.Q4_1)}, r"they hold .*\[5, 32, 64\]$"
    yield {"x": make.normal(4, 64)}, r"x must be \[tokens, width\], which is \[4, 32\] here"
    yield {"biases": [make.normal(5, 32)] * 2 + [make.normal(32)]}, r"biases\[2\] must be"
    yield {"residual": make.normal(32)}, "residual must have the shape of x"
    yield {"activation": "relu"}, 'activation must be "silu"'


def layer_arguments(
    make, tokens, width, hidden=32, types=(Type.Q5_0, Type.Q8_0, Type.Q4_1), experts=5
):
    arguments, width = mlp_arguments(make, tokens, width, hidden, types, experts), _whole(width)
    del arguments["ids"], arguments["weights"]
    shared = max(hidden, 96)
    shapes = (2 * shared, width), (width, shared)
    return arguments | {
        "norm_weight": make.uniform(width, low=0.5),
        "epsilon": 0.01,
        "router": random_weight(Type.F32, experts, width).to(make.device).clone(),
        "router_type": int(Type.F32),
        "top_k": 2,
        "router_bias": make.normal(experts),
        "shared_data": [random_experts(make, 1, *shape, Type.Q8_0)[0].clone() for shape in shapes],
        "shared_types": [int(Type.Q8_0)] * 2,
        "shared_gate": make.normal(width, scale=width**-0.5 if width else 1),
    }


def _layer_variants(make):
    wide, alone = (
        make.as_dtype(torch.float32),
        dict.fromkeys(("shared_data", "shared_types", "shared_gate")),
    )
    for tokens in (1, 4):
        usual = layer_arguments(make, tokens, 256, 256, [Type.Q4_K] * 3)
        yield usual | {"activation": "gelu_tanh", "norm_weight": wide.normal(256)}
        yield usual | {"scales": [wide.uniform(5, 256)]}
        yield usual | alone | {"router_norm_weight": wide.normal(256), "residual": None}
    router = random_weight(Type.Q8_0, 5, 256).to(make.device)
    yield usual | {"router": router, "router_type": int(Type.Q8_0), "router_bias": None}


def _invalid_layer(make):
    yield {"top_k": 6}, "top_k must be from 1 to the 5 experts"
    yield {"router": make.normal(4, 32)}, r"router must hold \[experts, width\] values"
    for name in ("norm_weight", "router_norm_weight", "router_bias", "shared_gate"):
        yield {name: make.normal(3)}, f"{name} must have shape"
    yield {"shared_gate": None}, "a shared expert needs shared_gate"
    yield {"shared_data_1": random_experts(make, 1, 32, 64, Type.Q8_0)[0]}, "shared_data must hold"
    yield {"types": [6, 8]}, "must each have gate, up and down"


_COMMON = {"dtypes": (*FLOATS, torch.float64)}
ROWS = [
    Operator(
        "moe_route",
        _route,
        check_route,
        _invalid_route,
        _route_variants,
        derivatives=1,
        finished_by_torch=("logits",),
        **_COMMON,
    ),
    Operator(
        "gguf_expert_linear",
        linear_arguments,
        check_expert_linear,
        _invalid_linear,
        _linear_variants,
        derivatives=2,
        finished_by_torch=("x", "bias"),
        **_COMMON,
    ),
    Operator(
        "gguf_expert_linear_backward",
        _backward,
        check_expert_backward,
        _invalid_backward,
        derivatives=2,
        **_COMMON,
    ),
    Operator(
        "gguf_experts",
        mlp_arguments,
        check_experts,
        _invalid_mlp,
        _mlp_variants,
        derivatives=1,
        finished_by_torch=("x", "weights"),
        **_COMMON,
    ),
    Operator(
        "gguf_moe",
        layer_arguments,
        check_layer,
        _invalid_layer,
        _layer_variants,
        ignores_layout=False,
    ),
]
