"""A forecast: predictive samples in the user's units, and the questions that they answer."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_gpode.data.angles import wrapped
from pyro_gpode.data.outputs import output_file
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.units import Angle
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting import export
from pyro_gpode.forecasting.crossing import Crossing, last_given
from pyro_gpode.forecasting.quantiles import quantiles


@dataclass(frozen=True)
class Forecast:
    """Predictions at the times of `data`, context included. Padding is NaN."""

    data: Sequences
    given: np.ndarray
    """`(sequence, time)`: the rows that the prediction was given."""
    mean: np.ndarray
    """`(sequence, time, *event)`."""
    std: np.ndarray
    """The spread of `samples`. For images, this and `quantile` include the decoder's error."""
    samples: np.ndarray
    """`(sample, sequence, time, *event)`, with observation noise; for Bernoulli, probabilities."""
    latent: np.ndarray
    """`(sample, sequence, time, state)`. Coordinates that are channels have their units."""
    log_density: np.ndarray
    """Of each value in `data`, under the mixture over samples, which is smoothed where the noise
    is too narrow to fill it; NaN where there is no value."""
    state_names: tuple[str, ...] = ()
    """Of `latent`'s coordinates, if the physics names them."""
    leaves_data: np.ndarray | None = None
    """`(sequence,)`: when most samples first leave the region of the training data, or NaN."""
    ran_away: float = 0.0
    """The share of the drawn paths that ran away. Under physics they stay, and are infinite from
    there on. Under a learned field other draws stand in for them."""
    surprise: np.ndarray | None = None
    """`(sequence,)`: for images, how unlike the model the frames given are, in standard units."""
    noise_free: np.ndarray | None = None
    """For tables, `samples` without the measurement noise."""
    angles: tuple[Angle, ...] = ()
    whole_turns: np.ndarray | None = None
    """`(sequence, time, channel)`: what was taken from the angles to bring them into range."""

    @property
    def t(self) -> np.ndarray:
        """`(sequence, time)`. Dates are seconds since 1970."""
        return self.data.t

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        """Quantiles of the samples, in the user's units.

        Args:
            levels: One or several numbers between 0 and 1.

        Returns:
            `(level, sequence, time, *event)`, or without the first axis for a single level.
        """
        return quantiles(self.samples, levels)

    def first_crossing(
        self, name: str, below: float | None = None, above: float | None = None
    ) -> Crossing:
        """When each noise-free path first passes a threshold, after the rows given.

        Args:
            name: A channel, or a state that the physics names.
            below, above: The threshold, in the user's units. Give one of the two.

        Returns:
            The `times`, with `probability(by)`, `quantile(levels)` and the share that `never` do.
        """
        channels = self.data.labels.channels
        if self.noise_free is None:
            raise UsageError("A forecast of images has no channel to cross a threshold.")
        if name not in (names := [*channels, *self.state_names]):
            raise UsageError(f"There is no {name!r}, only: {', '.join(dict.fromkeys(names))}.")
        threshold = above if below is None else below
        if (
            (below is None) == (above is None)
            or not isinstance(threshold, Real)
            or math.isnan(threshold)
        ):
            raise UsageError("Give one number, as either below= or above=.")
        if name in channels:
            paths = self.noise_free[..., channels.index(name)]
        else:
            paths = self.latent[..., self.state_names.index(name)]
        sign, level = (1 if below is None else -1), float(threshold)
        excesses = [sign * (paths - level)]
        for angle in self.angles:
            if channels[angle.channel] == name:
                excesses = self._excesses_of_angle(angle, level, sign)
        found = [
            Crossing.from_excess(excess, self.t, self.given, self.data.labels)
            for excess in excesses
        ]
        return replace(found[0], times=np.min([one.times for one in found], 0))

    def _excesses_of_angle(self, angle: Angle, level: float, sign: int) -> list[np.ndarray]:
        """An angle also gets past a level in its range by going round the other way."""
        assert self.noise_free is not None and self.whole_turns is not None
        paths = (self.noise_free + self.whole_turns)[..., angle.channel]
        now = np.take_along_axis(np.median(paths, 0), last_given(self.given), 1)
        paths = paths - (now - angle.wrapped(now))
        if not angle.least < level < angle.least + angle.turn:
            return [sign * (paths - level)]
        other_end = angle.least + angle.turn * (sign < 0)
        return [sign * (paths - level), sign * (other_end - paths)]

    def to_frame(self) -> pd.DataFrame:
        """A row for each time, with the mean and quantiles of each channel and named state."""
        self.data.observation.require_channels(
            "A forecast of images has no table. Use its arrays, or result.track."
        )
        channels = self.data.labels.channels
        hidden = [k for k, name in enumerate(self.state_names) if name not in channels]
        states, names = self.latent[..., hidden], channels + [self.state_names[k] for k in hidden]
        mean = np.concatenate([self.mean, states.mean(0)], -1)
        return export.summary_table(
            self.data, names, mean, np.concatenate([self.samples, states], -1)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays to `.npz`, or the table to `.csv`. A file of data is never replaced.

        Args:
            path: Its suffix says which. An earlier forecast there is replaced.
        """
        path = Path(path)
        export.check_format(path, self.data.observation)
        if path.suffix.lower() == ".csv":
            export.save_table(self.to_frame(), path, self.data.labels)
            return
        arrays = {name: getattr(self, name) for name in ("t", "mean", "samples", "latent")}
        if self.state_names:
            arrays["state_names"] = np.array(self.state_names)
        with output_file(path, self.data.labels) as file:
            np.savez(file, **arrays)

    def _spread_of_mixture(
        self, members: list[Forecast], shares: np.ndarray, mean: np.ndarray
    ) -> np.ndarray:
        """Once the other members' samples have taken their places among its own."""
        return np.asarray(self.samples.std(0))

    def _wrapped(self) -> Forecast:
        """With each angle's samples moved together by whole turns, so that their spread stays: next
        to the measured value if there is one, and else with their median in its range."""
        if not (angles := self.data.labels.angles):
            return self
        data, shift = wrapped(self.data), np.zeros_like(self.mean)
        for angle in angles:
            y, median = data.y[..., angle.channel], np.median(self.samples[..., angle.channel], 0)
            with np.errstate(invalid="ignore"):  # one that has run away stays as it is
                shown = np.where(np.isnan(y), angle.wrapped(median), angle.near(median, y))
                shift[..., angle.channel] = np.nan_to_num(median - shown)
        moved = self._mapped(lambda values: values - shift)
        return replace(moved, data=data, angles=angles, whole_turns=shift)

    def _shifted(self, scaling: Scaling, offsets: np.ndarray) -> Forecast:
        """By `(time, modelled channel)`, in the model's units."""
        units = scaling.channel_units
        return self._mapped(
            lambda y: scaling.with_constants(
                scaling.restore(units.to_model(scaling.select(y)) + offsets)
            )
        )

    def _mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> Forecast:
        assert self.noise_free is not None
        mean, samples, noise_free = map(change, (self.mean, self.samples, self.noise_free))
        return replace(self, mean=mean, samples=samples, noise_free=noise_free)

    def _only(self, rows: np.ndarray) -> Forecast:
        """At the rows that this `(sequence, time)` mask marks."""
        data = self.data.packed(rows)
        order = np.argsort(~rows, kind="stable")[:, : data.t.shape[1]]
        index, padding = (np.arange(len(rows))[:, None], order), np.isnan(data.t)

        def kept(array: np.ndarray, leading: int) -> np.ndarray:
            part = array[:, *index] if leading else array[index][None]
            part[:, padding] = np.nan
            return part if leading else part[0]

        by_row = dict.fromkeys(("mean", "std", "log_density", "whole_turns"), 0)
        by_row |= dict.fromkeys(("samples", "latent", "noise_free"), 1)
        arrays: dict[str, Any] = {
            name: kept(array, leading)
            for name, leading in by_row.items()
            if (array := getattr(self, name)) is not None
        }
        return replace(self, data=data, given=self.given[index] & ~padding, **arrays)
