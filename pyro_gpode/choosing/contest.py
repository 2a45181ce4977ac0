"""The choice for vectors: follow the recipes, compare, and fit the winner to all rows."""

from __future__ import annotations

import warnings
from contextlib import suppress
from dataclasses import replace

from pyro_gpode.choosing.candidate import Candidate
from pyro_gpode.choosing.entries import Entries
from pyro_gpode.choosing.recipes import RECIPES, is_explained
from pyro_gpode.choosing.variants import likelihoods_to_try
from pyro_gpode.data.outliers import without_wild_values
from pyro_gpode.errors import NumericalError
from pyro_gpode.runs.record import Choice

LOST_GROUND = 1.2
"""Times the winner's CRPS on trial: the most that it may have once it is fitted to all rows."""

BASELINE_WINS = 1.15
"""Times the autoregression's CRPS. Past this the user is told."""


def run_contest(entries: Entries) -> tuple[Candidate, Choice]:
    """The winner, ready to be trained on all rows."""
    entries = _with_best_likelihood(entries)
    why = "no other candidate clearly forecasts better"
    for recipe in RECIPES:
        recipe(entries)
        if is_explained(entries):
            why = "the rows follow one path, with white noise"
            break
    return _finish(entries, entries.best(entries.eligible), why)


def _with_best_likelihood(entries: Entries) -> Entries:
    """Linear models, which are quick, settle the likelihood of all candidates."""
    others = likelihoods_to_try(entries.data, entries.asked)
    if not others:
        return entries
    entries.add({"start": "linear-only"})
    for name in others:
        entries.add({"start": "linear-only", "likelihood": name})
    if not entries.candidates:
        return entries
    winner = entries.best(entries.candidates)
    likelihood = winner.options.get("likelihood")
    common = entries.common | ({"likelihood": likelihood} if likelihood else {})
    if entries.validation and likelihood == "student-t":
        # Wild values would decide the scores, and they are no candidate's fault.
        validation = entries.validation.on(without_wild_values(entries.data))
        return replace(entries, common=common, validation=validation, candidates=[])
    return replace(entries, common=common, candidates=[winner])


def _finish(entries: Entries, winner: Candidate, why: str) -> tuple[Candidate, Choice]:
    if entries.validation is None:
        why = "the data is too short to keep rows back, and this model has the most evidence"
        winner.explained(f"{winner.name}: {why}")
        return winner, winner.choice({})
    horizon, crps, baseline = entries.validation.horizon, winner.crps, entries.baseline
    if crps > BASELINE_WINS * baseline:
        warnings.warn(
            f"An autoregression forecast the rows kept back better than the chosen model, with "
            f"a CRPS of {baseline:.3g} against {crps:.3g}.",
            stacklevel=1,
        )
    final = _on_all_rows(entries, winner)
    if final.plan.from_laplace and final.settled.found is winner.settled.found:
        why += ". Fitted to the rows kept back too, it forecast worse, so it leaves them out"
    final.explained(
        f"{final.name}: {why}. Its CRPS up to {horizon} row(s) ahead, on the rows kept back, "
        f"is {crps:.3g}, against {baseline:.3g} for an autoregression",
        horizon,
    )
    return final, final.choice(entries.scores | {"autoregression": baseline})


def _on_all_rows(entries: Entries, winner: Candidate) -> Candidate:
    """A search that goes on may end at another field. If that forecasts the rows kept back
    clearly worse, though it has seen them, the winner stays as it was tried."""
    assert entries.validation is not None
    if winner.plan.from_laplace or winner.is_linear:
        with suppress(NumericalError):
            again = winner.fitted_again(entries.data, entries.asked, entries.groundwork)
            if again.is_deterministic:
                return again
            again.validate(entries.validation)
            if again.crps <= LOST_GROUND * winner.crps:
                return again
    return winner.going_on(entries.data)
