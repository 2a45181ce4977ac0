"""Each solver step as a linear map, around a guess of the path and of the weights.

The steps all begin on the guess, so they are taken side by side, and none can run away.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyro_gpode.laplace.bases import Basis, Local
from pyro_gpode.laplace.course import Course

Array = np.ndarray

TABLEAU = ((), (1 / 3,), (-1 / 3, 1.0), (1.0, -1.0, 1.0))
SHARES = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
"""The 3/8 rule, which the solvers use."""


@dataclass(frozen=True)
class Linearized:
    """A step ends at `ends + slopes (state - path)`, plus `gains` times changes of the rates."""

    path: Array
    ends: Array
    """Both `(node, state)`."""
    slopes: Array
    """`(node, state, state)`."""
    points: Array
    """`(stage, node, argument)`: where the field is evaluated."""
    point_slopes: Array
    """`(stage, node, state, state)`."""
    gains: Array
    """`(stage, node, state, output)`."""
    locals: list[list[Local]]
    """For each stage, each basis."""

    @classmethod
    def of(
        cls,
        course: Course,
        bases: Sequence[Basis],
        centre: Array | None,
        weights: Array,
        path: Array,
    ) -> Linearized:
        """With fewer outputs than states, the first states are positions, moved by the others."""
        size, outputs, h = path.shape[1], len(weights), course.steps[:, None, None]
        identity = np.broadcast_to(np.eye(size), (len(path), size, size))
        # Each of these holds a value in its first column, and then its slopes in the path.
        start = np.concatenate([path[..., None], identity], 2)
        moves: list[Array] = []
        stages, points, jacobians, found = [], [], [], []
        for row in TABLEAU:
            stage = start + sum(share * move for share, move in zip(row, moves, strict=True))
            x = np.hstack([stage[..., 0], course.inputs])
            found.append([basis.at(x) for basis in bases])
            rate, jacobian = np.zeros_like(path), np.zeros_like(identity)
            if outputs < size:
                rate[:, :outputs], jacobian[:, :outputs] = x[:, outputs:size], identity[:, outputs:]
            if centre is not None:
                rate += x @ centre[:, :-1].T + centre[:, -1]
                jacobian += centre[:, :size]
            for basis, local, part in zip(bases, found[-1], split(weights, bases), strict=True):
                rate[:, -outputs:] += local.values @ part.T
                jacobian[:, -outputs:] += basis.jacobian(local, part)[..., :size]
            moves.append(h * np.concatenate([rate[..., None], jacobian @ stage[..., 1:]], 2))
            stages.append(stage[..., 1:])
            points.append(x)
            jacobians.append(jacobian)
        end = start + sum(share * move for share, move in zip(SHARES, moves, strict=True))
        gains = [h * share * identity for share in SHARES]
        for later in (3, 2, 1):
            through = h * gains[later] @ jacobians[later]
            for earlier, share in enumerate(TABLEAU[later]):
                gains[earlier] += share * through
        return cls(
            path,
            end[..., 0].copy(),
            end[..., 1:].copy(),
            np.array(points),
            np.array(stages),
            np.array(gains)[..., -outputs:].copy(),
            found,
        )

    @property
    def arguments(self) -> Array:
        """`(node, argument)`: what the field sees along the path."""
        return self.points[0]

    @property
    def features(self) -> Array:
        """`(stage, node, function)`."""
        return np.array([np.hstack([local.values for local in stage]) for stage in self.locals])

    def features_of(self, basis: Basis) -> Array:
        """As `features`, of any basis."""
        return np.array([basis.at(x).values for x in self.points])

    def response(self, rates: Array) -> Array:
        """What a change of the rates, `(stage, node, output)`, adds to the `ends`."""
        return np.einsum("skio,sko->ki", self.gains, rates)

    def pull_back(self, bases: Sequence[Basis], by_ends: Array, by_slopes: Array) -> Array:
        """The gradient by the weights. It leaves out that the stages' points move with them."""
        total, inputs = 0.0, self.points.shape[2] - self.path.shape[1]
        for gains, slopes, found in zip(self.gains, self.point_slopes, self.locals, strict=True):
            by_rates = np.einsum("kio,ki->ok", gains, by_ends)
            by_jacobian = gains.mT @ by_slopes @ slopes.mT
            if inputs:
                by_jacobian = np.dstack([by_jacobian, np.zeros((*by_jacobian.shape[:2], inputs))])
            total += np.hstack(
                [
                    by_rates @ local.values + basis.pull_back(local, by_jacobian)
                    for basis, local in zip(bases, found, strict=True)
                ]
            )
        return np.asarray(total)


def split(weights: Array, bases: Sequence[Basis]) -> list[Array]:
    """The part of each basis, along the last axis."""
    return np.split(weights, np.cumsum([basis.size for basis in bases])[:-1], -1)
