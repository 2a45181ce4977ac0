"""Frames as the engine sees them: standardized codes with a variance, and numbers for the look."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.models.images.base import Scene, bridged, like, principal_axes, some_of
from pyro_gpode.models.images.film import DARK, Film

MOST_FRAMES, MOST_GROUNDS = 3000, 96

WORTHWHILE_GROUND = 0.002
"""A way in which the ground differs is kept if it holds this share of the frames' variance."""

MISFIT_POWER = 4
"""A frame's excess misfit, as a share of the frames' variance, to this power is added to the
variance of its codes. So a little noise changes nothing, and a half-lost frame says nothing."""

MOST_MISFIT_VARIANCE = 1e4

KEPT_READINGS = 6

SPREAD_PER_MEDIAN = 1.5
"""A Gaussian's standard deviation, over the median size of its values."""


class Encoded(NamedTuple):
    """Each is `(sequence, time, ...)`, and NaN in the rows that hold no frame."""

    codes: np.ndarray
    """Also NaN where an object is hidden."""
    misfit_variances: np.ndarray
    """The variance that a frame's misfit adds to its codes and its content."""
    content: np.ndarray


@dataclass(frozen=True)
class Motion:
    """What the guide's filter needs to know of the codes, besides the field."""

    noise: np.ndarray
    """`(code,)`: the spread of a code that is read from a sound frame."""
    shocks: np.ndarray
    """`(output,)`: the process noise that the filter allows for."""
    states: np.ndarray
    """`(point, state)`: one object's codes, and at order 2 their speeds, in the training data."""
    starts: int
    """So many of the first `states` stand for the way in which sequences begin."""
    contacts: Contacts | None = None
    never_grows: bool = False
    """Whether each draw of the linear term is kept from growing."""


@dataclass(frozen=True)
class Coding:
    """A scene, in the model's units. The content is the scene's appearance, then the ground's."""

    scene: Scene
    centre: np.ndarray
    scale: float
    grounds: np.ndarray
    """`(ground, colour, height, width)`: the ways in which background and light differ."""
    content_centre: np.ndarray
    content_scale: np.ndarray
    content_noise: np.ndarray
    """How much single frames disagree about their sequence's standardized content."""
    variance: float
    """Of the pixels around the mean image."""
    usual: np.ndarray
    """What a sound frame may have at most, of misfit and of missing pixels; and least contrast."""
    jitter: float = 0.0
    """How far the codes of a drawn frame lie from those that it was drawn at."""
    motion: Motion | None = None
    _last: dict[str, Encoded] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_scene(cls, scene: Scene, data: Sequences, most_content: int | None) -> Coding:
        """From a few thousand of the frames."""
        data = data[some_of(len(data), -(-MOST_FRAMES * len(data) // data.observed.sum()))]
        film, frames = Film.from_data(data, scene.background), _frames_of(data)
        codes = bridged(scene.encode(film))
        appearance = scene.appearance(film, codes)
        left = np.nan_to_num(frames - scene.decode(codes, film.by_stretch(appearance)))
        variance = max(float(np.nanvar(frames, 0).mean()), 1e-12) if len(frames) > 1 else 1.0
        most = MOST_GROUNDS if most_content is None else max(0, most_content - appearance.shape[1])
        grounds = _grounds(scene, film, left, variance)[:most]
        content = np.hstack([appearance, np.tensordot(left, grounds, ((1, 2, 3), (1, 2, 3)))])
        steady = film.by_stretch(content)
        scatter = (content - steady).std(0)
        content_scale = np.hypot(steady.std(0), scatter).clip(
            1e-3 * (variance * left[0].size) ** 0.5
        )
        by_axis = codes.reshape(-1, codes.shape[1] // max(1, scene.like_objects)).mean(0)
        centre = np.resize(by_axis, codes.shape[1])
        scale = max(float(np.sqrt(np.mean((codes - centre) ** 2))), 1e-6)
        if scene.is_loop:  # the periodic prior takes radians
            centre, scale = 0 * centre, 1.0
        coding = cls(
            scene,
            centre,
            scale,
            grounds,
            steady.mean(0),
            content_scale,
            (scatter / content_scale).clip(1e-3),
            variance,
            np.zeros(3),
        )
        misfit, missing, contrast = coding._read_frames(data)[2]
        # A hand that lets the thing go may spoil more than a tenth of a short film.
        most_misfit = min(np.quantile(misfit, 0.9), 2 * np.median(misfit))
        usual = [most_misfit, np.quantile(missing, 0.9), np.quantile(contrast, 0.01) / 2]
        jitter = _jitter(scene, film, codes, film.by_stretch(appearance)) / coding.scale
        return replace(coding, usual=np.array(usual), jitter=jitter)

    @property
    def size(self) -> int:
        return len(self.centre)

    @property
    def content_size(self) -> int:
        return len(self.content_centre)

    @property
    def objects(self) -> int:
        """How many like parts the codes have. They share one field."""
        return max(1, self.scene.like_objects)

    def misfit(self, data: Sequences) -> float:
        """The error of redrawing the frames, as a share of the mean image's. It leaves out the
        worst tenth of them, in which a hand may be letting the thing go."""
        misfits = np.sort(self._read_frames(data)[2][0])
        return float(misfits[: len(misfits) - len(misfits) // 10].mean())

    def read(self, data: Sequences) -> Encoded:
        """The same frames are read many times, so the last few readings are kept."""
        key = data.fingerprint + str(hash(data.observed.tobytes()))
        if (reading := self._last.get(key)) is not None:
            return reading
        codes, content, (misfit, missing, contrast) = self._read_frames(data)
        lost = (misfit - self.usual[0]).clip(0) + 2 * (missing - self.usual[1]).clip(0)
        lost += 3 * (1 - contrast / max(self.usual[2], 1e-12)).clip(0) * (self.usual[2] > 0)
        parts = []
        for values in (
            codes,
            (lost**MISFIT_POWER).clip(max=MOST_MISFIT_VARIANCE)[:, None],
            content,
        ):
            parts.append(np.full((*data.t.shape, values.shape[1]), np.nan))
            parts[-1][data.observed] = values
        if len(self._last) >= KEPT_READINGS:
            del self._last[next(iter(self._last))]
        self._last[key] = reading = Encoded(*parts)
        return reading

    def in_state(self, state: Tensor, positions: int) -> Tensor:
        """Each object's position holds its codes, and then its effects."""
        by_object = state[..., :positions].unflatten(-1, (self.objects, -1))
        return by_object[..., : self.size // self.objects].flatten(-2)

    def draw(self, codes: Tensor, content: Tensor) -> Tensor:
        """`(frame, colour, height, width)`, from standardized codes and content."""
        content = like(self.content_centre, codes) + like(self.content_scale, codes) * content
        appearance, ground = content.tensor_split([self.content_size - len(self.grounds)], -1)
        frames = self.scene.draw(like(self.centre, codes) + self.scale * codes, appearance)
        if not len(self.grounds):
            return frames
        return frames + torch.tensordot(ground, like(self.grounds, codes), 1)

    def _read_frames(self, data: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each frame's codes and content, and its misfit, share of missing pixels and contrast."""
        film, frames = Film.from_data(data, self.scene.background), _frames_of(data)
        seen = self.scene.encode(film)
        codes = np.where(np.isnan(seen).all(0), self.centre, bridged(seen))
        appearance = self.scene.appearance(film, codes)
        left = frames - self.scene.decode(codes, film.by_stretch(appearance))
        is_missing = np.isnan(left)
        left[is_missing] = 0
        grounds = np.tensordot(left, self.grounds, ((1, 2, 3), (1, 2, 3)))
        left -= np.tensordot(film.by_stretch(grounds), self.grounds, 1)
        content = (np.hstack([appearance, grounds]) - self.content_centre) / self.content_scale
        pixels = 1, 2, 3
        misfit = np.square(left, out=left).mean(pixels) / self.variance
        faults = np.stack([misfit, is_missing.mean(pixels), film.frames.std(pixels)])
        return (seen - self.centre) / self.scale, content, faults.astype(float)


def _frames_of(data: Sequences) -> np.ndarray:
    """As a `Film`'s, but in their own light, and with NaN where a pixel is missing."""
    frames = data.y[data.observed]
    return frames.reshape(len(frames), -1, *frames.shape[-2:])


def _grounds(scene: Scene, film: Film, left: np.ndarray, variance: float) -> np.ndarray:
    """Orthonormal images. A lit background may always get brighter, even if it has not so far."""
    steady = np.array([np.median(left[frames], 0).ravel() for frames in film.stretches])
    light = scene.background.reshape(1, -1)
    light = light / np.linalg.norm(light) if (light > DARK).mean() > 0.5 else light[:0]
    steady = (steady - steady @ light.T @ light).astype(np.float32)
    axes, sizes = principal_axes(steady, min(MOST_GROUNDS, max(1, len(steady) // 2)))
    # The median of a few frames still holds some of their noise.
    noise = np.mean(np.square(left)) * len(film.stretches) / len(left)
    least = (WORTHWHILE_GROUND * variance + 3 * noise / len(steady)) * steady.shape[1]
    return (
        np.vstack([light, axes[sizes**2 > least]]).reshape(-1, *left.shape[1:]).astype(np.float32)
    )


def _jitter(scene: Scene, film: Film, codes: np.ndarray, appearance: np.ndarray) -> float:
    some = slice(MOST_FRAMES // 4)
    again = Film(
        scene.decode(codes[some], appearance[some]).clip(0, 1), film.t[some], film.owners[some]
    )
    read, drawn = scene.encode(again), codes[some]
    if scene.like_objects:  # they may be found again in any order
        read, drawn = (
            np.sort(part.reshape(len(part), scene.like_objects, -1), 1) for part in (read, drawn)
        )
    residuals = read - drawn
    if scene.is_loop:  # or a whole turn further
        residuals = np.angle(np.exp(1j * residuals))
    residuals = abs(residuals[np.isfinite(residuals)])
    return SPREAD_PER_MEDIAN * float(np.median(residuals)) if len(residuals) else 0.0
