"""The gated delta net's two recurrences in float64, a token at a time."""

import torch
from torch.nn import functional


def _walk(step, state, inputs, width, slots, cu_seqlens, initial_slots, checkpoints):
    """Runs `step(states, *tokens) -> (states, results)` on all sequences at once.

    Returns the pool and the results. Offsets must be sound; slots need not be.
    """
    shape = inputs[0].shape[: 1 if cu_seqlens is not None else 2]
    inputs = [each.double().flatten(0, len(shape) - 1) for each in inputs]
    slots, rows = slots.long(), torch.arange(len(slots) + 1, device=slots.device)
    offsets = cu_seqlens.long() if cu_seqlens is not None else rows * shape[1]
    lengths = offsets.diff()
    initial = slots if initial_slots is None else initial_slots.long()
    kept, after = (slots * 0 - 1, slots * 0) if checkpoints is None else checkpoints.long().T

    def is_slot(numbers):
        return (numbers >= 0) & (numbers < len(state))

    keeps = is_slot(kept) & (kept != slots) & (after > 0) & (after <= lengths)
    is_sound = is_slot(slots) & (is_slot(initial) | (initial == -1)) & (keeps | (kept == -1))
    pool = state.double().clone()
    states = torch.cat([pool, pool.new_zeros(1, *pool.shape[1:])])[initial.where(is_sound, -1)]
    results = pool.new_zeros(len(inputs[0]), *width)
    for place in range(int(lengths.max()) if len(slots) else 0):
        results[offsets[:-1][~is_sound & (slots != -1) & (place < lengths)] + place] = torch.nan
        (live,) = (is_sound & (place < lengths)).nonzero().T
        tokens = offsets[live] + place
        states[live], results[tokens] = step(states[live], *(each[tokens] for each in inputs))
        for targets, ends in ((slots, lengths), (kept, after.where(keeps, 0))):
            done = live[ends[live] == place + 1]
            pool[targets[done]] = states[done]
    return pool, results.view(*shape, *width)


def convolution(
    state,
    x,
    weight,
    slots,
    cu_seqlens=None,
    initial_slots=None,
    checkpoints=None,
    bias=None,
    activation="silu",
):
    def step(last, token):
        window = torch.cat([last, token[:, None]], 1)
        result = (window * weight.double().T).sum(1) + (0 if bias is None else bias.double())
        return window[:, 1:], functional.silu(result) if activation == "silu" else result

    return _walk(step, state, [x], x.shape[-1:], slots, cu_seqlens, initial_slots, checkpoints)


def delta_inputs(
    q, k, v, g, beta, scale=None, tiled=False, l2_norm=False, a=None, dt_bias=None, epsilon=1e-6
):
    """q and k for each value head, v, the decay and beta."""
    q, k, v, g, beta = (each.double() for each in (q, k, v, g, beta))
    if l2_norm:
        q, k = (each * (each.square().sum(-1, keepdim=True) + epsilon).rsqrt() for each in (q, k))
    if a is not None:
        g, beta = a.double() * functional.softplus(g + dt_bias.double()), beta.sigmoid()
    heads, key_heads = torch.arange(v.shape[-2], device=v.device), q.shape[-2]
    heads = heads % key_heads if tiled else heads // max(len(heads) // key_heads, 1)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return [scale * q[..., heads, :], k[..., heads, :], v, g.exp(), beta]


def delta_step(states, q, k, v, decay, beta):
    states = states * decay[..., None, None]
    delta = beta[..., None] * (v - (states @ k[..., None])[..., 0])
    states = states + delta[..., None] * k[..., None, :]
    return states, (states @ q[..., None])[..., 0]


def delta_rule(
    state,
    v,
    slots,
    cu_seqlens=None,
    initial_slots=None,
    checkpoints=None,
    z=None,
    norm_weight=None,
    epsilon=1e-6,
    **rest,
):
    inputs = delta_inputs(v=v, epsilon=epsilon, **rest)
    indices = slots, cu_seqlens, initial_slots, checkpoints
    pool, out = _walk(delta_step, state, inputs, v.shape[-2:], *indices)
    if z is not None:
        normed = out * (out.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        out = normed * norm_weight.double() * functional.silu(z.double())
    return pool, out


def assert_near(actual, exact, dims, tolerance):
    """Each vector over the last `dims` dimensions, beside its own size and the usual one."""
    assert actual.shape == exact.shape
    assert torch.equal(actual.isnan(), exact.isnan())
    if exact.numel() == 0:
        return
    error, size = (
        each.nan_to_num(0).flatten(-dims).norm(dim=-1) for each in (actual - exact, exact)
    )
    bound = tolerance * (size + size.mean())
    assert (error <= bound).all(), (
        f"up to {(error / bound).nan_to_num(0).max():.3g} times the bound"
    )
