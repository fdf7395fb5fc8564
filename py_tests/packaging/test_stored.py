"""Files that earlier releases stored. stored/write.py wrote each folder; 1 is commit 6f7a2c2."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opkiln
from opkiln import hf, llm
from py_tests.support.programs import ROOT
from py_tests.support.tiny_models import all_logits, rewritten
from py_tests.support.torchscript import needs_torchscript

FOLDERS = sorted((ROOT / "py_tests" / "stored").glob("[0-9]*"))
pytestmark = [
    pytest.mark.whole_program,
    pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name),
]


def check_program(program, folder):
    expected = torch.load(folder / "expected.pt")
    assert_close(tuple(program(*expected["inputs"])), expected["outputs"])
    assert_close(expected["inputs"], expected["written"])


@needs_torchscript
def test_torchscript(folder):
    check_program(torch.jit.load(folder / "scripted.pt"), folder)


@pytest.mark.parametrize("name", ["exported", "decomposed"])
def test_exported_program(folder, name):
    module = torch.export.load(folder / f"{name}.pt2").module()
    check_program(module, folder)
    check_program(torch.compile(module), folder)


def emptied(module):
    for tensor in module.state_dict().values():
        tensor.zero_()
    return module


def test_state_dicts_of_models(folder):
    states, expected = (torch.load(folder / name) for name in ("states.pt", "expected.pt"))
    decoder, packed = (emptied(load(folder / "model.gguf")) for load in (llm.Decoder, hf.from_gguf))
    decoder.load_state_dict(states["decoder"])
    packed.load_state_dict(states["transformers"])
    zero = torch.zeros(1, dtype=torch.long)
    logits = decoder(expected["tokens"], zero, zero[None], decoder.new_caches(1))
    assert_close(logits, expected["logits"])
    assert_close(packed(expected["tokens"]).logits[:, -1], expected["logits"])


def test_the_call_that_an_exported_decoder_stores(folder):
    """The description's form and the order of the weights are part of such a program."""
    expected, decoder = torch.load(folder / "expected.pt"), llm.Decoder(folder / "model.gguf")
    layer = (
        "attn_norm qkv.products.0.weight qkv.products.0.bias qkv.products.1.weight"
        " qkv.products.1.bias output.weight ffn_norm gate.both.weight down.weight"
    )
    names = ["embedding.weight", "frequencies", *(f"layers.0.{name}" for name in layer.split())]
    weights = [decoder.get_buffer(name) for name in (*names, "output_norm", "head.weight")]
    zero, description = (
        torch.zeros(1, dtype=torch.long),
        (folder.parent / "description.txt").read_text(),
    )
    inputs = decoder.new_caches(1), expected["tokens"], zero, zero[None]
    assert_close(torch.ops.opkiln._decoder(description, weights, *inputs), expected["logits"])


def test_a_tied_head_that_was_stored_beside_its_embedding(folder, tmp_path):
    untied = llm.Decoder(folder / "model.gguf")
    state = torch.load(folder / "states.pt")["decoder"]
    source = Path(shutil.copy(folder / "model.gguf", tmp_path))
    tied = emptied(llm.Decoder(rewritten(source, tensors={"output.weight": None})))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*head"):
        tied.load_state_dict(state)
    state["head.weight"] = state["embedding.weight"]
    for decoder in (tied, untied):
        decoder.load_state_dict(state)
    tokens = torch.randint(16, (1, 5))
    assert_close(all_logits(tied, tokens), all_logits(untied, tokens))


def test_adapter(folder):
    import peft

    expected = torch.load(folder / "expected.pt")
    tuned = peft.PeftModel.from_pretrained(hf.from_gguf(folder / "model.gguf"), folder / "adapter")
    assert_close(tuned(expected["tokens"]).logits, expected["tuned"])


def test_optimizer_goes_on_with_float32_moments(folder):
    stored = torch.load(folder / "states.pt")["optimizer"]
    param = torch.ones(8, dtype=torch.float16, requires_grad=True)
    optimizer = opkiln.optim.AdamW([param])
    optimizer.load_state_dict(stored)
    assert_close(optimizer.state[param], {k: v.float() for k, v in stored["state"][0].items()})
    param.grad = torch.linspace(0.5, 1, 8).half()
    optimizer.step()
    assert optimizer.state[param]["step"] == 4
    assert_close(param.detach(), torch.full_like(param, 0.99))
