"""Run a model's `forward` at given values of its sites, and keep what it made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyro
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models.dynamics import Dynamics, by_draw
from pyro_gpode.models.emission import Emission, emission_at

if TYPE_CHECKING:
    from pyro_gpode.models.base import LatentModel

Integrate = Callable[[Dynamics, Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Replay:
    path: Tensor
    """`(draw, sequence, time, state)`: the site `path`, or else what `solve` returned."""
    emission: Emission
    dynamics: Dynamics | None
    """None if the program solved its equations by other means."""


def replay(
    model: LatentModel, batch: Batch, values: Sites, integrate: Integrate | None = None
) -> Replay:
    """Global `values` are `(draw, *event)`, and those of sequences `(draw, sequence, *event)`.

    Sites that have none are drawn from their priors. `integrate` stands in for the dynamics' own.
    """
    with replaying(model, batch, values, integrate) as run:
        model(batch)
    path = run.solved
    if run.recorded is not None and (path is None or run.recorded.shape[-3:] == path.shape[-3:]):
        path = run.recorded
    if run.emission is None or path is None:
        raise UsageError(
            "The model's forward must get its path from `dynamics.solve`, and observe it by "
            "`emit` or by a site named 'obs'."
        )
    emission = run.emission.expanded((count_draws(values), *batch.y.shape))
    return Replay(path.reshape(-1, *path.shape[-3:]), emission, run.dynamics)


@contextmanager
def replaying(
    model: LatentModel, batch: Batch, values: Sites, integrate: Integrate | None = None
) -> Iterator[Replaying]:
    """Call the model in here. Outer handlers see nothing of it."""
    together = model.takes_draws_together
    with (
        pyro.poutine.block(),
        pyro.plate("draws", count_draws(values), dim=-2) if together else nullcontext(),
        Replaying(model, batch, values, integrate) as run,
    ):
        yield run


class Replaying(Messenger):
    def __init__(
        self, model: LatentModel, batch: Batch, values: Sites, integrate: Integrate | None = None
    ) -> None:
        super().__init__()
        self.model, self.batch, self.values, self.integrate = model, batch, values, integrate
        self.dynamics: Dynamics | None = None
        self.solved: Tensor | None = None
        self.recorded: Tensor | None = None
        self.emission: Emission | None = None
        self.in_plate: list[dict[str, Any]] = []
        """Pyro's messages at the sites that belong to single sequences."""

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, plates = message["name"], [frame.name for frame in message["cond_indep_stack"]]
        if name in self.values:
            value = self.values[name]
            if "sequences" in plates:
                value = value.expand(count_draws(self.values), len(self.batch), *value.shape[2:])
            if not self.model.takes_draws_together:
                value = value[0]
            elif not plates:
                value = value[:, None]  # the axis of the sequences
            message.update(value=value, done=True)
        elif name == "path":
            self.recorded = message["value"]
        elif name == "obs" and not self.batch.scored:
            self.emission = emission_at(message, self.model.likelihood)
            message.update(value=self.batch.y, done=True, stop=True)
        if "sequences" in plates and not message["infer"].get("_deterministic"):
            self.in_plate.append(message)

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        dynamics, state, batch = message["args"]
        self.dynamics = dynamics
        if self.integrate and not message["done"]:
            state, leading = by_draw(state, count_draws(self.values))
            path = self.integrate(dynamics, state, batch)
            message.update(value=path.reshape(*leading, *path.shape[1:]), done=True)

    def _pyro_post_solve(self, message: dict[str, Any]) -> None:
        self.solved = message["value"]
