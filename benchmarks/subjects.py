"""Mechanisms and subjects: an outbreak, a drug, growing chicks, and simulated populations."""

import time
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.forecasting.metrics import covered


def interval(name: str, draws: np.ndarray) -> Row:
    low, median, high = np.percentile(draws, [5, 50, 95])
    return {name: median, f"{name}_q05": low, f"{name}_q95": high}


def sir(state, inputs, beta, gamma):
    infections = beta * state[..., 0] * state[..., 1] / 763
    return torch.stack([-infections, infections - gamma * state[..., 1]], -1)


def influenza(trial: Trial, nuts: bool = False) -> Row:
    data = pg.read(trial.data / "influenza/bsflu.csv", time="day", columns="B")
    priors = {"beta": dist.LogNormal(0.0, 1.0), "gamma": dist.LogNormal(-1.0, 1.0)}
    physics = pg.Physics(sir, priors, {"S": 762.0, "B": dist.LogNormal(0.0, 1.0)}, positive=True)
    result = trial.fit(data, physics=physics, prior="none", likelihood="negative-binomial")
    draws = (result.nuts(progress=trial.verbose) if nuts else result).parameters(2000)
    return interval("beta", draws["beta"]) | interval("R0", draws["beta"] / draws["gamma"])


def hunting(state, inputs, a, c, d, b=0.0):
    hare, lynx = state.unbind(-1)
    return torch.stack([(a - b * lynx) * hare, (d * hare - c) * lynx], -1)


def lynx_and_hare(trial: Trial, predation: bool = True) -> Row:
    """With the priors of Stan's case study. Without `predation`, a GP has to learn that term."""
    data = pg.read(trial.data / "lynx_hare/hudson-bay-lynx-hare.csv", columns=["Hare", "Lynx"])
    priors = dict.fromkeys("ac", dist.Normal(1.0, 0.5))
    priors |= dict.fromkeys("bd" if predation else "d", dist.Normal(0.05, 0.05))
    starts = dict.fromkeys(data.labels.channels, dist.LogNormal(np.log(10).item(), 1.0))
    physics = pg.Physics(hunting, priors, starts, positive=True, learn=[] if predation else "Hare")
    result = trial.fit(data, physics=physics, log=True)
    draws = result.parameters(2000)
    draws |= dict(zip(("noise_hare", "noise_lynx"), draws["noise"].T, strict=True))
    row = {}
    for name in (*sorted(priors), "noise_hare", "noise_lynx"):
        row |= {name: draws[name].mean(), f"{name}_sd": draws[name].std()}
    if not predation:
        learned, term = (
            result.field(data.y[0], term="rbf")[..., 0].mean(0),
            -0.028 * data.y[0].prod(1),
        )
        row |= {"least_term": learned.min(), "correlation": np.corrcoef(learned, term)[0, 1]}
    return row


ONE_COMPARTMENT = pg.Physics(
    lambda state, inputs, CL, V: -(CL / V)[..., None] * state,
    {"CL": dist.LogNormal(np.log(0.005), 1.0), "V": dist.LogNormal(0.0, 1.0)},
    states={"amount": 0.0},
    observe=lambda state, inputs, V: state / (V[..., None] * inputs),
    varying=["CL", "V"],
    doses={"AMT": "amount"},
)


def later_scores(result: pg.Result, test: pg.Sequences, given: int) -> tuple[float, float]:
    forecast = result.predict(test, context=given)
    later = test.observed & ~forecast.given
    error = np.sqrt(np.square(forecast.mean - test.y)[later].mean())
    return error, covered(forecast.samples[:, later], test.y[later]).mean()


def phenobarbital(trial: Trial, **options: Any) -> Row:
    data = pg.read(trial.data / "phenobarbital/pheno_sd.csv", inputs="WT")
    started = time.monotonic()
    result = trial.fit(data[:47], **options)
    row = {"fit_seconds": time.monotonic() - started}
    for given in range(3):
        row[f"rmse_{given}"], row[f"coverage90_{given}"] = later_scores(result, data[47:], given)
    return row


def chicks(trial: Trial, **options: Any) -> Row:
    table = pd.read_csv(trial.data / "chick_weight/ChickWeight.csv")
    train, test = (
        pg.read(table[(table.Chick % 5 == 0) == held], sequence="Chick", columns="weight")
        for held in (False, True)
    )
    return dict(
        zip(("rmse", "coverage90"), later_scores(trial.fit(train, **options), test, 5), strict=True)
    )


def kinetics(
    rng: np.random.Generator, rates: np.ndarray, doses: np.ndarray, oral: bool
) -> pd.DataFrame:
    """Three doses, 12 apart, into a volume of 10, with samples between and after them."""
    rows = []
    for subject, (rate, dose) in enumerate(zip(rates, doses, strict=True)):
        rows += [(subject, t, dose, np.nan) for t in (0, 12, 24)]
        for t in np.sort(rng.uniform(0.3, 48, 8)):
            since = (t - np.array([0, 12, 24]))[t > np.array([0, 12, 24])]
            level = dose / 10 * (np.exp(-rate * since) - oral * np.exp(-0.8 * since)).sum()
            rows.append((subject, t, 0, level + 0.3 * rng.normal()))
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])


def double_dose(trial: Trial, oral: bool, **options: Any) -> Row:
    rng = np.random.default_rng(trial.seed)
    table = kinetics(rng, np.full(20, 0.1), rng.uniform(60, 120, 20), oral)
    result, new = trial.fit(pg.read(table), **options), kinetics(rng, [0.1], [100.0], oral)
    usual, doubled = (
        np.nanmean(
            result.predict(new.assign(AMT=factor * new.AMT), context=0).mean[
                0, new.sort_values("TIME").AMT == 0
            ]
        )
        for factor in (1, 2)
    )
    return {"ratio": doubled / usual, "level_over_true": usual / new.DV.mean()}


def population(trial: Trial) -> Row:
    """Whether the 90% intervals hold a rate of 0.1 and its spread of 0.4 among 12 subjects."""
    rng = np.random.default_rng(trial.seed)
    table = kinetics(rng, 0.1 * np.exp(0.4 * rng.normal(size=12)), np.full(12, 100.0), False)
    physics = pg.Physics(
        lambda state, inputs, rate: -rate[..., None] * state,
        {"rate": dist.LogNormal(-2.0, 1.0), "volume": dist.LogNormal(2.0, 1.0)},
        states={"amount": 0.0},
        observe=lambda state, inputs, volume: state / volume[..., None],
        varying=["rate"],
        doses={"AMT": "amount"},
    )
    draws = trial.fit(pg.read(table), physics=physics, prior="none").parameters(1000)
    truths = {"rate": 0.1, "rate_spread": 0.4, "volume": 10}
    return {name: float(covered(draws[name], truth)) for name, truth in truths.items()}


def missing_term(trial: Trial) -> Row:
    """Predators and prey. The physics knows all but that the prey crowd each other."""
    rng, t = np.random.default_rng(trial.seed), np.linspace(0, 10, 30)

    def true(_, z):
        return z[0] * (1 - 0.5 * z[1] - 0.1 * z[0]), z[1] * (0.4 * z[0] - 0.8)

    y = np.array(
        [
            solve_ivp(true, (0, 10), start, t_eval=t, rtol=1e-8).y.T
            for start in rng.uniform(0.7, 4, (4, 2))
        ]
    )

    def known(state, inputs, eating, growth, death):
        prey, predators = state.unbind(-1)
        return torch.stack(
            [prey * (1 - eating * predators), predators * (growth * prey - death)], -1
        )

    truths, start = {"eating": 0.5, "growth": 0.4, "death": 0.8}, dist.LogNormal(0.7, 1.0)
    priors = dict.fromkeys(truths, dist.LogNormal(-0.5, 0.5))
    physics = pg.Physics(known, priors, {"y0": start, "y1": start}, positive=True, learn=["y0"])
    result = trial.fit(pg.Sequences(y + 0.05 * rng.normal(size=y.shape), t), physics=physics)
    points, draws = y.reshape(-1, 2), result.parameters(1000)
    term, residual = -0.1 * points[:, 0] ** 2, result.field(points, term="rbf")[..., 0]
    return {
        "term_error": np.linalg.norm(residual.mean(0) - term) / np.linalg.norm(term),
        "term_coverage90": covered(residual, term).mean(),
    } | {name: float(covered(draws[name], truth)) for name, truth in truths.items()}


CASES: dict[str, Case] = {
    "influenza": influenza,
    "influenza-nuts": partial(influenza, nuts=True),
    "phenobarbital": partial(phenobarbital, physics=ONE_COMPARTMENT, prior="none"),
    "phenobarbital-no-equations": phenobarbital,
    "lynx-hare": lynx_and_hare,
    "lynx-hare-no-predation": partial(lynx_and_hare, predation=False),
    "chicks": chicks,
    "chicks-effects": partial(chicks, effects=2),
    "double-dose": partial(double_dose, oral=False),
    "double-dose-oral": partial(double_dose, oral=True),
    "double-dose-sde": partial(double_dose, oral=True, model="sde"),
    "population": population,
    "missing-term": missing_term,
}

if __name__ == "__main__":
    run(__doc__, CASES, {"population": 20, "missing-term": 5, "influenza-nuts": 1})
