"""Adam with a schedule, which no bad gradient gets past. Some matrices take rotated steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from pyro_gpode.fitting.svi import rotated
from pyro_gpode.guides.tensors import Role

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
    """One Adam for `SVI`, by the parameters' roles. After a call, `stepped` says if it moved."""

    def __init__(
        self, parameters: dict[Tensor, Role], rate: float, loss_is_finite: Callable[[], bool]
    ) -> None:
        self.parameters, self.rate, self.loss_is_finite = (
            list(parameters),
            rate,
            loss_is_finite,
        )
        self.groups: dict[float, list[Tensor]] = {}
        for parameter, role in parameters.items():
            self.groups.setdefault(role.rate, []).append(parameter)
        self.matrices = {
            value for value, role in parameters.items() if role.rotated and _can_rotate(value)
        }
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
            shapes = [
                {name: value.shape for name, value in own.items()} for own in (saved, moments)
            ]
            if shapes[0] != shapes[1]:  # it had no gradient yet, or was trained in another way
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


def _can_rotate(parameter: Tensor) -> bool:
    if parameter.dim() < 2 or not parameter.numel():
        return False
    return min(parameter.flatten(1).shape) <= rotated.LONGEST_SIDE
