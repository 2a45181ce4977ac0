"""Where each drawn field rests or cycles, matched across the draws."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_gpode.analysis.closure import Closure
from pyro_gpode.analysis.simulation import input_table
from pyro_gpode.analysis.space import NO_DYNAMICS, Space
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField

GUESSES, ITERATIONS, LONGEST_STEP = 48, 30, 0.5
MARGIN, SAME, REPEATED = 1.5, 1.2, 0.06
"""How far past the data's range they are sought, how far one may move from draw to draw, and how
near two roots of one draw are the same. These and the step are in the data's standard deviations.
"""

LEAST_SHARE = 0.2
"""Of the draws. An equilibrium that fewer have is not listed."""

AT_REST, SINGULAR = 1e-3, 1e-4
"""Relative to the field's usual speed, and to its fastest mode."""


def steady_inputs(space: Space, inputs: Any) -> Tensor:
    """`(1, input)` in the model's units: as stated, and otherwise at their training means."""
    model = space.posterior.model
    scaling, steady = model.scaling, space.inputs.mean(0, keepdim=True)
    if model.plan.period or model.scaling.season_weights or model.plan.time_input:
        warnings.warn(
            "The field changes with the time or the season, and is taken at its average.",
            stacklevel=1,
        )
    table = input_table(inputs, space.data.labels, scaling.input_offset, 1)
    if table[:, len(space.data.labels.held) :].any():
        raise UsageError("A dose is no steady input. Use simulate for the level under a regimen.")
    held = scaling.input_units.to_model(table)[:, scaling.held]
    steady[:, scaling.held] = torch.tensor(held).to(steady)
    return steady


@torch.inference_mode(False)
@torch.no_grad()
def equilibria(space: Space, inputs: Tensor, count: int, seed: int) -> pd.DataFrame:
    summaries = [f"{name}_{kind}" for name in space.names for kind in ("mean", "q05", "q95")]
    columns = dict.fromkeys([*summaries, "found", "stable", "period"], float) | {"supported": bool}
    rows = []
    if space.shows_dynamics:
        # Inputs drive the hidden states apart from the channels, so no surface holds them.
        closure = None if space.data.u.shape[2] else Closure.from_space(space)
        for found in resting_points(space, closure, inputs, count, seed):
            rows.append(_row(space, found.places, found.modes, count))
    else:
        warnings.warn(NO_DYNAMICS, stacklevel=1)
    table = pd.DataFrame(rows, columns=list(columns)).astype(columns)
    return table.sort_values(
        ["supported", summaries[0]], ascending=[False, True], ignore_index=True
    )


class Equilibrium(NamedTuple):
    """One equilibrium, in the model's units, under those of the draws that have it."""

    draws: np.ndarray
    places: np.ndarray
    modes: np.ndarray


def resting_points(
    space: Space, closure: Closure | None, inputs: Tensor, count: int, seed: int
) -> list[Equilibrium]:
    guesses = _guesses(space)
    found = [_roots(space, closure, drawn, guesses, inputs) for drawn in space.fields(count, seed)]
    places, modes, valid = (np.concatenate(part) for part in zip(*found, strict=True))
    isolated = abs(modes).min(-1) > SINGULAR * abs(modes).max(-1)
    if (valid & ~isolated).any(1).mean() > 0.5:
        warnings.warn(
            "The system rests along whole lines of states, as where a total is conserved. "
            "Only isolated equilibria are listed.",
            stacklevel=1,
        )
    groups = _matched(places / space.spread, modes, valid & isolated)
    return [Equilibrium(members[0], places[members], modes[members]) for members in groups]


def _guesses(space: Space) -> np.ndarray:
    """Along the data, between its points, and around it."""
    rng, states = np.random.default_rng(0), space.known_states
    first, second = states[rng.integers(len(states), size=(2, GUESSES // 3))]
    around = states.mean(0) + 1.5 * space.spread * rng.normal(size=first.shape)
    return np.vstack([states.mean(0), first, (first + second) / 2, around])


def _roots(
    space: Space, closure: Closure | None, field: DrawnField, guesses: np.ndarray, inputs: Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By Newton's method: places, eigenvalues, and which are roots; all `(draw, guess, ...)`."""
    size = space.meaningful if closure else len(space.names)
    field = closure.reduced(field) if closure else field
    z = torch.tensor(guesses[:, :size]).to(inputs).expand(field.draws, -1, -1)
    spread = torch.tensor(space.spread[:size]).to(z)
    speed = (field(z, inputs) / spread).norm(dim=-1).nanmedian(1, keepdim=True).values
    for _ in range(ITERATIONS):
        jacobian = field.jacobian(z, inputs).nan_to_num(0, 0, 0)
        step = (torch.linalg.pinv(jacobian) @ field(z, inputs)[..., None])[..., 0].nan_to_num(
            0, 0, 0
        )
        z = z - step / ((step / spread).norm(dim=-1, keepdim=True) / LONGEST_STEP).clamp(min=1)
        if field.positive:
            z = torch.maximum(z, 1e-6 * spread)
    rests = ((field(z, inputs) / spread).norm(dim=-1) < AT_REST * speed).cpu().numpy()
    modes = np.linalg.eigvals(field.jacobian(z, inputs).nan_to_num(0, 0, 0).double().cpu().numpy())
    places = (closure.completed(z) if closure else z).double().cpu().numpy()
    states = space.known_states
    beyond = np.maximum(states.min(0) - places, places - states.max(0)) / space.spread
    return places, modes + 0j, rests & (beyond < MARGIN).all(-1)


def _matched(
    places: np.ndarray, modes: np.ndarray, valid: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """An index of the roots of each equilibrium, with at most one from each draw."""
    draws, groups = np.arange(len(places)), []
    apart = np.linalg.norm(places[:, :, None] - places[:, None], axis=-1)
    repeated = np.tril((apart < REPEATED) & valid[:, None], -1).any(-1)
    free, is_saddle = valid & ~repeated, modes.prod(-1).real < 0
    while free.any():
        # A saddle and the node beside it may lie close, but never turn into each other.
        # From each free root to all roots: (root, draw, guess).
        distances = np.linalg.norm(places - places[free][:, None, None], axis=-1)
        distances[~free | (is_saddle != is_saddle[free][:, None, None])] = np.inf
        nearest = distances.min(-1)
        best = (1 - nearest / SAME).clip(0).sum(1).argmax()
        members = tuple(part[nearest[best] < SAME] for part in (draws, distances[best].argmin(-1)))
        if len(members[0]) < LEAST_SHARE * len(draws):
            break
        groups.append((members[0], members[1]))
        free[members] = False
    return groups


def _row(space: Space, places: np.ndarray, modes: np.ndarray, count: int) -> list[Any]:
    values = space.units.to_user(places)
    summaries = np.column_stack([values.mean(0), *np.percentile(values, [5, 95], axis=0)])
    # Of the modes that overshoot visibly, the one that lasts longest.
    turns = abs(modes.imag) > abs(modes.real) / 2
    lasting = np.where(turns, modes.real, -np.inf).argmax(1)
    rates = abs(modes.imag)[np.arange(len(modes)), lasting][turns.any(1)]
    unit = space.posterior.model.process.units.time
    period = 2 * np.pi * unit / np.median(rates) if len(rates) > len(modes) / 2 else np.nan
    stable = (modes.real < 0).all(1).mean()
    supported = space.is_near(np.median(places, 0, keepdims=True))[0]
    return [*summaries.ravel(), len(places) / count, stable, period, supported]
