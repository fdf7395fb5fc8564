"""Teaches a model to begin with a short sentence, by a policy gradient on a LoRA.

The engine samples and transformers trains, both on one copy of the packed weights.
"""

import argparse
import sys

import torch
from peft import LoraConfig, get_peft_model

import opkiln
from opkiln import hf, llm

QUESTION = [{"role": "user", "content": "What is a kiln for?"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL.gguf", help="a model that has a chat template")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a reply")
    options = parser.parse_args()
    device = "cuda" if opkiln.BUILD.architectures and torch.cuda.is_available() else "cpu"
    try:
        decoder = llm.Decoder(options.model, device, shows_progress=True)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    engine = llm.Engine(decoder)
    torch.manual_seed(0)
    model = get_peft_model(hf.from_gguf(decoder), LoraConfig(r=8, target_modules="all-linear"))
    optimizer = opkiln.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    for step in range(1, options.steps + 1):
        adapter = llm.Adapter(decoder, model)
        request = llm.Request(
            QUESTION, options.tokens, n=options.samples, logprobs=0, adapter=adapter
        )
        results = engine.run([request])
        engine.release_memory()

        # The fewer words a reply has before its first full stop, the better it is.
        lengths = torch.tensor([float(len(r.text.partition(".")[0].split())) for r in results])
        advantages = ((lengths.mean() - lengths) / (lengths.std() + 1e-6)).to(device)
        first = len(results[0].prompt)
        rows = [torch.tensor([*result.prompt, *result.tokens]) for result in results]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_value=-100).to(device)
        logits = model(
            input_ids=ids[:, :-1].clamp(min=0), logits_to_keep=ids.shape[1] - first
        ).logits
        logprobs = -torch.nn.functional.cross_entropy(
            logits.float().mT, ids[:, first:], reduction="none"
        )

        optimizer.zero_grad()
        (-(advantages * logprobs.sum(1)).mean()).backward()
        optimizer.step()
        sampled = torch.tensor(results[0].logprobs)
        gap = (logprobs[0, : len(sampled)].cpu() - sampled).abs().max()
        print(
            f"step {step}: {lengths.mean():.1f} words; log-probabilities differ by {gap:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
