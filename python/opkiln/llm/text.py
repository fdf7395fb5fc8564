"""Text to tokens. The tokenizer and the chat template are transformers'."""

import os
from pathlib import Path
from typing import Any

# These end a turn or a text, and a file names only one of them as its end token.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def load_tokenizer(path: str | os.PathLike[str]) -> Any:
    """The tokenizer that a GGUF file describes."""
    from transformers import AutoTokenizer  # It takes seconds to import.

    file = Path(path).expanduser().absolute()
    return AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)


def stop_tokens(tokenizer: Any) -> set[int]:
    vocabulary = tokenizer.get_vocab()
    return {vocabulary[name] for name in (tokenizer.eos_token, *_ENDINGS) if name in vocabulary}


def encode_chat(tokenizer: Any, message: str) -> list[int]:
    """One turn by the user. A control token's name in `message` stays text."""
    turn = [{"role": "user", "content": message}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    # Parts are encoded apart only when they must be, since that can move a boundary between tokens.
    parts = (
        text.rpartition(message.strip()) if any(name in message for name in controls) else [text]
    )
    return [
        token
        for place, part in enumerate(parts)
        for token in tokenizer.encode(
            part, add_special_tokens=False, split_special_tokens=place == 1
        )
    ]
