"""One guess of all unknowns, with the likelihood and its derivatives there."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pyro_gpode.fitting.laplace.bases import Coupled
from pyro_gpode.fitting.laplace.emitted import Emitted, First, looked_at
from pyro_gpode.fitting.laplace.linearized import Linearized
from pyro_gpode.fitting.laplace.noise import FoundJumps, Measured, Noise
from pyro_gpode.fitting.laplace.prior import Prior
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.rest import Rest
from pyro_gpode.fitting.laplace.stage import Stage
from pyro_gpode.fitting.laplace.timeline import Timeline

Array = np.ndarray

PATH_STEPS = 3
"""Gauss-Newton steps of the path alone, when a field is put on other rows."""


class Filtered(NamedTuple):
    """As `sweeps.filtered` gives them."""

    innovations: Array
    variances: Array
    gains: Array
    means: Array
    covariances: Array


class Smoothed(NamedTuple):
    """As `sweeps.smoothed` gives them."""

    path: Array
    by_ends: Array
    by_slopes: Array
    by_process: Array
    by_first: Array
    smoothing_errors: Array
    precisions: Array
    end_information: Array
    node_information: Array
    first_information: Array


@dataclass(frozen=True, eq=False)
class Point:
    """A guess of all unknowns, and the Gaussian model that holds around it."""

    timeline: Timeline
    prior: Prior
    weights: Array
    """The unknown ones, flat."""
    noise: Noise
    steps: Linearized
    seen: tuple[Array, Array]
    """The mean and variance of what each measurement sees, which its noise may depend on."""
    counts_volume: bool = False
    """Whether the weights also answer for the volume of the paths that fit. Otherwise they seek the
    joint mode with the path, which is biased under process noise. But while that noise is still
    too large, the volume would pull them far along directions that have little curvature."""
    program: Program | None = None
    """If the model does more than sum its terms and measure its first coordinates."""
    emitted: Emitted | None = None
    first: First | None = None
    """How the program measures the state, and how it begins, where it has its own ways."""
    jumps: FoundJumps | None = None

    @classmethod
    def around_path(
        cls,
        timeline: Timeline,
        prior: Prior,
        weights: Array,
        noise: Noise,
        path: Array,
        program: Program | None = None,
    ) -> Point:
        steps = _linearized(timeline, prior, weights, noise, path, program)
        point = cls(timeline, prior, weights, noise, steps, (np.zeros(0),) * 2, False, program)
        if program is not None:
            emitted, first = looked_at(program, timeline, path, point.others, noise, None)
            point = replace(point, emitted=emitted, first=first)
        return point if point.emitted else point.seeing(path)

    @property
    def states(self) -> Array:
        """`(node, state)`: the path without the sequences' own unknowns."""
        return self.steps.path[:, -self.steps.states :]

    @property
    def others(self) -> Array:
        """The free values of the program's global unknowns."""
        return self.prior.others_in(self.weights)

    @cached_property
    def measured(self) -> Measured:
        if self.emitted is not None:
            return self.emitted.at(self.others, self.noise)
        picks = np.eye(self.steps.path.shape[1])[-self.steps.states :]
        return self.noise.measured(self.timeline, picks, *self.seen)

    @cached_property
    def filtered(self) -> Filtered:
        size, count = self.steps.path.shape[1], len(self.timeline.row_nodes)
        root, y, noise = self.noise.process(size)[0], self.measured.values, self.measured.variances
        if self.first is None:
            first = np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1))
        else:
            first = self.first.at(self.others, self.noise)
        has_jump, jump = np.zeros(len(self.timeline.steps), bool), np.zeros((size, size))
        if self.jumps is not None:
            has_jump[self.jumps.nodes], jump = True, self.jumps.covariance
        root = root[None] if (gains := self.steps.noise_gains) is None else gains @ root
        process_noise = root @ root.mT, has_jump, jump
        found = _sweeps().filtered(self._layout, self._maps, first, process_noise, y, noise)
        return Filtered(*found)

    @cached_property
    def smoothed(self) -> Smoothed:
        given = self._layout, self._maps, self.filtered, self._processes
        gradients, informations = _sweeps().smoothed(*given)
        found = Smoothed(*gradients, *informations)
        return found._replace(by_process=self._by_unmapped(found.by_process))

    @property
    def path_covariances(self) -> Array:
        """`(node, state, state)`, given all rows and the weights."""
        covariances = self.filtered.covariances[:-1]
        return covariances - covariances @ self.smoothed.node_information @ covariances

    @cached_property
    def residuals(self) -> Array:
        """The filter's innovations, over their spreads."""
        return self.filtered.innovations / np.sqrt(self.filtered.variances)

    @cached_property
    def log_likelihood(self) -> float:
        total = -(np.log(2 * math.pi * self.filtered.variances) + self.residuals**2).sum() / 2
        total += self.jumps.log_prior if self.jumps else 0
        return float(total + self.measured.correction) if np.isfinite(total) else -math.inf

    @property
    def fit(self) -> float:
        """The part of the log-likelihood that the weights are to raise."""
        if self.counts_volume or not math.isfinite(self.log_likelihood):
            return self.log_likelihood
        return -float(self.residuals @ self.residuals) / 2

    @cached_property
    def design(self) -> Array:
        """`(measurement, weight)`: the slopes of the filter's predictions, over their spreads."""
        return self.design_of(self.prior)

    @cached_property
    def information(self) -> Array:
        information = self.design.T @ self.design
        return information + self._volume_curvature() if self.counts_volume else information

    @cached_property
    def gradient(self) -> Array:
        """Of `fit`, by the flat weights."""
        if not self.counts_volume:
            return self.residuals @ self.design
        smoothed = self.smoothed
        gradient = self.steps.pull_back(self.prior, smoothed.by_ends, smoothed.by_slopes)
        of_others = self.prior.others_in(gradient)
        if self.emitted is not None:
            of_others += smoothed.smoothing_errors @ self.emitted.by_others
        if self.first is not None:
            of_others += np.tensordot(smoothed.by_first, self.first.by_others)
        return gradient

    @property
    def information_vector(self) -> Array:
        """The gradient that its quadratic form has at weights of 0."""
        return self.gradient + self.information @ self.weights

    def design_of(self, prior: Prior) -> Array:
        """As `design`, of any terms."""
        by_term = []
        for term in prior.terms:
            columns = self.columns(*self.steps.sources(term.basis))
            if not isinstance(term.basis, Coupled):
                columns = term.basis.mixed(columns)
            by_term.append(columns.compress(term.free.ravel(), 1))
        if prior.dampings:
            by_term.append(self.columns(*self.steps.pushes(self.steps.damping_columns)))
        return np.hstack([*by_term, self._design_of_others])

    def columns(
        self,
        gains: Array,
        features: Array,
        offsets: Array | None = None,
        firsts: Array | None = None,
    ) -> Array:
        """As `sweeps.columns`."""
        offsets = np.zeros((0, 0)) if offsets is None else offsets
        firsts = np.zeros((0, 0, 0)) if firsts is None else firsts
        arrays = map(np.ascontiguousarray, (gains, features, offsets, firsts))
        return _sweeps().columns(self._layout, self.steps.slopes, self.filtered, *arrays)

    def trace_gradients(self, columns: Array) -> tuple[Array, Array, Array]:
        """As `sweeps.trace_gradients`."""
        given = self._layout, self.steps.slopes, self.filtered, columns, self._processes
        by_processes, by_noise, by_first = _sweeps().trace_gradients(*given)
        return self._by_unmapped(by_processes), by_noise, by_first

    def solver_error(self) -> float:
        """How far steps of half the length would move the predictions, as a chi-squared."""
        half, ends = replace(self.timeline, steps=self.timeline.steps / 2), self.steps.path
        for _ in range(2):
            ends = _linearized(half, self.prior, self.weights, self.noise, ends, self.program).ends
        errors = (ends - self.steps.ends)[None, :, :, None]
        return float(np.square(self.columns(errors, np.ones((1, len(ends), 1)))).sum())

    def on(self, timeline: Timeline, path: Array) -> Point:
        """The same unknowns for other rows or steps, from a guess of their path."""
        point = Point.around_path(
            timeline, self.prior, self.weights, self.noise, path, self.program
        )
        for _ in range(PATH_STEPS):
            point = point.stepped(np.zeros_like(self.weights))
        return replace(point.looked_at_again(), counts_volume=self.counts_volume)

    def left_out(self) -> tuple[Array, Array]:
        """The error of each value's prediction from all others, and that prediction's variance."""
        smoothing_errors, precisions = self.smoothed.smoothing_errors, self.smoothed.precisions
        return smoothing_errors / precisions, (1 / precisions - self.measured.variances).clip(0)

    def seeing(self, path: Array) -> Point:
        """With each measurement taken to see its coordinate of this path."""
        locations = path[:, -self.steps.states :][self.timeline.nodes, self.timeline.channels]
        return replace(self, seen=(locations, np.zeros(len(locations))))

    def looked_at_again(self) -> Point:
        """With the measurements and the beginnings linearized where the path now lies."""
        point = self if self.emitted else self._seen_again()
        is_settled = self.emitted is None or self.emitted.is_constant
        if self.program is None or (self.first is None and is_settled):
            return point
        path, own = self.smoothed.path, None
        if self.first is not None:
            own = self.first.likeliest(self.others, self.noise, self.smoothed.by_first)
        emitted, first = looked_at(self.program, self.timeline, path, self.others, self.noise, own)
        return replace(point, emitted=emitted and emitted.after(self.emitted), first=first)

    def _seen_again(self) -> Point:
        grows = self.noise.free[self.noise.places[1]].any()
        is_zero = self.timeline.margins > 0
        if self.noise.sensors.family == "gaussian" and not (grows or is_zero.any()):
            return self
        values, variances = self.measured.values, self.measured.variances
        location_variances = (variances - variances**2 * self.smoothed.precisions).clip(0)
        locations = values - variances * self.smoothed.smoothing_errors
        if is_zero.any():
            residuals, others = self.left_out()
            locations[is_zero], location_variances[is_zero] = (
                (values - residuals)[is_zero],
                others[is_zero],
            )
        return replace(self, seen=(locations, location_variances))

    def stepped(self, step: Array) -> Point:
        """With this added to the weights."""
        return self.moved(self.prior, self.weights + step, self.steps.response(self.prior, step))

    def moved(self, prior: Prior, weights: Array, change: Array) -> Point:
        """At other unknowns, along the path that they are expected to have.

        `change` is that of the steps' ends from the present path.
        """
        path = self.expected_path(prior, weights, change)
        steps = _linearized(self.timeline, prior, weights, self.noise, path, self.program)
        return replace(self, prior=prior, weights=weights, steps=steps)

    def expected_path(self, prior: Prior, weights: Array, change: Array) -> Array:
        expected = replace(self.steps, ends=self.steps.ends + change)
        return replace(self, prior=prior, weights=weights, steps=expected).smoothed.path

    @cached_property
    def _design_of_others(self) -> Array:
        steps, count = self.steps, self.prior.others
        if not count:
            return np.zeros((len(self.measured.values), 0))
        rates = np.zeros((*steps.points.shape[:2], self.noise.outputs, count))
        pushes = steps.pushes(rates if steps.rest is None else steps.rest.columns(steps.points))
        offsets = None if self.emitted is None else self.emitted.by_others
        return self.columns(*pushes, offsets, None if self.first is None else self.first.by_others)

    def _volume_curvature(self) -> Array:
        """Weights that leave the rates along the path alone still change how the state's covariance
        spreads. This is about how much they are known by that, from one draw of each state."""
        before, size = self.steps.arguments, self.steps.states
        x = before.copy()
        variances, axes = np.linalg.eigh(self.filtered.covariances[:-1, -size:, -size:])
        signs = np.random.default_rng(0).choice([-1, 1], variances.shape)
        x[:, :size] += np.einsum("kij,kj->ki", axes, signs * np.sqrt(variances.clip(0)))
        # A change lasts for as many steps as the filter takes to forget it.
        gain = np.mean(1 - self.measured.variances / self.filtered.variances)
        memory = len(x) / self.timeline.row_nodes.size / max(gain, 1 / len(x))
        outputs, owners = self.noise.outputs, self.prior.owners
        about_ends = self.smoothed.end_information[:, -outputs:, -outputs:]
        ends = memory * np.tensordot(self.timeline.steps**2, about_ends, 1) / len(x)
        curvature, separable = np.zeros((len(owners), len(owners))), []
        knowledge = self.timeline.series.knowledge
        stages = Stage.at(x, size, knowledge), self.steps.stages[0]
        stages[0].damping, whole = stages[1].damping, []
        for place, term in enumerate(self.prior.terms):
            if knowledge is not None or isinstance(term.basis, Coupled):
                moved, still = (stage.functions(term.basis, outputs) for stage in stages)
                whole.append((owners == place, (moved - still)[..., term.free.ravel()]))
            else:
                changes = term.basis.at(x).values - self.steps.along(term.basis)[0].values
                separable.append((owners == place, term.free.ravel(), term.basis.mixed(changes)))
        for (rows, changes), (columns, others) in product(whole, repeat=2):
            block = np.tensordot(changes, ends @ others, ((0, 1), (0, 1)))
            curvature[np.ix_(rows, columns)] = block
        for (rows, free, changes), (columns, other_free, others) in product(separable, repeat=2):
            block = np.kron(ends, changes.T @ others)
            curvature[np.ix_(rows, columns)] = block[free][:, other_free]
        return curvature

    @property
    def _processes(self) -> int:
        return 1 if (gains := self.steps.noise_gains) is None else len(gains)

    def _by_unmapped(self, by_processes: Array) -> Array:
        """The gradient by the process covariance, as it is before stated knowledge shapes it."""
        gains = self.steps.noise_gains
        return (by_processes if gains is None else gains.mT @ by_processes @ gains).sum(0)

    @property
    def _layout(self) -> tuple[Array, ...]:
        timeline, measured = self.timeline, self.measured
        return (
            timeline.steps,
            timeline.early_shares,
            timeline.is_first,
            measured.nodes,
            measured.rows,
        )

    @property
    def _maps(self) -> tuple[Array, ...]:
        return self.steps.path, self.steps.ends, self.steps.slopes


def _linearized(
    timeline: Timeline,
    prior: Prior,
    weights: Array,
    noise: Noise,
    path: Array,
    program: Program | None,
) -> Linearized:
    own, rest = 0 if program is None else program.own_size, None
    if program is not None and program.has_rest:
        rest = Rest(program, timeline, prior.others_in(weights), noise, path[:, :own])
    return Linearized.around_path(timeline, prior, weights, path, noise.outputs, own, rest)


def _sweeps() -> Any:
    from pyro_gpode.fitting.laplace import sweeps  # Numba is slow to import

    return sweeps
