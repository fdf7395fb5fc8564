"""The layers and optimizers under DDP and FSDP2, with two gloo processes on loopback."""

import os
from datetime import timedelta

import pytest
import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import opkiln
from py_tests.support.tiny_models import small_network

pytestmark = pytest.mark.whole_program


def replicated(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[4], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def trained(library, wrap, dtype, **options):
    torch.manual_seed(0)
    model = wrap(small_network(library.nn).to(dtype))
    torch.manual_seed(1 + distributed.get_rank())
    optimizer = library.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, **options)
    for step in range(8):
        if step == 4:  # Resumes from a distributed checkpoint.
            weights, state = get_state_dict(model, optimizer)
            optimizer = library.optim.AdamW(model.parameters())
            optimizer.zero_grad()
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        optimizer.zero_grad()
        model(torch.randn(16, 4, 8, 8).to(dtype))[:, 0].log().mean().neg().backward()
        optimizer.step()
    whole = [p.full_tensor() if wrap is sharded else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole])


def worker(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    for wrap in (replicated, sharded):
        ours, theirs = (trained(library, wrap, torch.float64) for library in (opkiln, torch))
        torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)

    mine = trained(opkiln, replicated, torch.bfloat16, stochastic_rounding=True).float()
    both = [torch.empty_like(mine) for _ in range(2)]
    distributed.all_gather(both, mine)
    assert torch.equal(*both), "the replicas rounded differently"
    distributed.destroy_process_group()


def test_two_processes_train_as_stock_pytorch_does(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
