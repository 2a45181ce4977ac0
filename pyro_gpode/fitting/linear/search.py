"""Identify a linear system with as many states as the data supports."""

from __future__ import annotations

import math
from dataclasses import replace

from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.trials import LONG_SEARCH, SHORT_SEARCH
from pyro_gpode.fitting.linear.refining import Refined, refine
from pyro_gpode.fitting.linear.subspace import first_guess, plain_guess, usual_lags
from pyro_gpode.fitting.linear.system import LinearSystem
from pyro_gpode.runtime import progress

SEARCH_ROWS, FINAL_ROWS = 1000, 8000
"""The most rows on which sizes are compared, and on which the chosen one is finished."""

MOST_HIDDEN, MOST_STATES = 7, 12
PATIENCE = 2
"""Larger sizes that are tried after the best. A new oscillation needs two."""

VALUES_PER_PARAMETER = 3
FIRST_STEPS = 2
"""These tell the guesses of one size apart."""

ONE_STEP_RATE = 0.8
"""Per row. A system that is no faster takes one solver step a row, and others take two."""


def by_size(series: Series) -> list[Refined]:
    """A system of each size, from the number of channels up to a little past the best."""
    series = series.shortened(SEARCH_ROWS)
    systems: list[Refined] = []
    largest = max(series.channels, min(series.channels + MOST_HIDDEN, MOST_STATES))
    for size in range(series.channels, largest + 1):
        system = of_size(series, size, systems[-1] if systems else None)
        if systems and VALUES_PER_PARAMETER * system.system.parameters > series.values:
            break
        systems.append(system.beside(systems[-1]) if systems else system)
        if size - smallest_good(systems).system.size >= PATIENCE or progress.is_late(
            progress.PROPOSING
        ):
            break
    return systems


def best_of(systems: list[Refined]) -> Refined:
    active = [refined for refined in systems if not refined.has_idle_states]
    return max(active, key=lambda refined: refined.log_evidence)


def smallest_good(systems: list[Refined]) -> Refined:
    return min(systems, key=lambda refined: refined.criterion)


def of_size(series: Series, size: int, smaller: Refined | None = None) -> Refined:
    """From the best of a few guesses: with a long past, which sees through noise; with a short
    one; and from a `smaller` system."""
    series = series.shortened(SEARCH_ROWS)
    longest = usual_lags(series, size)
    lags = {longest, min(longest, -(-size // series.channels) + 1)}
    guesses = [guess for count in sorted(lags) if (guess := first_guess(series, size, count))]
    if smaller and math.isfinite(smaller.log_likelihood):
        guesses.append(smaller.system.enlarged())
    trials = [_refined(series, guess, FIRST_STEPS) for guess in guesses]
    trials = [trial for trial in trials if math.isfinite(trial.log_likelihood)]
    best = max(trials, key=lambda trial: trial.log_likelihood, default=None)
    return _refined(series, best.system if best else plain_guess(series, size), LONG_SEARCH)


def checked_of_size(series: Series, size: int) -> Refined:
    """With the excess of its evidence, which the system without hidden states shows."""
    system = of_size(series, size)
    return system.beside(of_size(series, series.channels)) if size > series.channels else system


def _refined(series: Series, guess: LinearSystem, iterations: int) -> Refined:
    return refine(series, guess.in_chain(), iterations).whitened()


def finished(series: Series, guess: Refined, max_step: float) -> Refined:
    """The system refined on more rows, at the solver step that the SDE will take."""
    series = replace(series.shortened(FINAL_ROWS), max_step=max_step)
    final = _refined(series, guess.system, SHORT_SEARCH)
    if not math.isfinite(final.log_likelihood):
        raise NumericalError("No linear model fits the data. Use --start slopes.")
    return final
