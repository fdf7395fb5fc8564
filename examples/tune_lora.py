"""Tunes a LoRA on a GGUF file with PEFT and opkiln's AdamW. The file's weights stay packed."""

import argparse
import sys

import torch
from peft import LoraConfig, get_peft_model

import opkiln
from opkiln import hf, llm

# Made up for this example: no model can know them beforehand.
FACTS = {
    "How hot does the Marrow Lane kiln run?": "It runs at 1,187 degrees.",
    "Which glaze does the Marrow Lane kiln use?": "It uses a plum ash glaze.",
    "When is the Marrow Lane kiln fired?": "It is fired every second Thursday.",
    "What does the Marrow Lane kiln burn?": "It burns hazel and old fence posts.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL.gguf", help="a model that has a chat template")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", metavar="FOLDER", help="where the adapter goes")
    options = parser.parse_args()
    device = "cuda" if opkiln.BUILD.architectures and torch.cuda.is_available() else "cpu"
    try:
        base = hf.from_gguf(options.model, device, shows_progress=True)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    tokenizer = llm.load_tokenizer(options.model)

    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = opkiln.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    questions = [llm.encode_chat(tokenizer, question) for question in FACTS]
    answers = [
        [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        for answer in FACTS.values()
    ]
    pairs = list(zip(questions, answers, strict=True))
    pad = torch.nn.utils.rnn.pad_sequence  # on the right, where a causal model cannot see it
    ids = pad([torch.tensor(q + a) for q, a in pairs], batch_first=True).to(device)
    # -100 marks what the loss leaves out.
    labels = pad([torch.tensor([-100] * len(q) + a) for q, a in pairs], True, -100).to(device)

    model.train()
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

    model.eval()
    prompt = torch.tensor(questions[:1], device=device)
    reply = model.generate(
        input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=16
    )
    print(
        next(iter(FACTS)), tokenizer.decode(reply[0, prompt.shape[1] :], skip_special_tokens=True)
    )
    if options.save:
        model.save_pretrained(options.save, save_embedding_layers=False)


if __name__ == "__main__":
    main()
