"""Modules on opkiln's operators."""

from opkiln.nn.gguf import GgufEmbedding, GgufLinear
from opkiln.nn.layers import (
    GELU,
    BatchNorm,
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Linear,
    MaxPool2d,
    ReLU,
    Sigmoid,
    Softmax,
)

__all__ = [
    "GELU",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GgufEmbedding",
    "GgufLinear",
    "Linear",
    "MaxPool2d",
    "ReLU",
    "Sigmoid",
    "Softmax",
]
