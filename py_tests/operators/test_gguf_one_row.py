"""The CUDA kernel for one row of x. It takes even numbers of outputs, and a few rounds of them."""

import pytest
import torch

import opkiln
from py_tests.support.gguf_reference import TYPES, Type, each_type, random_weight
from py_tests.table.gguf import check_linear, check_normed
from py_tests.table.row import Make

pytestmark = pytest.mark.cuda
each_16_bit = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def check_parts(make, types, outputs, columns, gated=False):
    data = [random_weight(*part, columns, "cuda") for part in zip(types, outputs, strict=True)]
    norm = (Make("cuda") if gated else make).normal(columns)
    biases = [make.normal(count) for count in outputs]
    arguments = (make.normal(1, columns, scale=9), norm, 1e-5, data, types, biases, gated)
    check_normed(opkiln.gguf_normed_linear(*arguments), *arguments)


def check_each_epilogue(make, type, outputs, columns):
    data = random_weight(type, outputs, columns, "cuda")
    plain = (make.normal(1, columns), data, type)
    whole = (*plain, make.normal(outputs), Make("cuda").normal(outputs))
    for arguments in (plain, whole, (*whole, make.normal(1, outputs))):
        check_linear(opkiln.gguf_linear(*arguments), *arguments)
    for gated in (False, True):
        check_parts(make, [type], [outputs], columns, gated)


@each_16_bit
@each_type
def test_every_type(type, dtype):
    for outputs, columns in ((16, 256), (2096, 1024), (400, 6400)):
        check_each_epilogue(Make("cuda", dtype), type, outputs, columns)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("type", "outputs", "columns"),
    [
        pytest.param(Type.Q4_K, 6, 512, id="part-of-a-tile"),
        pytest.param(Type.Q4_K, 6400, 256, id="warp-groups"),
        pytest.param(Type.Q6_K, 16, 12288, id="ring-wraps-around"),
        pytest.param(Type.MXFP4, 48, 2880, id="ragged-last-tile"),
        pytest.param(Type.IQ2_XS, 48, 1024, id="codebook"),
    ],
)
def test_each_way_of_sharing_out_the_weight(type, outputs, columns):
    check_each_epilogue(Make("cuda", torch.bfloat16), type, outputs, columns)


@pytest.mark.parametrize("first", TYPES, ids=lambda type: type.name)
def test_any_types_side_by_side(first):
    types = [TYPES[(TYPES.index(first) + step) % len(TYPES)] for step in (0, 9, 13, 25)]
    check_parts(Make("cuda", torch.bfloat16), types, [2048, 512, 16, 48], 2048)


@pytest.mark.sanitize
@pytest.mark.racecheck
def test_parts_in_one_launch():
    check_parts(Make("cuda", torch.half), [Type.Q4_K, Type.IQ1_M, Type.Q6_K], [80, 32, 16], 1024)
