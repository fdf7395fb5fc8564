"""Runs Llama, Qwen2 and Qwen3 GGUF files on the C++ engine, with their weights left packed."""

from opkiln.llm.adapter import Adapter, convert_adapter
from opkiln.llm.architecture import Architecture
from opkiln.llm.chat import encode_chat, encode_prompt
from opkiln.llm.decoder import Decoder
from opkiln.llm.engine import Engine
from opkiln.llm.export import export
from opkiln.llm.generation import GenerationError, generate, stream
from opkiln.llm.request import Output, Request, Result
from opkiln.llm.tokenizer import load_tokenizer, stop_tokens

__all__ = [
    "Adapter",
    "Architecture",
    "Decoder",
    "Engine",
    "GenerationError",
    "Output",
    "Request",
    "Result",
    "convert_adapter",
    "encode_chat",
    "encode_prompt",
    "export",
    "generate",
    "load_tokenizer",
    "stop_tokens",
    "stream",
]
