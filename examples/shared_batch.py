"""Shares a batch among processes, each with the whole model on a card of its own.

torchrun --nproc-per-node 8 examples/shared_batch.py MODEL.gguf prompts.txt replies.jsonl
"""

import argparse
import datetime
import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from opkiln import llm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, or org/repo:Q4_K_M")
    parser.add_argument("prompts", type=Path, help="a message on each line, in UTF-8")
    parser.add_argument("replies", type=Path)
    parser.add_argument("--tokens", type=int, default=256)
    options = parser.parse_args()
    prompts = list(filter(str.strip, options.prompts.read_text(encoding="utf-8-sig").split("\n")))

    # Only the results travel, and one process may end long after another.
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=1))
    rank, size, gpus = dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    engine = llm.Engine(llm.Decoder(options.model, device))

    # The seed is the prompt's place, so its draws do not depend on the number of processes.
    places = range(rank, len(prompts), size)
    requests = [
        llm.Request(
            [{"role": "user", "content": prompts[i]}], options.tokens, 0.8, 50, 0.95, seed=i
        )
        for i in places
    ]
    results = engine.run(requests, shows_progress=rank == 0)
    own = [{"text": each.text, "finish": each.finish, "error": each.error} for each in results]

    shares: list[Any] = [None] * size
    dist.gather_object(own, shares if rank == 0 else None)
    if rank == 0:
        with options.replies.open("w", encoding="utf-8") as file:
            for i, prompt in enumerate(prompts):
                reply = {"prompt": prompt, **shares[i % size][i // size]}
                print(json.dumps(reply, ensure_ascii=False), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
