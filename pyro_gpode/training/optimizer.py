"""Adam with a schedule, which no bad gradient gets past."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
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
        self.moments = {
            parameter: _no_moments(parameter)
            for members in self.groups.values()
            for parameter in members
        }
        self.factor = 1.0
        self.usual_norm = 0.0
        self.stepped = False

    def schedule(self, progress: float, damping: float) -> None:
        """A short warm-up, then a cosine decay to nearly nothing."""
        factor = min(1, 0.1 + progress / 0.02) * (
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
        """Laid out as `torch.optim.Adam`'s."""
        state = dict(enumerate(self.moments.values()))
        return {"adam": {"state": state}, "usual_norm": self.usual_norm}

    def set_state(self, state: dict[str, Any]) -> None:
        for index, (parameter, moments) in enumerate(self.moments.items()):
            saved = state["adam"]["state"].get(index) or _no_moments(parameter)
            for name, value in moments.items():
                value.copy_(saved[name])
        self.usual_norm = state["usual_norm"]

    @torch.no_grad()
    def _step(self, members: list[Any], relative: float) -> None:
        """By the function, since the class `Adam` imports torch's compiler, which takes seconds."""
        steps, means, squares = (
            [self.moments[parameter][name] for parameter in members]
            for name in ("step", "exp_avg", "exp_avg_sq")
        )
        gradients, rate = [p.grad for p in members], self.rate * relative * self.factor
        adam(members, gradients, means, squares, [], steps, lr=rate, fused=True, **_ADAM)


def _no_moments(parameter: Tensor) -> dict[str, Tensor]:
    return {
        "step": parameter.new_zeros((), dtype=torch.float32),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _relative_rate(name: str) -> float:
    if ".decoder." in name or ".encoder." in name:
        return 0.2
    if ".logs." in name or name.endswith(("log_scale", "log_noise", "log_time_scale")):
        return 2.0  # logarithms have far to go
    return 0.5 if name.endswith(".lower") or ".couplings." in name else 1.0
