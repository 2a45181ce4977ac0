"""Our time over that of JAX, of dynestyx, of torchdiffeq and of release 2, all in one run."""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pyro_gpode as pg
from benchmarks import systems
from benchmarks.harness import ROOT, Row, show
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.forecasting.posterior import prepared
from pyro_gpode.runtime.randomness import seeded

RELEASE = "2cd7940"
TURNS, REPEATS = 10, 10

JOBS = {
    "table": """
        table = pg.read(data / "lynx_hare/Hare_Lynx.csv")
        print(timed(pg.fit, table, holdout=0.2, progress=False).evaluate()["crps"])
    """,
    "van-der-pol": """
        arrays = np.load(data / "small_systems/vdp_uniform.npz")
        y, t, truth = arrays["train_ys"], arrays["train_ts"], arrays["test_ys"][:, -50:]
        result = timed(pg.fit, pg.Sequences(y, t), model="ode", progress=False, **options)
        asked = pg.Sequences(np.hstack([y, np.nan * truth]), np.append(t, arrays["test_ts"][-50:]))
        print(np.mean((result.predict(asked).mean[:, -50:] - truth) ** 2))
    """,
    "main-job": """
        timed(main, ["--guide", "amortized", "--quiet", "--out", str(out)])
        print(json.loads((out / "metrics.json").read_text())["mse_turn_10"])
    """,
    "motion-capture": """
        arrays = np.load(data / "mocap/mocap35.npz")
        train, test = (arrays[k] - arrays[k].mean(1, keepdims=True) for k in ("train", "test"))
        result = timed(pg.fit, pg.Sequences(train), model="sde", progress=False)
        print(result.evaluate(test, context=3, num_samples=64)["mse"])
    """,
}
"""Programs that run under either release. Each prints its seconds, and then its error."""

PREAMBLE = """
import json, pathlib, sys, time, warnings
import numpy as np, pyro_gpode as pg
from pyro_gpode.cli import main
data, out, options = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])
warnings.simplefilter("ignore")
def timed(function, *arguments, **keywords):
    started = time.perf_counter()
    returned = function(*arguments, **keywords)
    print(time.perf_counter() - started)
    return returned
"""


def gradients(peer: str, **options: Any) -> Row:
    """Van der Pol's 50 rows at default sizes. The mean losses show that the models are alike."""
    from benchmarks import in_jax

    whole = systems.van_der_pol(0)[0]
    data = whole.packed(whole.context_rows(50))
    posterior = prepared(*pg.build(data, **options), data)
    fitted, trainer = posterior.fitted, Trainer(posterior.fitted, posterior.estimator)
    with seeded(0):
        batch = (
            posterior.estimator.training_batch(1.0) if peer == "jax" else fitted.model.batch(data)
        )

    def ours(seed: int) -> float:
        with seeded(seed), fitted.scope():
            return trainer.objective.loss_and_grads(trainer.svi.model, trainer.svi.guide, batch)

    build = in_jax.ode_gradient if peer == "jax" else in_jax.filter_gradient
    return _in_turns({"ours": ours, peer: build(fitted, batch)})


def _in_turns(tasks: dict[str, Callable[[int], float]]) -> Row:
    """Median times. The two take turns, so that a busy machine slows both alike."""
    row, times, losses = {}, {name: [] for name in tasks}, {name: [] for name in tasks}
    for seeds in np.arange(TURNS * REPEATS).reshape(TURNS, REPEATS).tolist():
        for name, task in tasks.items():
            for seed in seeds:
                started = time.perf_counter()
                losses[name].append(task(seed))
                times[name].append(time.perf_counter() - started)
    for name in tasks:
        row[f"{name}_ms"], row[f"{name}_first_call_s"] = (
            1000 * np.median(times[name]),
            times[name][0],
        )
        row[f"{name}_loss"] = np.mean(losses[name])
    return row | {"ratio": np.divide(*(np.median(kept) for kept in times.values()))}


def whole_fit(
    job: str, data: Path, source: Path, options: str = "{}", **variables: str
) -> tuple[float, float]:
    """The seconds and the error of a job, in a process that imports the library from `source`."""
    program = PREAMBLE + "if True:" + JOBS[job]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", program, data.resolve(), Path(folder) / "run", options]
        environment = os.environ | {"PYTHONPATH": str(source)} | variables
        printed = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    seconds, error = map(float, printed.split()[-2:])
    return seconds, error


def unpacked_release(folder: Path) -> Path:
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder.resolve()


def first_fit(data: Path, source: Path) -> float:
    """The seconds of a default fit of a table, when nothing is compiled yet."""
    with tempfile.TemporaryDirectory() as cache:
        return whole_fit("table", data, source, NUMBA_CACHE_DIR=cache)[0]


def main() -> None:
    parts = ["jax", "dynestyx", "torchdiffeq", *JOBS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the public data sets")
    parser.add_argument("--release", type=Path, default=Path("runs/release-2"), help="its copy")
    options = parser.parse_args()
    if "jax" in options.only:
        show("ELBO gradient of the GP-ODE", gradients("jax"))
        show(
            "the same, of one rollout", gradients("jax", batch_size=1, particles=1, max_step=0.035)
        )
    if "dynestyx" in options.only:
        show("gradient of the filter", gradients("dynestyx", model="sde", particles=1))
    if "torchdiffeq" in options.only:
        seconds = [
            whole_fit("van-der-pol", options.data, ROOT, f'{{"backend": "{backend}"}}')[0]
            for backend in ("fused", "torch")
        ]
        show("a whole fit", {"ours_s": seconds[0], "torchdiffeq_s": seconds[1]})
    if jobs := [job for job in JOBS if job in options.only]:
        sources = {"ours": ROOT, "release": unpacked_release(options.release)}
        first = {f"{name}_s": first_fit(options.data, path) for name, path in sources.items()}
        show("a first fit", first | {"ratio": first["ours_s"] / first["release_s"]})
        for job in jobs:
            row = {}
            for name, path in sources.items():
                whole_fit(job, options.data, path)  # which compiles what the job needs
                row[f"{name}_s"], row[f"{name}_error"] = whole_fit(job, options.data, path)
            show(job, row | {"ratio": row["ours_s"] / row["release_s"]})


if __name__ == "__main__":
    main()
