"""Objects that cannot be told apart. Each lies at the centre of a cluster of changed pixels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyro_gpode.models.images.album import Album
from pyro_gpode.models.images.base import FRAMES_AT_ONCE, Scene, like, principal_axes, some_of
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.following import EDGE, blurred, distances, strength_of
from pyro_gpode.models.images.sprites import Sprite

MOST_OBJECTS, MOST_FRAMES, MOST_APPEARANCE, LOOKED_AT = 8, 3000, 48, 8

HIDDEN = 0.25
"""An object that shows less than this share of its usual weight is hidden."""

BOLD_EDGE = 0.55, 0.8
"""As `EDGE`, for grounds that differ from one sequence to the next."""

CLUSTERING_ROUNDS = 4

WORTHWHILE_LOOK = 0.002
"""A way in which objects differ is kept if it holds this share of their pictures' power."""


@dataclass(frozen=True)
class Finder:
    """How objects stand out from the ground."""

    background: np.ndarray
    sign: float
    """As for `strength_of`."""
    low: float
    high: float
    """Between these strengths, a pixel goes from outside an object to inside."""
    count: int
    weight: float
    """Of one object, as a sum over its pixels."""
    radius: float

    @classmethod
    def all_for(cls, film: Film) -> list[Finder]:
        """For objects that are brighter, darker or either, on a plain or a patterned ground."""
        frames, finders = film.frames[some_of(len(film.t), 300)], []
        for sign, level in ((1, 0.05), (-1, 0.95), (0, 0.5)):
            background = np.quantile(frames, level, axis=0).astype(np.float32)
            strength = strength_of(frames - background, sign)
            contrast = float(np.median(strength.max((1, 2))))
            if contrast <= 0:
                continue
            inside = strength > contrast / 2
            blobs = np.quantile([ndimage.label(frame)[1] for frame in inside], 0.6, method="lower")
            noise = min(5 * float(np.median(strength)), EDGE[0] * contrast)
            for count in {1, int(np.clip(blobs, 1, MOST_OBJECTS))}:
                radius = max(1.0, float(np.median(inside.sum((1, 2))) / count / np.pi) ** 0.5)
                for low, high in ((noise, 2 * contrast), *contrast * np.array([EDGE, BOLD_EDGE])):
                    weights = ((strength - low) / (high - low)).clip(0, 1).sum((1, 2))
                    weight = float(np.median(weights)) / count
                    finders.append(
                        cls(background, sign, float(low), float(high), count, weight, radius)
                    )
        return finders

    def places(self, film: Film) -> np.ndarray:
        """`(frame, object, 2)`, with the objects in one order along each sequence."""
        parts = np.array_split(film.frames, len(film.t) // FRAMES_AT_ONCE + 1)
        places = np.concatenate([self._centres(frames) for frames in parts])
        for frames in film.sequences if self.count > 1 else ():
            places[frames] = _in_order(places[frames], film.t[frames])
        return places

    def _centres(self, frames: np.ndarray) -> np.ndarray:
        """By k-means on the pixels, from the strongest blobs."""
        strength = strength_of(frames - self.background, self.sign)
        frame, *pixel = np.nonzero(strength > self.low)
        weights = ((strength[frame, *pixel] - self.low) / (self.high - self.low)).clip(max=1)
        pixels, size = np.transpose(pixel), len(frames) * self.count
        centres = self._peaks(strength.clip(max=self.high))
        for _ in range(CLUSTERING_ROUNDS if self.count > 1 else 1):
            nearest = np.square(pixels[:, None] - centres[frame]).sum(-1).argmin(1)
            owner = frame * self.count + nearest
            totals = np.bincount(owner, weights, size)
            sums = np.column_stack([np.bincount(owner, weights * axis, size) for axis in pixels.T])
            centres = (sums / totals.clip(1e-9)[:, None]).reshape(centres.shape)
        return np.where(totals.reshape(-1, self.count, 1) > HIDDEN * self.weight, centres, np.nan)

    def _peaks(self, strength: np.ndarray) -> np.ndarray:
        peaks = np.zeros((len(strength), self.count, 2))
        for k in range(self.count if self.count > 1 else 0):
            best = blurred(strength, 0.6 * self.radius, 1).reshape(len(strength), -1).argmax(1)
            peaks[:, k] = np.transpose(np.unravel_index(best, strength.shape[1:]))
            strength = strength * (distances(peaks[:, k], strength.shape[1:]) > 1.1 * self.radius)
        return peaks


@dataclass(frozen=True)
class Alike(Scene):
    """The objects are drawn by a sprite that moves with them, or else from an album by their place,
    as a rod has to be."""

    background: np.ndarray
    finder: Finder
    painter: Sprite | Album
    variants: np.ndarray
    """`(look, colour, side, side)`: the ways in which the objects' sprites differ."""
    dims: bool = False
    """Whether pictures from the album are brighter in some sequences than in others."""

    @classmethod
    def from_film(
        cls,
        film: Film,
        finder: Finder,
        places: np.ndarray,
        by_sprite: bool,
        most_appearance: int | None,
    ) -> Alike | None:
        """None if the objects are seldom seen at these, the finder's places."""
        whole = np.flatnonzero(np.isfinite(places).all((1, 2)))
        if len(whole) < max(4, len(places) / 3):
            return None
        some = whole[some_of(len(whole), MOST_FRAMES)]
        frames, seen = film.frames[some], places[some]
        background = _ground(frames, seen, finder)
        changes, nothing = frames - background, frames[:0]
        if not by_sprite:
            scene = cls(background, finder, Album.fitted(seen, changes), nothing, dims=True)
            early = _beginnings(film)
            gains = film.only(early).by_stretch(scene.appearance(film.only(early), places[early]))
            return replace(scene, dims=most_appearance != 0 and bool(gains.var() > WORTHWHILE_LOOK))
        reach = _reach(changes, seen, finder)
        apart = np.linalg.norm(seen[:, :, None] - seen[:, None], axis=-1)
        is_alone = (apart < 1.4 * reach + finder.radius).sum(-1) == 1
        frame, which = np.nonzero(
            is_alone if is_alone.sum() >= len(some) / 10 else apart[..., 0] >= 0
        )
        sprite = Sprite.plain(changes[frame], background, seen[frame, which], reach)
        scene = cls(background, finder, sprite, sprite.paint[None][:0])
        return scene._with_variants(film, places, most_appearance)

    @property
    def names(self) -> list[str]:
        numbers = [""] if self.finder.count == 1 else range(1, self.finder.count + 1)
        return [f"{axis}{number}" for number in numbers for axis in "yx"]

    @property
    def description(self) -> str:
        return f"the centre(s) of {self.finder.count} object(s)"

    @property
    def like_objects(self) -> int:
        return self.finder.count

    @property
    def followed(self) -> list[tuple[int, float]]:
        return [(2 * k, 0.0) for k in range(self.finder.count)]

    def encode(self, film: Film) -> np.ndarray:
        return self.finder.places(film).reshape(len(film.t), -1)

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        return np.split(codes, self.finder.count, -1)

    def appearance(self, film: Film, codes: np.ndarray) -> np.ndarray:
        if self.dims:
            at = np.nan_to_num(codes).reshape(len(codes), -1)
            drawn = replace(self, dims=False).decode(at) - self.background
            gains = (drawn * (film.frames - self.background)).sum((1, 2, 3))
            return (gains / np.square(drawn).sum((1, 2, 3)).clip(1e-9))[:, None]
        if not len(self.variants):
            return super().appearance(film, codes)
        left = self._left_over(film, codes.reshape(len(codes), -1, 2))
        return (left @ self.variants.reshape(len(self.variants), -1).T).reshape(len(codes), -1)

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        frames, places = like(self.background, codes), codes.unflatten(1, (-1, 2))
        if isinstance(self.painter, Album):
            gains = appearance[:, :, None, None] if self.dims else 1
            return frames + gains * self.painter.changes(places)
        appearance = appearance.reshape(len(codes), self.finder.count, len(self.variants))
        for k in range(self.finder.count):
            own = (
                torch.tensordot(appearance[:, k], like(self.variants, codes), 1)
                if appearance.numel()
                else None
            )
            frames = frames + self.painter.changes(places[:, k], self.background, own)
        return frames

    def _left_over(self, film: Film, places: np.ndarray) -> np.ndarray:
        """`(frame, object, value)`: what the common sprite misses around each object."""
        assert isinstance(self.painter, Sprite)
        places = np.nan_to_num(places, nan=-1e3)  # a hidden object shows nothing
        plain = replace(self, variants=self.variants[:0])
        missed = film.frames - plain.decode(places.reshape(len(places), -1))
        patches = [self.painter.around(missed, own) for own in places.swapaxes(0, 1)]
        return np.stack(patches, 1).reshape(*places.shape[:2], -1)

    def _with_variants(self, film: Film, places: np.ndarray, most_appearance: int | None) -> Alike:
        assert isinstance(self.painter, Sprite)
        if len(film.sequences) == 1 or most_appearance == 0:
            return self
        first = _beginnings(film)
        early = film.only(first)
        left = early.by_stretch(self._left_over(early, places[first]))
        most = max(1, (most_appearance or MOST_APPEARANCE) // self.finder.count)
        axes, sizes = principal_axes(left.reshape(-1, left.shape[-1]), most)
        kept = axes[sizes**2 > WORTHWHILE_LOOK * np.square(self.painter.paint).sum()]
        return replace(self, variants=kept.reshape(-1, *self.painter.paint.shape))


def _beginnings(film: Film) -> np.ndarray:
    """The first few frames of many sequences, by number."""
    return np.concatenate(
        [frames[:LOOKED_AT] for frames in film.sequences[: MOST_FRAMES // LOOKED_AT]]
    )


def _ground(frames: np.ndarray, places: np.ndarray, finder: Finder) -> np.ndarray:
    """Each pixel's mean over the frames in which no object covers it."""
    is_bare = strength_of(frames - finder.background, finder.sign) <= EDGE[0] * finder.high
    for own in places.swapaxes(0, 1):
        is_bare &= distances(own, frames.shape[-2:]) > finder.radius + 1
    total = (frames * is_bare[:, None]).sum(0) + finder.background
    return (total / (is_bare.sum(0) + 1)).astype(np.float32)


def _reach(changes: np.ndarray, places: np.ndarray, finder: Finder) -> int:
    """How far from its centre an object's pixels lie."""
    away = np.min([distances(own, changes.shape[-2:]) for own in places[:300].swapaxes(0, 1)], 0)
    is_inside = strength_of(changes[:300], finder.sign) > max(finder.low, 0.2 * finder.high)
    return int(np.ceil(np.quantile(away[is_inside], 0.995) if is_inside.any() else 1)) + 1


def _in_order(places: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Each frame's objects, matched to where the earlier frames' were heading."""
    ordered, last = places.copy(), places[0].copy()
    speed, when = np.zeros_like(last), np.full((len(last), 1), t[0])
    for k in range(1, len(places)):
        # Half of the last move also suits an object that has just bounced.
        expected = last + speed * (t[k] - when) / 2
        costs = np.square(expected[:, None] - places[k]).sum(-1)
        ordered[k] = now = places[k, linear_sum_assignment(np.nan_to_num(costs, nan=1e6))[1]]
        seen = np.isfinite(now[:, :1]) & (t[k] > when)
        speed = np.where(seen, np.nan_to_num((now - last) / (t[k] - when).clip(1e-300)), speed)
        last, when = np.where(seen, now, last), np.where(seen, t[k], when)
    return ordered
