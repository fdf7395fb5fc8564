"""TorchScript, in the versions of torch that still have it."""

import io

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script"
)


def scripted(module):
    """The module after scripting, saving and loading."""
    loaded = torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))
    assert "opkiln::" in str(loaded.inlined_graph)
    return loaded


SCRIPTED = pytest.param(scripted, marks=needs_torchscript)
