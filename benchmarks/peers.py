"""Whole fits beside release 3's, in one run and in fresh processes."""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, show
from benchmarks.tasks import TASKS

RELEASE = "d3ba381"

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
JOBS |= {
    name: f"""
        from benchmarks.measured import TASKS, scored
        task = TASKS["{name}"](data)
        result = timed(pg.fit, task.train, period=task.period, progress=False, **options)
        print(scored(result, task)["ratio"])
    """
    for name in TASKS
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["first", *JOBS], nargs="+", default=["first", *JOBS])
    parser.add_argument("--data", type=Path, default=Path("data"), help="the public data sets")
    parser.add_argument("--release", type=Path, default=Path("runs/release-3"), help="its copy")
    parser.add_argument("--one-job", action="store_true", help="set ours beside itself on one core")
    options = parser.parse_args()
    sources = ROOT, ROOT if options.one_job else unpacked_release(options.release)
    variables = {}, {"OMP_NUM_THREADS": "1"} if options.one_job else {}
    for source in set(sources):  # so that both have compiled
        whole_fit("table", options.data, source)
    for job in options.only:
        if job == "first":
            own, theirs = ((first_fit(options.data, source), np.nan) for source in sources)
        else:
            pairs = zip(sources, variables, strict=True)
            own, theirs = (whole_fit(job, options.data, one, **more) for one, more in pairs)
        row = {"seconds": own[0], "their_seconds": theirs[0], "ratio": own[0] / theirs[0]}
        show(job, row | {"error": own[1], "their_error": theirs[1]})


if __name__ == "__main__":
    main()
