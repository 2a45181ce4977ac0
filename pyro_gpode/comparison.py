"""Several fits side by side, on data that none of them has seen."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from pyro_gpode.analysis.summary import description
from pyro_gpode.data.angles import unwrapped
from pyro_gpode.data.identity import rows_seen
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.held_out import log_weights
from pyro_gpode.forecasting.pooling import answers
from pyro_gpode.forecasting.scores import Scores
from pyro_gpode.models.likelihoods import Bernoulli, Gaussian, Likelihood, Poisson
from pyro_gpode.result import Result, load

Fit = Result | str | os.PathLike[str]

PARTS = "inducing_guide", "likelihood", "decoder", "physics", "scale", "log", "start", "guide_start"
"""Those that a summary's first line leaves out."""


class Compared(NamedTuple):
    table: pd.DataFrame
    first_scores: dict[str, Scores]
    """Of each recipe's first fit."""


def compare(
    fits: Mapping[str, Fit | Sequence[Fit]],
    data: Any = None,
    *,
    context: int | None = None,
    num_samples: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """One table of how well each model, prior or guide does on unseen data, the best first.

    Args:
        fits: By name, a result or its run folder. A list is one recipe at several seeds.
        data: Anything that `read` takes. By default the data that the fits held out.
        context: The rows given to each forecast. By default the most that any fit asks for.
        num_samples: Of each forecast.
        seed: Of all draws.

    Returns:
        A row for each name. `log_likelihood` is that of a whole new sequence, in the user's units,
        as a mean over sequences and seeds, and `elbo` is its lower bound. `behind` is the distance
        to the best. `mse`, `crps` and `coverage90` are as in `Result.evaluate`, and `seconds` is a
        fit's time. Columns that end in `_se` hold standard errors over sequences and seeds. Last
        comes a column for each part in which the fits differ, whether it was given or chosen.

    Example:
        >>> priors = ["rbf", "divergence-free"]
        >>> pg.compare({p: pg.fit(data, prior=p, holdout=0.25) for p in priors})
    """
    if not isinstance(fits, Mapping) or not fits:
        raise UsageError('Give the fits by name, as in {"rbf": a, "linear": [b, c]}.')
    recipes = {name: _results(name, given) for name, given in fits.items()}
    return compared(recipes, data, context, num_samples, seed).table


def compared(
    recipes: dict[str, list[Result]],
    data: Any,
    context: int | None,
    samples: int | None,
    seed: int,
    moments: str | None = None,
) -> Compared:
    results = [result for group in recipes.values() for result in group]
    tests = [result._to_score(data, context) for result in results]
    if len({asked.fingerprint for asked, _ in tests}) > 1:
        raise UsageError(
            "These fits have different data to be scored on. Give them all the same --holdout, or "
            "give --data that none of them was trained on."
        )
    given = reduce(np.maximum, (own for _, own in tests))
    seen = reduce(
        np.maximum, (rows_seen(a, r.data) for r, (a, _) in zip(results, tests, strict=True))
    )
    seen = np.where(seen == tests[0][0].observed.sum(1), 0, seen)  # of which a warning has told
    kinds = {_kind_of_likelihood(result) for result in results}
    asked = iter(asked for asked, _ in tests)
    by_sequence, rows = {}, {}
    first_scores: dict[str, Scores] = {}
    for name, group in recipes.items():
        each = []
        for result, own in zip(group, asked, strict=False):
            scores = result._scores(own, given, samples, seed, moments)
            first_scores.setdefault(name, scores)
            each.append(_likelihoods(result, own, seen, seed, kinds) | scores.by_sequence())
            each[-1]["summary"] = np.array(
                [scores.summary[key] for key in ("mse", "crps", "coverage90")]
            )
        by_sequence[name] = values = {key: np.array([one[key] for one in each]) for key in each[0]}
        mse, crps, coverage = values["summary"].mean(0)
        rows[name] = {
            "log_likelihood": values["log_likelihood"].mean(),
            "log_likelihood_se": _standard_error(values["log_likelihood"]),
            "elbo": values["elbo"].mean(),
            "mse": mse,
            "mse_se": _standard_error(values["mse"]),
            "crps": crps,
            "crps_se": _standard_error(values["crps"]),
            "coverage90": coverage,
            "seconds": np.mean([result.seconds for result in group]),
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    table = table.sort_values(["log_likelihood", "crps"], ascending=[False, True])
    best, *others = (by_sequence[name]["log_likelihood"] for name in table.index)
    table.insert(2, "behind", table.log_likelihood.iloc[0] - table.log_likelihood)
    table.insert(3, "behind_se", [0.0, *(_standard_error(other, best) for other in others)])
    parts = pd.DataFrame({name: _parts(group) for name, group in recipes.items()}).T
    return Compared(table.join(parts.loc[:, parts.nunique() > 1]), first_scores)


def _parts(results: list[Result]) -> dict[str, str]:
    """What a recipe's fits are made of. Seeds may have chosen differently."""
    each = [
        description(result) | {name: _named(getattr(result.plan, name)) for name in PARTS}
        for result in results
    ]
    return {name: " or ".join(dict.fromkeys(str(one[name]) for one in each)) for name in each[0]}


def _named(value: Any) -> str:
    return str(value) if isinstance(value, str | bool | None) else "own"


def _results(name: str, given: Any) -> list[Result]:
    group = list(given) if isinstance(given, list | tuple) else [given]
    if not group or not all(isinstance(one, Result | str | os.PathLike) for one in group):
        raise UsageError(f"{name!r} must be a result, a run folder, or a list of them.")
    return [one if isinstance(one, Result) else load(one) for one in group]


def _kind_of_likelihood(result: Result) -> type[Likelihood]:
    """Only likelihoods of one kind are in the same unit."""
    kinds = (kind for kind in (Poisson, Bernoulli) if isinstance(result.model.likelihood, kind))
    return next(kinds, Gaussian)


def _likelihoods(
    result: Result, data: Sequences, seen: np.ndarray, seed: int, kinds: set[type[Likelihood]]
) -> dict[str, np.ndarray]:
    """Each is `(sequence,)`, in a unit that all these `kinds` of likelihood share."""
    if len(result.members) > 1:
        found = answers(result.members, lambda one: _likelihoods(one, data, seen, seed, kinds))
        shares = np.array([weight for weight, _ in found])
        return {
            name: logsumexp(np.stack([own[name] for _, own in found], -1), -1, b=shares)
            for name in found[0][1]
        }
    # A tracker's places give the frames no likelihood, and Bernoulli's is no density of grey.
    if result._record.view.scene is not None or kinds > {Bernoulli}:
        return dict.fromkeys(("log_likelihood", "elbo"), np.full(len(data), np.nan))
    data, log_width = unwrapped(data, result.model.scaling.angles), np.zeros(len(data))
    if Poisson in kinds and _kind_of_likelihood(result) is Gaussian:
        data, log_width = _dequantized(data, result.model.scaling.log, seen, seed)
    weights = log_weights(result._posterior, data, seen, seed) + log_width
    return {
        "log_likelihood": logsumexp(weights, 0) - math.log(len(weights)),
        "elbo": weights.mean(0),
    }


def _dequantized(
    data: Sequences, is_positive: bool, seen: np.ndarray, seed: int
) -> tuple[Sequences, np.ndarray]:
    """Each count moved at random among the numbers that round to it, and for each sequence the
    log volume of those of its new rows. A density there, times that volume, is on average a lower
    bound of the counts' probability (Theis et al., 2016)."""
    low = (data.y - 0.5).clip(0 if is_positive else -np.inf)
    widths = data.y + 0.5 - low
    y = low + widths * np.random.default_rng(seed).random(data.y.shape)
    is_new = (data.observed.cumsum(1) > seen[:, None])[..., None]
    return Sequences(y, data.t, data.u, data.labels), np.nansum(np.log(widths) * is_new, (1, 2))


@np.errstate(invalid="ignore")
def _standard_error(values: np.ndarray, other: np.ndarray | None = None) -> float:
    """Of the mean of `(seed, sequence)`, or of its difference from that of `other`.

    What makes a sequence hard for both cancels in the difference. It is NaN for a single value.
    """
    by_sequence = values.mean(0) - (0 if other is None else other.mean(0))
    samples = [by_sequence, values.mean(1), *([] if other is None else [other.mean(1)])]
    variances = [pd.Series(sample).sem() ** 2 for sample in samples]
    return math.sqrt(pd.Series(variances).sum(min_count=1))
