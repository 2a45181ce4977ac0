"""Fifteen measured series, each cut into training rows and test forecasts. Time is the row."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import loadmat

import pyro_gpode as pg


@dataclass(frozen=True)
class Task:
    train: pg.Sequences
    test: pg.Sequences
    """One sequence for each origin: `context` rows that are given, and then those to forecast."""
    context: int
    period: int | None = None


def record(y, u=None) -> pg.Sequences:
    y = np.asarray(y, float).reshape(1, len(y), -1)
    return pg.Sequences(y, u=None if u is None else np.asarray(u, float).reshape(1, len(u), -1))


def split(
    whole: pg.Sequences,
    share: float,
    context: int,
    ahead: int | None = None,
    origins: int = 1,
    period: int | None = None,
) -> Task:
    """Train on a first share. Without `ahead` there is one free run to the end."""
    count = whole.t.shape[1]
    cut = int(share * count)
    ahead = ahead or count - cut
    starts = np.linspace(cut, count - ahead, origins).astype(int)
    rows = starts[:, None] + np.arange(-context, ahead)
    test = pg.Sequences(whole.y[0, rows], whole.t[0, rows], whole.u[0, rows])
    return Task(whole.packed(whole.t < cut), test, context, period)


def tanks(folder: Path) -> Task:
    table = pd.read_csv(folder / "cascaded_tanks/dataBenchmark.csv")
    return Task(record(table.yEst, table.uEst), record(table.yVal, table.uVal), 5)


def silverbox(folder: Path, training: int = 8000, testing: int = 2000) -> Task:
    arrays = loadmat(folder / "silverbox/SNLS80mV.mat")
    u, y = arrays["V1"].ravel(), arrays["V2"].ravel()
    parts = slice(40_650, 40_650 + training), slice(105_712, 105_712 + testing)
    return Task(*(record(y[rows], u[rows]) for rows in parts), 50)


def emps(folder: Path) -> Task:
    def thinned(name: str) -> pg.Sequences:
        arrays = loadmat(folder / "emps" / name)
        return record(arrays["qm"][:24_840:10], arrays["vir"][:24_840].reshape(-1, 10).mean(1))

    return Task(thinned("DATA_EMPS.mat"), thinned("DATA_EMPS_PULSES.mat"), 20)


def daisy(folder: Path, name: str, output: str, control: str) -> Task:
    arrays = loadmat(folder / "daisy" / f"{name}.mat")
    return split(record(arrays[output], arrays[control]), 0.5, 30)


def dryer(folder: Path) -> Task:
    u, y = np.loadtxt(folder / "daisy/dryer.dat").T
    return split(record(y, u), 0.5, 30)


def co2(folder: Path) -> Task:
    table = pd.read_csv(folder / "co2/co2.csv")
    weekly = table.co2.set_axis(pd.to_datetime(table.date, format="%Y%m%d"))
    return split(record(weekly.resample("MS").mean().interpolate()), 0.75, 60, 24, 12, period=12)


def blowflies(folder: Path, number: int = 1) -> Task:
    table = pd.read_csv(folder / "blowflies/blowflies.csv", sep=";")
    return split(record(table["count"][table["set"] == number]), 0.7, 30, 19, 12)


def chemostat(folder: Path, name: str = "C1") -> Task:
    table = pd.read_csv(folder / f"chemostat/{name}.csv").to_numpy()
    days = np.arange(int(table[-1, 0]) + 1)
    measured = (table[np.isfinite(table[:, column])][:, [0, column]] for column in (1, 2))
    return split(
        record(np.stack([np.interp(days, *part.T) for part in measured], 1)), 0.7, 30, 7, 12
    )


def columns(path: Path, *names: str) -> pg.Sequences:
    return record(pd.read_csv(path)[list(names)])


def tracked(folder: Path, name: str, share: float, ahead: int) -> Task:
    table = np.loadtxt(folder / f"schmidt_lipson/{name}_h_1.txt", comments="%")
    return split(record(table[:, 2]), share, 30, ahead, 6)


TASKS: dict[str, Callable[[Path], Task]] = {
    "tanks": tanks,
    "silverbox": silverbox,
    "emps": emps,
    "actuator": lambda folder: daisy(folder, "actuator", "p", "u"),
    "drive": lambda folder: daisy(folder, "drive", "z1", "u1"),
    "dryer": dryer,
    "sunspots": lambda folder: split(
        columns(folder / "sunspots/sunspots.csv", "SUNACTIVITY"), 0.715, 30, 11, 30
    ),
    "co2": co2,
    "laser": lambda folder: split(
        record(np.load(folder / "laser/santafe_laser.npy")[:2000]), 0.5, 40, 25, 30
    ),
    "blowflies": blowflies,
    "veilleux": lambda folder: split(
        columns(folder / "veilleux/paramecium_didinium.csv", "paramecium", "didinium"),
        0.65,
        15,
        10,
        8,
    ),
    "enso": lambda folder: split(
        columns(folder / "enso/xro_indices.csv", "Nino34", "WWV"), 0.65, 30, 12, 30, period=12
    ),
    "chemostat": chemostat,
    "spring": lambda folder: tracked(folder, "real_linear", 0.5, 200),
    "swing": lambda folder: tracked(folder, "real_pend", 0.6, 100),
}
