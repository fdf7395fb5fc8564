"""Rows of logits that are hard in different ways, and a test of what is drawn from one."""

import torch

import opkiln
from py_tests.support.sampling_reference import chi_square_p_value, reference

SHAPES = {
    "flat": lambda width: 2 * torch.randn(width),
    "zipf": lambda width: -1.3 * (torch.randperm(width) + 1.0).log(),
    "sorted": lambda width: (2 * torch.randn(width)).sort().values,
    "narrow": lambda width: 1e-3 * torch.randn(width),
    "wide": lambda width: 100 * torch.randn(width),
    "equal": torch.zeros,
    "few values": lambda width: torch.randint(-2, 2, (width,)).float(),
    "far from zero": lambda width: torch.randn(width) - 1000,
    "masked": lambda width: torch.randn(width).masked_fill(
        torch.arange(width) % 97 > 0, -torch.inf
    ),
    "one spike": lambda width: torch.randn(width).index_fill(0, torch.tensor([0]), 25),
}


def shaped_rows(width, device, dtype=torch.float32):
    return torch.stack([shape(width) for shape in SHAPES.values()]).to(device, dtype)


# Seeds are fixed, so a test near this level fails always or never.
SIGNIFICANCE = 1e-4


def p_value(row, draws, **settings):
    seed = torch.arange(draws, device=row.device)
    tokens, _ = opkiln.sample_seeded(row.expand(draws, -1), seed, **settings)
    return chi_square_p_value(tokens, reference(row[None], **settings)[1][0].exp())
