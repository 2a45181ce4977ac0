"""Adam with a schedule, which no bad gradient gets past."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor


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
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in parameters.items():
            groups.setdefault(_relative_rate(name), []).append(parameter)
        self.adam = torch.optim.Adam(
            [{"params": members, "relative": relative} for relative, members in groups.items()],
            betas=(0.9, 0.99),
            fused=True,
        )
        self.usual_norm = 0.0
        self.stepped = False

    def schedule(self, progress: float, damping: float) -> None:
        """A short warm-up, then a cosine decay to nearly nothing."""
        factor = min(1, 0.1 + progress / 0.02) * (
            0.002 + 0.499 * (1 + math.cos(math.pi * progress))
        )
        for group in self.adam.param_groups:
            group["lr"] = self.rate * group["relative"] * factor * damping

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
            self.adam.step()
        self.adam.zero_grad()

    def get_state(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict(), "usual_norm": self.usual_norm}

    def set_state(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        self.usual_norm = state["usual_norm"]


def _relative_rate(name: str) -> float:
    if ".decoder." in name or ".encoder." in name:
        return 0.2
    if ".logs." in name or name.endswith(("log_scale", "log_noise", "log_time_scale")):
        return 2.0  # logarithms have far to go
    return 0.5 if name.endswith(".lower") or ".couplings." in name else 1.0
