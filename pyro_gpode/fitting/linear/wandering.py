"""A linear system with few numbers: each channel is a level that wanders, plus a passing swerve.

    level' = drift + trend + shocks
    trend' = -damping trend + shocks
    swerve' = -decay swerve + shocks

It can neither grow ever faster nor return to an old level, which a short record cannot rule out
for a free linear system. The evidence picks the two rates, and whether there is a steady drift.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import numpy as np

from pyro_gpode.fitting.laplace.noise import LEAST
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.trials import SHORT_SEARCH
from pyro_gpode.fitting.linear.refining import Refined, refine
from pyro_gpode.fitting.linear.system import LinearSystem, lower_root

STATES = 3
"""For each channel: itself, and its trend and its swerve in units of their own spreads."""

DAMPINGS, DECAYS = (0.02, 0.2), (0.1, 0.3, 0.8)
"""Per row. The first are the least and the most that are usual in exponential smoothing."""

FIRST_SIZES = 0.4, 0.2, 0.4, 0.4
"""Of the level's shocks, the trend, the swerve and the noise, as shares of a row's change."""

ROWS = 1000

FIRST_STEPS, FINALISTS = 3, 3
"""Each pair of rates gets so many steps, and the best few are searched to their ends."""


def wandering(series: Series) -> Refined:
    """Each channel is fitted alone."""
    count, some = series.channels, series.shortened(ROWS)
    drift, root = np.zeros((2, STATES * count, STATES * count))
    forcing, noise = np.zeros((len(drift), series.inputs + 1)), []
    for channel in range(count):
        system = _of_channel(replace(some, y=some.y[..., [channel]]))
        own = channel + count * np.arange(STATES)
        drift[np.ix_(own, own)], root[np.ix_(own, own)] = system.drift, system.root
        forcing[own] = system.forcing
        noise.append(system.noise[0])
    system = LinearSystem(drift, forcing, root, np.array(noise))
    return replace(refine(replace(series, drifting=()), system, 0), system=system)


def _of_channel(series: Series) -> LinearSystem:
    change = max(float(np.diff(np.nan_to_num(series.y), axis=1).std()), 10 * LEAST)
    level, trend, swerve, noise = change * np.array(FIRST_SIZES)
    fits = []
    for damping, decay, drifting in product(DAMPINGS, DECAYS, [(), (0,)]):
        drift = np.array([[0, trend, -decay * swerve], [0, -damping, 0], [0, 0, -decay]])
        shocks = np.diag([level, np.sqrt(2 * damping), np.sqrt(2 * decay)])
        shocks[0, 2] = swerve * shocks[2, 2]
        forcing = np.zeros((STATES, series.inputs + 1))
        guess = LinearSystem(drift, forcing, lower_root(shocks), np.array([noise]))
        seen = replace(series, drifting=drifting)
        fits.append((refine(seen, guess, FIRST_STEPS), seen))
    fits.sort(key=lambda pair: -pair[0].log_evidence)
    finals = [refine(seen, fit.system, SHORT_SEARCH) for fit, seen in fits[:FINALISTS]]
    system = max(finals, key=lambda fit: fit.log_evidence).system
    variances = np.square(system.root[1:]).sum(1) / (-2 * system.drift.diagonal()[1:])
    return system.transformed(np.diag([1, *variances**-0.5]), np.zeros(STATES))
