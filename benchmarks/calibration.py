"""Calibration by simulation: draw a system and its data, fit it, and count the intervals that hold.

A draw's number of rows follows from its seed, so any five seeds in a row cover all the sizes.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.linalg import expm
from scipy.optimize import least_squares

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from benchmarks.systems import solve

ROWS = (20, 60, 200, 600, 2000)
SAMPLES = 400
FIELD_POINTS = 5
PATH_ROWS = np.array([4, 9, 19, 29, 39])
"""Those of the rows after the data at which the noise-free path is checked."""
AHEAD = PATH_ROWS[-1] + 1
EULER_STEPS = 50
FADING = dist.LogNormal(-3.5, 0.4)


@dataclass(frozen=True)
class Draw:
    """A system, and its noise-free values at the rows of the data and at `AHEAD` more."""

    t: np.ndarray
    clean: np.ndarray
    """`(sequence, time, channel)`."""
    rate: Callable[..., Any] | None = None
    """Of the channels, if they are the whole state."""
    parameters: dict[str, float] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def times(rows: int, span: float) -> np.ndarray:
    return np.arange(rows + AHEAD) * span / rows


def span_of(rows: int) -> float:
    """In radians. More rows are both denser and longer: one cycle for 20, and ten for 2,000."""
    return 2 * np.pi * np.sqrt(rows / ROWS[0])


def spiral_matrix(rng: np.random.Generator, span: float) -> np.ndarray:
    """A stable rotation in skewed coordinates, which has not died away by the end of the span."""
    decay, turn = rng.uniform(0.2, 1.5) / span, rng.uniform(0.7, 1.3)
    basis = np.eye(2) + rng.uniform(-0.4, 0.4, (2, 2))
    return basis @ [[-decay, turn], [-turn, -decay]] @ np.linalg.inv(basis)


def linear(rng: np.random.Generator, rows: int) -> Draw:
    t = times(rows, span_of(rows))
    matrix, phase = spiral_matrix(rng, t[rows]), rng.uniform(0, 2 * np.pi)
    clean = expm(t[:, None, None] * matrix) @ [np.cos(phase), np.sin(phase)]
    return Draw(t, clean[None], lambda *z: matrix @ z)


def nonlinear(rng: np.random.Generator, rows: int) -> Draw:
    t, strength = times(rows, span_of(rows)), rng.uniform(0.3, 1.5)
    rates = (
        lambda x, v: [v, strength * (1 - x * x) * v - x],  # Van der Pol
        lambda x, v: [v, -np.sin(x) - strength / t[rows] * v],  # a pendulum
        lambda x, v: [v, -x - strength * x**3],  # Duffing
    )
    rate = rates[rng.integers(len(rates))]
    return Draw(t, solve(rate, [rng.uniform(1, 2), 0], t)[None], rate)


def hidden(rng: np.random.Generator, rows: int) -> Draw:
    """The velocity is not measured."""
    whole = nonlinear(rng, rows)
    return Draw(whole.t, whole.clean[..., :1])


def noise_driven(rng: np.random.Generator, rows: int) -> Draw:
    t, stiffening = times(rows, 3 * span_of(rows)), rng.uniform(0, 1)
    matrix, step = spiral_matrix(rng, 4.0), t[1] / EULER_STEPS

    def rate(x: Any, y: Any) -> np.ndarray:
        return matrix @ [x, y] - stiffening * np.array([x**3, 0 * y])

    state, path = 0.5 * rng.normal(size=2), []
    for kicks in 0.5 * np.sqrt(step) * rng.normal(size=(len(t), EULER_STEPS, 2)):
        path.append(state)
        for kick in kicks:
            state = state + step * rate(*state) + kick
    return Draw(t, np.array(path)[None], rate)


def from_priors(rng: np.random.Generator, priors: dict[str, Any]) -> dict[str, float]:
    """True parameters come from the priors, so a right posterior covers at exactly its level."""
    return {name: rng.lognormal(float(p.loc), float(p.scale)) for name, p in priors.items()}


def predation(state: Any, inputs: Any, growth: Any, eaten: Any, death: Any, fed: Any) -> Any:
    prey, predators = state.unbind(-1)
    return torch.stack([prey * (growth - eaten * predators), predators * (fed * prey - death)], -1)


def mechanism(rng: np.random.Generator, rows: int) -> Draw:
    priors = dict.fromkeys(("growth", "eaten", "death", "fed"), dist.LogNormal(0.0, 0.25))
    starts = {"y0": dist.LogNormal(0.6, 0.1), "y1": dist.LogNormal(0.0, 0.1)}
    truth, t = from_priors(rng, priors), times(rows, span_of(rows))

    def rate(*state: float) -> Any:
        return predation(torch.tensor(state), None, **truth).numpy()

    clean = solve(rate, list(from_priors(rng, starts).values()), t)
    physics = pg.Physics(predation, priors, states=starts)
    return Draw(t, clean[None], None, truth, {"physics": physics, "prior": "none"})


def recovery(state: Any, inputs: Any, speed: Any, level: Any) -> Any:
    return speed[..., None] * (level[..., None] - state)


def population(rng: np.random.Generator, rows: int) -> Draw:
    """Subjects of five rows each, who approach one level at speeds of their own."""
    priors = {"speed": dist.LogNormal(-1.0, 0.3), "level": dist.LogNormal(1.0, 0.3)}
    truth, t = from_priors(rng, priors) | {"speed_spread": rng.uniform(0.15, 0.45)}, times(5, 5.0)
    speeds = truth["speed"] * np.exp(truth["speed_spread"] * rng.normal(size=(rows // 5, 1)))
    clean = truth["level"] * (1 - np.exp(-speeds * t))
    physics = pg.Physics(recovery, priors, states={"y0": 0.0}, varying=["speed"])
    return Draw(t, clean[..., None], None, truth, {"physics": physics, "prior": "none"})


def structured(rng: np.random.Generator, rows: int) -> Draw:
    """A pendulum or a stiffening spring with no friction, under the Hamiltonian prior."""
    t, strength = times(rows, span_of(rows)), rng.uniform(0.3, 1.5)
    rates = lambda x, v: [v, -np.sin(x)], lambda x, v: [v, -x - strength * x**3]
    rate = rates[rng.integers(len(rates))]
    clean = solve(rate, [rng.uniform(1, 2), 0], t)[None]
    return Draw(t, clean, rate, options={"prior": "hamiltonian"})


class Fading(pg.models.GPODE):
    """A steady rotation, and a rate of decay that is a site of the user's own."""

    def forward(self, batch: pg.models.Batch) -> torch.Tensor:
        sites = self.sample_field()
        fading = pyro.sample("fading", FADING)
        rate = fading[..., None] * self.scaling.unit
        dynamics = self.dynamics(sites).plus("fading", lambda x: -rate * x)
        with batch.plate():
            return self.emit(dynamics.solve(self.sample_state(), batch), batch)


def edited(rng: np.random.Generator, rows: int) -> Draw:
    truth, t = from_priors(rng, {"fading": FADING}), times(rows, span_of(rows))
    turn = rng.uniform(0.7, 1.3)
    matrix = np.array([[-truth["fading"], turn], [-turn, -truth["fading"]]])
    clean = expm(t[:, None, None] * matrix) @ rng.normal(size=2)
    return Draw(t, clean[None], None, truth, {"model": Fading, "prior": "rotation"})


def heated(state: Any, inputs: Any, t: Any, gain: Any, lag: Any) -> Any:
    return ((gain * torch.sin(t / 2) - state[..., 0]) / lag)[..., None]


def disturbed(rng: np.random.Generator, rows: int) -> Draw:
    """The right equation, and pushes that nobody measured."""
    priors = {"gain": dist.LogNormal(1.0, 0.3), "lag": dist.LogNormal(0.5, 0.3)}
    truth, t = from_priors(rng, priors), times(rows, 2 * span_of(rows))
    step, state, path = t[1] / EULER_STEPS, rng.normal(), []
    size = rng.uniform(0.05, 0.3)
    for now, kicks in zip(
        t, size * np.sqrt(step) * rng.normal(size=(len(t), EULER_STEPS)), strict=True
    ):
        path.append(state)
        for k, kick in enumerate(kicks):
            state += (
                step * (truth["gain"] * np.sin((now + (k + 0.5) * step) / 2) - state) / truth["lag"]
                + kick
            )
    physics = pg.Physics(heated, priors, states={"y0": dist.Normal(0.0, 1.0)})
    return Draw(
        t, np.array(path)[None, :, None], None, truth, {"physics": physics, "prior": "none"}
    )


def intervals(name: str, samples: np.ndarray, truth: Any, unit: Any) -> Row:
    """The shares of the truth that the 50% and 90% intervals hold, and the width of the latter."""
    least, low, high, most = np.quantile(samples, [0.05, 0.25, 0.75, 0.95], axis=0)
    return {
        f"{name}50": np.mean((low <= truth) & (truth <= high)),
        f"{name}90": np.mean((least <= truth) & (truth <= most)),
        f"{name}_width": np.mean((most - least) / unit),
        f"{name}_count": np.size(truth),
    }


def linear_posterior(draw: Draw, y: np.ndarray, noise: np.ndarray, points: np.ndarray) -> Any:
    """The field at the points, for one who knows that it is affine: Gaussian, by least squares."""

    def misses(unknown: np.ndarray) -> np.ndarray:
        affine = np.vstack([unknown[:6].reshape(2, 3), np.zeros(3)])
        path = expm(draw.t[: len(y), None, None] * affine) @ [*unknown[6:], 1]
        return ((path[:, :2] - y) / noise).ravel()

    matrix = np.column_stack([draw.rate(1, 0), draw.rate(0, 1), np.zeros(2)])
    found = least_squares(misses, [*matrix.ravel(), *draw.clean[0, 0]])
    covariance = np.linalg.inv(found.jac.T @ found.jac)
    drawn = np.random.default_rng(0).multivariate_normal(found.x, covariance, SAMPLES)
    return np.column_stack([points, np.ones(len(points))]) @ drawn[:, :6].reshape(-1, 2, 3).mT


def calibration(family: Callable[..., Draw], trial: Trial, **options: Any) -> Row:
    rng = np.random.default_rng(trial.seed)
    draw = family(rng, ROWS[trial.seed % len(ROWS)])
    past = draw.clean[:, :-AHEAD]
    spread = past.std((0, 1))
    noise = rng.uniform(0.03, 0.2) * spread
    y = past + noise * rng.normal(size=past.shape)
    result = trial.fit(pg.Sequences(y, draw.t[:-AHEAD]), **draw.options | options)

    unknown = np.full_like(draw.clean[:1, -AHEAD:], np.nan)
    asked = pg.Sequences(np.concatenate([y[:1], unknown], 1), draw.t)
    paths = result.predict(asked, num_samples=SAMPLES, only_future=True).noise_free
    future = draw.clean[0, -AHEAD:][PATH_ROWS]
    row = intervals("path", paths[:, 0, PATH_ROWS], future, spread)

    drawn = result.parameters(SAMPLES)
    if "noise" in drawn:
        row |= intervals("noise", drawn["noise"], noise, noise)
    if draw.parameters:
        truth = np.array(list(draw.parameters.values()))
        samples = np.column_stack([drawn[name] for name in draw.parameters])
        row |= intervals("parameters", samples, truth, truth)
    if draw.rate and not result.plan.wander:  # which refuses, since its field is assumed
        points = past[0, rng.choice(past.shape[1], FIELD_POINTS, replace=False)]
        rates, unit = np.array([draw.rate(*p) for p in points]), np.std(draw.rate(*past[0].T), 1)
        row |= intervals("field", result.field(points, num_samples=SAMPLES), rates, unit)
    counts = {name.removesuffix("_count"): row.pop(name) for name in list(row) if "_count" in name}
    row["pooled90"] = np.average([row[f"{name}90"] for name in counts], weights=[*counts.values()])
    if family is linear:
        exact = intervals("field", linear_posterior(draw, y[0], noise, points), rates, unit)
        row |= {
            "exact90": exact["field90"],
            "over_exact": row["field_width"] / exact["field_width"],
        }
    return row


FAMILIES = (
    linear,
    nonlinear,
    noise_driven,
    hidden,
    mechanism,
    population,
    structured,
    edited,
    disturbed,
)
CASES: dict[str, Case] = (
    {family.__name__.replace("_", "-"): partial(calibration, family) for family in FAMILIES}
    | {
        f"{family.__name__}-ode": partial(calibration, family, model="ode")
        for family in (linear, nonlinear, hidden)
    }
    | {
        f"noise-driven-{moments}": partial(calibration, noise_driven, model="sde", moments=moments)
        for moments in ("linearized", "cubature")
    }
)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, CASES, 20)
