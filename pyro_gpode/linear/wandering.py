"""A linear system with few numbers: each channel is a level that wanders, plus a passing swerve.

    level' = trend + shocks
    trend' = -damping trend + shocks
    swerve' = -decay swerve + shocks

It can neither grow without bound nor return to an old level, which a short record cannot rule out
for a free linear system.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import optimize

from pyro_gpode.linear.likelihood import LEAST_NOISE, Refined, log_likelihood_of, refine
from pyro_gpode.linear.series import Series
from pyro_gpode.linear.system import LinearSystem, lower_root

STATES = 3
"""For each channel: itself, and its trend and its swerve in units of their own spreads."""

DAMPINGS, DECAYS = (0.02, 0.2), (0.1, 0.8)
"""The least and the most, per row. The first are those that are usual in exponential smoothing."""

ROWS, ITERATIONS = 1000, 40


def wandering(series: Series) -> Refined:
    """Each channel is fitted alone."""
    count, some = series.channels, series.shortened(ROWS)
    drift, root, noise = np.zeros((STATES * count,) * 2), np.zeros((STATES * count,) * 2), []
    for channel in range(count):
        system = _of_channel(replace(some, y=some.y[..., [channel]]))
        own = np.ix_(*[channel + count * np.arange(STATES)] * 2)
        drift[own], root[own] = system.drift, system.root
        noise.append(system.noise[0])
    forcing = np.zeros((len(drift), series.steps.inputs.shape[2]))
    system = LinearSystem(drift, forcing, root, np.array(noise))
    return replace(refine(series, system, 0), system=system)


def _of_channel(series: Series) -> LinearSystem:
    inputs = series.steps.inputs.shape[2]

    def system(logs: np.ndarray) -> LinearSystem:
        damping, decay, level, trend, swerve, noise = np.exp(logs)
        drift = np.array([[0, trend, -decay * swerve], [0, -damping, 0], [0, 0, -decay]])
        shocks = np.diag([level, np.sqrt(2 * damping), np.sqrt(2 * decay)])
        shocks[0, 2] = swerve * shocks[2, 2]
        return LinearSystem(drift, np.zeros((STATES, inputs)), lower_root(shocks), noise[None])

    def cost(logs: np.ndarray) -> float:
        return min(-log_likelihood_of(series, system(logs)), 1e12)

    change = max(float(np.nanstd(np.diff(np.nan_to_num(series.y), axis=1))), 10 * LEAST_NOISE)
    bounds = np.log([DAMPINGS, DECAYS, *[(LEAST_NOISE, 3.0)] * 4])
    starts = (
        [0.02, 0.3, *(change * np.array(sizes))]
        for sizes in ([0.5, 0.1, 0.5, 0.3], [0.05, 0.3, 0.3, 0.6])
    )
    options = {"maxiter": ITERATIONS, "eps": 1e-5, "ftol": 1e-6}
    found = [optimize.minimize(cost, np.log(x), bounds=bounds, options=options) for x in starts]
    return system(min(found, key=lambda result: result.fun).x)
