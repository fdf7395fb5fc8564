"""torch.optim's Adam and AdamW, with each group's step done by one operator."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from opkiln.adam import adam_update_many

Group = dict[str, Any]
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _check_options(group: Group) -> None:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"opkiln.optim does not have the option {option}")
    if any(isinstance(beta, Tensor) for beta in group.get("betas", ())):
        raise ValueError("opkiln.optim takes betas as numbers, not as tensors")


def _moment_dtype(param: Tensor, group: Group) -> torch.dtype:
    return (
        torch.promote_types(param.dtype, torch.float32) if group["float32_moments"] else param.dtype
    )


def _shard(tensor: Any, param: Any) -> Tensor:
    """This process's part of a DTensor, which is what FSDP2 makes of parameters."""
    if not hasattr(tensor, "placements"):
        return tensor
    if tensor.placements != param.placements:
        tensor = tensor.redistribute(placements=param.placements)
    return tensor.to_local()


def _may_interleave(tensor: Tensor) -> bool:
    """As the columns of one buffer do, which compiled code cannot write to."""
    return (
        not tensor.is_contiguous()
        and tensor.untyped_storage().size() > tensor.numel() * tensor.element_size()
    )


def _scalar_for(device: torch.device, value: Tensor | None) -> Any:
    if value is None:
        return None
    return value.reshape(()) if value.is_cpu else value.to(device)


class Adam(torch.optim.Adam):
    """Takes torch.optim.Adam's arguments, except `amsgrad`, `differentiable` and tensor betas.

    It is always fused and capturable, so `foreach`, `fused` and `capturable` change nothing. Two
    more options, which a group may set too, serve 16-bit parameters: `float32_moments`, which is
    the default, keeps their moments in float32, and `stochastic_rounding` lets bfloat16 take in
    updates below its precision.
    """

    _step_supports_amp_scaling = True  # GradScaler then sets grad_scale and found_inf.

    def __init__(
        self,
        params: ParamsT,
        *arguments: Any,
        float32_moments: bool = True,
        stochastic_rounding: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, *arguments, **options)
        self.defaults.update(
            float32_moments=float32_moments, stochastic_rounding=stochastic_rounding
        )
        self._complete_groups()

    def _complete_groups(self) -> None:
        for group in self.param_groups:
            for option in ("float32_moments", "stochastic_rounding"):
                group.setdefault(option, self.defaults[option])

    def add_param_group(self, param_group: Group) -> None:
        _check_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def _stored(self, state_dict: dict[str, Any]) -> Iterator[tuple[Group, Tensor, Any]]:
        """Each parameter that has state in `state_dict`, with its group and its key there."""
        for group, stored in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], stored["params"], strict=True):
                if state_dict["state"].get(key):
                    yield group, param, key

    def state_dict(self) -> dict[str, Any]:
        result = super().state_dict()
        # torch's unfused step would wait for the GPU to read each count.
        if not any(group["fused"] or group["capturable"] for group in self.param_groups):
            for key, state in result["state"].items():
                if "step" in state:
                    result["state"][key] = state | {"step": state["step"].cpu()}
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        after_hooks = {}

        def inspect(_: torch.optim.Optimizer, final: dict[str, Any]) -> None:
            for group in final["param_groups"]:
                _check_options(group)
            after_hooks.update(final)

        were_wide = [group["float32_moments"] for group in self.param_groups]
        with self.register_load_state_dict_pre_hook(inspect):
            super().load_state_dict(state_dict)
        self._complete_groups()
        for group, was_wide in zip(self.param_groups, were_wide, strict=True):
            group["float32_moments"] |= was_wide  # A load never takes precision away.
        for group, param, key in self._stored(after_hooks):
            state = self.state[param]
            state["step"] = state["step"].to(param.device, torch.float32)
            for name in _MOMENTS if group["float32_moments"] else ():  # torch has rounded them.
                state[name] = after_hooks["state"][key][name].to(
                    param.device, _moment_dtype(param, group)
                )

    def _init_group(self, group: Group, params: list[Tensor]) -> None:  # type: ignore[override]
        """Lists the parameters that have gradients. torch.compile knows this method by its name."""
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                raise RuntimeError("opkiln.optim does not take sparse gradients")
            params.append(param)
            if not (state := self.state[param]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                for name in _MOMENTS:
                    state[name] = torch.zeros_like(param, dtype=_moment_dtype(param, group))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            _check_options(group)
        for place, group in enumerate(self.param_groups):
            params: list[Tensor] = []
            self._init_group(group, params)
            by_device: dict[torch.device, list[Tensor]] = {}
            for param in params:
                by_device.setdefault(param.device, []).append(param)
            for device, some in by_device.items():
                self._update(group, place, device, some)
        return loss

    def _update(self, group: Group, place: int, device: torch.device, params: list[Tensor]) -> None:
        lr = group["lr"]
        if not isinstance(lr, Tensor):
            lr = torch.tensor(lr, dtype=torch.float64, device="cpu")
        grad_scale = _scalar_for(device, getattr(self, "grad_scale", None))
        states = [self.state[param] for param in params]
        m, v = (
            [_shard(s[name], p) for s, p in zip(states, params, strict=True)] for name in _MOMENTS
        )
        shards = [_shard(param, param) for param in params]
        grads = [_shard(param.grad, param) for param in params]
        update = adam_update_many
        if any(_may_interleave(tensor) for tensor in shards + grads):
            update = torch.compiler.disable(update)
        update(
            shards,
            grads,
            m,
            v,
            [state["step"] for state in states],
            _scalar_for(device, lr),
            group["betas"][0],
            group["betas"][1],
            group["eps"],
            group["weight_decay"],
            decoupled=group["decoupled_weight_decay"],
            maximize=group["maximize"],
            grad_scale=grad_scale,
            found_inf=_scalar_for(device, getattr(self, "found_inf", None)),
            # Not drawn at random: replicas must round alike, and a resumed run as the first did.
            rounding_seed=place if group["stochastic_rounding"] else None,
        )
        if grad_scale is not None:  # After the step, since float16 may not hold what is left.
            torch._foreach_div_([_shard(p.grad, p.grad) for p in params], grad_scale.reshape(()))


class AdamW(Adam, torch.optim.AdamW):
    """The same for torch.optim.AdamW."""
