"""Limit cycles: oscillations that a drawn field settles into from different starts."""

from __future__ import annotations

import warnings

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_gpode.analysis.equilibria import LEAST_SHARE
from pyro_gpode.analysis.space import Space
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import solve
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.steppers import RK4

RADIANS, TIMES, MOST_STEPS = 150, 1200, 4000
"""How long each field runs, in the times that the data takes to move by its own spread."""

STEADY, LEAST_AMPLITUDE, INNER_START = 0.03, 0.1, 0.7
"""Amplitudes agree within the first, and exceed the second in standard deviations of the data."""


@torch.inference_mode(False)
@torch.no_grad()
def cycles(space: Space, inputs: Tensor, count: int, seed: int) -> pd.DataFrame:
    """A row for the limit cycle that the data's states lead to, if there is one."""
    model, states = space.posterior.model, space.states
    amplitudes = [f"{name}_amplitude" for name in space.names]
    columns = ["found", "period", "period_q05", "period_q95", *amplitudes, "supported"]
    if not space.shows_dynamics or len(space.names) < 2:
        return pd.DataFrame(columns=columns)
    rates = (
        space.rates(states, space.inputs, 4, seed)
        / np.exp(space.units.log_slope(states))
        / space.spread
    )
    radian = 1 / max(float(np.sqrt(np.square(rates).mean())), 1e-300) / model.process.units.time
    t = torch.linspace(0, RADIANS * radian, TIMES, dtype=torch.float64).to(inputs.device)
    step = max(model.stepper.max_step, RADIANS * radian / MOST_STEPS)
    distances = np.linalg.norm((states - states.mean(0)) / space.spread, axis=1)
    usual = states[np.argsort(distances)[len(states) * 3 // 4]]
    starts = torch.tensor(
        np.stack([usual, states.mean(0) + INNER_START * (usual - states.mean(0))])
    )
    stepper = RK4(step, checks=False)  # fixed steps let a draw blow up without ending the others
    start, steady_run = (
        Belief(starts.to(inputs)[None]),
        Schedule(t.expand(2, -1), inputs.expand(2, TIMES, -1)),
    )
    paths = [
        solve(system, start, steady_run, stepper).states for system in space.systems(count, seed)
    ]
    late = torch.cat(paths)[:, :, TIMES // 2 :].double().cpu().numpy()
    periods = np.array([_period(*(pair / space.spread)) for pair in late])
    steady = np.isfinite(periods)
    if steady.mean() < LEAST_SHARE:
        return pd.DataFrame(columns=columns)
    periods, orbits = periods[steady] * float(t[1]) * model.process.units.time, late[steady, 0]
    sizes = np.median(np.ptp(space.units.to_user(orbits), axis=1), 0) / 2
    supported = space.is_near(orbits[:, ::10]).mean() > 0.5
    row = [steady.mean(), *np.percentile(periods, [50, 5, 95]), *sizes, supported]
    return pd.DataFrame([row], columns=columns)


def with_cycle(space: Space, equilibria: pd.DataFrame, cycle: pd.DataFrame) -> pd.DataFrame:
    """The table of equilibria, with the cycle's columns filled for the most central one."""
    table, columns = equilibria.copy(), cycle.columns.drop("supported")
    table[[f"cycle_{name}" for name in columns]] = np.nan
    if len(cycle) and len(table):
        places = space.units.to_model(table[[f"{name}_mean" for name in space.names]].to_numpy())
        central = np.linalg.norm((places - space.states.mean(0)) / space.spread, axis=1).argmin()
        table.iloc[central, -len(columns) :] = cycle[columns].to_numpy(float)[0]
    elif len(cycle):
        period = cycle.period[0]
        warnings.warn(
            f"There is a limit cycle with a period of {period:.3g}; see cycles().", stacklevel=1
        )
    return table


def _period(path: np.ndarray, other: np.ndarray) -> float:
    """In rows, if both paths, `(time, state)`, keep to one oscillation. Otherwise NaN."""
    if not np.isfinite([path, other]).all():
        return np.nan
    widest = path.std(0).argmax()
    halves = [*np.array_split(path[:, widest], 2), *np.array_split(other[:, widest], 2)]
    sizes = np.array([np.ptp(half) / 2 for half in halves])
    if sizes.min() < LEAST_AMPLITUDE or np.ptp(sizes) > STEADY * sizes.mean():
        return np.nan
    wave = path[:, widest] - (path[:, widest].max() + path[:, widest].min()) / 2
    before = np.flatnonzero((wave[:-1] < 0) & (wave[1:] >= 0))
    gaps = np.diff(before + wave[before] / (wave[before] - wave[before + 1]))
    return gaps.mean() if len(gaps) > 1 and np.ptp(gaps) < STEADY * gaps.mean() else np.nan
