"""The part of a result that holds its members, and draws samples from them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from pyro_gpode.data.angles import unwrapped
from pyro_gpode.data.holdout import Holdout
from pyro_gpode.data.lead_in import with_lead_in
from pyro_gpode.data.readers.new_data import read_like
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.forecasting import tracks
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.pixels import REDRAWS, PixelErrors
from pyro_gpode.forecasting.points import state_names
from pyro_gpode.forecasting.pooling import (
    on_new_ground,
    pooled_forecast,
    still_on_scale,
    within_reach,
    without_states,
)
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import after_context, from_context, from_prior, rows_after
from pyro_gpode.forecasting.sampling import check_gaps, forecast
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.plan import Plan
from pyro_gpode.runs.record import Record
from pyro_gpode.runs.signature import Signature, signature_of
from pyro_gpode.settings import number


@dataclass(frozen=True, repr=False, eq=False)
class Pool:
    """A posterior, with the data that it was fitted to, and the lighter members beside it."""

    _record: Record
    _posterior: Posterior
    history: Tensor
    """`(step, 3)`: the expected log-likelihood, and the KL of the states and of the field."""
    _unfinished: bool = False
    """True if training was stopped early, and the user has not asked to use the run as it is."""
    seconds: float = math.nan
    """How long `fit` took. It is NaN for a run that was resumed or updated, or is of release 2."""
    _signature: Signature | None = None
    """Of the user's own parts as they were in the fit. What they read may change afterwards."""
    _lighter: tuple[Self, ...] = ()
    """The other members of the pool."""

    def __post_init__(self) -> None:
        self._posterior.fitted.seal()
        if self._record.own and self._signature is None:
            object.__setattr__(self, "_signature", signature_of(self._posterior))

    @cached_property
    def members(self) -> list[tuple[float, Self]]:
        """The models that forecasts draw from, each with its weight, heaviest first.

        All that speaks of states or sites, such as `model` and `field`, is the heaviest one's.
        """
        if not self._lighter:
            return [(1.0, self)]
        members = replace(self, _lighter=()), *self._lighter
        total = sum(one.choice.weight for one in members)
        return [(one.choice.weight / total, one) for one in members]

    @property
    def model(self) -> LatentModel:
        return self._posterior.fitted.model

    @property
    def guide(self) -> Callable[..., Any]:
        return self._posterior.fitted.guide

    @property
    def plan(self) -> Plan:
        """The settings, with the reason for each in `plan.reasons`."""
        return self.model.plan

    @property
    def choice(self) -> Choice:
        """The candidates' `scores` on the rows kept back."""
        return self._record.choice

    @property
    def data(self) -> Sequences:
        """The training data."""
        return self._record.data

    @property
    def state_names(self) -> list[str]:
        """Of the coordinates that `field` and a forecast's `latent` use."""
        return state_names(self.model, self._record.modelled.labels)

    @property
    def holdout(self) -> Holdout | None:
        return self._record.holdout

    def _forecast(
        self,
        data: Sequences,
        context: int | np.ndarray | None,
        count: int,
        seed: int,
        moments: str | None,
        prior: bool = False,
        only_future: bool = False,
        pixels: np.ndarray | None = None,
    ) -> Forecast:
        given_values = None if prior else data.given_channels(context)
        members = still_on_scale(self.members, lambda one: one._fallen(given_values))
        if self._lighter:

            def draw(member: Self, some: int) -> Forecast:
                return member._own_forecast(
                    data, context, some, seed, moments, prior, only_future, pixels
                )

            return self._pooled(members, count, draw, given_values, guards=not prior)
        return self._own_forecast(data, context, count, seed, moments, prior, only_future, pixels)

    def _pooled(
        self,
        members: list[tuple[float, Self]],
        count: int,
        draw: Callable[[Self, int], Forecast],
        given: np.ndarray | None = None,
        guards: bool = True,
    ) -> Forecast:
        """From those of its members that can take part. `draw` gives so many samples of one, and
        `given` holds the values that they go on from."""
        states = self.plan.latent_dim
        answer = pooled_forecast(members, count, draw, states)
        if members[0][1] is not self.members[0][1]:
            answer = without_states(answer, states)
        if len(members) == 1 or answer.noise_free is None:
            return answer  # the guards below compare paths of channels, and frames have none
        for one in (one for _, one in members if one.plan.wander):
            if given is not None:
                answer = on_new_ground(answer, given, self._record.modelled, partial(draw, one))
        plain = (one for _, one in members if guards and one.plan.is_plain_linear)
        if (linear := next(plain, None)) is None:
            return answer
        return within_reach(answer, self._record.modelled, partial(draw, linear))

    def _own_forecast(
        self,
        data: Sequences,
        context: int | np.ndarray | None,
        count: int,
        seed: int,
        moments: str | None,
        prior: bool,
        only_future: bool,
        pixels: np.ndarray | None,
    ) -> Forecast:
        posterior, scene = self._posterior, self._record.view.scene
        modelled, modelled_context = unwrapped(data, self.model.scaling.angles), context
        lead = np.zeros(len(data), int)
        check_gaps(self.model, np.diff(data.t)[~data.observed[:, 1:]], count)
        if not (prior or scene):
            self._refuse_moved_constants(data.first(context))
        if scene is not None:
            modelled, modelled_context = tracks.encoded(scene, data.first(context)), None
        elif self.model.starts_at_first_row:
            modelled, lead = with_lead_in(modelled, self.data)
        given = modelled.context_rows(modelled_context)
        wanted = np.isfinite(modelled.t) & (np.arange(given.shape[1]) >= lead[:, None])
        if only_future:
            wanted &= rows_after(given if scene is None else data.context_rows(context), modelled)
        if prior:
            question = from_prior(posterior, modelled)
        elif only_future and scene is None and given.any(1).all():
            question = after_context(posterior, modelled, context)
        else:
            question = from_context(posterior, modelled, modelled_context)
        answer = forecast(posterior, question, count, seed, moments, None if scene else pixels)
        if question.data is modelled and (only_future or lead.any()):
            answer = answer._only(wanted)
        if scene is None:
            return answer._wrapped()
        frames = data.packed(wanted) if only_future else data
        given = frames.context_rows(0 if prior or only_future else context)
        return tracks.decoded(scene, answer, frames, given, pixels)

    def _fallen(self, y: np.ndarray | None) -> list[str]:
        """The channels in which these values fall off the model's scale."""
        scaling = self.model.scaling
        if y is None or scaling.power == 1 or list(y.shape[2:]) != scaling.event:
            return []
        return [self.data.labels.channels[k] for k in scaling.fallen(y, self._limits_of_falls)]

    @cached_property
    def _limits_of_falls(self) -> tuple[np.ndarray, np.ndarray]:
        return self.model.scaling.limits_of_falls(self._record.modelled)

    @cached_property
    def _pixel_errors(self) -> PixelErrors:
        return PixelErrors.from_redrawn(self.data, self._redrawn)

    def _redrawn(self, frames: Sequences) -> np.ndarray:
        return self._forecast(frames, None, REDRAWS, 0, None, pixels=np.zeros(0, int)).mean

    def _refuse_moved_constants(self, data: Sequences) -> None:
        for name in self.model.scaling.moved_constants(data):
            raise UsageError(
                f"Channel {name} never changed in training, so the run cannot follow it now that "
                "it has. Use `update` on these rows, or fit again."
            )

    def _asked(self, data: Any, until: Any) -> Sequences:
        default = self.holdout.data if self.holdout else self.data
        asked = default if data is None else read_like(data, self.data)
        if until is None:
            return asked
        held = asked.u[..., : len(asked.labels.held) - len(asked.labels.infusions)]
        # A subject's covariates stay as they are, and it gets no more doses than the data lists.
        steady = (
            self.model.starts_at_first_row and not (np.nanmax(held, 1) > np.nanmin(held, 1)).any()
        )
        if asked.u.shape[2] and not steady:
            raise UsageError(
                "--until cannot know the inputs to come. Add rows with times and inputs, and no "
                "values, to the data."
            )
        spacing = self.data.spacing if np.isnan(asked.spacing) else asked.spacing
        end = asked.labels.instant(until, "--until")
        if not end >= np.nanmax(asked.t, 1).min():
            last = asked.labels.shown(np.nanmax(asked.t, 1))[0]
            raise UsageError(
                f"--until is {until}, but the data already goes on to {last}. Give a later time."
            )
        return asked.extended(end, spacing)

    def _require_finished(self) -> None:
        if self._unfinished:
            raise UsageError(
                "This run has not finished training. fit --resume finishes it. To use it as it "
                "is, give --unfinished, or pg.load(path, unfinished=True)."
            )

    def _draws(
        self, count: int | None, seed: int, moments: str | None
    ) -> tuple[int, int, str | None]:
        self._require_finished()
        if moments is not None and (
            not isinstance(self.model, GPSDE)
            or moments not in ("linearized", "cubature", "euler-maruyama")
        ):
            raise UsageError(
                "--moments is for runs of --model sde: linearized, cubature or euler-maruyama."
            )
        if count is None:
            count = self.data.observation.samples
        return (
            number("samples", count, int, 1, 10**7),
            number("seed", seed, int, 0, 2**32 - 1),
            moments,
        )
