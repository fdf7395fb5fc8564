"""Samples and differentiates under torch.compile, and saves a TorchScript module for C++.

python examples/tour.py [head.pt]
"""

import sys

import torch
from torch import Tensor

import opkiln


class Head(torch.nn.Module):
    """From hidden states to tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.projection = torch.nn.Linear(16, 1000)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.projection(opkiln.gelu_forward(hidden))
        return opkiln.sample(logits, temperature=0.8, top_k=50, top_p=0.9)


@torch.compile(fullgraph=True)
def gelu_sum(x: Tensor) -> Tensor:
    return opkiln.gelu_forward(x).sum()


def main() -> None:
    device = "cuda" if opkiln.BUILD.architectures and torch.cuda.is_available() else "cpu"
    print("device:", device)
    torch.manual_seed(0)
    head = Head()
    if len(sys.argv) > 1:
        if not hasattr(torch.jit, "script"):
            sys.exit(f"torch {torch.__version__} has no TorchScript, so no module can be saved.")
        torch.jit.script(head).save(sys.argv[1])

    tokens, _ = torch.compile(head.to(device), fullgraph=True)(torch.randn(4, 16, device=device))
    print("tokens:", *tokens.tolist())

    x = torch.tensor([-1.0, 0.0, 1.0], device=device, requires_grad=True)
    (slopes,) = torch.autograd.grad(gelu_sum(x), x)
    print("slopes of GELU:", *(f"{slope:.4f}" for slope in slopes))


if __name__ == "__main__":
    main()
