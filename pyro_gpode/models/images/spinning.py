"""Sequences that each have their own look, and go through the same kind of change.

Linear features of the frames come in planes, and each plane turns at its own multiple of one angle:
`feature_k(t) = look_k exp(i rate_k angle(t))`. That holds for a picture that rotates, and for a
wave that travels. The planes and their rates are learned, and nothing is assumed of the geometry.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import schur
from torch import Tensor

from pyro_gpode.models.images.base import Scene, like, principal_axes, some_of
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.projected import MOST_FRAMES, whitened_components

COMPONENTS, COARSE_COMPONENTS = 128, 24
"""The second are those from which the first guess of each sequence's speed comes."""

ROUNDS = 3

LIKE_STEPS = 0.4
"""The planes come from this share of the steps between frames, which are nearly of one size."""

CLEAR_PLANE = 0.2
"""The slowest plane that has this share of the strongest one's power turns once in 2 pi."""

SCAN, REACH = np.linspace(-1, 1, 41), 1.5
"""The angles tried for a frame lie up to `REACH` times the fastest step from the expected one."""

LEAST_MATCH = 0.5
"""A frame that correlates less with the earlier ones is spoilt, and sets no expectation."""


@dataclass(frozen=True)
class Spinning(Scene):
    background: np.ndarray
    planes: np.ndarray
    """`(pixel, plane)`, complex. Their features are about as large as their images."""
    rates: np.ndarray
    fastest: float
    """The angle's largest speed in training."""
    pictures: np.ndarray
    """`(2 * plane, colour, height, width)`: of the features' real and imaginary parts."""

    @classmethod
    def from_film(cls, film: Film, most_appearance: int | None) -> Spinning | None:
        """None if no plane turns."""
        axes, whitened = whitened_components(film, COMPONENTS)
        sizes, follows = 1 / np.linalg.norm(axes, axis=1), np.diff(film.owners) == 0
        follows &= np.diff(film.t) > 0
        steps, background = _first_steps(whitened, follows), film.frames.mean(0)
        for _ in range(ROUNDS):
            planes, rates = _planes(whitened, follows, steps)
            power = np.square(abs(sizes[:, None] * planes)).sum(0)
            is_clear = (rates > 0) & (power >= CLEAR_PLANE * (power * (rates > 0)).max())
            is_clear &= rates > 0.05 * np.average(rates, weights=power)
            if not is_clear.any():
                return None
            unit, strongest = rates[is_clear].min(), np.argsort(-power)
            kept = strongest[: max(1, (most_appearance or 2 * COMPONENTS) // 2)]
            planes = (axes.T @ (planes * np.sqrt(power))[:, kept]).astype(np.complex64)
            fastest = np.quantile(abs(steps * unit) / np.diff(film.t)[follows], 0.98)
            scene = cls(background, planes, rates[kept] / unit, float(fastest), background[:0])
            angles = scene.encode(film)[:, 0]
            steps = np.diff(angles)[follows]
        scene = replace(scene, rates=_best_rates(scene._features(film), scene.rates, angles, film))
        return scene._with_pictures(film)

    @property
    def names(self) -> list[str]:
        return ["angle"]

    @property
    def description(self) -> str:
        return f"a rotation angle, with {2 * len(self.rates)} numbers for each sequence's shape"

    @property
    def is_phase(self) -> bool:
        return True

    def encode(self, film: Film) -> np.ndarray:
        """Each frame gets the angle at which it best matches the earlier frames of its sequence."""
        features, count = self._features(film), film.owners.max() + 1
        ranks = np.arange(len(film.t)) - np.searchsorted(film.owners, film.owners)
        angles, appearance = np.zeros(len(film.t)), np.zeros((count, len(self.rates)), complex)
        last_angle, last_time, speed = np.zeros((3, count))
        last_time[film.owners[ranks == 0]] = film.t[ranks == 0]
        for rank in range(ranks.max() + 1):
            frames = np.flatnonzero(ranks == rank)
            own, seen = film.owners[frames], features[frames]
            gap = film.t[frames] - last_time[own]
            expected = last_angle[own] + speed[own] * gap
            reach = (REACH * self.fastest * gap).clip(0, np.pi)
            angles[frames] = found = self._matched(seen, appearance[own], expected, reach)
            upright = seen * self._turns(-found)
            match = np.vecdot(appearance[own], upright).real
            sizes = np.linalg.norm(appearance[own], axis=1) * np.linalg.norm(seen, axis=1)
            is_sound = (match >= LEAST_MATCH * sizes) | (rank < 2)
            sound, moved = own[is_sound], (found - last_angle[own]) / gap.clip(1e-300)
            speed[sound] = np.where(gap > 0, moved, speed[own])[is_sound]
            last_angle[sound], last_time[sound] = found[is_sound], film.t[frames[is_sound]]
            appearance[own] += upright
        return self._polished(features * appearance[film.owners].conj(), angles)[:, None]

    def appearance(self, film: Film, codes: np.ndarray) -> np.ndarray:
        upright = self._features(film) * self._turns(-codes[:, 0])
        return np.hstack([upright.real, upright.imag]).astype(np.float32)

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        changes = torch.tensordot(self._turned(codes, appearance), like(self.pictures, codes), 1)
        return like(self.background, codes) + changes

    def _turned(self, codes: Tensor, appearance: Tensor) -> Tensor:
        (real, imaginary), phases = appearance.chunk(2, -1), codes * like(self.rates, codes)
        cos, sin = phases.cos(), phases.sin()
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)

    def _features(self, film: Film) -> np.ndarray:
        changes = (film.frames - self.background).reshape(len(film.t), -1)
        return changes @ self.planes.real.copy() + 1j * (changes @ self.planes.imag.copy())

    def _turns(self, angles: np.ndarray) -> np.ndarray:
        return np.exp(1j * angles[..., None] * self.rates)

    def _matched(
        self, seen: np.ndarray, appearance: np.ndarray, expected: np.ndarray, reach: np.ndarray
    ) -> np.ndarray:
        products, tried = seen * appearance.conj(), SCAN * reach.max()
        scores = ((products * self._turns(-expected)) @ self._turns(-tried).T).real
        best = np.where(abs(tried) <= reach[:, None], scores, -np.inf).argmax(1)
        return self._polished(products, expected + tried[best])

    def _polished(self, products: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Two Gauss-Newton steps on the match."""
        curvature = (abs(products) @ self.rates**2).clip(1e-12)
        for _ in range(2):
            angles = angles + (products * self._turns(-angles)).imag @ self.rates / curvature
        return angles

    def _with_pictures(self, film: Film) -> Spinning:
        """By regression on each sequence's own look, so a plane that turns unevenly counts less."""
        codes = self.encode(film)
        appearance, some = (
            film.by_stretch(self.appearance(film, codes)),
            some_of(len(codes), MOST_FRAMES),
        )
        design = self._turned(torch.tensor(codes[some]), torch.tensor(appearance[some])).numpy()
        gram = design.T @ design
        solver = np.linalg.solve(gram + 1e-4 * gram.diagonal().mean() * np.eye(len(gram)), design.T)
        pictures = np.tensordot(solver.astype(np.float32), film.frames[some] - self.background, 1)
        return replace(self, pictures=pictures)


def _first_steps(whitened: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """The angle from each frame to the next, in some unit: from the area that features sweep."""
    coarse = whitened[:, :COARSE_COMPONENTS]
    before, after = coarse[:-1][follows], coarse[1:][follows]
    swept = (
        after[:, :, None] * before[:, None] / np.square(before).sum(1)[:, None, None].clip(1e-12)
    )
    swept = (swept - swept.mT).reshape(len(swept), -1)
    steps = swept @ principal_axes(swept[some_of(len(swept), MOST_FRAMES)], 1)[0][0]
    return steps if steps.sum() >= 0 else -steps


def _planes(
    whitened: np.ndarray, follows: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`(component, plane)` and their rates: the real Schur form of the map over a usual step."""
    off = abs(abs(steps) - np.median(abs(steps)))
    usual = off <= np.quantile(off, LIKE_STEPS)
    before, after = whitened[:-1][follows][usual], whitened[1:][follows][usual]
    backward = steps[usual, None] < 0
    before, after = np.where(backward, after, before), np.where(backward, before, after)
    form, vectors = schur(np.linalg.lstsq(before, after, rcond=1e-3)[0].T)
    planes, turns, k = [], [], 0
    while k < len(form):
        if k + 1 < len(form) and form[k + 1, k]:
            block = form[k : k + 2, k : k + 2]
            turn = np.arctan2(block[1, 0] - block[0, 1], np.trace(block))
            planes.append(vectors[:, k] + 1j * np.sign(turn) * vectors[:, k + 1])
            turns.append(abs(turn))
            k += 2
        else:  # a feature that stays, or that changes its sign at each step
            planes.append(vectors[:, k] + 0j)
            turns.append(np.pi * (form[k, k] < 0))
            k += 1
    return np.array(planes).T, np.array(turns) / abs(steps[usual]).mean().clip(1e-300)


def _best_rates(
    features: np.ndarray, rates: np.ndarray, angles: np.ndarray, film: Film
) -> np.ndarray:
    """Those under which each sequence's look stays the same for longest, by Gauss-Newton steps.

    A rate within a tenth of a whole multiple of the slowest is that multiple, since a picture that
    comes round again must not slip in the tenth turn.
    """
    starts = np.flatnonzero(np.diff(film.owners, prepend=-1))
    counts = np.diff(starts, append=len(angles))
    centred = angles - np.repeat(np.add.reduceat(angles, starts) / counts, counts)
    for _ in range(4):
        upright = features * np.exp(-1j * centred[:, None] * rates)
        products = upright * np.repeat(np.add.reduceat(upright, starts), counts, 0).conj()
        rates = rates + centred @ products.imag / (centred**2 @ abs(products)).clip(1e-12)
    power = np.square(abs(features)).mean(0) * (abs(rates - rates.round()) < 0.1)
    multiples = rates.round()
    unit = (power * multiples) @ rates / max((power * multiples) @ multiples, 1e-12)
    rates = rates / (unit or 1)
    return np.where(abs(rates - multiples) < 0.1, multiples, rates)
