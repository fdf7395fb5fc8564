"""The GGUF types that have kernels for the CPU alone."""

import gguf
import numpy as np
import pytest
import torch

import opkiln
from py_tests.support.gguf_reference import CPU_TYPES, Q1_0, Q2_0, Type, assert_product
from tools import codebooks

SIZES = gguf.GGML_QUANT_SIZES | {Q1_0: (128, 18), Q2_0: (64, 18)}
each_type = pytest.mark.parametrize("type", CPU_TYPES.values(), ids=CPU_TYPES)


def reference(blocks, type):
    """[blocks, values]. The gguf package has no dequantizer for Q1_0 and Q2_0."""
    raw = blocks.numpy()
    with np.errstate(all="ignore"):
        if type not in (Q1_0, Q2_0):
            return torch.from_numpy(gguf.quants.dequantize(raw, type))
        bits = np.unpackbits(raw[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if type == Q1_0 else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
        return torch.from_numpy(raw[:, :2].copy().view(np.float16).astype(np.float32) * levels)


def random_blocks(type, count):
    return torch.randint(256, (count, SIZES[type][1]), dtype=torch.uint8)


def weight_of(type, rows, row_blocks):
    """Of random blocks whose largest values are within a factor of 16 of one another."""
    blocks = random_blocks(type, 150 * rows * row_blocks)
    largest = reference(blocks, type).abs().amax(1)
    middle = largest[largest.isfinite()].median() if type != Type.MXFP4 else 1
    blocks = blocks[(largest > middle / 4) & (largest < middle * 4)][: rows * row_blocks]
    return blocks.view(rows, -1), reference(blocks, type).view(rows, -1)


@each_type
def test_any_bytes_give_the_references_bits(type):
    blocks = random_blocks(type, 6000)
    ours, expected = opkiln.gguf_dequantize(blocks, type, torch.float32), reference(blocks, type)
    assert torch.equal(ours.isnan(), expected.isnan())
    assert torch.equal(*(each.nan_to_num(0, 1, -1).view(torch.int32) for each in (ours, expected)))
    assert torch.equal(ours.isinf(), expected.isinf())
    ids = torch.tensor([5, 0, 5999])
    rows = opkiln.gguf_embedding(ids, blocks, type, torch.bfloat16)
    torch.testing.assert_close(rows, expected[ids].bfloat16(), rtol=0, atol=0, equal_nan=True)


@each_type
@pytest.mark.parametrize("tokens", [1, 3, 7, 60])
def test_products_and_their_gradients(type, tokens):
    for rows, row_blocks in ((1, 1), (7, 3), (18, 1280 // SIZES[type][0] + 1)):
        data, weight = weight_of(type, rows, row_blocks)
        x, bias = torch.randn(tokens, weight.shape[1], requires_grad=True), torch.randn(rows)
        y, incoming = opkiln.gguf_linear(x, data, type, bias), torch.randn(tokens, rows)
        assert_product(y, x, weight, bias)
        assert_product(torch.autograd.grad(y, x, incoming)[0], incoming, weight.T, None)


@pytest.mark.cuda
@each_type
def test_a_gpu_refuses_them_by_name(type):
    with pytest.raises(RuntimeError, match=r"the type \w+ has kernels for the CPU only"):
        opkiln.gguf_dequantize(random_blocks(type, 1).cuda(), type, torch.float32)


def test_the_codebooks_are_the_gguf_packages():
    assert codebooks.HEADER.read_text().split() == codebooks.text().split()
