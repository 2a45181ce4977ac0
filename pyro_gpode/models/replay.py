"""Run a model's `forward` at given values of its sites, and keep what it made of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.dynamics import Dynamics, by_draw, initial_belief
from pyro_gpode.models.emission import Emission, emission_at
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.runaways import Judged, judged


@dataclass(frozen=True)
class Replay:
    path: Tensor
    """`(draw, sequence, time, state)`: the site `path`, or else what `solve` returned."""
    emission: Emission
    dynamics: Dynamics | None
    """None if the program solved its equations by other means."""
    start: Belief
    """What the program gave to `solve`."""
    states: Tensor
    """What `solve` returned, in the shape of `path`."""
    runaways: Judged | None
    """What became of the paths that ran away, if that was asked for."""
    deterministic: dict[str, dict[str, Any]]
    """Pyro's messages at the user's own deterministic sites."""
    lost_before: int = 0
    """If this run stands in for another, how many paths that one had lost."""


def replay(
    model: LatentModel,
    batch: Batch,
    values: Sites,
    belief: Belief = Belief(),  # noqa: B008 (it is frozen)
    drift_only: bool = False,
    judges: bool = False,
) -> Replay:
    """Global `values` are `(draw, *event)`, and those of sequences `(draw, sequence, *event)`.

    Sites that have none are drawn from their priors. The belief gives the sequences' own sites, and
    the state. With `drift_only`, neither the equations nor the codes of frames get noise. If it
    `judges`, the rule for paths that run away is applied before they are decoded.
    """
    values, start = values | belief.parameters, None
    if belief.time is not None:
        start = belief
    elif belief.mean is not None:  # it is about the initial state, which the program may edit
        values |= model.as_sites(belief.sample(count_draws(values)))
    with replaying(model, batch, values, start, drift_only) as run:
        run.judges = judges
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
    solved = path if run.solved is None else run.solved
    path, solved = (states.reshape(-1, *states.shape[-3:]) for states in (path, solved))
    return Replay(
        path, emission, run.dynamics, run.initial, solved, run.runaways, run.deterministic
    )


@contextmanager
def replaying(
    model: LatentModel,
    batch: Batch,
    values: Sites,
    start: Belief | None = None,
    drift_only: bool = False,
) -> Iterator[Replaying]:
    """Call the model in here. Outer handlers see nothing of it."""
    # Inside a guide, Pyro may have a plate on that axis already. Every site then has its value.
    together = model.takes_draws_together and not _has_plate(-2)
    with (
        pyro.poutine.block(),
        pyro.plate("draws", count_draws(values), dim=-2) if together else nullcontext(),
        Replaying(model, batch, values, start, drift_only) as run,
    ):
        yield run


def _has_plate(dim: int) -> bool:
    return any(isinstance(one, pyro.plate) and one.dim == dim for one in _PYRO_STACK)


class Replaying(Messenger):
    """Gives the sites their values. With `start`, the equations are solved from that belief."""

    def __init__(
        self,
        model: LatentModel,
        batch: Batch,
        values: Sites,
        start: Belief | None = None,
        drift_only: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.batch, self.values = model, batch, values
        self.start, self.drift_only = start, drift_only
        self.judges = False
        self.runaways: Judged | None = None
        self.deterministic: dict[str, dict[str, Any]] = {}
        self.dynamics: Dynamics | None = None
        self.initial = Belief()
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
        elif message["infer"].get("_deterministic"):
            self.deterministic[name] = message
        if "sequences" in plates and not message["infer"].get("_deterministic"):
            self.in_plate.append(message)

    def _pyro_jitter(self, message: dict[str, Any]) -> None:
        if self.drift_only:
            message.update(value=message["args"][0], done=True)

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        dynamics, state, batch = message["args"]
        draws = count_draws(self.values) if self.values else 1
        state, leading = by_draw(state, draws)
        self.dynamics, self.initial = dynamics, initial_belief(state, batch)
        if message["done"] or not (self.start or self.drift_only):
            return
        start = self.initial
        if self.start is not None:
            mean = self.start.state.expand_as(state)
            start = replace(self.start, mean=mean, parameters=start.parameters)
        path = (dynamics.along_drift() if self.drift_only else dynamics).integrate(start, batch)
        message.update(value=path.reshape(*leading, *path.shape[1:]), done=True)

    def _pyro_post_solve(self, message: dict[str, Any]) -> None:
        if self.judges:
            path, start = message["value"], self.start or self.initial
            flat, given = path.reshape(-1, *path.shape[-3:]), message["args"][2].context
            has_physics = self.model.plan.physics is not None
            if flat.shape[1:3] == given.shape and path.dim() <= 4:  # and not the filter's probes
                self.runaways = judged(flat, start.state, given, has_physics)
                message["value"] = self.runaways.states.view_as(path)
        self.solved = message["value"]
