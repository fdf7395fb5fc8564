"""A reference decoder for Llama, Qwen2 and Qwen3 GGUF files, whose weights stay packed."""

from opkiln.llm.architecture import Architecture
from opkiln.llm.chat import encode_chat, encode_prompt
from opkiln.llm.decoder import Decoder
from opkiln.llm.export import export
from opkiln.llm.generation import Request, generate, stream
from opkiln.llm.tokenizer import load_tokenizer, stop_tokens

__all__ = [
    "Architecture",
    "Decoder",
    "Request",
    "encode_chat",
    "encode_prompt",
    "export",
    "generate",
    "load_tokenizer",
    "stop_tokens",
    "stream",
]
