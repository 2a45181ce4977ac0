"""What the system would do from a stated state, under stated inputs and doses."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_gpode.analysis.space import Space
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.questions import from_state
from pyro_gpode.forecasting.sampling import check_gaps, forecast
from pyro_gpode.models.decoders import MLP, Decoder


@torch.inference_mode(False)
@torch.no_grad()
def simulate(space: Space, start: Any, times: Any, inputs: Any, count: int, seed: int) -> Forecast:
    posterior, trained = space.posterior, space.data
    labels = replace(trained.labels, ids=["0"], sequence=None, keys={}, key_types={})
    t = instants(times, labels)
    check_gaps(posterior.model, np.diff(t), count)
    u = input_table(inputs, labels, posterior.model.scaling.input_offset, len(t))
    stated = stated_start(space, start)
    starts = _starts(space, _without_season(space, stated, t[0]), count, seed)
    empty = Sequences(np.full((1, len(t), *trained.y.shape[2:]), np.nan), t, u[None], labels)
    states = None if starts is None else torch.tensor(starts[:, None])
    question = from_state(posterior, empty, states, torch.tensor(held_inputs(empty)))
    told = np.array([[stated.get(name, np.nan) for name in labels.channels]])
    question = replace(question, told=told)
    return forecast(posterior, question, count, seed)._wrapped()


def instants(times: Any, labels: Labels) -> np.ndarray:
    if np.ndim(times) != 1 or not len(times):
        raise UsageError("times must be a list of times, beginning with that of the start.")
    t = np.array([labels.instant(time, "times") for time in times])
    if not np.isfinite(t).all() or (np.diff(t) < 0).any():
        raise UsageError("times must be finite and rise.")
    return t


def input_columns(inputs: Any, labels: Labels, rows: int) -> dict[str, np.ndarray]:
    """From an array, or from a number or a column for each name."""
    names = labels.inputs
    if inputs is not None and not (names or labels.groups):
        raise UsageError("This run has no inputs or doses. Leave them out.")
    if isinstance(inputs, Mapping | pd.DataFrame):
        inputs = labels.coded(dict(inputs.items()))
    try:
        if inputs is not None and not isinstance(inputs, Mapping | pd.DataFrame):
            array = np.array(inputs, float)
            array = array[:, None] if array.ndim == 1 and len(names) == 1 else array
            inputs = dict(zip(names, np.broadcast_to(array, (rows, len(names))).T, strict=True))
        inputs = {} if inputs is None else dict(inputs.items())
        inputs = {name: value for name, value in inputs.items() if name != labels.time}
        columns = {name: np.broadcast_to(np.array(v, float), rows) for name, v in inputs.items()}
    except (ValueError, TypeError):
        raise UsageError(
            f"Give each of the inputs ({', '.join(names)}) one number, or one for each time."
        ) from None
    for name in columns.keys() - set(names):
        raise UsageError(f"The run has no input {name!r}, only: {', '.join(names)}.")
    for name in labels.doses:
        if rows > 1 and np.ndim(inputs.get(name, 0)) == 0 and inputs.get(name, 0):
            raise UsageError(f"{name} is a dose. Give an amount for each time, and 0 for none.")
    return columns


def input_table(inputs: Any, labels: Labels, means: np.ndarray, rows: int) -> np.ndarray:
    """`(row, input)`, with the training means for what is left out."""
    columns = dict.fromkeys(labels.infusions, np.zeros(rows)) | input_columns(inputs, labels, rows)
    if left_out := [name for name in labels.held if name not in columns]:
        warnings.warn(f"{', '.join(left_out)}: held at the training mean.", stacklevel=1)
    table = np.tile(means, (rows, 1))
    for name, column in columns.items():
        table[:, labels.inputs.index(name)] = column
    return table


def starts_at(space: Space, state: Any, count: int, seed: int) -> np.ndarray:
    """`(sample, state)` in the model's units, from some of the coordinates by name."""
    starts = _starts(space, stated_start(space, state), count, seed)
    if starts is None:
        raise UsageError(f"Give a state for some of: {', '.join(space.names)}.")
    return starts


def stated_start(space: Space, start: Any) -> dict[str, float]:
    if start is None:
        return {}
    if not isinstance(start, Mapping | pd.Series):
        values = np.ravel(start)
        if len(values) > len(space.names):
            raise UsageError(f"The state has only these coordinates: {', '.join(space.names)}.")
        start = dict(zip(space.names, values, strict=False))
    for name, value in start.items():
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise UsageError(f"The start of {name} is {value!r}; expected a number.")
    stated, labels = {str(name): float(value) for name, value in start.items()}, space.data.labels
    for angle in labels.angles:
        if (name := labels.channels[angle.channel]) in stated:
            stated[name] = float(angle.as_start(stated[name]))
    return stated


def _without_season(space: Space, stated: dict[str, float], time: float) -> dict[str, float]:
    """A channel's coordinate in the state is what its season leaves."""
    scaling = space.posterior.model.scaling
    if not scaling.season_weights:
        return stated
    names, units = np.array(space.data.labels.channels)[scaling.keep], scaling.channel_units
    season = scaling.season(torch.tensor((time - scaling.origin) / scaling.unit).double()).numpy()
    values = units.to_user(
        units.to_model(np.array([stated.get(k, np.nan) for k in names])) - season
    )
    return stated | {k: value for k, value in zip(names, values, strict=True) if k in stated}


def _starts(space: Space, stated: dict[str, float], count: int, seed: int) -> np.ndarray | None:
    """`(sample, state)` in the model's units, with what is left out drawn given the rest."""
    model = space.posterior.model
    if not stated and model.starts_at_first_row:
        return None
    if not stated:
        raise UsageError(f"Give a start for some of: {', '.join(space.names)}.")
    if (starts := _nearest_in_channels(space, stated, count, seed)) is not None:
        return starts
    conditions = [_condition(space, name, value) for name, value in stated.items()]
    matrix, wanted = (np.array(part) for part in zip(*conditions, strict=True))
    near = space.given(space.paths @ matrix.T, wanted[None])[0]
    starts = near[(np.random.default_rng(seed).random(count) * len(near)).astype(int)]
    starts += (wanted - starts @ matrix.T) @ np.linalg.pinv(matrix).T
    if not np.allclose(starts @ matrix.T, wanted, atol=0.05):
        warnings.warn(
            "No state gives all these channels, so it starts at the nearest.", stacklevel=1
        )
    return starts.clip(0) if model.plan.physics and model.plan.physics.positive else starts


def _nearest_in_channels(
    space: Space, stated: dict[str, float], count: int, seed: int
) -> np.ndarray | None:
    """If channels are stated that a dense decoder draws: training states that come near them."""
    model = space.posterior.model
    channels = list(np.array(space.data.labels.channels)[model.scaling.keep])
    is_curved = isinstance(model.decoder, MLP) and not model.scaling.state_scale
    if not (is_curved and stated.keys() <= set(channels) - set(space.names)):
        return None
    places, values = [channels.index(name) for name in stated], [*map(stated.get, channels)]
    wanted = model.scaling.channel_units.to_model(np.array(values, float))[places]
    states = space.paths.reshape(-1, space.paths.shape[-1])
    with torch.no_grad():
        drawn = model.decode(torch.tensor(states).to(model.process.like)).cpu().numpy()
    distances = np.square(drawn[:, places] - wanted).sum(1)
    near = states[distances.argsort()[: math.isqrt(len(states))]]
    return near[np.random.default_rng(seed).integers(len(near), size=count)]


def _condition(space: Space, name: str, value: float) -> tuple[np.ndarray, float]:
    """Weights on the state, and what their sum must be."""
    model, size = space.posterior.model, len(space.names)
    scaling = model.scaling
    channels = list(np.array(space.data.labels.channels)[scaling.keep])
    affine = model.decoder.affine() if isinstance(model.decoder, Decoder) else None
    if name in space.names:
        place = space.names.index(name)
        weights, wanted = np.eye(size)[place], space.units.to_model(np.full(size, value))[place]
    elif name in channels and affine is not None and not scaling.state_scale:
        place, (matrix, bias) = channels.index(name), (part.cpu().numpy() for part in affine)
        weights = np.pad(matrix[place], (0, size - matrix.shape[1]))
        with np.errstate(all="ignore"):
            wanted = (
                scaling.channel_units.to_model(np.full(len(channels), value))[place] - bias[place]
            )
    else:
        raise UsageError(f"There is no state {name!r} to start, only: {', '.join(space.names)}.")
    is_logged = scaling.log and not scaling.state_scale and name in channels
    below_zero = value < 0 and (is_logged or getattr(model.plan.physics, "positive", False))
    if below_zero or (is_logged and value + scaling.shift[channels.index(name)] <= 0):
        raise UsageError(f"{name} cannot start at {value:g}, since the model keeps it above 0.")
    return weights, wanted
