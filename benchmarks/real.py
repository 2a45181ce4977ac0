"""The public data sets. docs/benchmarks.md says where to get them and how to lay them out."""

from functools import partial
from typing import Any

import numpy as np
from scipy.io import loadmat

import pyro_gpode as pg
from benchmarks import tasks
from benchmarks.harness import Case, Row, Trial, beside_trivial, errors, run
from pyro_gpode.plots.style import save


def small_system(file: str, trial: Trial, **options: Any) -> Row:
    """Van der Pol is scored after its training rows, and FitzHugh-Nagumo in its gap."""
    arrays = np.load(trial.data / "small_systems" / f"{file}.npz")
    y, t = arrays["train_ys"], arrays["train_ts"]
    part = "test" if "test_ts" in arrays else "interpolation"
    new = ~np.isin(arrays[f"{part}_ts"], t) & ((arrays[f"{part}_ts"] > t[-1]) | (part != "test"))
    times, truth = arrays[f"{part}_ts"][new], arrays[f"{part}_ys"][:, new]
    asked = pg.Sequences(np.concatenate([y, truth * np.nan], 1), np.concatenate([t, times]))
    found = trial.fit(pg.Sequences(y, t), **options).predict(asked)
    return errors(found, truth, ~asked.observed[0])


def hegde(subject: str, frames: int, file: str | None, trial: Trial, **options: Any) -> Row:
    arrays = np.load(trial.data / "mocap" / f"mocap{subject}.npz")
    result = trial.fit(pg.Sequences(arrays["train"][:, :frames]), file, **options)
    return errors(result.predict(arrays["test"], context=1, num_samples=128), arrays["test"])


def walking(file: str | None, trial: Trial) -> Row:
    """From three frames. Each walk is centred on its own mean, as in the papers."""
    arrays = np.load(trial.data / "mocap" / "mocap35.npz")
    walks = {part: y - y.mean(1, keepdims=True) for part, y in arrays.items()}
    result = trial.fit(pg.Sequences(walks["train"]), file, model="sde")
    scores = [result.evaluate(walks[p], context=3, num_samples=64) for p in ("test", "validation")]
    return beside_trivial(scores[0]) | {"validation_mse": scores[1]["mse"]}


def tanks(trial: Trial) -> Row:
    train, test = (
        pg.read(trial.data / "cascaded_tanks/dataBenchmark.csv", columns=y, inputs=u, dt=4)
        for y, u in (("yEst", "uEst"), ("yVal", "uVal"))
    )
    scores = trial.fit(train).evaluate(test, context=5)
    return {"rmse": scores["mse"] ** 0.5} | beside_trivial(scores)


def silverbox(trial: Trial, **options: Any) -> Row:
    """The official protocol: a free run over 21,688 rows, in millivolts."""
    task = tasks.silverbox(trial.data, 65_062, 21_688)
    mean = trial.fit(task.train, **options).predict(task.test, context=50, num_samples=32).mean
    return {"rmse_mv": 1000 * np.sqrt(np.mean((mean - task.test.y)[:, 50:] ** 2))}


def table(file: str, trial: Trial, **reading: Any) -> Row:
    """The ODE with nothing but column options, and the last fifth held out."""
    result = trial.fit(pg.read(trial.data / file, **reading), model="ode", holdout=0.2)
    return beside_trivial(result.evaluate(), "scaled_mse")


def pendulum(trial: Trial) -> Row:
    cells = loadmat(trial.data / "pendulum/SinglePendulumDataForParameterEstimation.mat")
    train, test = (pg.read([y.T for y in cells[k].ravel()], dt=1e-3) for k in ("Y_id", "Y_vad"))
    given = test.observed.sum(1) // 10
    found = trial.fit(train, model="ode").predict(test, context=given, num_samples=64)
    later = np.where(found.given[..., None], np.nan, test.y)
    shares = np.nanmean((found.mean - later) ** 2, 1) / np.nanvar(later, 1)
    return {"share_of_variance": shares.mean(), "worst_piece_and_channel": shares.max()}


def drifters(file: str, trial: Trial) -> Row:
    """Every fifth drifter is held out, and forecast for four days from its first two positions."""
    km = np.loadtxt(trial.data / "drifters/XY_train_gladfull.csv", delimiter=",")
    data = pg.read(np.split(km, np.arange(31, len(km), 32)), dt=3)
    held = np.arange(len(data)) % 5 == 2
    result = trial.fit(data[~held], file)
    save(pg.plots.field(result, parts=True), trial.figure())
    return beside_trivial(result.evaluate(data[held], context=2))


def _chemostat(name: str, **reading: Any) -> Case:
    columns = ["algae (10^6 cells/ml)", "rotifers (animals/ml)"]
    return partial(table, f"chemostat/{name}.csv", columns=columns, **reading)


CASES: dict[str, Case] = {
    "vdp-even": partial(small_system, "vdp_uniform"),
    "vdp-uneven": partial(small_system, "vdp_nonuniform"),
    "fitzhugh-nagumo": partial(small_system, "fhn_interpolation_small", model="ode"),
    "mocap-09": partial(hegde, "09", 100, "benchmarks/presets/mocap_ode"),
    "mocap-35": partial(hegde, "35", 250, "benchmarks/presets/mocap_ode"),
    "mocap-09-default": partial(hegde, "09", 100, None, model="sde"),
    "mocap-35-default": partial(hegde, "35", 250, None, model="sde"),
    "walking-3": partial(walking, "benchmarks/presets/mocap_sde"),
    "walking-3-default": partial(walking, None),
    "tanks": tanks,
    "silverbox": silverbox,
    "silverbox-long": partial(
        silverbox, start="linear", latent_dim=5, between_rows="linear", steps=3000
    ),
    "pendulum": pendulum,
    "drifters-helmholtz": partial(drifters, "benchmarks/presets/drifters_helmholtz"),
    "drifters-rbf": partial(drifters, "benchmarks/presets/drifters_rbf"),
    "lynx-hudson-bay": partial(table, "lynx_hare/hudson-bay-lynx-hare.csv"),
    "lynx-long": partial(table, "lynx_hare/Hare_Lynx.csv"),
    "chemostat-1": _chemostat("C1"),
    "chemostat-6": _chemostat("C6"),
    "chemostat-8": _chemostat("C8", inputs=["external medium (mu mol N / l)"]),
    "theophylline": partial(
        table, "theophylline/Theoph.csv", sequence="Subject", columns="conc", inputs="Dose"
    ),
}

if __name__ == "__main__":
    once = [name for name in CASES if name.startswith(("pendulum", "lynx", "chemostat", "theo"))]
    run(__doc__, CASES, dict.fromkeys(once, 1))
