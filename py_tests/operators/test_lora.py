"""LoRA updates at a real layer's size, and with bad contents."""

import pytest
import torch

import opkiln
from py_tests.table.lora import check_lora, lora_arguments
from py_tests.table.row import Make, assert_same


@pytest.mark.parametrize("tokens", [1, 64, 300])
def test_gate_and_up_of_a_real_layer(tokens, device):
    make = Make(device, torch.bfloat16)
    arguments = lora_arguments(make, tokens, 4096, 28672, (32, 16))
    arguments = arguments | {"norm_weight": make.normal(4096), "gated": True}
    check_lora(opkiln.lora_add(**arguments), **arguments)


@pytest.mark.sanitize
@pytest.mark.racecheck
@pytest.mark.parametrize("tokens", [3, 21])
def test_bad_contents_spare_the_other_tokens(tokens, device):
    make = Make(device)
    arguments = lora_arguments(make, tokens, 40, 300, (40, 3)) | {"norm_weight": make.normal(40)}
    arguments["ids"] = torch.arange(tokens, device=device) % 3 - 1
    expected = opkiln.lora_add(**arguments)
    arguments["a"][1][0, 0] = arguments["b"][1][0, 0] = arguments["x"][0, 0] = torch.nan
    result, is_spoiled = opkiln.lora_add(**arguments), arguments["ids"] == 1
    assert result[is_spoiled].isnan().all()
    assert_same(result[~is_spoiled], expected[~is_spoiled])
