"""opkiln.optim beside torch.optim."""

import copy
import io

import pytest
import torch

import opkiln
from py_tests.table.row import Make, assert_same

each_class = pytest.mark.parametrize("name", ["Adam", "AdamW"])


class Run:
    """A least-squares problem in two groups. One parameter has a gradient on odd steps only."""

    def __init__(self, kind, device, dtype=torch.float32, **options):
        torch.manual_seed(0)
        make = Make(device, dtype)
        self.params = [make.normal(*shape).requires_grad_() for shape in ((9, 40), (40,), (), (3,))]
        self.x, self.y = make.normal(64, 9), make.normal(64, 40)
        groups = [
            {"params": self.params[:1], "weight_decay": 0.05},
            {"params": self.params[1:], "betas": (0.8, 0.99), "eps": 1e-6},
        ]
        self.optimizer = kind(groups, **{"lr": 0.01} | options)
        self.count = 0

    def loss(self):
        weight, bias, rare = self.params[:3]
        self.count += 1
        return (self.x @ weight + bias + (rare if self.count % 2 else 0) - self.y).square().mean()

    def train(self, steps, step=None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            (step or self.optimizer.step)()
        return self

    def resume(self, other):
        file = io.BytesIO()
        torch.save(other.optimizer.state_dict(), file)
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        for mine, theirs in zip(self.params, other.params, strict=True):
            mine.data.copy_(theirs)
        self.count = other.count
        return self


def pair(name, device, **options):
    return [Run(getattr(library.optim, name), device, **options) for library in (opkiln, torch)]


def assert_tracks(ours, theirs):
    tolerance = 1e-12 if ours.x.dtype == torch.float64 else 2e-5
    torch.testing.assert_close(ours.params, theirs.params, rtol=tolerance, atol=tolerance)


@each_class
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64}, {"maximize": True}])
def test_200_steps_with_a_scheduler(name, options, device):
    runs = pair(name, device, **options)
    for run in runs:
        schedule = torch.optim.lr_scheduler.OneCycleLR(run.optimizer, 0.02, total_steps=200)
        for _ in range(200):
            run.train(1)
            schedule.step()
    assert_tracks(*runs)
    ours = runs[0]
    assert [ours.optimizer.state[p]["step"] for p in ours.params[:3]] == [200, 200, 100]
    assert ours.params[3] not in ours.optimizer.state


@each_class
def test_state_dicts_load_in_both_directions(name, device):
    ours, theirs = (run.train(5) for run in pair(name, device))
    assert_same(
        *([s["step"] for s in r.optimizer.state_dict()["state"].values()] for r in (ours, theirs))
    )
    from_theirs, from_ours = pair(name, device, lr=1.0)
    assert_tracks(from_theirs.resume(theirs).train(5), from_ours.resume(ours).train(5))
    assert_tracks(from_theirs, theirs.train(5))


def test_a_resumed_bfloat16_run_has_the_same_bits(device):
    options = {"float32_moments": True, "stochastic_rounding": True}
    first = Run(opkiln.optim.AdamW, device, torch.bfloat16, **options).train(5)
    second = Run(opkiln.optim.AdamW, device, torch.bfloat16, float32_moments=False).resume(first)
    third = copy.deepcopy(first)
    assert second.optimizer.state[second.params[0]]["exp_avg"].dtype == torch.float32
    first.train(5)
    for run in (second, third):
        assert_same(run.train(5).params, first.params)


def test_stochastic_rounding_lets_small_updates_add_up(device):
    for rounds, expected in ((False, 1.0), (True, 0.98)):
        param = torch.ones(20000, device=device, dtype=torch.bfloat16, requires_grad=True)
        param.grad = torch.ones_like(param)
        optimizer = opkiln.optim.Adam([param], lr=1e-4, stochastic_rounding=rounds)
        for _ in range(200):
            optimizer.step()
        assert param.double().mean().item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_grad_scaler(unscales_first, device):
    runs = pair("AdamW", device)
    for run in runs:
        scaler = torch.amp.GradScaler(device, init_scale=1024, growth_interval=4)
        for step in range(12):
            run.optimizer.zero_grad()
            scaler.scale(run.loss()).backward()
            if step in (0, 6):
                run.params[1].grad[3] = torch.inf
            if unscales_first:
                scaler.unscale_(run.optimizer)
            scaler.step(run.optimizer)
            scaler.update()
        run.grads = [param.grad for param in run.params]
        assert scaler.get_scale() == 1024
        assert run.optimizer.state[run.params[0]]["step"] == 10
    assert_tracks(*runs)
    torch.testing.assert_close(runs[0].grads, runs[1].grads)


@each_class
@pytest.mark.parametrize(("dtype", "steps"), [(torch.float16, 200), (torch.bfloat16, 1500)])
def test_16_bit_moments_would_lose_the_gradients_square(name, dtype, steps, device):
    param = torch.zeros(9, device=device, dtype=dtype, requires_grad=True)
    param.grad = torch.full_like(param, 1e-3)
    optimizer = getattr(opkiln.optim, name)([param], lr=1e-3, weight_decay=0)
    for _ in range(steps):
        param.data.zero_()
        optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full_like(param, -1e-3))


def test_moments_of_16_bits_can_be_asked_for(device):
    first, second = (
        Run(opkiln.optim.AdamW, device, torch.bfloat16, float32_moments=False) for _ in range(2)
    )
    second.resume(first.train(2)).train(1)
    assert second.optimizer.state[second.params[0]]["exp_avg"].dtype == torch.bfloat16


def test_closure_hooks_and_a_later_group(device):
    runs = pair("Adam", device)
    for run in runs:
        calls, late = [], torch.ones(5, device=device, requires_grad=True)
        run.train(2).optimizer.add_param_group({"params": [late], "lr": 0.5})
        run.params.append(late)
        run.optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))

        def closure(run=run, late=late):
            (loss := run.loss() + late.square().sum()).backward()
            return loss

        assert run.optimizer.step(closure) > 5
        assert calls == [1]
    assert_tracks(*runs)


def test_a_compiled_step_follows_a_tensor_rate(device):
    runs = [Run(opkiln.optim.AdamW, device, lr=torch.tensor(0.01, device=device)) for _ in range(2)]
    for run, step in zip(runs, (torch.compile(runs[0].optimizer.step), None), strict=True):
        schedule = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.8)
        for turn in range(4):
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                run.train(2, step)
            schedule.step()
    assert_same(runs[0].params, runs[1].params)


@each_class
def test_missing_options_raise(name):
    kind, params = getattr(opkiln.optim, name), [torch.zeros(3, requires_grad=True)]
    for option in ("amsgrad", "differentiable"):
        with pytest.raises(ValueError, match=f"does not have the option {option}"):
            kind(params, **{option: True})
    with pytest.raises(ValueError, match="betas as numbers"):
        kind(params, betas=(torch.tensor(0.9), torch.tensor(0.99)))
    optimizer = kind(params)
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(torch.optim.Adam(params, lr=7, amsgrad=True).state_dict())
    assert optimizer.param_groups[0]["lr"] == 1e-3
    params[0].grad = torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradients"):
        optimizer.step()
