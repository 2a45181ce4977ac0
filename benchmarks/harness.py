"""What the benchmarks share: their command line, their tables, and a timed fit."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pyro_gpode as pg

ROOT = Path(__file__).parents[1]
Row = dict[str, float]


@dataclass(frozen=True)
class Trial:
    """One case at one seed."""

    name: str
    seed: int
    data: Path
    out: Path
    steps: int | None
    verbose: bool = False

    def fit(self, data: pg.Sequences, file: str | None = None, **options: Any) -> pg.Result:
        """`file` is the path of a model file, from the repository's root and without `.py`."""
        options |= {"model": ROOT / f"{file}.py"} if file else {}
        options |= {"steps": self.steps} if self.steps else {}
        result = pg.fit(data, seed=self.seed, progress=self.verbose, **options)
        if data.is_images:
            show("  best score by way of reading", by_reading(result.choice.scores))
        return result

    def figure(self, suffix: str = "") -> Path:
        return self.out / f"{self.name}{suffix}.png"


Case = Callable[[Trial], Row]


def run(about: str | None, cases: dict[str, Case], seeds: dict[str, int] | int = 3) -> pd.DataFrame:
    """Run the cases that the command line names. `seeds` says how many each gets by default."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(cases)}")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the public data sets")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="for figures")
    parser.add_argument("--steps", type=int, help="train for this long instead, to try it out")
    parser.add_argument("--verbose", action="store_true", help="show the choice and the progress")
    options = parser.parse_args()
    for name in set(options.cases) - cases.keys():
        parser.error(f"there is no case {name}")
    table = []
    for name in options.cases or cases:
        rows = {}
        for seed in options.seeds or range(seeds if isinstance(seeds, int) else seeds.get(name, 3)):
            started = time.monotonic()
            row = cases[name](
                Trial(name, seed, options.data, options.out, options.steps, options.verbose)
            )
            rows[seed] = row | {"seconds": round(time.monotonic() - started)}
            show(f"{name}, seed {seed}", rows[seed])
            table.append({"case": name} | rows[seed])
        if len(rows) > 1:
            for summary, row in pd.DataFrame(rows).T.agg(["mean", "median"]).iterrows():
                show(f"{name}, {summary}", row.to_dict())
    return pd.DataFrame(table)


def by_reading(scores: dict[str, float]) -> Row:
    best: Row = {}
    for name, score in sorted(scores.items(), key=lambda pair: pair[1]):
        best.setdefault(name.split(", order")[0], score)
    return best


def show(title: str, row: Row) -> None:
    print(f"{title}: " + ", ".join(f"{key} {value:.4g}" for key, value in row.items()), flush=True)


def errors(found: pg.Forecast, truth: np.ndarray, rows: Any = slice(None)) -> Row:
    """The squared errors of the mean and of single samples, over some rows of each sequence."""
    return {
        "mse": float(np.mean((found.mean[:, rows] - truth) ** 2)),
        "mse_per_sample": float(np.mean([(s[:, rows] - truth) ** 2 for s in found.samples])),
    }


def beside_trivial(scores: dict[str, Any], key: str = "mse") -> Row:
    """The main scores of `evaluate`, and those of the trivial forecasts."""
    kept = {name: scores[name] for name in (key, "mse_per_sample", "coverage90")}
    return kept | {f"{key}_{name}": other[key] for name, other in scores["trivial"].items()}
