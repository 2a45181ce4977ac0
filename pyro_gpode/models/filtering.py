"""A Pyro handler that integrates the SDE's path out of `forward`.

In place of a path, `solve` hands the program a few probe states. What arrives at `obs` then shows
how observations depend on the state, whatever the program did in between, and the filter runs on
that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution, Normal, Poisson, StudentT

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import FilterObstacle, UsageError
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import STATE_SITES, LatentModel
from pyro_gpode.models.censoring import before_reading
from pyro_gpode.models.dynamics import by_draw
from pyro_gpode.models.emission import Emission, emission_at
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.models.replay import replaying
from pyro_gpode.models.sde_dynamics import SDE, StateSpace
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.moments import Measurement
from pyro_gpode.solvers.updates import FREEDOM


def run_filtered(model: LatentModel, program: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """Score the batch by the filter or, if it is not scored, go on from its context."""
    if not model.filters or not batch.context.any() or _is_being_filtered():
        return program(batch)
    with _Inspection(model, batch) as probe:
        returned = program(batch)
    if probe.found is None:
        return returned  # a program that runs the filter itself
    if batch.scored:
        return batch.y
    path = probe.found.sample_paths(batch)
    with _Again(probe.values, path.reshape(*probe.leading, *path.shape[1:])):
        return program(batch)


def state_space(model: LatentModel, batch: Batch, values: Sites) -> StateSpace:
    """What the program solves and measures over this batch, at these values of its sites."""
    batch = replace(batch, scored=False)
    with replaying(model, batch, values), _Inspection(model, batch) as probe:
        model(batch)
    if probe.found is None:
        raise UsageError("The model's forward must get its path from `dynamics.solve`.")
    return probe.found


def probe_states(like: Tensor, size: int, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
    """`(probe, draw, sequence, time, state)`: zero, each unit vector, and one to check them by."""
    basis = torch.cat([like.new_zeros(1, size), torch.eye(size).to(like)])
    count = shape[0] * shape[1] * shape[2] * size
    scattered = 2 * torch.arange(1, count + 1).to(like).sin().reshape(1, *shape, size)
    return torch.cat([basis[:, None, None, None].expand(-1, *shape, -1), scattered])


def measurement_of(emitted: Distribution, probes: Tensor, batch: Batch) -> Measurement:
    """The linear measurement that gives the distribution `emitted` at the probe states."""
    limits, emitted = getattr(emitted, "limits", None), before_reading(emitted)
    if isinstance(emitted, Normal):
        family, location, variance = "gaussian", emitted.loc, emitted.scale.square()
    elif isinstance(emitted, StudentT) and (emitted.df == FREEDOM).all():
        family, location, variance = "student-t", emitted.loc, emitted.scale.square()
    elif isinstance(emitted, Poisson):
        family, location, variance = "poisson", emitted.rate.log(), torch.ones_like(emitted.rate)
    else:
        raise FilterObstacle(
            f"The SDE's filter has no update for this {type(emitted).__name__} distribution at "
            "the site 'obs'."
        )
    if location.dim() == probes.dim() and len(location) == len(probes):
        bias, matrix = location[0], (location[1:-1] - location[0]).movedim(0, -1)
        with torch.no_grad():
            expected = bias + (matrix @ probes[-1][..., None])[..., 0]
            linear = torch.allclose(location[-1], expected, 1e-3, 1e-3, equal_nan=True)
            linear &= torch.allclose(variance, variance[0], equal_nan=True)
        if linear:
            return Measurement(
                batch.y, batch.mask, batch.context, matrix, bias, variance[0], family, limits=limits
            )
    raise FilterObstacle(
        "The SDE's filter needs the site 'obs' to be linear in the state of the same row, with "
        "noise that does not depend on it, and this `emit` is not."
    )


def _measurement(emission: Emission, probes: Tensor, batch: Batch) -> Measurement:
    """Noise that grows with the level is a function that the filter knows, and is not probed."""
    likelihood = emission.likelihood
    if not isinstance(likelihood, Gaussian) or likelihood.growth is None:
        return measurement_of(emission.distribution, probes, batch)
    steady = measurement_of(likelihood.steady()(emission.location), probes, batch)
    shape = -1, 1, 1, batch.y.shape[-1]
    growing = likelihood.growth.square().reshape(shape), likelihood.zero.reshape(shape)
    return replace(steady, growing=growing)


@effectful(type="filtering")
def _is_being_filtered() -> bool:
    return False


class _Pass(Messenger):
    def _pyro_filtering(self, message: dict[str, Any]) -> None:
        message.update(value=True, done=True, stop=True)


class _Inspection(_Pass):
    """The first pass. Sites are sampled here, and a scored batch is scored."""

    def __init__(self, model: LatentModel, batch: Batch) -> None:
        super().__init__()
        self.model, self.batch = model, batch
        self.dynamics: SDE | None = None
        self.initial = Belief()
        self.found: StateSpace | None = None
        self.leading: tuple[int, ...] = ()
        self.values: dict[str, Tensor] = {}
        self.priors: list[tuple[Tensor, Tensor]] = []
        """The mean and spread of each site of the initial state."""
        self.probing = False

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        dynamics, state, solved = message["args"]
        self.dynamics, draws, size = dynamics, dynamics.draws, state.shape[-1]
        if solved.parameters is not None:  # a subject's initial state is known under each draw
            self.initial = Belief(by_draw(state, 1)[0], parameters=solved.parameters)
        elif self.priors and _is_drawn(state, self.priors):
            mean, spread = (_joined(parts).to(state) for parts in zip(*self.priors, strict=True))
            shape = -1, len(solved), size
            mean, spread = (
                part.expand(*part.shape[:-2], *shape[1:]).reshape(shape) for part in (mean, spread)
            )
            self.initial = Belief(mean, spread.square().diag_embed())
        else:
            self._refuse_start()
        self.leading = (draws,) if draws > 1 else ()
        # The built-in program treats all rows alike, so one row of probes serves them all.
        alike = solved.parameters is None and not self.model.edits("forward", "emit")
        shape = (1, 1, 1) if alike else (draws, *self.batch.t.shape)
        self.probes = probe_states(state, size, shape)
        self.probing = True
        message.update(value=self.probes, done=True)

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name = message["name"]
        if name in STATE_SITES:
            # The filter starts from the prior's moments. The program gets a state that is one
            # spread off the mean, so that any change to it shows.
            mean, spread = _moments(message["fn"]) or self._refuse_start()
            self.priors.append((mean, spread))
            message.update(value=(mean + spread).to(self.batch.y), done=True, stop=True)
        elif self.probing and name == "obs":
            self._observe(message)
        elif self.probing and message["infer"].get("_deterministic"):
            message["stop"] = True  # it would record the probes
        elif self.probing and len(getattr(message["fn"], "batch_shape", ())) > 2:
            raise FilterObstacle(
                f"The site {name!r} depends on the path, which the SDE's filter integrates out."
            )

    def _pyro_post_sample(self, message: dict[str, Any]) -> None:
        if not (self.probing and message["stop"]) and not message["infer"].get("_deterministic"):
            self.values[message["name"]] = message["value"]

    def _observe(self, message: dict[str, Any]) -> None:
        assert self.dynamics is not None
        if self.batch.scored and message["value"] is not self.batch.y:
            self.batch.require_targets(message["value"])
        emission = emission_at(message, self.model.likelihood)
        measurement = _measurement(emission, self.probes, self.batch)
        self.found = StateSpace(self.dynamics, self.initial, measurement)
        if not self.batch.scored:
            message.update(value=self.batch.y, done=True, stop=True)
            return
        sweep = self.found.filter(self.batch)
        mean, log_likelihood = (
            self.dynamics.with_sources(part, self.initial, self.batch)
            for part in (sweep.mean, sweep.log_likelihood)
        )
        leading = self.leading if len(sweep.mean) > 1 else ()
        self.probing = False
        pyro.deterministic("path", mean.reshape(*leading, *mean.shape[1:]), 2)
        self.probing = True
        factor = dist.Unit(log_likelihood.reshape(*leading, -1))
        message.update(fn=factor, value=factor.sample(), infer={"is_auxiliary": True})

    def _refuse_start(self) -> NoReturn:
        raise FilterObstacle(
            "The SDE's filter starts from the mean and variance of the initial state's prior. This "
            "prior has none, or the model changes the state that it draws."
        )


class _Again(_Pass):
    """The second pass, along a drawn path. Outer handlers have seen the first pass's sites."""

    def __init__(self, values: dict[str, Tensor], path: Tensor) -> None:
        super().__init__()
        self.values, self.path = values, path

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        message.update(value=self.path, done=True)

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        if message["name"] in self.values:
            message.update(value=self.values[message["name"]], done=True, stop=True)


def _moments(prior: Distribution) -> tuple[Tensor, Tensor] | None:
    try:
        mean, spread = prior.mean, prior.stddev
    except NotImplementedError:
        return None
    return (mean, spread) if (mean + spread).isfinite().all() else None


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat(torch.broadcast_tensors(*parts), -1)


def _is_drawn(state: Tensor, priors: list[tuple[Tensor, Tensor]]) -> bool:
    given = _joined(mean + spread for mean, spread in priors).to(state)
    return given.shape[-1] == state.shape[-1] and bool((state == given).all())
