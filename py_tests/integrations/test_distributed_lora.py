"""LoRA on a packed model under accelerate's DDP and FSDP2, with two gloo processes on loopback."""

import os
from datetime import timedelta

import pytest
import torch
from torch import distributed

from opkiln import hf
from py_tests.support.tiny_models import tiny_model, tuned
from py_tests.support.tiny_moe import tiny_moe

pytestmark = pytest.mark.whole_program


def new_model(path):
    model = tuned(hf.from_gguf(path), lora_alpha=1).train()
    factors = [p.requires_grad_() for name, p in model.named_parameters() if "lora_" in name]
    return model, torch.optim.SGD(factors, lr=0.5)


def losses(model, optimizer, batches, backward=torch.Tensor.backward):
    result = []
    for tokens in batches:
        optimizer.zero_grad()
        backward(loss := model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        result.append(loss.detach())
    return torch.stack(result)


def worker(rank, folder, shards):
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin

    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in ranks.items()}, GLOO_SOCKET_IFNAME="lo")
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank
    )
    accelerator = Accelerator(cpu=True)
    for name in ("llama", "qwen2", "moe"):
        if shards:  # accelerate turns FSDP on only for GPUs.
            accelerator.state.distributed_type = DistributedType.FSDP
            accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                reshard_after_forward=True,
            )
        path = folder / f"{name}.gguf"
        torch.manual_seed(0)
        batches = torch.randint(300, (3, 4, 20))
        expected = losses(*new_model(path), batches)
        model, optimizer = accelerator.prepare(*new_model(path))
        ours = losses(model, optimizer, batches.chunk(2, 1)[rank], accelerator.backward)
        torch.testing.assert_close(accelerator.reduce(ours, "mean"), expected)

        weight = (
            model.base_model.model.model.layers[1].self_attn.q_proj.weight
            if shards
            else model.module.lm_head.weight
        )
        blocks = (weight.to_local() if shards else weight).blocks
        assert len(blocks) == len(weight) // (1 + shards)
        if shards:  # as TRL reads the head
            whole = model.get_output_embeddings().weight.full_tensor()
            assert torch.equal(whole, hf.from_gguf(path).lm_head.weight)
    distributed.destroy_process_group()


@pytest.mark.parametrize("shards", [False, True], ids=["ddp", "fsdp2"])
def test_two_processes_train_as_one_does(shards, tmp_path):
    for name in ("llama", "qwen2"):  # The first has a tied head. The shards of both are uneven.
        tiny_model(name, tmp_path / f"{name}.gguf", vocab_size=301)
    tiny_moe("qwen35moe", tmp_path / "moe.gguf")
    torch.multiprocessing.spawn(worker, (tmp_path, shards), nprocs=2)
