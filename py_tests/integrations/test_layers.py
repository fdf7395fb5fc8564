"""opkiln.nn's layers beside torch.nn's."""

import copy

import pytest
import torch
from torch.nn import functional

import opkiln
from py_tests.support.tiny_models import small_network
from py_tests.support.torchscript import SCRIPTED
from py_tests.table.row import Make, assert_same

LAYERS = [
    ("Linear", (7, 5), {}, (2, 3, 7)),
    ("Linear", (7, 5), {"bias": False}, (7,)),
    ("Linear", (7, 5), {}, (0, 7)),
    ("ReLU", (), {}, (4, 9)),
    ("Sigmoid", (), {}, (4, 9)),
    ("GELU", ("tanh",), {}, (4, 9)),
    ("Softmax", (1,), {}, (4, 9, 3)),
    ("MaxPool2d", (2,), {}, (2, 3, 9, 8)),
    ("MaxPool2d", ((3, 2), (2, 1)), {"padding": (1, 0)}, (3, 9, 8)),
    ("BatchNorm1d", (6,), {"momentum": None}, (9, 6)),
    ("BatchNorm1d", (6,), {"affine": False, "eps": 0.1}, (4, 6, 5)),
    ("BatchNorm2d", (6,), {}, (4, 6, 5, 3)),
    ("BatchNorm2d", (6,), {}, (0, 6, 5, 3)),
    ("BatchNorm3d", (6,), {"track_running_stats": False}, (4, 6, 2, 5, 3)),
]


@pytest.mark.parametrize("convert", [copy.deepcopy, SCRIPTED])
@pytest.mark.parametrize(("name", "arguments", "options", "shape"), LAYERS)
def test_layer_matches_torchs(name, arguments, options, shape, convert, device):
    theirs, ours = (
        getattr(nn, name)(*arguments, **options).to(device) for nn in (torch.nn, opkiln.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    ours = convert(ours)
    for is_training in (True, True, False):
        x = Make(device).normal(*shape).requires_grad_()
        results = []
        for layer in (ours, theirs):
            y = layer.train(is_training)(x)
            gradients = torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])
            results.append((y, gradients, dict(layer.state_dict())))
        torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)


def test_batch_norm_of_any_rank():
    layer = opkiln.nn.BatchNorm(3)
    for shape in ((5, 3), (2, 3, 2, 2, 2, 2)):
        x = torch.randn(shape)
        torch.testing.assert_close(layer(x), functional.batch_norm(x, None, None, training=True))
    with pytest.raises(ValueError, match="more than one value"):
        layer(torch.randn(1, 3))
    assert layer.num_batches_tracked == 2
    with pytest.raises(ValueError, match="expected 4D input"):
        opkiln.nn.BatchNorm2d(3)(torch.randn(5, 3))


@pytest.mark.parametrize("option", [{"dilation": 2}, {"ceil_mode": True}, {"return_indices": True}])
def test_missing_pooling_options_raise(option):
    with pytest.raises(ValueError, match=f"does not have the option {next(iter(option))}"):
        opkiln.nn.MaxPool2d(2, **option)
    with pytest.raises(ValueError, match=f"does not have the option {next(iter(option))}"):
        setattr(opkiln.nn.MaxPool2d(2), *next(iter(option.items())))


@pytest.mark.parametrize(
    ("name", "arguments", "changes"),
    [
        ("MaxPool2d", (2,), {"kernel_size": (3, 4), "stride": 1, "padding": [1]}),
        ("MaxPool2d", (2,), {"kernel_size": 3, "stride": None}),
        ("Softmax", (1,), {"dim": 2}),
        ("GELU", (), {"approximate": "tanh"}),
        ("ReLU", (), {"inplace": True}),
        ("BatchNorm2d", (3,), {"momentum": 0.5, "eps": 0.1, "num_batches_tracked": None}),
    ],
)
def test_options_that_are_set_later_count(name, arguments, changes, device):
    results, leaf = [], Make(device).normal(2, 3, 9, 8).requires_grad_()
    for nn in (opkiln.nn, torch.nn):
        layer, x = getattr(nn, name)(*arguments).to(device), leaf.clone()
        for option, value in changes.items():
            setattr(layer, option, value)
        y = layer(x)
        gradient = torch.autograd.grad(y.sin().sum(), leaf)
        results.append((x, y, y is x, gradient, dict(layer.state_dict())))
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-5)


def test_autocast_follows_torch(device):
    theirs, ours = (small_network(nn).to(device) for nn in (torch.nn, opkiln.nn))
    ours.load_state_dict(theirs.state_dict())
    x = Make(device).normal(32, 4, 8, 8)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ours(x), theirs(x), rtol=0.03, atol=0)
        loss = ours(x).square().sum()
    loss.backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in ours.parameters())


@pytest.mark.cuda
def test_a_whole_training_step_replays_in_a_graph():
    x, labels = Make("cuda").normal(32, 4, 8, 8), Make("cuda").integers(32, high=5)
    rate = torch.tensor(0.01, device="cuda")
    eager = small_network(opkiln.nn).cuda()
    graphed = copy.deepcopy(eager)
    optimizers = {model: opkiln.optim.AdamW(model.parameters(), rate) for model in (eager, graphed)}

    def step(model):
        optimizers[model].zero_grad()
        functional.nll_loss(model(x).log(), labels).backward()
        optimizers[model].step()

    step(eager)
    step(graphed)  # The state must exist before the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed)
    for _ in range(5):
        x.normal_()
        rate.mul_(0.7)
        step(eager)
        graph.replay()
    assert_same(graphed.state_dict(), eager.state_dict())
    assert_same(*(optimizer.state_dict()["state"] for optimizer in optimizers.values()))
