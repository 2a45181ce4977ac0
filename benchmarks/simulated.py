"""Accuracy and calibration on simulated systems."""

import copy
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np

import pyro_gpode as pg
from benchmarks import systems
from benchmarks.harness import Case, Row, Trial, errors, run, show
from pyro_gpode.forecasting.metrics import covered
from pyro_gpode.plots.style import save

NUTS_DRAWS, NUTS_DEPTH = 400, 5


def van_der_pol(trial: Trial) -> Row:
    """A fresh noise draw for each seed. Coverage is of the 50 new noisy observations."""
    data, truth = systems.van_der_pol(trial.seed)
    found = trial.fit(data.packed(data.context_rows(50)), model="ode").predict(data, context=50)
    inside = covered(found.samples[:, :, 50:], data.y[:, 50:])
    return errors(found, truth[50:], slice(50, None)) | {"coverage90": inside.mean()}


def frictionless(prior: str, trial: Trial) -> Row:
    """Three pendulums are seen for about a period, and forecast for ten more."""
    t = 0.25 * np.arange(330)
    data, truth = systems.pendulum([0.7, 1.3, 1.9], t, 0.1, trial.seed)
    result = trial.fit(data.packed(data.context_rows(30)), prior=prior)
    return errors(result.predict(data, context=30), truth[:, 30:], slice(30, None))


def double_well(trial: Trial) -> Row:
    result = trial.fit(
        systems.double_well(trial.seed)[0], model="sde", start="slopes", forecast_share=0
    )
    model, z = result.model, np.linspace(-1.3, 1.3, 261)
    drift, truth = result.field(z[:, None]).mean(0)[:, 0], 4 * z * (1 - z * z)
    wells = z[1:][(drift[:-1] > 0) & (drift[1:] <= 0)]
    # Fresh pieces are forecast 20 rows ahead from their first 20.
    fresh = systems.double_well(trial.seed + 1000)[0].y.reshape(-1, 40, 1)
    scores = result.evaluate(pg.Sequences(fresh, 0.05 * np.arange(40)), context=20)
    return {
        "wells": len(wells),
        "left_well": wells[0],
        "right_well": wells[-1],
        "drift_error": np.linalg.norm(drift - truth) / np.linalg.norm(truth),
        "diffusion": np.sqrt(result.diffusion(z[:, None]).mean()),
        "noise": model.likelihood.noise.item() * model.scaling.scale[0],
        "coverage90": scores["coverage90"],
    }


def video(trial: Trial) -> Row:
    """Three swings of an MP4 are trained on, and the next two forecast."""
    with tempfile.TemporaryDirectory() as folder:
        iio.imwrite(path := Path(folder) / "pendulum.mp4", systems.pendulum_film(trial.seed))
        result = trial.fit(pg.read(path), holdout=0.4)
    scores = result.evaluate()
    save(pg.plots.forecast(result.predict(context=72), 71), trial.figure())
    return {"mse_over_mean_image": scores["mse"] / scores["trivial"]["mean"]["mse"]}


def guides(trial: Trial) -> Row:
    """The width of 90% intervals for the noise-free Van der Pol path, by each guide and by NUTS.

    All have one target: the posterior at the point estimates of the first fit.
    """
    whole, path = systems.van_der_pol(trial.seed)
    # Five pieces of ten rows, each forecast for twenty more. Along one long rollout, the posterior
    # is too curved for chains of this length to mix.
    rows = 10 * np.arange(5)[:, None] + np.arange(30)
    data, truth = pg.Sequences(whole.y[0, rows], whole.t[0, rows]), path[rows]
    train = data.packed(data.context_rows(10))
    sizes = {
        "model": "ode",
        "latent_dim": 2,
        "num_inducing": 12,
        "num_features": 8,
        "steps": 800,
    }
    first = trial.fit(train, guide="per-sequence", inducing_guide="full", **sizes)

    def intervals(result: pg.Result) -> Row:
        path, row = result.predict(data, context=10).latent, {}
        for name, rows in (("fitted", slice(10)), ("ahead", slice(10, None))):
            row[f"width_{name}"] = np.ptp(np.quantile(path[:, :, rows], [0.05, 0.95], 0), 0).mean()
        return row | {"truth_covered": covered(path, truth).mean()}

    for inducing in ("diagonal", "mean-field", "full"):
        model = copy.deepcopy(first.model).requires_grad_(False)
        model.start = replace(model.start, inducing=_means(first))
        show(f"  {inducing}", intervals(trial.fit(train, model=model, inducing_guide=inducing)))
    count = trial.steps or NUTS_DRAWS
    sampled = first.nuts(count, count // 2, NUTS_DEPTH, trial.seed, progress=False)
    diagnostics = sampled._posterior.chains.diagnostics(first.model.process.noise_shapes)
    return intervals(sampled) | diagnostics


def _means(result: pg.Result) -> dict[str, Any]:
    return {site: loc.detach() for site, (loc, _) in result.guide.field.gaussians().items()}


CASES: dict[str, Case] = {
    "van-der-pol": van_der_pol,
    "hamiltonian": partial(frictionless, "hamiltonian"),
    "rbf": partial(frictionless, "rbf"),
    "double-well": double_well,
    "video": video,
    "nuts": guides,
}

if __name__ == "__main__":
    run(__doc__, CASES, {"van-der-pol": 20, "hamiltonian": 5, "rbf": 5, "video": 1, "nuts": 1})
