"""A sparse polynomial for each rate, fitted to the drawn fields where the data lies."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import pandas as pd
import torch

from pyro_gpode.analysis.space import NO_DYNAMICS, Space
from pyro_gpode.errors import check_size

COLUMNS = {"state": str, "term": str, "mean": float, "q05": float, "q95": float, "explained": float}
MOST_POINTS, MOST_CANDIDATES, MOST_TERMS, BEAM = 600, 500, 6, 40

TERM_GAIN = 1.5
"""A term must divide the misfit by this, with the posterior's own variance added to the misfit."""

DEGREE_COST = 0.2
"""Each of its factors counts as this share of a term more. Far from 0, any power of a variable
looks like a straight line, and the plainest should stand for it."""

LEAST_EXPLAINED, NEGLIGIBLE = 0.9, 1e-4
"""Shares of a rate's mean square."""

INDEPENDENT_MISFITS = 12
"""What a polynomial leaves of a smooth field varies slowly, like so many independent values."""


@torch.inference_mode(False)
@torch.no_grad()
def equations(space: Space, degree: int, count: int, seed: int) -> pd.DataFrame:
    rows: list[tuple[object, ...]] = []
    names, hidden = space.names[: space.meaningful], space.names[space.meaningful :]
    if not space.shows_dynamics:
        warnings.warn(NO_DYNAMICS, stacklevel=1)
    elif hidden:
        warnings.warn(
            f"The model has {len(hidden)} hidden coordinate(s), which have no meaning of their own "
            "and so are in no equation.",
            stacklevel=1,
        )
    if space.shows_dynamics and names:
        plan = space.posterior.model.plan
        if plan.start == "linear-only" and (plan.scale != "plain" or plan.log):
            warnings.warn(
                "The model is linear on a curved scale, so the equations' curved terms come from "
                "that scale. The data was not enough to show a curve of its own.",
                stacklevel=1,
            )
        some = slice(None, None, len(space.states) // MOST_POINTS + 1)
        states, inputs = space.states[some], space.inputs[some]
        held = space.posterior.model.process.units.inputs_to_user(inputs).double().cpu().numpy()
        variables = np.hstack([space.units.to_user(states)[:, : len(names)], held])
        monomials = _Monomials.up_to_degree(variables, names + space.data.labels.held, degree)
        rates = space.rates(states, inputs, count, seed)
        for place, name in enumerate(names):
            rows += _equation(name, monomials, rates[..., place], seed)
    return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)


@dataclass(frozen=True)
class _Monomials:
    products: list[tuple[int, ...]]
    """Each as the places of its factors."""
    names: list[str]
    design: np.ndarray
    centred: np.ndarray
    """Both `(point, monomial)`: of the variables, and of their distances from their means."""

    @classmethod
    def up_to_degree(cls, variables: np.ndarray, names: list[str], degree: int) -> _Monomials:
        varying = np.flatnonzero(np.ptp(variables, axis=0) > 0).tolist()
        remedy = "Ask for a lower degree."
        check_size(
            math.comb(len(varying) + degree, degree), "The number of terms", remedy, MOST_CANDIDATES
        )
        products = [
            p for size in range(degree + 1) for p in combinations_with_replacement(varying, size)
        ]
        terms = [
            "*".join(
                names[k] if power == 1 else f"{names[k]}^{power}" for k, power in Counter(p).items()
            )
            for p in products
        ]
        design, centred = (
            np.column_stack([values[:, list(p)].prod(1) for p in products])
            for values in (variables, variables - variables.mean(0))
        )
        return cls(products, [term or "1" for term in terms], design, centred)

    def with_divisors(self, chosen: list[int]) -> list[int]:
        """The terms that these become when the variables are shifted."""
        factors = [Counter(self.products[k]) for k in chosen]
        return [k for k, p in enumerate(self.products) if any(Counter(p) <= f for f in factors)]


def _equation(
    name: str, monomials: _Monomials, rates: np.ndarray, seed: int
) -> list[tuple[object, ...]]:
    """`rates` is `(draw, point)`. Points count by how sure the posterior is of them."""
    rate_variances = rates.var(0)
    weights = (
        rate_variances
        + np.median(rate_variances)
        + NEGLIGIBLE**2 * np.square(rates).mean()
        + 1e-300
    ) ** -0.5
    design, centred = (part * weights[:, None] for part in (monomials.design, monomials.centred))
    rates, sizes = rates * weights, np.linalg.norm(design, axis=0)
    design, mean = design / sizes, rates.mean(0)
    total, costs = mean @ mean, np.array([1 + DEGREE_COST * len(p) for p in monomials.products])
    floor = rates.var(0).sum() + NEGLIGIBLE * total + 1e-300

    def score(terms: list[int]) -> float:
        left = mean - design[:, terms] @ np.linalg.lstsq(design[:, terms], mean)[0]
        return float(_score(left @ left, floor, costs[terms].sum()))

    # The second search gives the same law wherever the variables' zeros lie.
    around_centre = _sparse(centred / np.linalg.norm(centred, axis=0), mean, floor, costs)
    chosen = min(
        _sparse(design, mean, floor, costs), monomials.with_divisors(around_centre), key=score
    )
    solver = np.linalg.pinv(design[:, chosen])
    left = mean - design[:, chosen] @ solver @ mean
    explained = 1 - left @ left / max(total, 1e-300)
    if not chosen or explained < LEAST_EXPLAINED:
        why = f"the best explains {explained:.0%} of it" if chosen else "it is too uncertain"
        warnings.warn(f"No short equation fits the rate of {name}: {why}.", stacklevel=1)
        return []
    # The fields also differ from every polynomial, and that misfit widens the intervals.
    misfit = np.random.default_rng(seed).normal(size=rates.shape) * np.sqrt(
        left @ left / INDEPENDENT_MISFITS
    )
    draws = (rates + misfit - misfit.mean(0)) @ solver.T / sizes[chosen]
    return [
        (name, monomials.names[k], values.mean(), *np.percentile(values, [5, 95]), explained)
        for k, values in zip(chosen, draws.T, strict=True)
    ]


def _score(misfit: np.ndarray, floor: float, cost: np.ndarray) -> np.ndarray:
    return np.log(misfit.clip(0) + floor) + cost * math.log(TERM_GAIN)


def _sparse(design: np.ndarray, target: np.ndarray, floor: float, costs: np.ndarray) -> list[int]:
    """The best few columns, by a search that keeps the best subsets of each size."""
    gram, products, total = design.T @ design, design.T @ target, target @ target
    beam: list[tuple[int, ...]] = [()]
    best, least = beam[0], math.log(total + floor)
    for size in range(1, min(MOST_TERMS, len(gram)) + 1):
        longer = {
            tuple(sorted((*kept, k))) for kept in beam for k in range(len(gram)) if k not in kept
        }
        subsets = np.array(sorted(longer))
        grams = gram[subsets[:, :, None], subsets[:, None]] + 1e-12 * np.eye(size)
        fitted = np.vecdot(
            products[subsets], np.linalg.solve(grams, products[subsets, None])[..., 0]
        )
        scores = _score(total - fitted, floor, costs[subsets].sum(1))
        beam = [tuple(subset) for subset in subsets[np.argsort(scores)[:BEAM]].tolist()]
        if scores.min() < least:
            best, least = beam[0], scores.min()
    return list(best)


def written(table: pd.DataFrame) -> list[str]:
    """Each equation as a line, with half of each 90% interval."""
    lines = []
    for state, rows in table.groupby("state", sort=False):
        parts = []
        for _, row in rows.iterrows():
            size = f"({abs(row['mean']):.3g} +/- {(row.q95 - row.q05) / 2:.2g})"
            parts += ["-" if row["mean"] < 0 else "+", size]
            parts += [] if row.term == "1" else [row.term]
        rate = " ".join(parts).removeprefix("+ ")
        lines.append(f"d {state}/dt = {rate}   [explains {rows.explained.iloc[0]:.1%}]")
    return lines


@torch.inference_mode(False)
@torch.no_grad()
def residual_shares(space: Space, count: int, seed: int) -> dict[str, float]:
    """For each rate, the GP's root mean square along the data, over that of GP and physics."""
    z, squares = torch.tensor(space.states[:MOST_POINTS]).to(space.inputs), []
    for field in space.fields(count, seed):
        arguments = z.expand(field.draws, -1, -1), space.inputs[:MOST_POINTS]
        known = field.only("physics")(*arguments)
        squares.append(torch.stack([field(*arguments) - known, known], 1).square().mean(2))
    learned, known = torch.cat(squares).mean(0).sqrt()
    shares = learned / (learned + known).clamp(min=1e-30)
    return dict(zip(space.names, shares.tolist(), strict=True))
