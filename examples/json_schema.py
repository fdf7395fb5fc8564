"""Makes a model's reply fit a JSON schema, with llguidance (pip install llguidance)."""

import argparse
import json
from pathlib import Path

import llguidance
import llguidance.hf
import llguidance.torch
import torch

from opkiln import llm

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "continent": {"enum": ["Africa", "America", "Asia", "Europe", "Oceania"]},
        "is_capital": {"type": "boolean"},
    },
    "required": ["city", "continent", "is_capital"],
    "additionalProperties": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, or org/repo:Q4_K_M")
    parser.add_argument("--prompt", default="Describe Paris in JSON.")
    parser.add_argument("--schema", type=Path, help="a file with a JSON schema")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    schema = json.loads(options.schema.read_bytes()) if options.schema else SCHEMA

    decoder = llm.Decoder(options.model, options.device)
    engine, size = llm.Engine(decoder), decoder.shape.vocabulary
    grammar = llguidance.LLMatcher.grammar_from_json_schema(
        schema, defaults={"whitespace_flexible": False}
    )
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(engine.tokenizer, size), grammar)
    bits = llguidance.torch.allocate_token_bitmask(1, size)

    def mask(reply: list[int]) -> torch.Tensor:
        """The engine calls this once before each token, while a GPU runs the network."""
        matcher.consume_tokens(reply[-1:])
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        llguidance.torch.fill_next_token_bitmask(matcher, bits)
        return bits

    messages = [{"role": "user", "content": options.prompt}]
    (result,) = engine.run([llm.Request(messages, 1024, temperature=0, mask=mask)])
    if result.finish != "stop":
        raise SystemExit(result.error or "The reply ran out of tokens.")
    print(result.text)


if __name__ == "__main__":
    main()
