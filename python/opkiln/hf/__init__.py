"""For Hugging Face transformers: models whose weights stay packed, and a logits processor."""

from opkiln.hf.kernels import use_gguf_kernels
from opkiln.hf.logits import FilterLogits
from opkiln.hf.model import from_gguf
from opkiln.hf.tensor import GgufTensor

__all__ = ["FilterLogits", "GgufTensor", "from_gguf", "use_gguf_kernels"]
