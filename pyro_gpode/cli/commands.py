"""The commands. Each takes the options that the user gave."""

import json
import shlex
import sys
import time
from dataclasses import fields
from itertools import count, cycle
from pathlib import Path
from typing import Any

from pyro_gpode import datasets, fitter, plots
from pyro_gpode.cli import comparisons, explanation, report, scenario
from pyro_gpode.cli.showing import showing
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.observation import Vectors
from pyro_gpode.data.outputs import check_output, output_file
from pyro_gpode.data.readers import read
from pyro_gpode.data.readers.new_data import read_like
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting import export
from pyro_gpode.plots import style
from pyro_gpode.result import Result, load
from pyro_gpode.runs.folder import FIGURES, RunFolder
from pyro_gpode.runtime.ranks import leave, ranks
from pyro_gpode.settings import Reading, flag, number

Options = dict[str, Any]

TRAINED, HELD_OUT = 300, 60
"""The sequences of a `--dataset`."""


def fit(options: Options) -> None:
    started, reading, sources = time.monotonic(), _reading(options), options.pop("data")
    samples, progress = options.pop("samples", None), not options.pop("quiet", False)
    if samples is not None:
        number("samples", samples, int, 1, 10**7)
    if options.get("resume") and "out" not in options:
        raise UsageError("--resume needs the run's folder as --out.")
    out = options.setdefault(
        "out", next(p for n in count(1) if not (p := Path("runs") / f"{n:03}").exists())
    )
    folder, data = RunFolder(out), _training_data(sources, reading, options)
    try:
        result = fitter.fit(data, progress=progress, **options)
        if ranks()[0] == 0:
            with folder.locked():
                print(report.write(result, folder, samples, started))
    except KeyboardInterrupt:
        own = [
            part
            for name in ("model", "guide")
            if str(options.get(name)).endswith(".py")
            for part in (flag(name), options[name])
        ]
        again = shlex.join(["pyro-gpode", "fit", "--out", str(out), "--resume", *own])
        raise KeyboardInterrupt(
            f"The run is saved. To go on: {again}" if folder.can_resume else ""
        ) from None
    finally:
        leave()


def predict(options: Options) -> None:
    out, plot = options.get("out"), options.get("plot")
    if out is None and plot is None:
        raise UsageError("predict needs --out FILE, ending in .npz or .csv, or --plot FILE.")
    result, data = _opened(options["run"], options)
    shown = result.data.observation
    # Where the forecast has no table, that of a track is meant.
    tracked = out is not None and out.suffix.lower() == ".csv" and ".csv" not in shown.formats
    for path, check in ((out, export.check_format), (plot, style.check_format)):
        if path is not None:
            check(path, Vectors() if tracked else shown)
            check_output(path, *_sources(result, data))
    (_write_track if tracked else _write_forecast)(result, data, options)
    print("Wrote " + " and ".join(str(path) for path in (out, plot) if path), file=sys.stderr)


def _write_forecast(result: Result, data: Any, options: Options) -> None:
    prior, plot = options.get("prior_predictive", False), options.get("plot")
    asked = {name: options[name] for name in ("until", "only_future") if name in options}
    predicted = result.predict(data, prior=prior, **asked, **_sampling(options))
    if "out" in options:
        predicted.save(options["out"])
    if plot and plot.suffix.lower() == ".gif":
        plots.animate(predicted, plot)
    elif plot:
        figure = plots.forecast(predicted, showing(result).trained_span, options.get("channels"))
        style.save(figure, plot, predicted.data.labels)


def _write_track(result: Result, data: Any, options: Options) -> None:
    for name in options.keys() & {"prior_predictive", "moments", "only_future"}:
        raise UsageError(f"{flag(name)} does not apply to a track. Write frames to .npz instead.")
    asked = {name: options[name] for name in ("context", "until", "seed") if name in options}
    track = result.track(data, num_samples=options.get("samples", 200), **asked)
    export.save_table(track, options["out"], *_sources(result, data))
    if "plot" in options:
        figure = plots.track(track, result._asked(data, None))
        style.save(figure, options["plot"], *_sources(result, data))


def evaluate(options: Options) -> None:
    result, data = _opened(options["run"], options)
    print(json.dumps(result.evaluate(data, **_sampling(options)), indent=1))


def backtest(options: Options) -> None:
    figure = options.get("out", options["run"] / FIGURES / "backtest.png")
    style.check_format(figure)
    result, data = _opened(options["run"], options)
    scores = result.backtest(
        data, options.get("horizon"), options.get("origins"), **_sampling(options)
    )
    print(json.dumps(scores, indent=1))
    style.save(plots.backtest(scores), figure, *_sources(result, data))
    print(f"Wrote {figure}", file=sys.stderr)


def explain(options: Options) -> None:
    figures = options["run"] / FIGURES
    page = options.get("out", figures / "explain.html")
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{page} must end in .html.")
    result = _opened(options["run"], options | {"data": []})[0]
    sections = explanation.sections(result)
    print(explanation.as_text(sections))
    with output_file(page, result.data.labels) as file:
        file.write(explanation.as_page(options["run"].resolve().name, sections))
    for section in sections:
        if section.title == "Equilibria" and section.figure and "out" not in options:
            style.save(section.figure, figures / "portrait.png", result.data.labels)
    print(f"Wrote {page}", file=sys.stderr)


def simulate(options: Options) -> None:
    stated = {name: options.pop(name, None) for name in ("inputs", "doses")}
    result = _opened(options["run"], options | {"data": []})[0]
    trained = result._record.modelled
    for name, check in (("out", export.check_format), ("plot", style.check_format)):
        if name in options:
            check(options[name], trained.observation)
            check_output(options[name], result.data.labels)
    times, inputs = scenario.schedule(trained, options | stated)
    start = scenario.numbers_by_name(options.get("start", ""), "--start")
    simulated = result.simulate(
        start, times, inputs, options.get("samples", 200), options.get("seed", 0)
    )
    if "out" in options:
        simulated.save(options["out"])
    if "plot" in options:
        figure = plots.forecast(simulated, channels=options.get("channels"))
        style.save(figure, options["plot"], result.data.labels)
    if not options.keys() & {"out", "plot"}:
        table = simulated.to_frame()
        shown = table[[name for name in table if not name.endswith(("_q25", "_q50", "_q75"))]]
        print(shown.to_string(index=False, float_format="{:.5g}".format))


def compare(options: Options) -> None:
    """A folder of runs, as `grid` makes them, is one recipe at several seeds."""
    figure = options.get("out", Path("compare.png"))
    style.check_format(figure)
    recipes: dict[str, list[Result]] = {}
    files = {name: cycle(options.pop(name)) for name in ("model", "guide") if name in options}
    for given in options["runs"]:
        inner = [path for path in sorted(given.glob("*/")) if RunFolder(path).holds_run]
        paths = [given] if RunFolder(given).holds_run else inner or [given]
        own = {k: next(files[k]) for k in RunFolder(paths[0]).read()[0][0].own if k in files}
        try:
            opened = [_opened(path, options | own) for path in paths]
        except UsageError as error:
            raise UsageError(f"{given}: {error}") from None
        recipes[str(given)], data = [result for result, _ in opened], opened[0][1]
    comparisons.show(recipes, data, options, figure)


def grid(options: Options) -> None:
    reading, sources = _reading(options), options.pop("data")
    comparisons.run_grid(_training_data(sources, reading, options), options)


def _training_data(sources: list[str], reading: Options, options: Options) -> Sequences | None:
    """None stands for the built-in digits."""
    if name := options.pop("dataset", None):
        if sources:
            raise UsageError("--dataset takes the place of DATA. Give one of them.")
        options.setdefault("holdout", f"sequences:{HELD_OUT}")
        return getattr(datasets, name)(TRAINED + HELD_OUT)
    if not sources:
        return None
    folder = RunFolder(options["out"])
    folder.check_apart_from(sources)
    if options.get("resume") and folder.holds_run:
        data = read_like(sources, folder.read()[0][0].data, **reading)
    else:
        data = read(sources, **reading)
    print(f"Read {data.describe()}.", file=sys.stderr)
    return data


def _reading(options: Options) -> Options:
    """Take the options of `read` out of the rest."""
    reading = {f.name: options.pop(f.name) for f in fields(Reading) if f.name in options}
    if reading and not options["data"]:
        raise UsageError(f"{flag(next(iter(reading)))} says how to read DATA, but none is given.")
    return reading


def _opened(path: Path, options: Options) -> tuple[Result, Any]:
    reading = _reading(dict(options))
    parts = ("device", "model", "guide", "backend", "solver", "unfinished")
    result = load(path, **{k: options[k] for k in parts if k in options})
    result._require_finished()
    return result, read_like(options["data"], result.data, **reading) if options["data"] else None


def _sources(result: Result, data: Sequences | None) -> list[Labels]:
    """The labels of all the data that a command has read."""
    return [result.data.labels] if data is None else [result.data.labels, data.labels]


def _sampling(options: Options) -> Options:
    return {k: options[k] for k in ("context", "seed", "moments") if k in options} | {
        "num_samples": options.get("samples")
    }
