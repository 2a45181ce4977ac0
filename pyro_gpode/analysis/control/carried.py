"""The memory of an SDE's filter: a Gaussian under each draw, which is carried from row to row."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.analysis.control.disturbance import Disturbance
from pyro_gpode.analysis.control.memory import Memory
from pyro_gpode.analysis.control.rows import Expected, Rows
from pyro_gpode.data.labels import Labels
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.contexts.base import Key, Pieces
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.questions import Question
from pyro_gpode.forecasting.sampling import forecast
from pyro_gpode.forecasting.surprise import RECENT_ROWS, noise_floors, noisier
from pyro_gpode.models.base import HOOKS
from pyro_gpode.models.filtering import state_space
from pyro_gpode.models.sde_dynamics import StateSpace
from pyro_gpode.runs.forecaster import Forecaster
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers import engine
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.moments import Measurement, Sweep
from pyro_gpode.solvers.runaways import has_blown_up, stand_ins

DRAWS, ROWS_AT_ONCE = 32, 500

STEPS_AT_ONCE = 200_000
"""Of all the samples that are drawn together."""

FORGOTTEN = 2000
"""Rows further back than this no longer move a filter's belief."""

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(7)


class Draws:
    """The global sites that a filter keeps for life, and the equations that they give."""

    def __init__(self, result: Forecaster, seed: int) -> None:
        self.result = result
        self.space: StateSpace | None = None
        with seeded(seed, Stream.GLOBAL_SITES):
            self.sites: Sites = result._posterior.sites(DRAWS)
        # A season, or a user's own program, may measure each row in another way.
        self.is_steady = not (result.model.edits(*HOOKS) or result.model.scaling.season_weights)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"space": None}

    def over(self, rows: Rows) -> StateSpace:
        if self.space is None or not self.is_steady:
            posterior = self.result._posterior
            batch = posterior.model.as_tensors(rows.sequence(self.result.data.labels))
            batch = replace(batch, context=torch.ones_like(batch.context))
            with posterior.fitted.scope(), seeded(0, Stream.FIRST_CALL):
                self.space = state_space(posterior.model.unchecked(), batch, self.sites)
        return self.space


@dataclass(frozen=True, eq=False)
class Carried(Memory):
    """Its rows reach back only as far as the inputs' delays and the check for surprises do. Their
    angles are unwrapped."""

    draws: Draws
    belief: Belief = Belief()
    disturbance: Disturbance = field(default_factory=Disturbance)
    last_values: np.ndarray | None = None
    """Each channel's last, from which an angle goes on."""

    @staticmethod
    def suits(result: Forecaster) -> bool:
        model = result.model
        is_plain = bool(result.data.labels.channels) and not (
            model.starts_at_first_row or model.sequence_sites
        )
        return model.filters and is_plain and model.takes_draws_together

    @property
    def labels(self) -> Labels:
        return replace(self.result.data.labels, angles=self.result.model.scaling.angles)

    @cached_property
    def noise_floors(self) -> Tensor | None:
        """As for `predict`, from the last rows."""
        rows = self.result.model.as_tensors(self.rows.sequence(self.labels))
        return noise_floors(self.result._posterior, rows)

    def after(self, rows: Rows) -> tuple[Self, Expected]:
        if len(rows.t) <= ROWS_AT_ONCE:
            return self._after(rows)
        memory, found = self, []
        for top in range(0, len(rows.t), ROWS_AT_ONCE):
            memory, expected = memory._after(rows.part(slice(top, top + ROWS_AT_ONCE)))
            found.append(expected)
        return memory, Expected(*(np.concatenate(parts) for parts in zip(*found, strict=True)))

    def knowing(self, rows: Rows) -> Self:
        return self.after(rows.part(slice(-FORGOTTEN, None)))[0]

    @property
    def can_forecast(self) -> bool:
        return self.last_values is not None and bool(np.isfinite(self.last_values).any())

    def present(self) -> tuple[Sites, Belief]:
        return noisier(self.draws.sites, self.noise_floors), self.belief

    def offsets(self, t: np.ndarray) -> np.ndarray | None:
        return self.disturbance.offsets(t - self.rows.t[-1])

    def forecast(self, future: Rows, count: int) -> Forecast:
        posterior, labels = self.result._posterior, self.labels
        model, now = posterior.model, len(self.rows.t) - 1
        rows = self.rows._replace(y=np.full_like(self.rows.y, np.nan)).then(future)
        whole = model.as_tensors(rows.sequence(labels)).blind()
        batch = whole.between(torch.full_like(whole.lengths, now), whole.lengths)

        def begin(_: Sites, draws: slice, __: Tensor, key: Key) -> list[Pieces]:
            owners = torch.arange(draws.start, draws.stop) % DRAWS
            mean, covariance = (part[owners] for part in self.belief.moments(DRAWS))
            return [Pieces.whole(batch, Belief(mean, covariance, batch.t[:, 0]), key)]

        data = rows.part(slice(now, None)).sequence(labels)
        nothing = np.zeros(data.t.shape, bool)
        question = Question(data, batch, begin, nothing, noise_floors=self.noise_floors)
        steps = max(len(future.t), np.ptp(data.t) / model.plan.max_step)
        at_once = DRAWS * max(1, int(STEPS_AT_ONCE / steps) // DRAWS)
        chains = Chains(self.draws.sites, None, in_order=True)
        fixed = replace(posterior, chains=chains, most_draws_at_once=at_once)
        found = forecast(fixed, question, count, self.seed)
        found = found._only(np.arange(data.t.shape[1])[None] > 0)
        if (offsets := self.offsets(future.t)) is not None:
            found = found._shifted(model.scaling, offsets)
        return found._wrapped()

    @torch.no_grad()
    def _after(self, given: Rows) -> tuple[Self, Expected]:
        model, count = self.result.model, len(given.t)
        scaling, like = model.scaling, model.process.like
        values, last_values = self._unwrapped(given.y)
        rows = self.rows.then(given._replace(y=values))
        # The run begins at the last known row, where nothing is measured again.
        run = slice(max(len(self.rows.t) - 1, 0), None)
        y = model.likelihood.targets(rows.part(run).sequence(self.labels))
        y[:, :-count] = np.nan
        t = torch.from_numpy((rows.t[None] - scaling.origin) / scaling.unit).to(like.device)
        u = scaling.scaled_inputs(t, torch.from_numpy(rows.u[None]).to(t)).to(like)
        space, targets = self.draws.over(rows.part(run)), torch.from_numpy(y).to(like)
        mask = ~targets.isnan()
        measurement = space.measurement.of(targets.nan_to_num(), mask, mask.any(-1))
        schedule = space.dynamics.forcing.schedule(t[:, run], u[:, run])
        start = space.initial if self.belief.mean is None else self.belief
        dynamics = space.dynamics
        sweep = engine.run_filter(dynamics.system, start, schedule, measurement, dynamics.stepper)

        mean, std = (part[-count:] for part in _predictive(sweep, measurement))
        innovations, margins = y[0, -count:] - mean, scaling.margins(y[0, -count:])
        # A censored 0 agrees with any value under the limit.
        innovations = np.where(margins > 0, np.minimum(innovations + margins, 0), innovations)
        disturbance = self.disturbance
        if measurement.family != "poisson" and len(self.rows.t):
            gaps = np.diff(rows.t[run])
            disturbance = disturbance.after(sweep, measurement, innovations, std, gaps)
        needed = rows.t[-RECENT_ROWS:][0] - scaling.delay.max(initial=0)
        first = min(np.searchsorted(rows.t, needed, "right") - 1, len(rows.t) - RECENT_ROWS)
        kept, belief = rows.part(slice(max(first, 0), None)), _sound(sweep, t[:, -1])
        memory = replace(
            self, rows=kept, belief=belief, disturbance=disturbance, last_values=last_values
        )
        return memory, self._for_user(mean, std, innovations / std)

    def _unwrapped(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values with each angle going on from its last, and each channel's last."""
        before = np.full_like(y[0], np.nan) if self.last_values is None else self.last_values
        values = np.vstack([before, y])
        is_known = np.isfinite(values)
        for angle in self.result.model.scaling.angles:
            values[1:, angle.channel] = angle.unwrapped(y[:, angle.channel], before[angle.channel])
        return values[1:], values[-1 - is_known[::-1].argmax(0), np.arange(y.shape[1])]

    def _for_user(self, mean: np.ndarray, std: np.ndarray, z: np.ndarray) -> Expected:
        likelihood, scaling = self.result.model.likelihood, self.result.model.scaling
        points = likelihood.restore(torch.from_numpy(mean[:, None] + NODES[:, None] * std[:, None]))
        if scaling.positive is not None:
            is_negative = np.asarray((scaling.select(self.rows.y) < 0).any(0))
            points = scaling.positive.unless(is_negative).to_user(points)
        weights = WEIGHTS / WEIGHTS.sum()
        mean = weights @ points
        std = np.sqrt(weights @ np.square(points - mean[:, None]))
        mean = scaling.with_constants(mean)
        for angle in scaling.angles:
            mean[:, angle.channel] = angle.wrapped(mean[:, angle.channel])
        return Expected(mean, scaling.with_constants(std, 0), scaling.with_constants(z, np.nan))


def _predictive(sweep: Sweep, measurement: Measurement) -> tuple[np.ndarray, np.ndarray]:
    """`(time, channel)`: the mean and spread of the mixture over the draws that did not blow up."""
    means, variances = (
        part[:, 0].double().cpu().numpy()
        for part in measurement.moments(sweep.predicted_mean, sweep.predicted_covariance)
    )
    is_sound = np.isfinite(means + variances)
    shares = is_sound / is_sound.sum(0).clip(1)
    means, variances = np.where(is_sound, means, 0), np.where(is_sound, variances, 0)
    mean = np.where(is_sound.any(0), (shares * means).sum(0), np.nan)
    return mean, np.sqrt((shares * (variances + (means - mean) ** 2)).sum(0))


def _sound(sweep: Sweep, time: Tensor) -> Belief:
    """At the last row. A draw that has blown up takes another's state, or else the prior."""
    mean, covariance = sweep.mean[:, :, -1], sweep.covariance[:, :, -1]
    if (is_lost := has_blown_up(mean, covariance)).all():
        return Belief(torch.zeros_like(mean), torch.ones_like(mean).diag_embed(), time)
    index = stand_ins(is_lost)
    return Belief(mean[index], covariance[index], time)
