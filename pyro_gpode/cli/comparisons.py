"""The table and the figure of `compare`, and the grid of fits that leads to them."""

import itertools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch

from pyro_gpode import fitting, plots
from pyro_gpode.cli import report
from pyro_gpode.comparison import compared
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.plots import style
from pyro_gpode.result import Result, load
from pyro_gpode.runs.folder import RunFolder
from pyro_gpode.settings import Settings, flag, number
from pyro_gpode.summary import description

Options = dict[str, Any]

VARIED = "guide", "prior", "inducing_guide"
SEEDS, HOLDOUT = 3, "0.2"
FIGURE = "compare.png"

BYTES_PER_JOB = 3e9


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
    jobs = number("jobs", options.pop("jobs", usual_jobs), int, 1, 1000)
    if data is not None:
        options.setdefault("holdout", HOLDOUT)
    recipes = _recipes(options)
    tasks: dict[Path, Options] = {
        out / name / f"seed-{seed}": own | {"seed": seed}
        for name, own in recipes.items()
        for seed in seeds
    }
    results: dict[str, list[Result]] = {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        run = map if jobs == 1 else pool.map
        for path, failure in zip(
            tasks, run(_fit, [data] * len(tasks), tasks, tasks.values()), strict=True
        ):
            if failure:
                warnings.warn(f"{path} is left out. {failure}", stacklevel=1)
                continue
            parts = {name: tasks[path][name] for name in RunFolder(path).read()[0][0].own}
            results.setdefault(path.parent.name, []).append(load(path, **parts))
            if not is_quiet:
                print(f"Finished {path}", file=sys.stderr)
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


def _fit(data: Sequences | None, path: Path, options: Options) -> str | None:
    """Why it failed, if it did."""
    if multiprocessing.parent_process():
        torch.set_num_threads(1)
    try:
        fitting.fit(data, out=path, resume=RunFolder(path).holds_run, progress=False, **options)
    except (UsageError, NumericalError) as error:
        return str(error)
    return None
