"""A linear system with few numbers: each channel is a level that wanders, plus a passing swerve.

    level' = drift + trend + shocks
    trend' = -damping trend + shocks
    swerve' = -decay swerve + shocks

It can neither grow ever faster nor return to an old level, which a short record cannot rule out
for a free linear system. The steady drift is there only if Akaike's criterion wants it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import optimize

from pyro_gpode.fitting.laplace.course import Course
from pyro_gpode.fitting.laplace.noise import LEAST as LEAST_NOISE
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.linear.likelihood import LinearLikelihood
from pyro_gpode.fitting.linear.refining import Refined, refine
from pyro_gpode.fitting.linear.system import LinearSystem

STATES = 3
"""For each channel: itself, and its trend and its swerve in units of their own spreads."""

DAMPINGS, DECAYS = (0.02, 0.2), (0.1, 0.8)
"""The least and the most, per row. The first are those that are usual in exponential smoothing."""

ROWS, ITERATIONS, NUDGE = 1000, 40, 1e-6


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
    return replace(refine(series, system, 0), system=system)


def _of_channel(series: Series) -> LinearSystem:
    course = Course.of(series)
    changes = np.diff(np.nan_to_num(series.y), axis=1)
    change = max(float(changes.std()), 10 * LEAST_NOISE)

    def system(values: np.ndarray) -> LinearSystem:
        """Six logarithms, and then any steady drift, as a share of a row's change."""
        damping, decay, level, trend, swerve, noise = np.exp(values[:6])
        drift = np.array([[0, trend, -decay * swerve], [0, -damping, 0], [0, 0, -decay]])
        shocks = np.diag([level, np.sqrt(2 * damping), np.sqrt(2 * decay)])
        shocks[0, 2] = swerve * shocks[2, 2]
        forcing = np.zeros((STATES, series.inputs + 1))
        forcing[0, -1] = change * values[6:].sum()
        return LinearSystem(drift, forcing, np.linalg.cholesky(shocks @ shocks.T), noise[None])

    @np.errstate(all="ignore")
    def cost_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        """Akaike's criterion, halved."""
        here = system(values)
        log_likelihood, gradient, _ = LinearLikelihood.around(course, here)(here)
        if not np.isfinite(log_likelihood):
            return 1e12, 0 * values
        moved = np.array([system(values + nudge).entries for nudge in NUDGE * np.eye(len(values))])
        return len(values) - log_likelihood, (here.entries - moved) @ gradient / NUDGE

    def fitted(start: np.ndarray) -> optimize.OptimizeResult:
        return optimize.minimize(
            cost_and_gradient,
            start,
            jac=True,
            bounds=[*np.log([DAMPINGS, DECAYS, *[(LEAST_NOISE, 3.0)] * 4]), (None, None)][
                : len(start)
            ],
            options={"maxiter": ITERATIONS, "ftol": 1e-6},
        )

    starts = [
        np.log([0.02, 0.3, *(change * np.array(sizes))])
        for sizes in ([0.5, 0.1, 0.5, 0.3], [0.05, 0.3, 0.3, 0.6])
    ]
    starts.append(np.append(starts[0], changes.mean() / change))
    return system(min(map(fitted, starts), key=lambda result: result.fun).x)
