"""Published mechanisms with default settings: three drugs, a pathway, and a stiff reaction."""

import time
from functools import partial

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.forecasting.metrics import covered


def around(median: float, spread: float = 1.0) -> dist.LogNormal:
    return dist.LogNormal(float(np.log(median)), spread)


def timed(
    trial: Trial, data: pg.Sequences, physics: pg.Physics, **options
) -> tuple[pg.Result, Row]:
    started = time.monotonic()
    result = trial.fit(data, physics=physics, **{"prior": "none"} | options)
    return result, {"fit_seconds": time.monotonic() - started}


def estimates(result: pg.Result, names: str, level: float = 0) -> Row:
    """Medians, with the ends of the intervals at `level`, and each channel's noise."""
    draws, row = result.parameters(4000), {}
    for name in names.split():
        low, row[name], high = np.quantile(draws[name], [0.5 - level / 2, 0.5, 0.5 + level / 2])
        row |= {f"{name}_low": low, f"{name}_high": high} if level else {}
    return row | {f"noise_{k}": noise for k, noise in enumerate(np.median(draws["noise"], 0))}


def oral(state, inputs, ka, CL, V):
    depot, central = state.unbind(-1)
    return torch.stack([-ka * depot, ka * depot - CL / V * central], -1)


def theophylline(trial: Trial, **options) -> Row:
    physics = pg.Physics(
        oral,
        {"ka": around(1), "CL": around(3), "V": around(30)},
        states={"depot": 0.0, "central": 0.0},
        observe=lambda state, inputs, V: state[..., 1] / V,
        varying=["ka", "CL", "V"],
        doses={"AMT": "depot"},
    )
    result, row = timed(trial, pg.read(trial.data / "theophylline/theo_sd.csv"), physics, **options)
    doses = pd.DataFrame({"ID": 99, "TIME": 12.0 * np.arange(11), "AMT": 320.0, "DV": np.nan})
    row["tenth_trough"] = np.median(result.predict(doses, context=0).samples[:, 0, -1])
    return (
        row | estimates(result, "CL", 0.95) | estimates(result, "ka V ka_spread CL_spread V_spread")
    )


def transit(state, inputs, ktr, ka, CL, V):
    depot, gut, central = state.unbind(-1)[:3]
    return torch.stack([-ktr * depot, ktr * depot - ka * gut, ka * gut - CL / V * central], -1)


def turnover(state, inputs, ktr, ka, CL, V, kout, E0, Emax, EC50):
    level = state[..., 2] / V
    effect = kout * (E0 * (1 - Emax * level / (EC50 + level)) - state[..., 3])
    return torch.cat([transit(state, inputs, ktr, ka, CL, V), effect[..., None]], -1)


def warfarin(trial: Trial, effect: bool = False) -> Row:
    priors = {"ktr": around(1), "ka": around(1), "CL": around(0.1), "V": around(10)}
    states = dict.fromkeys(("depot", "gut", "central"), 0.0)
    if effect:
        priors |= {"kout": around(0.05), "E0": around(100), "EC50": around(0.5)}
        priors["Emax"], states["E"] = dist.Beta(4.0, 1.0), lambda E0: E0
    physics = pg.Physics(
        turnover if effect else transit,
        priors,
        states,
        observe=lambda x, u, V: torch.stack([x[..., 2] / V, x[..., -1]], -1)[..., : 1 + effect],
        varying=list(priors),
        doses={"amt": "depot"},
    )
    data = pg.read(trial.data / "warfarin/warfarin.csv", columns="cp,pca" if effect else "cp")
    result, row = timed(trial, data, physics)
    return row | estimates(result, " ".join(priors))


def three_compartments(state, inputs, Rate, CL, V1, V2, V3, Q2, Q3):
    central, fast, slow = (state / torch.stack(torch.broadcast_tensors(V1, V2, V3), -1)).unbind(-1)
    flows = Q2 * (central - fast), Q3 * (central - slow)
    return torch.stack([Rate - CL * central - sum(flows), *flows], -1)


def remifentanil(trial: Trial) -> Row:
    medians = {"CL": 2, "V1": 5, "V2": 10, "V3": 10, "Q2": 1, "Q3": 0.1}
    physics = pg.Physics(
        three_compartments,
        {name: around(median) for name, median in medians.items()},
        dict.fromkeys(("central", "fast", "slow"), 0.0),
        observe=lambda state, inputs, V1: state[..., 0] / V1,
        varying=list(medians),
    )
    columns = {"sequence": "ID", "time": "Time", "columns": "conc", "inputs": "Rate"}
    data = pg.read(trial.data / "remifentanil/remifentanil.csv", **columns)
    result, row = timed(trial, data, physics, log=True)
    started = time.monotonic()
    str(result)
    return (
        row | {"print_seconds": time.monotonic() - started} | estimates(result, " ".join(medians))
    )


def stat5(state, inputs, t, decay, phos, out_mixed, out_pure, in_mixed, in_pure, r):
    A, B, AA, AB, BB, nAA, nAB, nBB = state.unbind(-1)
    k = 1.25e-7 * phos * torch.exp(-decay * t)
    rates = [
        -2 * k * A**2 - k * A * B + (2 * out_pure * nAA + out_mixed * nAB) / r,
        -2 * k * B**2 - k * A * B + (2 * out_pure * nBB + out_mixed * nAB) / r,
        k * A**2 - in_pure * AA,
        k * A * B - in_mixed * AB,
        k * B**2 - in_pure * BB,
        r * in_pure * AA - out_pure * nAA,
        r * in_mixed * AB - out_mixed * nAB,
        r * in_pure * BB - out_pure * nBB,
    ]
    return torch.stack(rates, -1)


def blots(state, inputs, q):
    A, B, AA, AB, BB = state.unbind(-1)[:5]
    active_a, active_b = AB + 2 * q * AA, AB + 2 * (1 - q) * BB
    all_a, all_b = active_a + q * A, active_b + (1 - q) * B
    return 100 * torch.stack([active_a / all_a, active_b / all_b, all_a / (all_a + all_b)], -1)


def boehm(trial: Trial) -> Row:
    names = "decay phos out_mixed out_pure in_mixed in_pure"
    priors = dict.fromkeys(names.split(), around(1, 6.0)) | {"r": 1.4 / 0.45, "q": 0.107}
    states = {"A": 207.6 * 0.693, "B": 207.6 * 0.307}
    states |= dict.fromkeys(("AA", "AB", "BB", "nAA", "nAB", "nBB"), 0.0)
    physics = pg.Physics(stat5, priors, states, observe=blots)
    result, row = timed(trial, pg.read(trial.data / "boehm/boehm.csv"), physics)
    return row | estimates(result, "decay", 0.95) | estimates(result, names)


def reaction(state, inputs, k1, k2, k3):
    A, B, C = state.unbind(-1)
    first, third = k3 * B * C - k1 * A, k2 * B**2
    return torch.stack([first, -first - third, third], -1)


def robertson(trial: Trial) -> Row:
    priors = {"k1": around(1, 6.0), "k2": around(1e5, 6.0), "k3": around(1e5, 6.0)}
    physics = pg.Physics(reaction, priors, {"A": 1.0, "B": 0.0, "C": 0.0}, positive=True)
    result, row = timed(trial, pg.read(trial.data / "robertson/robertson.csv"), physics, log=True)
    return row | estimates(result, "k1 k2 k3", 0.99)


def saturation(trial: Trial, saturates: bool) -> Row:
    """Twelve doses of four sizes. The physics has linear elimination; the data may not."""
    rng, t = np.random.default_rng(trial.seed), np.linspace(0, 24, 13)

    def rate(_, level):
        return -4 * level / (8 + level) if saturates else -0.15 * level

    doses = np.repeat([5.0, 15, 30, 60], 3)
    levels = solve_ivp(rate, (0, 24), doses, t_eval=t, rtol=1e-9).y
    samples = pd.DataFrame({"ID": np.arange(12).repeat(13), "TIME": np.tile(t, 12), "AMT": 0.0})
    samples["DV"] = levels.ravel() + 0.5 * rng.normal(size=levels.size)
    data = pg.read(pd.concat([pd.DataFrame({"ID": range(12), "TIME": 0, "AMT": doses}), samples]))
    physics = pg.Physics(
        lambda state, inputs, k: -k[..., None] * state,
        {"k": around(0.1)},
        {"DV": 0.0},
        doses={"AMT": "DV"},
    )
    alone, (helped, row) = timed(trial, data, physics)[0], timed(trial, data, physics, prior=None)
    points = np.linspace(1, 55, 12)[:, None]
    learned, true = helped.field(points), rate(0, points)
    return row | {
        "log_bayes_factor": helped.log_evidence() - alone.log_evidence(),
        "rate_error": np.linalg.norm(learned.mean(0) - true) / np.linalg.norm(true),
        "rate_coverage90": covered(learned, true).mean(),
    }


CASES: dict[str, Case] = {
    "theophylline": theophylline,
    "theophylline-gp": partial(theophylline, prior=None),
    "warfarin": warfarin,
    "warfarin-effect": partial(warfarin, effect=True),
    "remifentanil": remifentanil,
    "boehm": boehm,
    "robertson": robertson,
    "saturation": partial(saturation, saturates=True),
    "no-saturation": partial(saturation, saturates=False),
}

if __name__ == "__main__":
    run(__doc__, CASES, 5)
