"""Between a film's frames, its scene's coordinates, and the table of where things are."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_memory, check_size
from pyro_gpode.forecasting.export import summary_table
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.frame_forecast import FrameForecast
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import from_context, sample_paths
from pyro_gpode.forecasting.sampling import COPIES
from pyro_gpode.models.images.base import Scene
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.sketch import Sketch

FRAMES_AT_ONCE = 512
LEAST_PROBABILITY = 1e-4

PLACE_NOISE = 0.03
"""In pixels of the scaled frame. The centre of a blob is not defined more finely."""


def encoded(scene: Scene, data: Sequences) -> Sequences:
    """The frames as vectors of the scene's coordinates."""
    if data.labels.channels or data.y[0, 0].size != scene.background.size:
        raise UsageError(
            f"One observation has shape {data.y.shape[2:]}, but the model was built for frames of "
            f"{scene.background.shape}. Give data with the same image size."
        )
    data.require_values()
    y = np.full((*data.t.shape, len(scene.names)), np.nan)
    y[data.observed] = scene.encode(Film.from_data(data, scene.background))
    for sequence in np.flatnonzero(np.isnan(y).all(1).any(1)):
        raise UsageError(
            f"An object that the run follows shows in none of the given frames of sequence "
            f"{data.labels.ids[sequence]}. Give more frames, filmed as in training."
        )
    return Sequences(y, data.t, data.u, replace(data.labels, channels=list(scene.names)))


def decoded(
    scene: Scene, moved: Forecast, data: Sequences, given: np.ndarray, pixels: np.ndarray | None
) -> FrameForecast:
    """The forecast of coordinates as one of frames, with samples of these `pixels` or of all."""
    remedy = "Ask for fewer --samples, sequences or times."
    kept = (
        len(moved.samples),
        *data.t.shape,
        *(data.y.shape[2:] if pixels is None else pixels.shape),
    )
    check_size(math.prod(kept), "The number of predicted values", remedy)
    check_memory(COPIES * math.prod(kept) * data.y.itemsize, "The forecast", remedy)
    mean, squares = np.full((2, *data.y.shape), np.nan, np.float32)
    samples = np.full(kept, np.nan, np.float32)
    rows, count = np.argwhere(np.isfinite(data.t)), len(moved.samples)
    for some in np.array_split(rows, min(len(rows), len(rows) * count // FRAMES_AT_ONCE + 1)):
        index = tuple(some.T)
        coordinates = moved.samples[:, *index].reshape(count * len(some), -1)
        frames = scene.decode(coordinates).clip(0, 1).reshape(count, -1, *data.y.shape[2:])
        mean[index], squares[index] = frames.mean(0), frames.var(0)
        samples[:, *index] = (
            frames if pixels is None else frames.reshape(count, len(some), -1)[..., pixels]
        )
    p = mean.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    density = data.y * np.log(p) + (1 - data.y) * np.log1p(-p)
    return FrameForecast(data, given, mean, np.sqrt(squares), samples, moved.latent, density)


def of_codes(posterior: Posterior, data: Sequences, count: int, seed: int) -> Forecast:
    """The forecast of a coded model's codes in their own units, given all the frames."""
    decoder = posterior.model.decoder
    assert isinstance(decoder, Sketch) and decoder.coding.motion is not None
    coding, question = decoder.coding, from_context(posterior, data, None)
    with torch.no_grad():
        states = sample_paths(posterior, question, count, seed).states
    drawn = coding.in_state(states, decoder.positions).cpu().numpy()
    drawn = drawn + decoder.coding.motion.noise * np.random.default_rng(seed).normal(
        size=drawn.shape
    )
    samples, y = (
        coding.centre + coding.scale * codes for codes in (drawn, coding.read(data).codes)
    )
    seen = Sequences(y, data.t, data.u, replace(data.labels, channels=coding.scene.names))
    return Forecast(seen, question.given, samples.mean(0), samples.std(0), samples, samples, y)


def track_table(scene: Scene, moved: Forecast, seed: int) -> pd.DataFrame:
    """A row for each time and object. Pixel centres are whole numbers, from the top left."""
    data = moved.data
    if not scene.followed:
        return moved.to_frame()
    height, width = scene.background.shape[-2:]
    zoom = np.divide(data.labels.frame_size or (width, height), (width, height))
    rng, tables = np.random.default_rng(seed), []
    for k, places in enumerate(scene.places(moved.samples)):
        first, stray = scene.followed[k]
        places = places + np.hypot(stray, PLACE_NOISE) * rng.normal(size=places.shape)
        in_file = (places[..., ::-1] + 0.5) * zoom - 0.5
        table = summary_table(data, ["x", "y"], in_file.mean(0), in_file)
        seen = np.isfinite(data.y[..., first]) & moved.given
        table.insert(table.columns.get_loc("x_mean"), "object", k + 1, allow_duplicates=True)
        tables.append(table.assign(seen=seen[np.isfinite(data.t)]))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
