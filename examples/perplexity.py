"""A model's perplexity on a text, as llama-perplexity defines it.

The text is cut into chunks, and the second half of each is scored.
"""

import argparse
import math
import statistics
from pathlib import Path

import torch

from opkiln import llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, or org/repo:Q4_K_M")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("--context", type=int, default=512, help="the tokens in a chunk")
    parser.add_argument("--chunks", type=int, help="at most this many")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--float8", action="store_true", help="with a cache of 8 bits")
    options = parser.parse_args()

    decoder, size = llm.Decoder(options.model, options.device), options.context
    engine = llm.Engine(decoder, cache_dtype=torch.float8_e4m3fn if options.float8 else None)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = engine.tokenizer.encode(text, split_special_tokens=True)
    # If the model wants a start token, it takes the place of each chunk's first.
    start = llm.encode_prompt(engine.tokenizer, "")
    chunks = [
        start + tokens[first + len(start) : first + size]
        for first in range(0, len(tokens) - size + 1, size)
    ][: options.chunks]
    if not chunks:
        raise SystemExit(f"The text has {len(tokens)} tokens, fewer than a chunk of {size}.")

    results = engine.run(llm.Request(chunk, 0, prompt_logprobs=True) for chunk in chunks)
    if errors := [result.error for result in results if result.error]:
        raise SystemExit(errors[0])
    scores = [score for result in results for score in result.prompt_logprobs[size // 2 :]]
    print(f"perplexity: {math.exp(-statistics.fmean(scores)):.4f} on {len(scores)} tokens")


if __name__ == "__main__":
    main()
