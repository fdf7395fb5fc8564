"""Dequantization against the gguf package, on random blocks and on a real file."""

import ctypes
import shutil
from pathlib import Path

import gguf
import pytest
import torch

import opkiln
from opkiln.gguf_file import GgufFile
from py_tests.support.gguf_reference import (
    QUANTIZED,
    SIZES,
    TYPES,
    NewerType,
    Type,
    assert_product,
    assert_same_bits,
    block_values,
    each_type,
    random_weight,
    values_of,
)
from py_tests.support.layouts import inside_poison
from py_tests.support.real_gguf import real_model, real_slices
from py_tests.table.row import FLOATS
from tools import codebooks


@pytest.mark.sanitize
@each_type
def test_any_bytes_give_the_packages_bits(type, device):
    """Scales here are also denormal, zero, infinite and NaN."""
    values, size = SIZES[type]
    data = torch.randint(256, (61, (4400 // values) * size), dtype=torch.uint8)
    data[::5] &= torch.randint(2, data[::5].shape, dtype=torch.uint8) * 127 + 128
    data = data.to(device)
    ids = torch.randperm(61, device=device)
    for dtype in FLOATS:
        expected = values_of(data, type).to(dtype)
        assert_same_bits(opkiln.gguf_dequantize(data, type, dtype), expected)
        assert_same_bits(opkiln.gguf_embedding(ids, data, type, dtype), expected[ids])


@pytest.mark.sanitize
@each_type
def test_bytes_around_a_view_never_matter(type, device):
    columns = max(96, 3 * block_values(type))
    data = random_weight(type, 3, columns).to(device)
    for offset, gap in ((1, 0), (2, 0), (4, 0), (8, 8), (0, 2), (16, 16), (0, 1)):
        view = inside_poison(data, offset, gap)
        assert_same_bits(opkiln.gguf_dequantize(view, type, torch.float32), values_of(data, type))
        for rows, dtype in (
            (1, torch.float16),
            (9, torch.bfloat16),
            (40, torch.float16),
            (2, torch.float32),
        ):
            x = torch.randn(rows, columns, device=device).to(dtype)
            assert_product(opkiln.gguf_linear(x, view, type), x, values_of(data, type))


@pytest.mark.parametrize(
    "type",
    [type for type in Type if type not in TYPES],
    ids=lambda type: type.name,
)
def test_other_types_are_refused_by_name(type):
    with pytest.raises(
        RuntimeError, match=rf"but is ({type.name}|unknown) \({type.value}\)"
    ) as info:
        opkiln.gguf_dequantize(torch.zeros(1, 0, dtype=torch.uint8), type, torch.float32)
    assert type.name in str(info.value) or type > Type.Q1_0


@pytest.mark.whole_program
@pytest.mark.parametrize("type", [*QUANTIZED, NewerType.F8_E4M3], ids=lambda type: type.name)
def test_what_ggml_quantizes_has_ggmls_values(type):
    folder = Path(shutil.which("llama-quantize") or pytest.skip("needs llama.cpp")).resolve().parent
    ggml = ctypes.CDLL(str(next(folder.parent.glob("*/libggml-base.so"))))
    name = f"dequantize_row_{type.name.lower().replace('_k', '_K')}"
    dequantize = getattr(ggml, name, None) or pytest.skip("needs a later llama.cpp")
    weight, importance = torch.randn(16, 512) * torch.logspace(-3, 1, 16)[:, None], torch.rand(512)
    data, expected = random_weight(type, 16, 512), torch.empty_like(weight)
    floats, blocks, values, weights = (
        ctypes.c_void_p(each.data_ptr()) for each in (weight, data, expected, importance)
    )
    ggml.ggml_quantize_chunk(int(type), floats, blocks, *map(ctypes.c_int64, (0, 16, 512)), weights)
    dequantize(blocks, values, ctypes.c_int64(weight.numel()))
    assert (expected - weight).norm() < 0.9 * weight.norm()
    assert_same_bits(opkiln.gguf_dequantize(data, type, torch.float32), expected)


def test_the_codebooks_are_the_gguf_packages():
    assert codebooks.HEADER.read_text().split() == codebooks.text().split()


@pytest.mark.whole_program
def test_every_tensor_of_a_real_file():
    file = GgufFile(real_model())
    tensors = gguf.GGUFReader(real_model()).tensors
    assert list(file) == [tensor.name for tensor in tensors]
    assert {t.tensor_type for t in tensors} == {
        Type.Q4_K,
        Type.Q6_K,
        Type.Q5_0,
        Type.Q8_0,
        Type.F32,
    }
    for tensor in tensors:
        expected = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(file.dense(tensor.name).view(torch.int32), expected.view(torch.int32))


@pytest.mark.xdist_group("real_gguf")
@pytest.mark.whole_program
def test_real_rows_of_each_type(device):
    assert len(real_slices()) == 5
    for type, data in real_slices().items():
        data = data.to(device)
        weight = values_of(data, type)
        for dtype in FLOATS:
            assert_same_bits(opkiln.gguf_dequantize(data, type, dtype), weight.to(dtype))
            for rows in (1, 16, 100):
                x = torch.randn(rows, weight.shape[1], device=device).to(dtype)
                assert_product(opkiln.gguf_linear(x, data, type), x, weight)


@pytest.mark.xdist_group("real_gguf")
@pytest.mark.whole_program
def test_split_form_of_real_blocks_is_within_its_roundings(device):
    data = real_slices()[Type.Q4_K].to(device)
    packed, scales, mins = opkiln.split_q4k(data)
    exact = values_of(data, Type.Q4_K)
    flat = opkiln.dequant_gguf_q4k(packed.flatten(0, 1), scales.flatten(), mins.flatten())
    # The scale, the minimum and the result are each rounded once.
    terms = (15 * scales.float().abs() + mins.float().abs()).view(-1, 1)
    assert ((flat - exact.view(-1, 32)).abs() <= 2**-10 * terms + 2**-21).all()
    length = exact.shape[1] - 5
    batched = opkiln.dequant_gguf_q4k_batched(packed[None], scales[None], mins[None], length)
    assert torch.equal(batched[0], flat.view(exact.shape)[:, :length])


def test_split_form_is_exact_where_the_factors_fit_float16():
    data = random_weight(Type.Q4_K, 6, 512).view(2, 3, 2, 144)
    data[..., :4] = torch.tensor([0.25, 0.5]).half().view(torch.uint8)
    data = data.flatten(2)
    result = opkiln.dequant_gguf_q4k_batched(*opkiln.split_q4k(data), 512)
    assert torch.equal(result.float(), values_of(data, Type.Q4_K))
    with pytest.raises(ValueError, match=r"whole 144-byte blocks, but is .*\[2, 3, 287\]"):
        opkiln.split_q4k(data[..., 1:])
