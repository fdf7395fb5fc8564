import pytest
import torch

from opkiln import llm
from py_tests.support.tiny_models import tiny_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def decoder(path, device):
    tiny_model("qwen3", path)
    return llm.Decoder(path, device, torch.float32)
