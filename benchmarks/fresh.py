"""Default settings on freshly drawn systems, against ARX. Each seed draws a new system."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import signal

import pyro_gpode as pg
from benchmarks import systems
from benchmarks.harness import Case, Row, Trial, run
from benchmarks.measured import measured, scored, summarize
from benchmarks.tasks import Task, record, split

Generator = np.random.Generator
ROWS = 900
"""Of which the first 40% are for training. A long test keeps the scores' own noise small."""


def cut(y: np.ndarray, u: np.ndarray | None = None, period: int | None = None) -> Task:
    return split(record(y, u), 0.4, 30, 20, 40, period)


def linear(order: int, driven: bool, rng: Generator) -> Task:
    """Random stable poles, process noise and observation noise, with or without an input."""
    pairs = rng.uniform(0.8, 0.98, order // 2) * np.exp(1j * rng.uniform(0.1, 1.5, order // 2))
    poles = np.poly([*pairs, *pairs.conj(), *rng.uniform(0.3, 0.95, order % 2)]).real
    u = rng.normal(size=ROWS // 3).repeat(3) if driven else None
    shocks = rng.normal(size=ROWS)
    y = signal.lfilter([0, 1], poles, shocks if u is None else u + 0.1 * shocks)
    return cut(y + 0.1 * y.std() * rng.normal(size=ROWS), u)


def limit_cycle(rng: Generator) -> Task:
    """The position alone of a Van der Pol oscillator."""
    damping = rng.uniform(0.5, 2)
    t = rng.uniform(0.2, 0.4) * np.arange(ROWS)
    path = systems.solve(lambda x, v: [v, damping * (1 - x * x) * v - x], [1, 0], t)
    return cut(path[:, 0] + 0.2 * rng.normal(size=ROWS))


def double_well(rng: Generator) -> Task:
    return cut(systems.double_well(int(rng.integers(10**6)), 2 * ROWS)[0].y[0, ::2])


def seasonal(rng: Generator) -> Task:
    """A random monthly pattern on a trend, with correlated noise."""
    t, noise = np.arange(ROWS), signal.lfilter([1], [1, -0.6], 0.3 * rng.normal(size=ROWS))
    pattern = 2 * np.sin(2 * np.pi * t / 12) + 0.5 * rng.normal(size=12)[t % 12]
    return cut(pattern + rng.uniform(0, 0.02) * t + noise, period=12)


def growth(rng: Generator) -> Task:
    t = np.arange(200)
    cycle = 0.4 * np.sin(2 * np.pi * t / rng.uniform(10, 20))
    return split(record(np.exp(0.02 * t + cycle + 0.04 * rng.normal(size=200))), 0.6, 30, 20, 20)


def wild_values(trial: Trial) -> Row:
    """Student-t noise on 115 rows of a cycle, without and with three wild values."""
    rng = np.random.default_rng(trial.seed)
    y = np.sin(np.arange(160) / 3) + 0.1 * rng.normal(size=160)
    spoiled = y.copy()
    spoiled[rng.choice(115, 3, replace=False)] += rng.choice([-1, 1], 3) * rng.uniform(8, 50, 3)
    test = split(record(y), 115 / 160, 115, 45)
    row = {}
    for name, values in (("clean", y), ("wild", spoiled)):
        result = trial.fit(record(values[:115]), likelihood="student-t")
        asked = Task(test.train, pg.Sequences(values[None, :, None]), 115)
        row[f"crps_{name}"] = scored(result, asked)["crps"]
    return row


def drawn(draw: Callable[[Generator], Task], number: int, trial: Trial) -> Row:
    return measured(lambda _: draw(np.random.default_rng([trial.seed, number])), trial)


DRAWS: dict[str, Callable[[Generator], Task]] = {
    **{f"linear-{order}": partial(linear, order, order % 2 == 1) for order in range(2, 7)},
    "limit-cycle": limit_cycle,
    "double-well": double_well,
    "seasonal": seasonal,
    "growth": growth,
    "white-noise": lambda rng: cut(rng.normal(size=ROWS)),
}
CASES: dict[str, Case] = {
    name: partial(drawn, draw, number) for number, (name, draw) in enumerate(DRAWS.items())
}

if __name__ == "__main__":
    table = run(__doc__, CASES | {"wild-values": wild_values})
    if "ratio" in table:
        summarize(table.dropna(subset="ratio"))
