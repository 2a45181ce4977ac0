"""The argument parser. Most of its options come from the tables in `settings`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from pyro_gpode import __version__
from pyro_gpode.settings import Reading, Settings, flag
from pyro_gpode.tables import SOLVERS

_COMMANDS = {
    "fit": "train on DATA, or on the built-in rotating digits, and write a run folder",
    "predict": "write posterior predictive samples to .npz, or means and quantiles to .csv",
    "evaluate": "print the forecast's scores and the baselines' as JSON",
    "backtest": "score forecasts from rolling origins, by horizon, as JSON and a figure",
    "explain": "print the summary, equilibria and equations, and write them as one HTML page",
    "simulate": "run the system from a stated state, under stated inputs or doses",
    "compare": "set several runs side by side, in a table and a figure",
    "grid": "fit each combination of guides, priors and seeds, and compare them",
}
_DATA = "tables, .npz files, videos or folders of frames"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help.\n")


def parse(argv: list[str]) -> dict[str, Any]:
    """The options that were given, and the `command`, which is `fit` if none is named."""
    command, rest = (argv[0], argv[1:]) if argv and argv[0] in _COMMANDS else ("fit", argv)
    overview = "commands, each with its own --help:\n" + "\n".join(
        f"  {k:9} {v}" for k, v in _COMMANDS.items()
    )
    operands = {"fit": "[DATA ...]", "grid": "[DATA ...]", "compare": "RUN ..."}.get(
        command, "RUN [DATA ...]"
    )
    takes_data = command not in ("explain", "simulate")
    parser = _Parser(
        prog=f"pyro-gpode {command}",
        usage=f"%(prog)s {operands if takes_data else 'RUN'} [options]",
        description=_COMMANDS[command]
        if rest is not argv
        else overview + "\n\nWith no command, fit runs. Its options follow.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    if command in ("fit", "grid"):
        _add_fit(parser, command)
    elif takes_data:
        _add_use(parser, command)
    else:
        _add_question(parser, command)
    if takes_data:
        _add_table(parser, Reading)
    return vars(parser.parse_intermixed_args(rest)) | {"command": command}


def _add_fit(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("data", nargs="*", default=[], metavar="DATA", help=_DATA)
    add("--dataset", choices=("pendulum", "digits", "balls"), help="generated images, for DATA")
    add("--holdout", help="a share or count to keep back and score; also tail:0.2 or sequences:3")
    if command == "grid":
        add("--out", type=Path, required=True, help="a folder for the runs; it keeps finished ones")
        for name in ("guides", "priors", "inducing-guides"):
            add(f"--{name}", metavar="A,B", help="those to try")
        add("--seeds", type=int, metavar="N", help="how many of each (default: 3)")
        add("--cluster", metavar="ADDRESS", help="of a Dask scheduler, whose workers do the fits")
    else:
        add(
            "--out",
            type=Path,
            metavar="RUN",
            help="the run folder (default: a new one under runs/)",
        )
        add("--resume", action="store_true", help="go on from the run's last checkpoint")
        add("--overwrite", action="store_true", help="replace the run in --out")
    add("--jobs", type=int, metavar="N", help="processes at a time (default: one for each core)")
    add("--time-limit", type=float, metavar="S", help="seconds, after which a fit ends at its best")
    add("--samples", type=int, help="for the closing scores and figures")
    add("--quiet", action="store_true", help="show no progress bar")
    _add_table(parser, Settings)


def _add_use(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    if command == "compare":
        add("runs", nargs="+", type=Path, metavar="RUN")
        add(
            "--data",
            nargs="+",
            default=[],
            help=f"{_DATA} to score all runs on (default: each run's own)",
        )
        add("--out", "--plot", type=Path, metavar="FILE", help="the figure (default: compare.png)")
    else:
        add("run", type=Path, metavar="RUN")
        add(
            "data",
            nargs="*",
            default=[],
            metavar="DATA",
            help=f"{_DATA} (default: the held-out or training data)",
        )
    if command == "backtest":
        add("--horizon", metavar="H", help="rows, or for dates a duration (default: the run's)")
        add("--origins", type=int, metavar="N", help="at most so many (default: 20)")
        add("--out", "--plot", type=Path, metavar="FILE", help="default: RUN/figures/backtest.png")
    else:
        text = "give the forecast only the first K rows that hold a value"
        add("--context", type=int, metavar="K", help=text)
        add("--moments", choices=("linearized", "cubature", "euler-maruyama"), help="for the SDE")
    if command == "predict":
        add("--out", type=Path, metavar="FILE", help=".npz or .csv")
        add("--plot", type=Path, metavar="FILE", help=".png, .pdf or .svg; for images also .gif")
        add("--channels", metavar="A,B", help="those to plot (default: the first six)")
        add("--until", metavar="T", help="go on past the data's times to this time or date")
        add("--only-future", action="store_true", help="leave out the rows that are given")
        add("--prior-predictive", action="store_true", help="draw from the prior instead")
    add("--samples", type=int, help="default: 200, or 16 for images")
    add("--seed", type=int, help="default: 0")
    _add_loading(parser, command)


def _add_question(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    if command == "explain":
        add("--out", type=Path, metavar="FILE", help="default: RUN/figures/explain.html")
    else:
        add("--start", metavar="A=X,B=Y", help="states; the others are drawn given these")
        add("--from", metavar="T", help="the time of the start (default: the data's first)")
        add("--until", metavar="T", required=True, help="the last time or date")
        add("--every", metavar="DT", help="the time between rows (default: the data's)")
        add("--inputs", metavar="U=X", help="steady inputs (default: their training means)")
        add("--doses", metavar="AMT=X@T,...", help="each amount, with its time")
        add("--out", type=Path, metavar="FILE", help=".npz or .csv (default: print the table)")
        add("--plot", type=Path, metavar="FILE", help=".png, .pdf or .svg")
        add("--channels", metavar="A,B", help="those to plot (default: the first six)")
        add("--samples", type=int, help="default: 200")
        add("--seed", type=int, help="default: 0")
    _add_loading(parser, command)


def _add_loading(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("--backend", choices=("auto", "torch", "fused"), help="default: as in training")
    add("--solver", choices=SOLVERS, help="default: as in training")
    add("--device", help="cpu (default) or cuda")
    add("--unfinished", action="store_true", help="use a run whose training was stopped early")
    for name in ("model", "guide"):
        several, text = command == "compare", f"the {name} file that the run was trained with"
        if several:
            text += "; once, or for each run that needs one"
        add(f"--{name}", action="append" if several else "store", metavar="FILE.py", help=text)


def _add_table(parser: argparse.ArgumentParser, table: type) -> None:
    groups: dict[str, Any] = {}
    for option in fields(table):
        about = option.metadata
        if about["kind"] is None:
            continue
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        # One that is left to the data can be ruled out too.
        is_open = option.default is None
        how: dict[str, Any] = {
            "action": argparse.BooleanOptionalAction if is_open else "store_true"
        }
        text = about["help"] + (
            f" (default: {option.default})" if option.default not in (None, False) else ""
        )
        if about["kind"] is not bool:
            how = {
                "type": about["kind"],
                "metavar": "|".join(map(str, about["choices"]))
                or {int: "N", float: "X"}.get(about["kind"]),
            }
        names = ["--colour", "--color"] if option.name == "colour" else [flag(option.name)]
        groups[about["group"]].add_argument(*names, help=text, **how)
