"""The state space as a scientist meets it: names, natural units, and where the data lies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import stats
from scipy.spatial import KDTree
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.data.units import Units
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.forecasting.points import meaningful_names, state_names
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import from_context, sample_paths
from pyro_gpode.forecasting.region import Region
from pyro_gpode.solvers.system import System

PATH_DRAWS = 8

CHANCE = 0.002
"""Data whose correlations from row to row are likelier than this under white noise shows none."""

NO_DYNAMICS = "These rows cannot be told from white noise, so they show no dynamics to describe."


@dataclass(frozen=True)
class Space:
    posterior: Posterior

    @cached_property
    def names(self) -> list[str]:
        names = state_names(self.posterior.model, self.data.labels)
        return [
            name.removeprefix("log ") if k < self._logged else name for k, name in enumerate(names)
        ]

    @cached_property
    def meaningful(self) -> int:
        """How many of the leading coordinates have a meaning of their own."""
        return len(meaningful_names(self.posterior.model, self.data.labels))

    @cached_property
    def data(self) -> Sequences:
        """A bounded part of the training data."""
        data = self.posterior.estimator.data
        most = self.posterior.model.observation.surveyed_rows
        lengths = np.isfinite(data.t).sum(1)
        if lengths.sum() <= most:
            return data
        rows = data.observed.cumsum(1)
        stop = np.minimum(lengths, (rows < most).sum(1) + 1)
        some = np.arange(len(data))[:: int(stop.sum() // (most + 1)) + 1]
        return stretches(data, some, 0 * some, stop[some])

    @cached_property
    def paths(self) -> np.ndarray:
        """`(draw, row, state)`: the states at its rows, in the model's units."""
        with torch.no_grad():
            paths = sample_paths(
                self.posterior, from_context(self.posterior, self.data, None), PATH_DRAWS, 0
            )
        return paths.states.double().cpu().numpy()[:, self._rows]

    @cached_property
    def states(self) -> np.ndarray:
        return self.paths.mean(0)

    @cached_property
    def known_states(self) -> np.ndarray:
        """Those, and their mirror images under a stated symmetry: the data speaks for both."""
        if (stated := self.posterior.model.process.stated) is None:
            return self.states
        return np.vstack([flip[: len(self.names)] * self.states for flip in stated.flips.numpy()])

    @cached_property
    def inputs(self) -> Tensor:
        """`(row, input)`: what the field sees at those rows besides the state."""
        model = self.posterior.model
        batch = model.batch(self.data)
        return model.forcing.schedule(batch.t, batch.u).seen[self._rows]

    @cached_property
    def spread(self) -> np.ndarray:
        return self.states.std(0).clip(1e-6)

    def is_near(self, states: np.ndarray) -> np.ndarray:
        """Whether data lies near each of `(..., state)`, or of their leading coordinates."""
        count = min(states.shape[-1], self.meaningful if self.meaningful > 1 else states.shape[-1])
        return Region.around(self.known_states[:, :count]).holds(states[..., :count])

    @cached_property
    def shows_dynamics(self) -> bool:
        """Whether a channel follows from its last rows. Inputs and physics need no evidence."""
        model, data = self.posterior.model, self.data.packed(self.data.observed)
        if data.u.shape[2] or model.plan.physics or not data.labels.channels:
            return True
        chances = []
        for channel in np.moveaxis(model.scaling.values(data), -1, 0):
            for lag in (1, 2):
                pairs = np.stack([channel[:, lag:].ravel(), channel[:, :-lag].ravel()])
                pairs = pairs[:, np.isfinite(pairs).all(0)]
                if pairs.shape[1] > 2 and np.ptp(pairs, axis=1).all():
                    chances.append(stats.pearsonr(*pairs).pvalue)
        return bool(chances and min(chances) * len(chances) < CHANCE)

    def systems(self, count: int, seed: int) -> Iterator[System]:
        """The draws, a few at a time. Where sequences differ, they are those of a typical one."""
        posterior = self.posterior
        for _, sites in posterior.site_chunks(count, seed):
            yield posterior.dynamics(sites, posterior.model.under_prior()).system

    def fields(self, count: int, seed: int) -> Iterator[DrawnField]:
        return (system.field for system in self.systems(count, seed))

    @torch.no_grad()
    def rates(self, states: np.ndarray, inputs: Tensor, count: int, seed: int) -> np.ndarray:
        """`(draw, row, state)` in natural units, at states in the model's."""
        z, units = torch.tensor(states).to(inputs), self.posterior.model.process.units
        rates = [system.drift_in(self.units, z, inputs) for system in self.systems(count, seed)]
        return torch.cat(rates).numpy() / units.time

    @cached_property
    def units(self) -> Units:
        """Of the state, with any logarithm undone."""
        model = self.posterior.model
        state = model.process.units.state
        return (
            replace(state, curve=model.likelihood.location_units.curve) if self._logged else state
        )

    def given(self, known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """`(point, neighbour, state)`: the training states nearest to each of `wanted` in the
        features `known`, `(draw, row, feature)`, moved to it along a linear regression."""
        states, known = (part.reshape(-1, part.shape[-1]) for part in (self.paths, known))
        scale = known.std(0).clip(1e-9)
        slopes = np.linalg.lstsq(known - known.mean(0), states - states.mean(0), rcond=1e-4)[0]
        count = max(2, round(len(known) ** (2 / 3) / 2))
        near = KDTree(known / scale).query(wanted / scale, count)[1]
        return states[near] + (wanted[:, None] - known[near]) @ slopes

    @property
    def _rows(self) -> np.ndarray:
        is_whole = self.posterior.model.starts_at_first_row
        return np.isfinite(self.data.t) if is_whole else self.data.observed

    @property
    def _logged(self) -> int:
        """How many of the leading coordinates are logarithms of channels."""
        model = self.posterior.model
        logged = model.scaling.log and model.plan.decoder == "identity"
        return model.scaling.modelled[0] if logged and not model.scaling.state_scale else 0
