"""Each solver step as a linear map, around a guess of the path and of the weights.

    z[k + 1] = step(guess[k], w0) + slopes[k] (z[k] - guess[k]) + sources[k] (w - w0) + noise

That is the model of the iterated extended Kalman smoother (Bell, 1994).
The steps all begin on the guess, so they are taken side by side, and none can run away.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_gpode.fitting.laplace.bases import Basis, Coupled, Local
from pyro_gpode.fitting.laplace.prior import Prior
from pyro_gpode.fitting.laplace.rest import Rest
from pyro_gpode.fitting.laplace.stage import Rates, Stage
from pyro_gpode.fitting.laplace.timeline import Timeline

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
    stages: list[Stage]
    rest: Rest | None
    """What the program adds to the terms."""
    states: int
    """How many of the last coordinates are the model's state."""

    @classmethod
    def around_path(
        cls,
        timeline: Timeline,
        prior: Prior,
        weights: Array,
        path: Array,
        outputs: int,
        own: int = 0,
        rest: Rest | None = None,
    ) -> Linearized:
        """The first `own` coordinates are a sequence's own unknowns, which never move. With fewer
        outputs than other coordinates, the first of those are positions, moved by the last."""
        size, h = path.shape[1], timeline.steps[:, None, None]
        identity = np.broadcast_to(np.eye(size), (len(path), size, size))
        # Each of these holds a value in its first column, and then its slopes in the path.
        start = np.concatenate([path[..., None], identity], 2)
        moves: list[Array] = []
        stages, points, jacobians, of_terms = [], [], [], []
        for row in TABLEAU:
            stage = start + sum(share * move for share, move in zip(row, moves, strict=True))
            x = np.hstack([stage[:, own:, 0], timeline.inputs])
            rate, jacobian = np.zeros_like(path), np.zeros_like(identity)
            if own + outputs < size:
                rate[:, own:-outputs] = stage[:, -outputs:, 0]
                jacobian[:, own:-outputs] = identity[:, -outputs:]
            of_terms.append(terms := Stage.at(x, size - own, timeline.series.knowledge))
            learned = terms.rates(prior, weights, outputs)
            if rest is None or rest.program.adds_terms:  # otherwise the rest is the whole field
                learned = learned.plus(terms.given)
            rate[:, -outputs:] += learned.values
            jacobian[:, -outputs:, own:] += learned.slopes
            if rest is not None:
                added, slopes = rest.at(x)
                rate[:, -outputs:] += added
                jacobian[:, -outputs:] += slopes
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
            of_terms,
            rest,
            size - own,
        )

    @property
    def arguments(self) -> Array:
        """`(node, argument)`: what the field sees along the path."""
        return self.points[0]

    @property
    def noise_gains(self) -> Array | None:
        """`(node or 1, coordinate, coordinate)`: what stated knowledge multiplies noise by."""
        if (matrix := self.stages[0].gain.matrix) is None:
            return None
        own = self.path.shape[1] - matrix.shape[1]
        return np.pad(matrix, [(0, 0), (own, 0), (own, 0)])

    def along(self, basis: Basis) -> list[Local]:
        """Any basis along the path, and then wherever else the rates there need it."""
        return self.stages[0].locals(basis)

    def sources(self, basis: Basis) -> tuple[Array, Array]:
        """The gains and the features by which `sweeps.columns` takes a basis, as yet unmixed."""
        if isinstance(basis, Coupled):
            outputs = self.gains.shape[-1]
            return self.pushes(np.array([one.functions(basis, outputs) for one in self.stages]))
        pairs = zip(self.stages, self.gains, strict=True)
        gains = [gain for stage, of_rates in pairs for gain in stage.gains(basis, of_rates)]
        values = [local.values for stage in self.stages for local in stage.locals(basis)]
        return np.array(gains), np.array(values)

    @property
    def damping_columns(self) -> Array:
        return np.array([stage.damping_columns() for stage in self.stages])

    def pushes(self, columns: Array) -> tuple[Array, Array]:
        """As `sources`, of any changes of the rates: `(stage, node, output, column)`."""
        return (self.gains @ columns).sum(0)[None], np.ones((1, len(self.path), 1))

    def response(self, prior: Prior, weights: Array) -> Array:
        """What these weights add to the `ends`, to first order."""
        rates = np.zeros((*self.points.shape[:2], self.gains.shape[-1]))
        for basis, part in zip(prior.bases, prior.shaped(weights), strict=True):
            rates += [stage.change(basis, part) for stage in self.stages]
        if prior.dampings:
            rates += self.damping_columns @ prior.damping_in(weights)
        if self.rest is not None:
            rates += self.rest.columns(self.points) @ prior.others_in(weights)
        return np.einsum("skio,sko->ki", self.gains, rates)

    def pull_back(self, prior: Prior, by_ends: Array, by_slopes: Array) -> Array:
        """The gradient by the weights. It leaves out that the stages' points move with them."""
        by_rates = np.einsum("skio,ki->sko", self.gains, by_ends)
        by_jacobians = self.gains.mT @ by_slopes @ self.point_slopes.mT
        by_stage = map(Rates, by_rates, by_jacobians[..., -self.states :])
        pairs, gradients = list(zip(self.stages, by_stage, strict=True)), []
        for term in prior.terms:
            parts = [stage.pull_back(term.basis, by) for stage, by in pairs]
            gradients.append(np.sum(parts, 0)[term.free])
        if prior.dampings:
            gradients.append(np.sum([stage.pull_back_damping(by) for stage, by in pairs], 0))
        if self.rest is None:
            return np.concatenate([*gradients, np.zeros(prior.others)])
        return np.concatenate(
            [*gradients, self.rest.pull_back(self.points, by_rates, by_jacobians)]
        )

    def amplification(self, timeline: Timeline) -> float:
        """The most by which a change of a sequence's first state grows along it."""
        largest, moving = 1.0, slice(-self.states, None)
        carried = identity = np.eye(self.states)
        for slopes, is_first in zip(self.slopes[:, moving, moving], timeline.is_first, strict=True):
            carried = slopes @ (identity if is_first else carried)
            largest = max(largest, abs(carried).max())
        return float(largest)
