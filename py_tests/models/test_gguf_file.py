"""The modules, and the loader on good and damaged files."""

import copy
import io
import itertools
import shutil
import struct
import time

import gguf
import numpy as np
import pytest
import torch

import opkiln
from opkiln.gguf_file import GgufError, GgufFile
from opkiln.nn import GgufEmbedding, GgufLinear
from py_tests.support.gguf_reference import (
    TYPES,
    NewerType,
    Type,
    assert_product,
    random_weight,
    values_of,
)
from py_tests.support.real_vocabularies import llama_3_vocabulary
from py_tests.support.torchscript import SCRIPTED
from py_tests.table.row import assert_same
from tools.convert import finish


def model_of(embedding=Type.F16, linear=Type.Q4_K):
    return torch.nn.Sequential(
        GgufEmbedding(random_weight(embedding, 30, 256), embedding),
        GgufLinear(random_weight(linear, 20, 256), linear, torch.randn(20)),
    )


def test_casts_change_the_results_dtype_and_leave_the_weights_alone(device):
    model = model_of(Type.F32).to(device)
    weights = [layer.weight.clone() for layer in model]
    ids = torch.arange(30, device=device)
    for cast, dtype in (
        (model.half, torch.half),
        (model.bfloat16, torch.bfloat16),
        (model.float, torch.float),
    ):
        assert cast()(ids).dtype == model[1].bias.dtype == dtype
        assert_same([layer.weight for layer in model], weights)
    assert_same(model[0](ids), weights[0].view(torch.float32))


def test_state_dict_round_trip(device):
    model, other = model_of().to(device), model_of().to("meta")
    assert list(model.state_dict()) == [
        "0.weight",
        "0.weight_type",
        "1.bias",
        "1.weight",
        "1.weight_type",
    ]
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    other.to_empty(device=device).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ids = torch.arange(30, device=device)
    assert_same(other(ids), model(ids))
    assert_same(copy.deepcopy(model)(ids), model(ids))


def test_a_state_dict_of_another_type_is_refused():
    model = model_of()
    before = copy.deepcopy(model[1].state_dict())
    with pytest.raises(RuntimeError, match=r"1\.weight is of ggml type 2, but .* for type 12"):
        model.load_state_dict(model_of(linear=Type.Q4_0).state_dict())
    with pytest.raises(RuntimeError, match=r"weight must be packed uint8 blocks"):
        model[1].load_state_dict(before | {"weight": before["weight"].half()})
    assert_same(model[1].state_dict(), before)


def compiled(model):
    return torch.compile(model, fullgraph=True)


def exported(model):
    return torch.export.export(model, (torch.arange(30, device=model[0].weight.device),)).module()


@pytest.mark.parametrize("convert", [SCRIPTED, compiled, exported])
def test_modules_script_compile_and_export(convert, device):
    model, ids = model_of().to(device), torch.arange(30, device=device)
    assert_same(convert(model)(ids), model(ids))


def test_modules_check_their_arguments():
    data = random_weight(Type.Q4_K, 4, 256)
    with pytest.raises(RuntimeError, match="whole Q6_K blocks"):
        GgufLinear(data, Type.Q6_K)
    with pytest.raises(ValueError, match=r"bias must have shape \[4\], but has \[5\]"):
        GgufLinear(data, Type.Q4_K, torch.zeros(5))
    with pytest.raises(ValueError, match=r"data must be \[rows, bytes_per_row\]"):
        GgufEmbedding(data[0], Type.Q4_K)


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", ["ein", "zwölf"])
    for name, (data, type) in tensors.items():
        if isinstance(type, NewerType):  # Only for bytes does the package look up a block's size.
            shape = values_of(data, type).shape
            writer.add_tensor(name, data.view(torch.int8).numpy(), shape, type)
        else:
            writer.add_tensor(name, data.numpy(), raw_dtype=type)
    finish(writer)
    return path


@pytest.fixture
def tensors():
    weights = {f"{type.name}.weight": (random_weight(type, 5, 256), type) for type in TYPES}
    return weights | {"Q4_K.bias": (torch.randn(5), Type.F32)}


@pytest.fixture
def path(tmp_path, tensors):
    return write(tmp_path / "mein Modell ä.gguf", tensors)


@pytest.fixture
def plain_path(tmp_path, tensors):
    """With the types that the gguf package reads."""
    known = {name: each for name, each in tensors.items() if not isinstance(each[1], NewerType)}
    return write(tmp_path / "plain.gguf", known)


def test_a_file_maps_into_modules(path, tensors, device):
    file = GgufFile(path)
    assert list(file) == list(tensors)
    assert (file.metadata("words"), file.metadata("absent", 3)) == (["ein", "zwölf"], 3)
    x, ids = torch.randn(3, 256, device=device), torch.arange(5, device=device)
    for type in TYPES:
        weight = values_of(*tensors[f"{type.name}.weight"]).to(device)
        layer = file.linear(type.name, device)
        assert (layer.bias is not None) == (type == Type.Q4_K)
        assert_product(layer(x), x, weight, layer.bias)
        assert_same(file.embedding(type.name, torch.half, device)(ids), weight.half())
    assert_same(file.linear("Q4_K").bias, tensors["Q4_K.bias"][0])


def test_tensors_outlive_the_file_object_and_never_write_to_it(path, tensors):
    before = path.read_bytes()
    layer = GgufFile(path).linear("Q6_K")
    assert_same(layer.weight, tensors["Q6_K.weight"][0])
    layer.weight.zero_()
    assert path.read_bytes() == before


def test_the_packages_own_arrays_go_straight_into_the_operators(plain_path):
    for tensor in gguf.GGUFReader(plain_path).tensors:
        result = opkiln.gguf_dequantize(
            torch.tensor(tensor.data), tensor.tensor_type, torch.float32
        )
        assert np.array_equal(result, gguf.quants.dequantize(tensor.data, tensor.tensor_type))


def test_a_file_cut_anywhere_says_so(plain_path):
    whole, reader = plain_path.read_bytes(), gguf.GGUFReader(plain_path)
    ends = {tensor.data_offset + tensor.n_bytes - 1: tensor.name for tensor in reader.tensors}
    cut = plain_path.with_name("cut.gguf")
    for size in (*range(4, reader.data_offset), *ends):
        cut.write_bytes(whole[:size])
        with pytest.raises(GgufError, match=rf"cut\.gguf .* cut short.*{ends.get(size, '')}"):
            GgufFile(cut)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"", "it is empty"),
        (b"\n<!DOCTYPE html>", "it is an HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "it is a Git LFS pointer"),
        (b"PK\3\4", "it is a zip archive"),
        (struct.pack("<Q", 9) + b'{"a": 1}', "it is a safetensors file"),
        (b"\xff\xfe", "it does not start with GGUF"),
    ],
)
def test_a_foreign_file_says_what_it_is(path, content, kind):
    path.write_bytes(content)
    with pytest.raises(GgufError, match=rf"Modell ä\.gguf is not a GGUF file: {kind}"):
        GgufFile(path)


def test_every_kind_of_value_and_every_type_read_as_in_the_gguf_package(tmp_path):
    writer, values = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama"), {}
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64"):
        for end in ("min", "max"):
            values[kind + end] = getattr(np.iinfo(kind), end)
            getattr(writer, f"add_{kind}")(kind + end, values[kind + end])
    others = {"bool": True, "float": 0.5, "text": "窯\0", "nested": [[1.5], ["a", "b"]]}
    for key, value in others.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    # Releases of the package give Q8_1 the size that it had before ggml changed it.
    sizes = {type: size for type, size in gguf.GGML_QUANT_SIZES.items() if type != Type.Q8_1}
    for type, (_, size) in sizes.items():
        writer.add_tensor(type.name, np.zeros((3, 32 * size), np.uint8), raw_dtype=type)
    finish(writer)
    file = GgufFile(path)
    assert {key: file.metadata(key) for key in file.metadata_keys()[1:]} == values | others
    assert [file.shape(name) for name in file] == [(3, 32 * block) for block, _ in sizes.values()]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(GgufError, match="cut short"):
        GgufFile(path)


@pytest.mark.whole_program
def test_a_real_header_opens_at_once_and_a_damaged_count_is_refused_at_once(tmp_path):
    path = shutil.copy(llama_3_vocabulary(), tmp_path / "m.gguf")
    whole, start = path.read_bytes(), time.process_time()
    assert GgufFile(path).metadata("tokenizer.ggml.bos_token_id") == 128000
    assert time.process_time() - start < 0.2

    arrays = [f"tokenizer.ggml.{key}".encode() for key in ("tokens", "token_type", "merges")]
    places = [8, 16, *(whole.index(key) + len(key) + 8 for key in arrays)]
    with path.open("r+b", buffering=0) as file:
        file.truncate(2**33)  # A model's data lets larger counts look possible.
        for place, bit in itertools.product(places, range(19, 64)):
            file.seek(place + bit // 8)
            file.write(bytes([whole[place + bit // 8] ^ 1 << bit % 8]))
            start = time.process_time()
            with pytest.raises(GgufError, match=r"m\.gguf cannot be read"):
                GgufFile(path)
            assert time.process_time() - start < 0.5
            file.seek(place)
            file.write(whole[place : place + 8])


def test_other_versions_and_byte_orders(path, tmp_path):
    path.write_bytes(b"GGUF" + struct.pack("<I", 9) + path.read_bytes()[8:])
    with pytest.raises(GgufError, match=r"ä\.gguf .*version 9"):
        GgufFile(path)
    big = write(
        tmp_path / "big.gguf", {"w": (torch.ones(8), Type.F32)}, endianess=gguf.GGUFEndian.BIG
    )
    with pytest.raises(GgufError, match=r"big\.gguf .*big-endian"):
        GgufFile(big)


def test_errors_about_a_tensor_name_it_and_the_file(tmp_path):
    rare = (torch.zeros(2, 292, dtype=torch.uint8), Type.Q8_K)
    path = write(tmp_path / "m.gguf", {"norm.weight": (torch.ones(8), Type.F32), "up.weight": rare})
    file = GgufFile(path)
    assert_same(file.dense("norm.weight"), torch.ones(8))
    with pytest.raises(GgufError, match=r"m\.gguf: tensor 'up\.weight': .* but is Q8_K"):
        file.linear("up")
    with pytest.raises(GgufError, match=r"m\.gguf: tensor 'norm\.weight': data must be \[rows"):
        file.linear("norm")
    with pytest.raises(GgufError, match=r"m\.gguf has no tensor 'down\.weight'"):
        file.linear("down")

    newer = tmp_path / "newer.gguf"
    newer.write_bytes(
        path.read_bytes().replace(struct.pack("<QI", 2, 15), struct.pack("<QI", 2, 99))
    )
    with pytest.raises(GgufError, match=r"newer\.gguf .*'up\.weight' has the unknown ggml type 99"):
        GgufFile(newer)


@pytest.mark.parametrize("type", [Type.Q4_K, Type.Q8_0])
def test_a_matrix_of_comfyui_has_its_true_shape(type, tmp_path):
    data, x = random_weight(type, 400, 256), torch.randn(3, 320)

    def opened(shape):
        writer = gguf.GGUFWriter(tmp_path / f"{shape}.gguf", "sd1")
        writer.add_array("comfy.gguf.orig_shape.to_q.weight", shape)
        writer.add_tensor("to_q.weight", data.numpy(), raw_dtype=type)
        finish(writer)
        return GgufFile(tmp_path / f"{shape}.gguf")

    file, values = opened([320, 320]), values_of(data, type).view(320, 320)
    assert file.shape("to_q.weight") == (320, 320)
    assert torch.equal(file.dense("to_q.weight"), values.float())
    assert file.linear("to_q").ggml_type == (Type.F32 if type == Type.Q4_K else type)
    torch.testing.assert_close(file.linear("to_q")(x), x @ values.float().T, rtol=1e-4, atol=1e-2)
    with pytest.raises(GgufError, match=r"orig_shape\.to_q\.weight that its tensor does not fill"):
        opened([320, 321])
