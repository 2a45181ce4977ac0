"""The offsets and scales that a run takes from its training data, and stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_gpode.data.angles import unwrapped
from pyro_gpode.data.observation import Images, Observation, Vectors, observation_of
from pyro_gpode.data.positive import Positive
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.units import Angle, Curve, Logarithm, SignedPower, Units, signed_power_for
from pyro_gpode.errors import UsageError

COUNT_SHIFT = 0.5
"""Added to counts before their logarithm is taken."""

FAR_BELOW = 2.0
"""In standard deviations."""


@dataclass(frozen=True)
class Scaling:
    """`value = (g(y) - offset) / scale` and `time = (t - origin) / unit`, all in float64.

    `g` is the identity, or `log(y + shift)`. Channels that never change are not modelled: `keep`
    marks the others, and `constants` holds every channel's first value.
    """

    observation: ClassVar[Observation] = Vectors()

    event: list[int]
    keep: np.ndarray
    constants: np.ndarray
    log: bool
    shift: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    input_offset: np.ndarray
    input_scale: np.ndarray
    delay: np.ndarray
    origin: float
    span: float
    spacing: float
    unit: float
    power: float = 1.0
    """If it is not 1, `g` is a `SignedPower` of this power, with `shift` as its knee."""
    channels: list[str] = field(default_factory=list)
    doses: list[str] = field(default_factory=list)
    state_scale: list[float] = field(default_factory=list)
    """If the state is in natural units, its usual size; with the names that the model matches."""
    input_names: list[str] = field(default_factory=list)
    dates: bool = False
    natural_physics: bool = False
    """False in runs of formats 1 and 2, whose unnamed physics took the channels' logarithms."""
    season_frequencies: list[float] = field(default_factory=list)
    """In turns for each of the user's units of time, from the `origin`."""
    season_weights: list[list[float]] = field(default_factory=list)
    """`(2 * frequency, channel)`: of the sines and then the cosines, in the model's units."""
    angles: tuple[Angle, ...] = ()
    knees: list[float] = field(default_factory=list)
    has_zeros: list[bool] = field(default_factory=list)
    """Of the modelled channels, as `Positive` takes them, if any channel cannot be negative."""
    absorbing: list[bool] = field(default_factory=list)
    """The modelled channels whose level is known never to pass 0, if there are any."""

    @classmethod
    def from_data(
        cls, data: Sequences, log: bool, counts: bool, same_units: bool, curved: str = "plain"
    ) -> Scaling:
        """Standardize the channels and inputs. The time unit starts as the median spacing."""
        y = data.observation.channels(data.y, 2)[data.observed]
        for name, column in zip(data.labels.channels, y.T, strict=True):
            if np.isnan(column).all():
                raise UsageError(f"Channel {name} holds no value. Leave it out with --columns.")
        low, high = np.nanmin(y, 0), np.nanmax(y, 0)
        keep = high - low > 1e-12 * np.maximum(abs(low), abs(high))
        if len(keep) and not keep.any():
            raise UsageError("Every channel is constant, so there is no motion to learn.")
        y = y[:, keep]
        shift = np.full(keep.sum(), COUNT_SHIFT if counts else 0.0)
        if log and not counts:
            # A measured 0 is taken to lie below the smallest value that was detected.
            shift = np.where(low[keep] == 0, np.where(y > 0, y, np.inf).min(0) / 2, 0)
        if log or counts:
            _check_logarithm(data, keep, shift)
            y = np.log(y + shift)
        curve = signed_power_for(curved, y) if curved != "plain" else None
        if curve:
            y, shift = curve.bend(torch.tensor(y)).numpy(), curve.shift.numpy()
        size = np.nanmax(abs(y), 0)
        scale = np.nanstd(y / size, 0) * size
        if same_units and len(scale):
            scale = np.full_like(scale, np.sqrt(np.mean(scale**2)))
        u = held_inputs(data)[np.isfinite(data.t)]
        varies = np.ptp(u, axis=0) > 0
        origin = float(np.nanmin(data.t))
        # Rows that only ask for a prediction say nothing about how densely the system was sampled.
        spacing = data.packed(data.observed).spacing
        return _kind_for(data.y.shape[2:])(
            event=list(data.y.shape[2:]),
            keep=keep,
            constants=low,
            log=log or counts,
            shift=shift,
            offset=np.nanmean(y, 0),
            scale=scale,
            input_offset=u.mean(0),
            input_scale=np.where(varies, u.std(0), np.where(u[0] == 0, 1, abs(u[0]))),
            delay=np.zeros(u.shape[1]),
            origin=origin,
            span=float(np.nanmax(data.t)) - origin,
            spacing=spacing,
            unit=spacing,
            power=curve.power if curve else 1.0,
            input_names=data.labels.inputs,
            dates=data.labels.dates,
            natural_physics=True,
            angles=data.labels.angles,
        )

    @property
    def held(self) -> slice:
        """The inputs that are not doses."""
        return slice(len(self.input_scale) - len(self.doses))

    @property
    def curve(self) -> Curve | None:
        shift = torch.tensor(self.shift)
        if self.power != 1:
            return SignedPower(self.power, shift)
        return Logarithm(shift) if self.log else None

    @property
    def positive(self) -> Positive | None:
        """The last step to the user's values, after `restore`."""
        return Positive(np.array(self.knees), np.array(self.has_zeros)) if self.knees else None

    @cached_property
    def detection(self) -> np.ndarray | None:
        """`(2, channel)`: 0 and the limit of detection in the model's units, if any channel has
        held a 0. They are NaN for the others.

        An absorbing level that reads 0 lies between 0 and the limit. A Gaussian belief comes nearer
        to that by taking the 0 for a measurement, than by letting the level turn negative.
        """
        if self.positive is None:
            return None
        limits = np.where(self.absorbing or False, np.nan, self.positive.limits)
        if np.isnan(limits).all():
            return None
        return self.channel_units.to_model(np.outer([0, 1], limits))

    def margins(self, values: np.ndarray) -> np.ndarray:
        """How far above each of the model's values the limit lies if it stands for a 0, else 0."""
        if self.detection is None:
            return np.zeros(values.shape)
        zero, limit = self.detection.astype(values.dtype)
        return np.where(abs(values - zero) <= limit - zero, self.detection[1] - values, 0)

    def log_jacobian(self, y: np.ndarray) -> np.ndarray | float:
        """What turns a log-density of the model's values `y` into one in the user's units."""
        units, positive = self.channel_units, self.positive
        values = units.to_user(y) if positive else y
        slopes = units.log_slope(y) + (positive.log_slope(values) if positive else 0)
        if positive is not None:
            # A 0 has a probability: the censored likelihood's, or else its density times the width
            # of the values that would read 0. So the units cancel when two models are compared.
            is_zero = abs(values) <= positive.limits
            slopes = slopes - np.log(np.where(is_zero, 2 * positive.limits, 1))
        return np.where(self.margins(y) > 0, 0, -slopes)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        """Each channel has a level of noise of its own."""
        return self.modelled

    def keeping_positive(self, data: Sequences) -> Scaling:
        """With a scale for the channels that have never been below 0, and come near it."""
        is_angle = np.isin(np.arange(len(self.keep)), [angle.channel for angle in self.angles])
        found = Positive.from_values(self.select(data.y)).unless(is_angle[self.keep])
        if not found.knees.any():
            return self
        return replace(self, knees=found.knees.tolist(), has_zeros=found.has_zeros.tolist())

    @cached_property
    @torch.inference_mode(False)
    def channel_units(self) -> Units:
        """Of the modelled channels of vectors."""
        return Units(torch.tensor(self.offset), torch.tensor(self.scale), self.curve)

    @cached_property
    @torch.inference_mode(False)
    def input_units(self) -> Units:
        return Units(torch.tensor(self.input_offset), torch.tensor(self.input_scale))

    @property
    def modelled(self) -> tuple[int, ...]:
        """The shape of one observation in the model."""
        return (int(self.keep.sum()),)

    def check(self, data: Sequences) -> None:
        """Refuse data that is laid out differently from the training data."""
        if list(data.y.shape[2:]) != self.event:
            raise UsageError(
                f"One observation has shape {data.y.shape[2:]}, but the model was built for "
                f"{tuple(self.event)}. Give data with the same channels or image size."
            )
        if len(data.labels.doses) != len(self.doses):
            raise UsageError(
                f"The data has {len(data.labels.doses)} dose column(s), but the model was built "
                f"with {len(self.doses)}. Read it with the same --doses as in training."
            )
        if data.u.shape[2] != len(self.input_scale):
            raise UsageError(
                f"The data has {data.u.shape[2]} input(s), but the model was built with "
                f"{len(self.input_scale)}. Give the same inputs as in training."
            )

    def moved_constants(self, data: Sequences) -> list[str]:
        """The channels that never changed in training, and have another value in this data."""
        if list(data.y.shape[2:]) != self.event:
            return []
        differs = np.isfinite(data.y) & ~np.isclose(data.y, self.constants, 1e-6, 0)
        return [data.labels.channels[k] for k in np.flatnonzero(differs.any((0, 1)) & ~self.keep)]

    def limits_of_falls(self, trained: Sequences) -> tuple[np.ndarray, np.ndarray]:
        """In the model's units: what is far below these rows, and far more than they change by."""
        values = self.values(trained)
        changes = np.nan_to_num(abs(np.diff(values, axis=1))).max((0, 1), initial=0)
        return np.nanmin(values, (0, 1)) - FAR_BELOW, changes + FAR_BELOW

    def fallen(self, y: np.ndarray, limits: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        """The channels of `(sequence, time, channel)` that fall off a curved scale, where a value
        near 0 lies very far below all others. A steady decay stays on it."""
        values, (lowest, largest_change) = self.channel_units.to_model(self.select(y)), limits
        is_low = values < lowest
        is_sudden = (abs(np.diff(values, axis=1)) > largest_change) & (
            is_low[:, 1:] | is_low[:, :-1]
        )
        is_gone = is_low & (self.select(y) <= self.shift)
        return np.flatnonzero(self.keep)[is_sudden.any((0, 1)) | is_gone.any((0, 1))]

    def select(self, y: np.ndarray) -> np.ndarray:
        """The modelled channels of `(..., *event)`."""
        return y[..., self.keep]

    def values(self, data: Sequences) -> np.ndarray:
        """`data.y` in the model's units, with NaN where it is missing."""
        if self.log:
            _check_logarithm(data, self.keep, self.shift)
        y = self.select(unwrapped(data, self.angles).y)
        return self.channel_units.to_model(self.positive.to_model(y) if self.positive else y)

    def as_starts(self, values: np.ndarray) -> np.ndarray:
        """The leading modelled channels, with each angle where a path from it begins."""
        values = values.copy()
        for angle in self.angles:
            if (place := int(self.keep[: angle.channel].sum())) < values.shape[-1]:
                values[..., place] = angle.as_start(values[..., place])
        return values

    def season(self, t: Tensor) -> Tensor:
        """`(..., channel)`: what is added to the channels at these of the model's times."""
        angles = 2 * torch.pi * self.unit * t[..., None] * t.new_tensor(self.season_frequencies)
        weights = t.new_tensor(self.season_weights).reshape(-1, *self.modelled)
        return torch.cat([angles.sin(), angles.cos()], -1) @ weights

    def restore(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `values`."""
        y = self.channel_units.to_user(values)
        return np.maximum(y, 0) if self.log else y

    def with_constants(self, y: np.ndarray, fill: float | None = None) -> np.ndarray:
        """Put the constant channels, or `fill` in their place, back among the modelled ones."""
        if self.keep.all():
            return y
        full = np.full(
            (*y.shape[:-1], len(self.keep)), self.constants if fill is None else fill, float
        )
        full[..., self.keep] = y
        return full

    def times(self, data: Sequences) -> np.ndarray:
        """`data.t` in the model's units, with the last time repeated over the padding."""
        return (np.fmax.accumulate(data.t, axis=1) - self.origin) / self.unit

    def inputs(self, data: Sequences) -> np.ndarray:
        """`scaled_inputs` of the data's own."""
        return self.scaled_inputs(
            torch.tensor(self.times(data)), torch.tensor(held_inputs(data))
        ).numpy()

    def scaled_inputs(self, t: Tensor, u: Tensor) -> Tensor:
        """The user's inputs in the model's units: the mean of each, delayed, up to the next row.

        `t` is `(sequence, time)` in the model's units, and `u` is `(sequence, time, input)`.
        """
        u = self.input_units.to_model(u)
        if not self.delay.any():
            return u
        delays = (self.delay / self.unit).tolist()
        columns = zip(u.unbind(-1), delays, strict=True)
        return torch.stack(
            [_delayed(t, one, delay) if delay else one for one, delay in columns], -1
        )

    def to_dict(self) -> dict[str, Any]:
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Scaling:
        arrays = {f.name for f in fields(cls) if f.type == "np.ndarray"}
        parts: dict[str, Any] = {
            k: np.array(v, bool if k == "keep" else float) if k in arrays else v
            for k, v in values.items()
        }
        parts["angles"] = tuple(Angle(*angle) for angle in values["angles"])
        return _kind_for(values["event"])(**parts)


@dataclass(frozen=True)
class ImageScaling(Scaling):
    """Pixels stay as they are. Only times and inputs are scaled."""

    observation: ClassVar[Observation] = Images()

    @property
    def modelled(self) -> tuple[int, ...]:
        return tuple(self.event)

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return ()

    def log_jacobian(self, y: np.ndarray) -> float:
        return 0.0

    def keeping_positive(self, data: Sequences) -> Scaling:
        return self

    def moved_constants(self, data: Sequences) -> list[str]:
        return []

    def select(self, y: np.ndarray) -> np.ndarray:
        return y

    def values(self, data: Sequences) -> np.ndarray:
        return data.y

    def restore(self, values: np.ndarray) -> np.ndarray:
        return values


def _kind_for(event: Sequence[int]) -> type[Scaling]:
    return ImageScaling if observation_of(event).is_images else Scaling


def held_inputs(data: Sequences) -> np.ndarray:
    """`data.u` with each missing value replaced by the one before, or by the first."""
    u = data.u.copy()
    for row in np.flatnonzero(np.isnan(u).any((1, 2))):
        u[row] = pd.DataFrame(u[row]).ffill().bfill().to_numpy()
        if np.isnan(u[row]).any():
            name = data.labels.inputs[np.isnan(u[row, 0]).argmax()]
            raise UsageError(f"Input {name} has no value in sequence {data.labels.ids[row]}.")
    return u


def _delayed(t: Tensor, values: Tensor, delay: float) -> Tensor:
    """Both are `(sequence, time)`. Before its record, an input has its first value."""
    gaps = t.diff()
    integral = torch.nn.functional.pad((values[:, :-1] * gaps).cumsum(1), (1, 0))
    row = (torch.searchsorted(t.contiguous(), t - delay, right=True) - 1).clamp(min=0)
    held = values.gather(1, row)
    earlier = integral.gather(1, row) + held * (t - delay - t.gather(1, row))
    means = torch.where(gaps > 0, earlier.diff() / torch.where(gaps > 0, gaps, 1), held[:, :-1])
    return torch.cat([means, held[:, -1:]], 1)


def _check_logarithm(data: Sequences, keep: np.ndarray, shift: np.ndarray) -> None:
    y = data.y[..., keep]
    bad = (y < 0) | (y + shift <= 0)
    if bad.any():
        row, time, channel = np.argwhere(bad)[0]
        name = data.labels.channels[np.flatnonzero(keep)[channel]]
        raise UsageError(
            f"Channel {name} holds {y[row, time, channel]:g}, which has no logarithm. "
            "--log, and --likelihood poisson and negative-binomial, are for quantities that "
            "cannot be negative."
        )
