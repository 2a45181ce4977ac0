"""The table and the figure of `compare`, and the grid of fits that leads to them."""

import itertools
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import psutil
import torch

from pyro_gpode import fitter, plots
from pyro_gpode.analysis.summary import description
from pyro_gpode.cli import report
from pyro_gpode.comparison import compared
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.plots import style
from pyro_gpode.result import Result, load
from pyro_gpode.runs.folder import RunFolder
from pyro_gpode.runtime import parallel
from pyro_gpode.settings import Settings, flag, number

Options = dict[str, Any]

VARIED = "guide", "prior", "inducing_guide"
SEEDS, HOLDOUT = 3, "0.2"
FIGURE = "compare.png"

BYTES_PER_JOB = 3e9

CONNECTING = 10
"""Seconds."""


def show(
    recipes: dict[str, list[Result]], data: Sequences | None, options: Options, figure: Path
) -> None:
    asked = options.get("context"), options.get("samples"), options.get("seed", 0)
    table, scores = compared(recipes, data, *asked, options.get("moments"))
    about = pd.DataFrame.from_dict({k: description(recipes[k][0]) for k in table.index}, "index")
    trivial = pd.DataFrame.from_dict(report.trivial_rows(scores[table.index[0]].summary), "index")
    scored = table.drop(columns=about.columns, errors="ignore")
    shown = pd.concat([about.astype(str).join(scored), trivial.filter(scored.columns)])
    print(shown.to_string(na_rep="", float_format="{:.5g}".format))
    sources = [group[0].data.labels for group in recipes.values()]
    style.save(plots.comparison(table), figure, *sources, *([] if data is None else [data.labels]))
    print(f"Wrote {figure}", file=sys.stderr)


def run_grid(data: Sequences | None, options: Options) -> None:
    out, samples, is_quiet = (
        options.pop("out"),
        options.pop("samples", None),
        options.pop("quiet", False),
    )
    first = options.pop("seed", 0)
    seeds = range(first, first + number("seeds", options.pop("seeds", SEEDS), int, 1, 1000))
    room = int(psutil.virtual_memory().available / BYTES_PER_JOB)
    usual_jobs = max(1, min(torch.get_num_threads(), room))
    cluster, jobs = options.pop("cluster", None), options.pop("jobs", None)
    jobs = (None if cluster else usual_jobs) if jobs is None else number("jobs", jobs, int, 1, 1000)
    if data is not None:
        options.setdefault("holdout", HOLDOUT)
    recipes = _recipes(options)
    tasks: dict[Path, Options] = {
        out / name / f"seed-{seed}": own | {"seed": seed}
        for name, own in recipes.items()
        for seed in seeds
    }
    results: dict[str, list[Result]] = {}
    with _on(cluster), parallel.using(jobs):
        count = parallel.workers(math.inf)
        # A cluster's workers may not see this disk, so they send their results back.
        waiting = [path for path in tasks if not (cluster and RunFolder(path).holds_run)]
        items = [(None if cluster else path, tasks[path]) for path in waiting]
        found = dict(
            zip(
                waiting,
                parallel.side_by_side(partial(_fit, data, is_quiet), items, count),
                strict=True,
            )
        )
    for path, own in tasks.items():
        outcome = found[path] if path in found else _fit(data, is_quiet, (path, own))
        if isinstance(outcome, str):
            warnings.warn(f"{path} is left out. {outcome}", stacklevel=1)
            continue
        if outcome is not None:
            outcome.save(path)
            _tell_finished(path, is_quiet)
        parts = {name: own[name] for name in RunFolder(path).read()[0][0].own}
        results.setdefault(path.parent.name, []).append(load(path, **parts))
    if not results:
        raise UsageError("No fit of the grid succeeded.")
    show(results, None, {"samples": samples}, out / FIGURE)


def _recipes(options: Options) -> dict[str, Options]:
    """The options of each combination, by the name of its folder."""
    lists = {name: options.pop(f"{name}s").split(",") for name in VARIED if f"{name}s" in options}
    for name in lists.keys() & options.keys():
        raise UsageError(f"Give {flag(name)} or {flag(name)}s, but not both.")
    if "guide" in lists:
        options.setdefault("model", "ode")  # the SDE's filter leaves no state to guide
    recipes = {}
    for values in itertools.product(*lists.values()):
        own = dict(zip(lists, values, strict=True))
        Settings().given(**own)
        name = "_".join(Path(value).stem for value in values) or "default"
        if name in recipes:
            raise UsageError(f"Two recipes would share the folder {name}. Give each once.")
        recipes[name] = options | own
    return recipes


@contextmanager
def _on(cluster: str | None) -> Iterator[None]:
    if cluster is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            '--cluster needs Dask. Install it with pip install "pyro-gpode[dask]".'
        ) from None
    try:
        client = Client(cluster, timeout=CONNECTING)
    except (OSError, ValueError) as error:
        raise UsageError(f"No Dask scheduler answers at {cluster}: {error}") from None
    with client, joblib.parallel_config(backend="dask"):
        yield


def _fit(
    data: Sequences | None, is_quiet: bool, task: tuple[Path | None, Options]
) -> Result | str | None:
    """Why it failed, if it did; or the result, if it has no folder."""
    path, options = task
    resumes = path is not None and RunFolder(path).holds_run
    try:
        result = fitter.fit(data, out=path, resume=resumes, progress=False, **options)
    except (UsageError, NumericalError) as error:
        return str(error)
    if path is None:
        return result
    _tell_finished(path, is_quiet)
    return None


def _tell_finished(path: Path, is_quiet: bool) -> None:
    if not is_quiet:
        print(f"Finished {path}", file=sys.stderr)
