"""What a user asks of a plan, checked and laid out by time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.errors import UsageError
from pyro_gpode.runs.forecaster import Forecaster

Array = np.ndarray

MOST_UNKNOWNS = 600
"""Times and chosen inputs, multiplied."""


@dataclass(frozen=True)
class Goal:
    """In the user's units, for the modelled channels. NaN stands for no demand."""

    channels: list[str]
    target: Array
    """`(time, channel)`."""
    limits: Array
    """`(2, time, channel)`: the least and the most."""
    bounds: Array
    """`(2, time, input)`."""
    probability: float
    spread: Array
    """`(channel,)`: in the training data."""
    weights: Array
    """`(channel,)`: on an error, before it is squared."""
    prices: Array
    """`(time, input)`: what a unit costs until the next time, on the scale of squared errors."""

    @classmethod
    def from_arguments(
        cls,
        result: Forecaster,
        t: Array,
        target: Any,
        bounds: Any,
        limits: Any,
        probability: float,
        weights: Any,
        prices: Any,
    ) -> Goal:
        labels, scaling, times = result.data.labels, result.model.scaling, len(t)
        keep = scaling.keep
        result.data.observation.require_channels(
            "A target is a value of a channel, and images have none."
        )
        if not labels.inputs:
            raise UsageError("This run has no inputs or doses to choose. Fit it with --inputs.")
        if not result.model.takes_draws_together:
            raise UsageError("Planning needs a model whose forward takes many draws at once.")
        if times < 2:
            raise UsageError("times needs now, and at least one later time.")
        if not 0.5 <= probability < 1:
            raise UsageError(f"probability is {probability}; expected from 0.5 to below 1.")
        channels = [name for name, kept in zip(labels.channels, keep, strict=True) if kept]
        wanted = _table({} if target is None else target, channels, times, "target")
        box = _ranges(bounds or {}, labels.inputs, times, "bounds")
        allowed = _ranges(limits or {}, channels, times, "limits")
        wanted[0] = allowed[:, 0] = np.nan  # no input can change the present
        costs = np.nan_to_num(
            _table({} if prices is None else prices, labels.inputs, times, "prices")
        )
        costs[:, scaling.held] *= np.append(np.diff(t), 0)[:, None]
        costs[~(box[1] > box[0])] = 0  # the plan cannot change those
        if np.isnan(wanted).all() and not costs.any():
            raise UsageError(
                "Give a target for some channel after the first time, or prices for an input that "
                "has bounds."
            )
        if not bounds or not np.isfinite(box[..., [labels.inputs.index(k) for k in bounds]]).all():
            raise UsageError("bounds needs a least and a most for each input to choose.")
        if times * len(bounds) > MOST_UNKNOWNS:
            raise UsageError(
                f"A plan has at most {MOST_UNKNOWNS} values to choose. Use fewer times."
            )
        spread = np.nanstd(result.data.flat.y[:, keep], 0)
        given = _table(weights or {}, channels, 1, "weights")[0]
        if (given < 0).any():
            raise UsageError("weights cannot be negative.")
        factors = np.where(np.isnan(given), 1 / spread, np.sqrt(given))
        # The cost of changes is relative to an error of one spread or, with no target, to a price.
        unit = (factors * spread)[np.isfinite(wanted).any(0)].max(initial=0) ** 2
        unit = unit or abs(costs * scaling.input_scale).max() or 1
        return cls(
            channels, wanted, allowed, box, probability, spread, factors / unit**0.5, costs / unit
        )

    def going_on_from(self, present: Array, scaling: Scaling) -> Goal:
        """With each angle's targets and limits on the turn where its path now is, `(channel,)`."""
        target, limits = self.target.copy(), self.limits.copy()
        for angle in scaling.angles:
            k = int(scaling.keep[: angle.channel].sum())
            target[:, k] = angle.unwrapped(target[:, k], present[k])
            middle = np.nan_to_num(limits[..., k].mean(0), nan=angle.least + angle.turn / 2)
            limits[..., k] += angle.near(middle, present[k]) - middle
        return replace(self, target=target, limits=limits)


def _table(given: Any, names: list[str], times: int, option: str) -> Array:
    """`(time, name)`."""
    if not hasattr(given, "items"):
        raise UsageError(f"Give {option} as a dict by name, of: {', '.join(names)}.")
    table = np.full((times, len(names)), np.nan)
    for name, values in given.items():
        if name not in names:
            raise UsageError(f"{option} names {name!r}; expected one of: {', '.join(names)}.")
        try:
            table[:, names.index(name)] = np.array(values, float)
        except (TypeError, ValueError):
            raise UsageError(
                f"{option} of {name}: give one number, or one for each time."
            ) from None
    return np.where(np.isinf(table), np.nan, table)


def _ranges(given: Any, names: list[str], times: int, option: str) -> Array:
    is_pairs = isinstance(given, Mapping) and all(
        isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2 for pair in given.values()
    )
    if not is_pairs:
        raise UsageError(f"Give {option} as a dict of (least, most) by name.")
    low, high = (
        _table({name: pair[side] for name, pair in given.items()}, names, times, option)
        for side in (0, 1)
    )
    for place in np.flatnonzero((low > high).any(0)):
        raise UsageError(f"{option} of {names[place]}: the least lies above the most.")
    return np.stack([low, high])
