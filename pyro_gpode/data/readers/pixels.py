"""From pixels as they are stored to frames in [0, 1], at the size and colour that the model gets.

Each frame is shrunk as it is read. Its levels, ground and colour are settled afterwards, alike for
all the films of a data set, and so that what moves stays visible.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import (
    MAX_FILM_PIXELS,
    MAX_FRAME_PIXELS,
    MAX_FRAMES,
    UsageError,
    check_size,
)
from pyro_gpode.settings import Reading, names_in

LONGEST_SIDE = 64
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The shares of red, green and blue in grey, by ITU-R 601."""

BIT_DEPTHS = (8, 10, 12, 14, 16)
FAINT = 0.1
"""Frames that use less of their range are stretched to all of it."""

MOST_CLIPPED = 0.5
"""Of the range from black to white: how far past it new frames may go, as noise does."""

LEAST_KEPT = 0.25
"""Grey, or a white ground, has to keep this share of the contrast of what moves."""

SAME_SHAPE, SAME_RATE = 0.03, 0.005
"""Ratios of sides, and frame rates, that differ by less than these shares differ by rounding."""

COLOURLESS = 0.02
FRAMES_SAMPLED = 200


@dataclass(frozen=True)
class Clips:
    """Sequences of shrunk frames, whose pixels still have the values that they were stored with."""

    y: np.ndarray
    """`(sequence, time, channel, height, width)`."""
    labels: Labels
    pixel_type: str
    t: Any = None
    """In the user's units. Without it, `ticks` count."""
    u: np.ndarray | None = None
    ticks: np.ndarray | None = None
    """The times in usual gaps between frames."""
    has_alpha: bool = False
    """Whether the last channel is the opacity, by which the others are not yet multiplied."""
    channels: tuple[int, ...] | None = None
    """The shape that an array's channels had, which it keeps. A file's may turn grey."""


Model = Clips | Sequences
"""Frames that others are to be like: the first film of several, or a run's."""


def check_declared(frames: int, width: int, height: int) -> None:
    """Refuse a film by what its file says, before it is decoded."""
    check_size(width * height, "The pixels in a frame", "Scale the film down.", MAX_FRAME_PIXELS)
    remedy = "Read its beginning with --frames, or scale it down."
    check_size(frames, "The number of frames", remedy, MAX_FRAMES)
    check_size(frames * width * height, "The film's pixels", remedy, MAX_FILM_PIXELS)


def target_size(width: int, height: int, reading: Reading, like: Model | None) -> tuple[int, int]:
    """The height and width to which frames of this size are shrunk."""
    if isinstance(reading.size, list | tuple):
        return reading.size[0], reading.size[1]
    if like is None:
        longest = max(width, height)
        factor = (reading.size or min(LONGEST_SIDE, longest)) / longest
        return max(1, round(height * factor)), max(1, round(width * factor))
    rows, columns = like.y.shape[-2:]
    known_width, known_height = like.labels.frame_size or (columns, rows)
    ratio = (width / height) / (known_width / known_height)
    if (height, width) != (rows, columns) and abs(ratio - 1) > SAME_SHAPE:
        raise UsageError(
            f"These frames are {width} x {height} pixels, and the others {known_width} x "
            f"{known_height}, so scaling would distort them. Crop them to the same view."
        )
    return rows, columns


def shrunk(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """`(channel, height, width)`, with each new pixel the mean of those that it covers."""
    if frame.shape[1:] == size:
        return frame
    planes = (
        plane if plane.dtype == np.uint8 and plane.max() > 1 else plane.astype(np.float32)
        for plane in frame
    )
    return np.array([Image.fromarray(p).resize(size[::-1], Image.Resampling.BOX) for p in planes])


def as_sequences(
    parts: list[Clips], reading: Reading, trained: Sequences | None
) -> list[Sequences]:
    levels = _levels(parts, reading, trained)
    frames = [_in_unit_range(part, *levels[part.pixel_type]) for part in parts]
    if trained is not None:
        ground = trained.labels.ground
    else:
        white, black = (
            max(_motion(_on(p, f, g)) for p, f in zip(parts, frames, strict=True)) for g in (1, 0)
        )
        ground = 0.0 if white < LEAST_KEPT * black else 1.0
    frames = [_on(part, pixels, ground) for part, pixels in zip(parts, frames, strict=True)]
    channels = _channels(parts, frames, reading, trained)
    interval = (trained or parts[0]).labels.frame_interval
    if trained is not None and reading.dt:
        interval = None  # the user says how far apart these frames are
    data = []
    for part, pixels in zip(parts, frames, strict=True):
        y = _with_channels(pixels, channels)
        if part.pixel_type == "uint8" and levels["uint8"] == [0, 255]:
            y = np.round(y * 255) / np.float32(255)  # so that a run can store them as bytes
        t, labels = _times(part, interval)
        labels = replace(labels, levels=levels, ground=ground)
        data.append(Sequences(y, t, part.u, labels))
    return data


def _levels(
    parts: list[Clips], reading: Reading, trained: Sequences | None
) -> dict[str, list[float]]:
    """For each type of pixel, the values of black and white."""
    levels = {}
    for kind in {part.pixel_type for part in parts}:
        pixels = [p.y[:, :, :-1] if p.has_alpha else p.y for p in parts if p.pixel_type == kind]
        low, high = (
            float(f.reduce([f.reduce(y, None) for y in pixels])) for f in (np.fmin, np.fmax)
        )
        if reading.levels is not None:
            levels[kind] = _given_levels(reading.levels)
        elif trained is None:
            levels[kind] = _own_levels(kind, low, high, may_stretch=True)
        else:
            levels[kind] = _levels_of_run(trained.labels, kind, low, high)
    return levels


def _levels_of_run(run: Labels, kind: str, low: float, high: float) -> list[float]:
    """Those that put new frames, whose pixels have this range, on the scale of the run's."""

    def holds(black: float, white: float) -> bool:
        margin = MOST_CLIPPED * (white - black)
        return not (low < black - margin or high > white + margin)

    if "levels" in run.reading and kind in ("float", *run.levels):
        return _given_levels(run.reading["levels"])
    if kind == "float" and "uint8" in run.levels:
        as_floats = [level / 255 for level in run.levels["uint8"]]
        if holds(*as_floats):
            return as_floats
    if kind == "float" or kind not in run.levels:
        return _own_levels(kind, low, high, may_stretch=False)
    black, white = run.levels[kind]
    if not holds(black, white):
        raise UsageError(
            f"These frames range from {low:g} to {high:g}, but in the run's {black:g} is black and "
            f"{white:g} white. Say which values match those, as in --levels={low:g},{high:g}."
        )
    return [black, white]


def _given_levels(option: Any) -> list[float]:
    try:
        black, white = map(float, names_in(option))
    except ValueError:
        black = white = 0
    if not black < white:
        raise UsageError(f"--levels is {option!r}; expected black and then white, as 0,4095.")
    return [black, white]


def _own_levels(kind: str, low: float, high: float, may_stretch: bool) -> list[float]:
    if not (low < -1e-5 or high > 1 + 1e-5):  # floats in [0, 1], or a mask
        return [0, 1]
    depths = [depth for depth in BIT_DEPTHS if high < 2**depth]
    if kind == "float" or low < 0 or not depths:
        raise UsageError(
            f"The images range from {low:g} to {high:g}, and their type does not say which values "
            f"are black and white. Give them, as in --levels={low:g},{high:g}."
        )
    # A camera of 12 bits stores its frames in 16.
    white = 2 ** depths[0] - 1
    return [low, high] if may_stretch and 0 < high - low < FAINT * white else [0, white]


def _in_unit_range(part: Clips, black: float, white: float) -> np.ndarray:
    pixels = part.y.astype(np.float32)
    colours = pixels[:, :, :-1] if part.has_alpha else pixels
    colours -= black
    colours /= white - black
    if part.has_alpha:
        pixels[:, :, -1] /= (
            255 if part.pixel_type == "uint8" else np.nanmax(pixels[:, :, -1], initial=1)
        )
    return pixels.clip(0, 1, out=pixels)


def _on(part: Clips, pixels: np.ndarray, ground: float) -> np.ndarray:
    """With the transparent parts filled in."""
    if not part.has_alpha:
        return pixels
    opacity = pixels[:, :, -1:]
    return opacity * pixels[:, :, :-1] + (1 - opacity) * np.float32(ground)


def _motion(pixels: np.ndarray) -> float:
    """The largest spread over time of any pixel."""
    some = pixels[:FRAMES_SAMPLED, :: pixels.shape[1] // FRAMES_SAMPLED + 1]
    return float(np.nan_to_num(some).std(1).max())


def _grey(pixels: np.ndarray) -> np.ndarray:
    return np.tensordot(pixels, LUMA, (2, 0))[:, :, None] if pixels.shape[2] == 3 else pixels


def _has_colour(pixels: np.ndarray) -> bool:
    return bool((np.ptp(pixels, axis=2) > COLOURLESS).any())


def _channels(
    parts: list[Clips], frames: list[np.ndarray], reading: Reading, trained: Sequences | None
) -> tuple[int, ...]:
    """The shape of a frame's channels: none for grey."""
    if trained is not None:
        channels = trained.y.shape[2:-2]
        if (
            channels == (3,)
            and not any(map(_has_colour, frames))
            and _has_colour(trained.y[:, :FRAMES_SAMPLED])
        ):
            raise UsageError("The run learned from colour frames, but these are grey.")
        return channels
    if parts[0].channels is not None:
        return parts[0].channels
    in_grey, in_colour = (max(_motion(view(f)) for f in frames) for view in (_grey, np.asarray))
    return (3,) if reading.colour or in_grey < LEAST_KEPT * in_colour else ()


def _with_channels(pixels: np.ndarray, channels: tuple[int, ...]) -> np.ndarray:
    if channels in ((), (1,)):
        pixels = _grey(pixels)
    elif channels == (3,) and pixels.shape[2] == 1:
        pixels = pixels.repeat(3, 2)
    return pixels[:, :, 0] if channels == () and pixels.shape[2] == 1 else pixels


def _times(part: Clips, interval: float | None) -> tuple[Any, Labels]:
    """A film at another rate is put on the clock whose frames are `interval` seconds apart."""
    if part.t is not None:
        return part.t, part.labels
    ticks = np.arange(part.y.shape[1]) if part.ticks is None else part.ticks
    own, dt = part.labels.frame_interval, part.labels.reading.get("dt")
    if interval and own and abs(own / interval - 1) > SAME_RATE:
        ticks = ticks * (own / interval)
    name = part.labels.time if part.ticks is None else "time" if dt else "frame"
    return ticks * (dt or 1), replace(part.labels, time=name, frame_interval=interval)
