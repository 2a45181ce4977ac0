"""Run a model's `forward` at given values of its sites, and keep what it made of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.dynamics import Dynamics, by_draw
from pyro_gpode.models.emission import Emission, emission_at

Integrate = Callable[[Dynamics, Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Replay:
    """Tensors are `(draw, sequence, time, ...)`."""

    states: Tensor
    """What `solve` returned."""
    path: Tensor
    """What the program recorded as the site `path`; otherwise the same."""
    emission: Emission
    dynamics: Dynamics | None
    """None if the program solved its equations by other means."""


def replay(
    model: LatentModel, batch: Batch, values: Sites, integrate: Integrate | None = None
) -> Replay:
    """Global `values` are `(draw, *event)`, and those of sequences `(draw, sequence, *event)`.

    Sites that have none are drawn from their priors. `integrate` stands in for the dynamics' own.
    """
    draws = count_draws(values)
    with (
        pyro.poutine.block(),
        pyro.plate("draws", draws, dim=-2),
        Replaying(model, batch, values, integrate) as run,
    ):
        model(batch)
    states = run.recorded if run.solved is None else run.solved
    if run.emission is None or states is None:
        raise UsageError(
            "The model's forward must get its path from `dynamics.solve`, and observe it by "
            "`emit` or by a site named 'obs'."
        )
    states = states.reshape(-1, *states.shape[-3:])
    path = states
    if run.recorded is not None and run.recorded.shape[-3:] == states.shape[1:]:
        path = run.recorded.reshape(-1, *states.shape[1:])
    return Replay(states, path, run.emission, run.dynamics)


class Replaying(Messenger):
    """The handler behind `replay`. Use it inside a plate of draws at `dim=-2`."""

    def __init__(
        self, model: LatentModel, batch: Batch, values: Sites, integrate: Integrate | None = None
    ) -> None:
        super().__init__()
        self.model, self.batch, self.values, self.integrate = model, batch, values, integrate
        self.dynamics: Dynamics | None = None
        self.solved: Tensor | None = None
        self.recorded: Tensor | None = None
        self.emission: Emission | None = None

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name = message["name"]
        if name in self.values:
            value = self.values[name]
            if not message["cond_indep_stack"]:
                value = value[:, None]  # the axis of the sequences
            message.update(value=value, done=True)
        elif name == "path":
            self.recorded = message["value"]
        elif name == "obs" and not self.batch.scored:
            self.emission = emission_at(message, self.model.likelihood)
            message.update(value=self.batch.y, done=True, stop=True)

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        dynamics, state, batch = message["args"]
        self.dynamics = dynamics
        if self.integrate and not message["done"]:
            state = by_draw(state, count_draws(self.values))[0]
            message.update(value=self.integrate(dynamics, state, batch), done=True)

    def _pyro_post_solve(self, message: dict[str, Any]) -> None:
        self.solved = message["value"]
