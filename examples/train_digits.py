"""Trains a small CNN on scikit-learn's 8 x 8 digits, under torch.compile."""

import argparse
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

import opkiln

BATCH = 64


def make_model(nn: Any) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        torch.nn.Conv2d(16, 32, 3, padding=1, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        torch.nn.Flatten(),
        nn.Linear(128, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true", help="use PyTorch's own layers, uncompiled")
    stock = parser.parse_args().stock
    library: Any = torch if stock else opkiln
    device = "cuda" if torch.cuda.is_available() and opkiln.BUILD.architectures else "cpu"
    torch.backends.cudnn.allow_tf32 = False  # so that the two loss curves can be compared

    pixels, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    torch.manual_seed(0)
    order = torch.randperm(len(images))
    held_out, training = order[: len(order) // 5], order[len(order) // 5 :]

    model = make_model(library.nn).to(device)
    optimizer = library.optim.AdamW(model.parameters(), lr=3e-3)
    print(f"device: {device}" + ("" if stock else "; the first step compiles"), flush=True)
    forward = torch.compile(model, fullgraph=True, disable=stock)
    step = torch.compile(optimizer.step, disable=stock)

    for epoch in range(1, 9):
        model.train()
        batches = training[torch.randperm(len(training))].unfold(0, BATCH, BATCH).to(device)
        total = torch.zeros((), device=device)
        for batch in batches:
            optimizer.zero_grad()
            loss = functional.cross_entropy(forward(images[batch]), labels[batch])
            loss.backward()
            step()
            total += loss.detach()
        model.eval()
        with torch.no_grad():
            right = (model(images[held_out]).argmax(1) == labels[held_out]).float().mean()
        print(f"epoch {epoch}: loss {total / len(batches):.5f}, held out {right:.1%}", flush=True)


if __name__ == "__main__":
    main()
