"""What a GGUF file's header says about its model, checked against the file's tensors."""

from typing import Any

import torch

from opkiln.gguf_file import GgufError, GgufFile
from opkiln.llm.vocabulary import Vocabulary

SUPPORTED = ("llama", "qwen2", "qwen3")


class Architecture:
    def __init__(self, file: GgufFile) -> None:
        if (parts := file.metadata("split.count", 1)) > 1:
            raise GgufError(
                f"{file.path} is one of {parts} parts of a model;"
                " join them with llama-gguf-split --merge"
            )
        self.name: str = file.metadata("general.architecture")
        if self.name not in SUPPORTED:
            raise GgufError(
                f"{file.path} has architecture {self.name!r}; opkiln runs {', '.join(SUPPORTED)}"
            )

        def setting(key: str, default: Any = None) -> Any:
            value = file.metadata(f"{self.name}.{key}") or default
            if not isinstance(value, int | float) or not value > 0:
                raise GgufError(f"{file.path} has no positive number for {self.name}.{key}")
            return value

        if file.metadata(f"{self.name}.expert_count"):
            raise GgufError(f"{file.path} is a mixture of experts, which opkiln does not run")
        self.layers: int = setting("block_count")
        self.context: int = setting("context_length")
        self.width: int = setting("embedding_length")
        self.hidden: int = setting("feed_forward_length")
        self.heads: int = setting("attention.head_count")
        self.kv_heads: int = setting("attention.head_count_kv", self.heads)
        self.head_dim: int = setting("attention.key_length", self.width // self.heads)
        self.epsilon: float = setting("attention.layer_norm_rms_epsilon")
        self.rope_base: float = setting("rope.freq_base", 10000.0)
        self.vocabulary = file.shape("token_embd.weight")[0]
        # A Llama's Q and K rows are stored so that the pairs that rotate are neighbours.
        self.is_interleaved = self.name == "llama"
        self.has_head_norms = self.name == "qwen3"
        self.head_name = "output" if "output.weight" in file else "token_embd"
        self._check_tensors(file)
        tokens = Vocabulary(file)
        self.special_tokens = {role: tokens.special(role) for role in ("bos", "eos", "padding")}
        self.end_tokens = tokens.end_tokens()
        self.suppressed_tokens = tokens.suppressed_tokens()

        scaling = file.metadata(f"{self.name}.rope.scaling.type", "linear")
        if scaling not in ("none", "linear"):
            raise GgufError(f"{file.path} has {scaling} RoPE scaling, which opkiln does not run")
        if setting("rope.dimension_count", self.head_dim) != self.head_dim:
            raise GgufError(f"{file.path} rotates only part of a head, which opkiln does not run")
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float64) / self.head_dim
        self.frequencies = self.rope_base**-exponents
        if scaling == "linear":
            self.frequencies /= setting("rope.scaling.factor", setting("rope.scale_linear", 1))
        if "rope_freqs.weight" in file:  # Llama 3.1 stores a divisor for each frequency.
            self.frequencies /= file.dense("rope_freqs.weight")

    def _check_tensors(self, file: GgufFile) -> None:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "attn_norm": (self.width,),
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.hidden, self.width),
            "ffn_up": (self.hidden, self.width),
            "ffn_down": (self.width, self.hidden),
        }
        if self.has_head_norms:
            layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (self.head_dim,))
        unchecked = set(file)

        def check(name: str, shape: tuple[int, ...]) -> None:
            if file.shape(name) != shape:
                raise GgufError(
                    f"{file.path}: tensor {name!r} has shape {list(file.shape(name))},"
                    f" but the header calls for {list(shape)}"
                )
            unchecked.discard(name)

        for name in ("token_embd", self.head_name):
            check(f"{name}.weight", (self.vocabulary, self.width))
        check("output_norm.weight", (self.width,))
        if "rope_freqs.weight" in file:
            check("rope_freqs.weight", (self.head_dim // 2,))
        for index in range(self.layers):
            for name, shape in layer.items():
                check(f"blk.{index}.{name}.weight", shape)
                if len(shape) == 2 and f"blk.{index}.{name}.bias" in file:
                    check(f"blk.{index}.{name}.bias", shape[:1])
        if unchecked:  # To ignore one would give wrong results in silence.
            raise GgufError(
                f"{file.path} has a tensor that opkiln does not use: {min(unchecked)!r}"
            )
