"""GPT-2's logits at 32 places in a short text. They are computed once and kept in .cache/."""

from pathlib import Path

import torch

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "gpt2_logits.pt"
TEXT = (
    "The harbour was quiet that morning, and the ferry left on time. Maria counted the crates"
    " twice, wrote the number in her notebook, and asked the captain whether the storm would reach"
    " the United States before they did."
)


def real_logits():
    if not CACHE.exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        name = "openai-community/gpt2"
        ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        with torch.no_grad():
            logits = AutoModelForCausalLM.from_pretrained(name)(ids).logits[0, -32:]
        CACHE.parent.mkdir(exist_ok=True)
        partial = CACHE.with_suffix(".partial")
        torch.save(logits.clone(), partial)
        partial.replace(CACHE)
    return torch.load(CACHE)
