"""Sampling as its definition reads: a full stable sort in float64."""

import math

import torch

# Weights from logits carry float32's rounding, so a cut that falls this close to a token's edge (as
# a share of the mass, or of min_p) may land on either side of it.
CUT_SLACK = 1e-6


def _column(setting, default, rows):
    values = torch.as_tensor(default if setting is None else setting)
    values = values.float() if values.is_floating_point() else values
    return values.to(rows.device, torch.float64).reshape(-1, 1)


def reference(
    scores, temperature=None, top_k=None, top_p=None, min_p=None, from_probs=False, slack=0.0
):
    """Returns which tokens stay, and their log-probabilities. A positive slack keeps more."""
    ordered, order = scores.double().sort(dim=1, descending=True, stable=True)
    temperature = _column(temperature, 1.0, scores)
    top_k = _column(top_k, 0, scores)
    top_p = _column(top_p, 1.0, scores)
    min_p = _column(min_p, 0.0, scores).clamp(0, 1)
    top_k = torch.where((temperature <= 0) | (top_p <= 0), 1, top_k)
    temperature = torch.where(temperature > 0, temperature, 1)

    top = ordered[:, :1]
    depth = ((ordered / top).log() if from_probs else ordered - top) / temperature
    weights = (ordered / top) ** (1 / temperature) if from_probs else depth.exp()
    position = torch.arange(scores.shape[1], device=scores.device)
    kept = (depth > -math.inf) & ((top_k <= 0) | (position < top_k))
    through = (weights * kept).cumsum(dim=1)
    before = torch.nn.functional.pad(through[:, :-1], (1, 0))
    kept &= (top_p >= 1) | (position == 0) | (before < (top_p + slack) * through[:, -1:])
    kept &= (weights >= min_p * (1 - slack)) | (depth == 0)

    logprobs = depth.masked_fill(~kept, -math.inf).log_softmax(dim=1)
    return kept.scatter(1, order, kept), logprobs.scatter(1, order, logprobs)


def check_draw(scores, tokens, logprobs=None, **settings):
    """Each token is one that stays, and has the log-probability that it should."""
    assert (tokens.dtype, tokens.shape) == (torch.int64, scores.shape[:1])
    if scores.shape[1] == 0:
        assert (tokens == 0).all()
        assert logprobs is None or logprobs.isnan().all()
        return
    kept, most = reference(scores, **settings, slack=CUT_SLACK)
    assert kept.gather(1, tokens[:, None]).all(), "a token was drawn that the filters drop"
    if logprobs is not None:
        assert logprobs.dtype == torch.float32
        low = most.gather(1, tokens[:, None])[:, 0]
        high = reference(scores, **settings, slack=-CUT_SLACK)[1].gather(1, tokens[:, None])[:, 0]
        high = torch.where(high.isfinite(), high, low)
        rounding = 1e-6 * (1 + low.abs())
        assert ((logprobs >= low - rounding) & (logprobs <= high + rounding)).all()


def check_filtered(filtered, logits, **settings):
    assert (filtered.dtype, filtered.shape) == (torch.float32, logits.shape)
    if logits.numel() == 0:
        return
    kept = filtered != -math.inf
    assert (kept <= reference(logits, **settings, slack=CUT_SLACK)[0]).all(), "too many stayed"
    assert (kept >= reference(logits, **settings, slack=-CUT_SLACK)[0]).all(), "too few stayed"
    temperature = _column(settings.get("temperature"), 1.0, logits)
    scaled = (logits.double() / torch.where(temperature > 0, temperature, 1)).float()
    assert torch.equal(filtered[kept], scaled[kept])


def chi_square_p_value(tokens, probabilities):
    """How likely a fair sampler is to stray at least this far from `probabilities`.

    Rare tokens are pooled with their neighbours in rank, so that every cell expects 20 or more.
    """
    expected, order = (probabilities.cpu() * len(tokens)).sort(stable=True)
    seen = tokens.cpu().bincount(minlength=len(order))[order]
    possible = expected > 0
    if seen[~possible].any():
        return 0.0
    cells, sum_so_far = [[0.0, 0]], 0.0
    for mean, count in zip(expected[possible].tolist(), seen[possible].tolist(), strict=True):
        if cells[-1][0] >= 20 and len(tokens) - sum_so_far >= 20:
            cells.append([0.0, 0])
        cells[-1][0] += mean
        cells[-1][1] += count
        sum_so_far += mean
    if len(cells) == 1:
        return 1.0
    statistic = sum((count - mean) ** 2 / mean for mean, count in cells)
    return float(torch.special.gammaincc(*torch.tensor([len(cells) - 1, statistic]).double() / 2))
