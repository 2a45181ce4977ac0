"""Put a linear guess through the Laplace fit's steps, and read the result as a linear system."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyro_gpode.fitting.laplace.first import FromLinear
from pyro_gpode.fitting.laplace.newton import Mode, searched
from pyro_gpode.fitting.laplace.noise import Noise, Sensors
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import Prior, TermPrior
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.fitting.laplace.trials import WORTHWHILE, unless_failed
from pyro_gpode.fitting.linear.system import LinearSystem


@dataclass(frozen=True)
class Refined:
    system: LinearSystem
    log_likelihood: float
    log_evidence: float
    values: int
    states: np.ndarray
    """Smoothed states followed by the inputs, `(row, state + input)`."""
    excess: float = 0.0
    """By how much its log evidence is known to be too high."""
    has_idle_states: bool = False
    """Whether it is a smaller system in disguise."""

    @property
    def excess_of_final_fit(self) -> float:
        """The Laplace fit that goes on from a system with idle states holds none of its rates."""
        return 0.0 if self.has_idle_states else self.excess

    @property
    def criterion(self) -> float:
        """Schwarz's. The evidence takes the hidden states for given, and asks less of a new one."""
        return -2 * self.log_likelihood + self.system.parameters * math.log(max(self.values, 8))

    def beside(self, smaller: Refined) -> Refined:
        """With the `excess` that a smaller system shows.

        In a chain the channels' rates stay as they were fitted, and cost no evidence. That is right
        while hidden states move, but idle ones leave those rates the whole motion. Further states
        cannot add more to the log evidence than they add to the log-likelihood. They are idle if
        the rates that they pin down gain decisively more than their fit does.
        """
        gain = self.log_likelihood - smaller.log_likelihood
        excess = self.log_evidence - (smaller.log_evidence - smaller.excess + gain)
        if not 0 < excess < math.inf:
            return self
        return replace(self, excess=excess, has_idle_states=bool(excess > gain + WORTHWHILE))

    def whitened(self) -> Refined:
        """As `LinearSystem.whitened`."""
        if not len(self.states):
            return self
        states, inputs = np.hsplit(self.states, [self.system.size])
        system, states = self.system.whitened(states)
        return replace(self, system=system, states=np.hstack([states, inputs]))


@np.errstate(all="ignore")  # a wild trial is refused by its score
def refine(series: Series, guess: LinearSystem, iterations: int) -> Refined:
    """With no `iterations`, the guess is only scored."""
    mode = unless_failed(partial(_mode_from, Timeline.from_series(series), guess, iterations))
    if mode is None:
        return Refined(guess, -math.inf, -math.inf, series.values, np.empty((0, 0)))
    point, noise = mode.point, mode.point.noise
    affine = point.prior.centre + point.prior.shaped(point.weights)[0]
    drift, forcing = np.hsplit(affine, [guess.size])
    levels = np.exp(noise.values[noise.places[0]])
    system = LinearSystem(drift, forcing, noise.process(guess.size)[0], levels)
    nodes = np.unique(point.timeline.nodes)
    states = np.hstack([point.smoothed.path[nodes], point.timeline.inputs[nodes]])
    return Refined(system, point.log_likelihood, mode.log_evidence, series.values, states)


def _mode_from(timeline: Timeline, guess: LinearSystem, iterations: int) -> Mode:
    sensors = Sensors(timeline.series.family, np.arange(len(guess.noise)))
    noise = Noise.from_guesses(sensors, guess.noise, guess.root, mixes=True)
    start = FromLinear(noise, np.hstack([guess.drift, guess.forcing]))
    path = start.path(timeline)
    term = TermPrior.along(start.basis, timeline, path, guess.size, is_chain=True)
    prior = Prior((replace(term, is_fixed=True),), start.affine)
    point = Point.around_path(timeline, prior, np.zeros(len(prior.spreads)), noise, path)
    return searched(replace(point, counts_volume=True), iterations)
