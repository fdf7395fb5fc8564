"""The sampler on what a language model really produces."""

import pytest
import torch

import opkiln
from py_tests.support.real_logits import real_logits
from py_tests.support.sampling_reference import CUT_SLACK, check_draw, reference
from py_tests.support.sampling_rows import SIGNIFICANCE, p_value

pytestmark = pytest.mark.whole_program

each_setting = pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 50},
        {"top_p": 0.9},
        {"min_p": 0.05, "temperature": 1.2},
        {"temperature": 0.8, "top_k": 200, "top_p": 0.95, "min_p": 0.002},
    ],
    ids=str,
)


@each_setting
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_support_is_exact(settings, dtype, device):
    logits = real_logits().to(device, dtype)
    kept = opkiln.filter_logits(logits, **settings).isfinite()
    # Logits differ in their last bits between machines, so a row's cut may happen to be a toss-up.
    fewest, most = (reference(logits, **settings, slack=s)[0] for s in (-CUT_SLACK, CUT_SLACK))
    is_decided = (fewest == most).all(dim=1)
    assert is_decided.sum() >= 28
    assert torch.equal(kept[is_decided], most[is_decided])
    assert ((fewest <= kept) & (kept <= most)).all()
    check_draw(logits, *opkiln.sample(logits, **settings), **settings)


@each_setting
@pytest.mark.parametrize("from_probs", [False, True])
def test_frequencies(settings, from_probs, device):
    rows = real_logits().to(device)
    rows = rows.softmax(dim=1) if from_probs else rows
    rows, draws = (rows, 50000) if device == "cuda" else (rows[::8], 5000)
    for row in rows:
        assert p_value(row, draws, from_probs=from_probs, **settings) > SIGNIFICANCE / len(rows)
