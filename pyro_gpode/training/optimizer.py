"""Adam with a schedule, which no bad gradient gets past. Some matrices take rotated steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from pyro_gpode.training import rotated

ROTATED_RATE = 3.0
"""Steps along the gradients' own axes do not add up in the stiffest one, so they can be longer."""

WARM_UP = 0.05
"""The share of the steps over which the rate rises."""

_ADAM: dict[str, Any] = {
    "beta1": rotated.MOMENTUM,
    "beta2": rotated.SQUARES_DECAY,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class GuardedAdam(PyroOptim):
    """One Adam over named parameters, for `SVI`. After each call, `stepped` says if it moved."""

    def __init__(
        self, parameters: dict[str, Tensor], rate: float, loss_is_finite: Callable[[], bool]
    ) -> None:
        self.parameters, self.rate, self.loss_is_finite = (
            list(parameters.values()),
            rate,
            loss_is_finite,
        )
        self.groups: dict[float, list[Tensor]] = {}
        for name, parameter in parameters.items():
            self.groups.setdefault(_relative_rate(name), []).append(parameter)
        self.matrices = {value for name, value in parameters.items() if _is_rotated(name, value)}
        self.moments = {
            parameter: self._no_moments(parameter)
            for members in self.groups.values()
            for parameter in members
        }
        self.factor = 1.0
        self.usual_norm = 0.0
        self.stepped = False

    def schedule(self, progress: float, damping: float) -> None:
        """A short warm-up, then a cosine decay to nearly nothing."""
        factor = min(1, 0.1 + progress / WARM_UP) * (
            0.002 + 0.499 * (1 + math.cos(math.pi * progress))
        )
        self.factor = factor * damping

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.stepped = bool(norm.isfinite()) and self.loss_is_finite()
        if self.stepped:
            # Long rollouts give a rare huge gradient, which would freeze Adam for many steps.
            limit = 3 * (self.usual_norm or float(norm))
            if norm > limit:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, norm, foreach=True)
            self.usual_norm = 0.95 * limit / 3 + 0.05 * min(float(norm), limit)
            for relative, members in self.groups.items():
                self._step([p for p in members if p.grad is not None], relative)
        for parameter in self.parameters:
            parameter.grad = None

    def get_state(self) -> dict[str, Any]:
        """Laid out as `torch.optim.Adam`'s, but a rotated matrix has moments of its own kind."""
        state = dict(enumerate(self.moments.values()))
        return {"adam": {"state": state}, "usual_norm": self.usual_norm}

    def set_state(self, state: dict[str, Any]) -> None:
        for index, (parameter, moments) in enumerate(self.moments.items()):
            saved = state["adam"]["state"].get(index, {})
            if saved.keys() != moments.keys():  # it had no gradient yet, or release 1 wrote it
                saved = self._no_moments(parameter)
            for name, value in moments.items():
                value.copy_(saved[name])
        self.usual_norm = state["usual_norm"]

    @torch.no_grad()
    def _step(self, members: list[Any], relative: float) -> None:
        rate, plain = self.rate * relative * self.factor, []
        for parameter in members:
            if parameter in self.matrices:
                direction = rotated.direction(parameter.grad, self.moments[parameter])
                parameter.sub_(direction, alpha=ROTATED_RATE * rate)
            else:
                plain.append(parameter)
        steps, means, squares = (
            [self.moments[parameter][name] for parameter in plain]
            for name in ("step", "exp_avg", "exp_avg_sq")
        )
        # The class `Adam` would import torch's compiler, which takes seconds.
        gradients = [parameter.grad for parameter in plain]
        adam(plain, gradients, means, squares, [], steps, lr=rate, fused=True, **_ADAM)

    def _no_moments(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter in self.matrices:
            return rotated.no_moments(parameter)
        return {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }


def _is_rotated(name: str, parameter: Tensor) -> bool:
    """The means of inducing values, and an encoder's weights. A decoder would overfit by it."""
    if parameter.dim() < 2 or not parameter.numel():
        return False
    is_mean = ".inducing." in name and name.endswith(".loc")
    is_weight = ".encoder." in name and name.endswith(".weight")
    return (is_mean or is_weight) and min(parameter.flatten(1).shape) <= rotated.LONGEST_SIDE


def _relative_rate(name: str) -> float:
    if ".decoder." in name or ".encoder." in name:
        return 0.2
    if ".logs." in name or name.endswith(("log_scale", "log_noise", "log_time_scale")):
        return 2.0  # logarithms have far to go
    return 0.5 if name.endswith(".lower") or ".couplings." in name else 1.0
