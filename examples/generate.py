"""Generates text from a Hugging Face language model with opkiln's sampler."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import opkiln


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The kiln had burned all night, and", help="its start")
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=50, help="0 is off")
    parser.add_argument("--top-p", type=float, default=0.95, help="1 is off")
    parser.add_argument("--min-p", type=float, default=0.0, help="0 is off")
    parser.add_argument("--seed", type=int, help="repeats a run")
    return parser.parse_args()


@torch.inference_mode()
def main() -> None:
    options = parse_options()
    device = "cuda" if opkiln.BUILD.architectures and torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model).to(device)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {str(error).splitlines()[0]}")

    ids = tokenizer(options.prompt, return_tensors="pt").input_ids.to(device)
    context = model.config.max_position_embeddings
    if not 0 < ids.shape[1] < context:
        sys.exit(f"The prompt has {ids.shape[1]} tokens, but must have from 1 to {context - 1}.")
    if options.seed is not None:
        torch.manual_seed(options.seed)

    streamer = TextStreamer(tokenizer, skip_special_tokens=True)
    streamer.put(ids)
    cache, logprobs = None, []
    for _ in range(min(options.tokens, context - ids.shape[1])):
        output = model(ids, past_key_values=cache, use_cache=True)
        token, logprob = opkiln.sample(
            output.logits[:, -1], options.temperature, options.top_k, options.top_p, options.min_p
        )
        if logprob.isnan():
            sys.exit("\nNo token can be drawn: a setting or a logit is NaN.")
        if token.item() == tokenizer.eos_token_id:
            break
        streamer.put(token)
        logprobs.append(logprob.item())
        cache, ids = output.past_key_values, token[:, None]
    streamer.end()
    print(f"\n{len(logprobs)} tokens drawn on {device}, log-probability {sum(logprobs):.1f}")


if __name__ == "__main__":
    main()
