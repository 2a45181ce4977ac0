"""Watching and steering plants, with default settings. The peers need the `peers` extra."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import optimize, signal

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.fields.drawn import Affine, Cubic, DrawnField, Radial
from pyro_gpode.kernels.linear import polynomial_factors

GAP, LEVEL_NOISE, PUMPS = 10.0, 0.05, (1.0, 5.0)
HORIZON, STEPS, LIMIT = 20, 120, 14.5


def lag(u: np.ndarray, gain: float, constant: float) -> np.ndarray:
    share = np.exp(-1 / constant)
    return signal.lfilter([0, gain * (1 - share)], [1, -share], u)


def first_order(trial: Trial) -> Row:
    """Whether 90% intervals hold the truth, and their widths over those of least squares."""
    rng = np.random.default_rng(trial.seed)
    truth, u = rng.uniform([0.5, 4], [3, 20]), rng.normal(size=15).repeat(20)
    y = lag(u, *truth) + 0.1 * rng.normal(size=len(u))
    linear = trial.fit(pg.Sequences(y[None, :, None], u=u[None, :, None])).linearize({"u0": 0})
    _, covariance = optimize.curve_fit(lag, u, y, truth)
    draws = linear.gain[:, 0, 0], -1 / linear.poles[:, 0].real
    row = {}
    for k, name in enumerate(["gain", "constant"]):
        low, high = np.quantile(draws[k], [0.05, 0.95])
        row[f"{name}_held"] = low <= truth[k] <= high
        row[f"{name}_width"] = (high - low) / (3.29 * covariance[k, k] ** 0.5)
    return row


def heaters(trial: Trial) -> Row:
    """TCLab's second experiment, clean and with faults from its middle on, and a row's cost."""
    result = trial.fit(pg.read(trial.data / "tclab/tclab_a.csv", inputs="Q1,Q2"))
    table = pd.read_csv(trial.data / "tclab/tclab_b.csv")
    half, biased, stuck = len(table) // 2, table.copy(), table.copy()
    biased.loc[half:, "T1"] += 2
    stuck.loc[half:, "T1"] = table.T1[half]
    clean, biased, stuck = (result.residuals(one).T1_z for one in (table, biased, stuck))
    print(
        result.linearize({"Q1": 40, "Q2": 40}), result.equilibria({"Q1": 40, "Q2": 40}).T, sep="\n"
    )
    return {
        "spread": clean[10:].std(),
        "training_spread": result.residuals().T1_z[10:].std(),
        "z_at_bias": biased[half],
        "largest_clean_mean": clean.rolling(60).mean().abs().max(),
        "largest_stuck_mean": stuck.rolling(60).mean().abs().max(),
    } | row_cost(result, table)


def in_numpy(field: DrawnField) -> Callable[[np.ndarray], np.ndarray]:
    """The first draw of a field, as a user of filterpy would write it."""
    parts = {
        type(part): [x[0].numpy() for x in vars(part).values() if torch.is_tensor(x)]
        for part in field.parts
    }
    factors = np.array(polynomial_factors(len(parts[Affine][0]) - 1))

    def rate(x: np.ndarray) -> np.ndarray:
        total = np.append(x, 1) @ parts[Affine][0]
        if Cubic in parts:
            total = total + np.append(1, x)[factors].prod(1) @ parts[Cubic][0]
        if Radial in parts:
            inverse, centres, weights = parts[Radial][:3]
            total = total + np.exp(-np.square(x * inverse - centres).sum(1) / 2) @ weights
        return total

    return rate


def row_cost(result: pg.Result, table: pd.DataFrame) -> Row:
    """The peer has one draw of the same field, where ours has 32, and RK4 at the same steps."""
    from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

    with torch.no_grad():
        rate = in_numpy(result.model.field(result.model.sample_field()))
    live, scaling, size = result.filter(), result.model.scaling, result.plan.latent_dim
    steps = int(np.ceil(1 / result.plan.max_step - 0.01))

    def flow(x: np.ndarray, gap: float, u: np.ndarray) -> np.ndarray:
        h = gap / steps
        for _ in range(steps):
            slopes = [rate(np.append(x, u))]
            for share in (0.5, 0.5, 1):
                slopes.append(rate(np.append(x + share * h * slopes[-1], u)))
            x = x + h * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6
        return x

    points = MerweScaledSigmaPoints(size, 1, 2, 0)
    peer = UnscentedKalmanFilter(size, 2, 1 / scaling.unit, lambda x: x[:2], flow, points)
    peer.Q, peer.R = 1e-4 * peer.Q, 1e-4 * peer.R
    ours, theirs = [], []
    for k, row in enumerate(table[["T1", "T2", "Q1", "Q2"]].to_dict("records") * 4):
        values, inputs = ({name: row[name] for name in row if name[0] == kind} for kind in "TQ")
        started = time.perf_counter()
        live.update(k, values, inputs)
        ours.append((middle := time.perf_counter()) - started)
        peer.predict(u=([*inputs.values()] - scaling.input_offset) / scaling.input_scale)
        peer.update(([*values.values()] - scaling.offset) / scaling.scale)
        theirs.append(time.perf_counter() - middle)
    return {
        "row_ms": 1e3 * np.median(ours),
        "over_filterpy": np.median(ours) / np.median(theirs),
        "late_over_early": np.median(ours[-200:]) / np.median(ours[10:210]),
    }


def tank_step(levels: np.ndarray, pumps: np.ndarray, leak: float = 0.0) -> np.ndarray:
    """Johansson's (2000) quadruple tank at its minimum-phase setting, in cm, volts and seconds."""
    areas, holes = np.array([28, 32, 28, 32]), np.array([0.071, 0.057, 0.071, 0.057])
    first, second = np.moveaxis(pumps * [3.33, 3.35], -1, 0)
    inflow = np.stack([0.7 * first - leak, 0.6 * second, 0.4 * second, 0.3 * first], -1)
    for _ in range(5):
        outflow = holes * np.sqrt(2 * 981 * levels.clip(0))
        rate = inflow - outflow
        rate[..., :2] += outflow[..., 2:]
        levels = levels + GAP / 5 * rate / areas
    return levels


def tank_record(rng: np.random.Generator, rows: int = 600) -> pd.DataFrame:
    """Only the two lower tanks are measured."""
    pumps, levels, measured = rng.uniform(2, 4, (rows // 12, 2)).repeat(12, 0), REST, []
    for row in pumps:
        measured.append(levels[:2] + LEVEL_NOISE * rng.normal(size=2))
        levels = tank_step(levels, row)
    columns = np.column_stack([GAP * np.arange(rows), measured, pumps])
    return pd.DataFrame(columns, columns=["time", "h1", "h2", "v1", "v2"])


REST = np.array([12.26, 12.78, 1.63, 1.41])
TARGETS = np.array([[14, 12], [11, 14], [13, 15.5], [12, 11], [12, 11]]).repeat(30, 0)


def true_plan(levels: np.ndarray, target: np.ndarray, last: np.ndarray, limit: float) -> np.ndarray:
    """The peer knows the equations and all four levels."""

    def misses(flat: np.ndarray) -> np.ndarray:
        pumps, state, path = flat.reshape(len(flat), -1, 2), np.tile(levels, (len(flat), 1)), []
        for k in range(HORIZON):
            state = tank_step(state, pumps[:, k])
            path.append(state[:, :2])
        path, moves = np.stack(path, 1), np.diff(pumps, axis=1)
        parts = path - target, 100 * (path[..., 1] - limit).clip(0), 0.02 * moves
        return np.hstack([part.reshape(len(flat), -1) for part in parts])

    def slopes(x: np.ndarray) -> np.ndarray:
        found = misses(x + 1e-6 * np.eye(len(x) + 1, len(x)))
        return (found[:-1] - found[-1]).T / 1e-6

    return optimize.least_squares(lambda x: misses(x[None])[0], last, slopes, PUMPS, ftol=1e-4).x


def tanks(trial: Trial, limit: float = 1e3, leak: float = 0.0) -> Row:
    """The cost is the squared miss of both levels. With a `leak`, the target stays the same."""
    rng = np.random.default_rng(trial.seed)
    result = trial.fit(pg.read(tank_record(rng), inputs="v1,v2"))
    targets = np.tile([13.0, 12.0], (len(TARGETS) + 100, 1)) if leak else TARGETS
    steps = len(targets) - 30
    live, levels, path, seconds = result.filter(), REST, [], []
    for k in range(-10, steps):
        measured = levels[:2] + LEVEL_NOISE * rng.normal(size=2)
        live.update(
            GAP * k, {"h1": measured[0], "h2": measured[1]}, None if k >= 0 else {"v1": 3, "v2": 3}
        )
        if k < 0:
            continue
        started, ahead = time.perf_counter(), targets[k : k + HORIZON + 1]
        best = live.optimize_inputs(
            GAP * (k + np.arange(HORIZON + 1)),
            {"h1": ahead[:, 0], "h2": ahead[:, 1]},
            {"v1": PUMPS, "v2": PUMPS},
            {"h2": (None, limit)},
            weights={"h1": 1, "h2": 1},
        )
        seconds.append(time.perf_counter() - started)
        live.update(GAP * k, inputs=best.inputs.iloc[0])
        levels = tank_step(levels, best.inputs.iloc[0].to_numpy(), leak)
        path.append(levels[:2])
    misses = np.array(path) - targets[1 : steps + 1]
    row = {"plan_seconds": np.median(seconds), "longest_plan": max(seconds)}
    if leak:
        return row | {"offset": abs(misses[-40:].mean(0)).max()}
    levels, plan, cost = REST, np.full(2 * HORIZON, 3.0), 0.0
    for k in range(steps):
        plan = true_plan(levels, targets[k + 1 : k + HORIZON + 1], plan, limit)
        levels = tank_step(levels, plan[:2])
        cost += np.square(levels[:2] - targets[k + 1]).sum()
    broken = np.mean(np.array(path)[:, 1] > limit)
    return row | {"over_true_cost": np.square(misses).sum() / cost, "limit_broken": broken}


def battery(trial: Trial) -> Row:
    """When B0005 falls below 1.4 Ah, which is at cycle 125, after training on three other cells."""
    table = pd.read_csv(trial.data / "battery/battery_nasa.csv")
    own, read = table[table.cell == "B0005"], partial(pg.read, time="cycle", sequence="cell")
    result, row = trial.fit(read(table[table.cell != "B0005"])), {}
    for origin in (40, 70, 100):
        found = result.predict(read(own[:origin]), until=600, num_samples=1000)
        low, high = found.first_crossing("capacity", below=1.4).quantile([0.05, 0.95])[:, 0]
        row |= {f"low_{origin}": low, f"high_{origin}": high}
    return row


CASES: dict[str, Case] = {
    "first-order": first_order,
    "heaters": heaters,
    "tanks": tanks,
    "tanks-limit": partial(tanks, limit=LIMIT),
    "tanks-leak": partial(tanks, leak=1.5),
    "battery": battery,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    run(__doc__, CASES, dict.fromkeys(CASES, 1) | {"first-order": 20})
