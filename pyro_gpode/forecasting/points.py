"""The user's points of the state space, completed and put in the model's units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from torch import Tensor

from pyro_gpode.data.arrays import unmasked
from pyro_gpode.data.labels import Labels
from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import from_context, sample_paths
from pyro_gpode.models import LatentModel

MOST_ROWS, PATH_DRAWS = 2000, 4
"""Of the training paths, from which hidden coordinates are filled in."""


@dataclass(frozen=True)
class Points:
    states: Tensor
    """`(point, state)`."""
    inputs: Tensor
    shape: tuple[int, ...]
    """As the user gave them, so the last axis counts the leading coordinates."""

    @classmethod
    def from_states(
        cls, posterior: Posterior, states: ArrayLike, inputs: ArrayLike | None, time: float | None
    ) -> Points:
        model = posterior.model
        units, like = model.process.units, model.process.like
        points, size = torch.tensor(unmasked(states).astype(float)), len(units.state)
        given = (
            units.inputs.offset if inputs is None else torch.tensor(unmasked(inputs).astype(float))
        )
        count = points.shape[-1] if points.dim() else 0
        if not 0 < count <= size or given.shape[-1:] != units.inputs.scale.shape:
            raise UsageError(
                f"Expected up to {size} states and {len(units.inputs)} input(s) on the last axis."
            )
        if model.plan.decoder == "identity" and not model.scaling.state_scale:
            points = torch.tensor(model.scaling.as_starts(points.numpy()))
        z = units.state.to_model(torch.nn.functional.pad(points, (0, size - count))).reshape(
            -1, size
        )
        if count < size:
            z[:, count:] = torch.from_numpy(_expected(posterior, z[:, :count].numpy()))
        u = units.inputs.to_model(given).expand(*points.shape[:-1], -1)
        when = 0.0 if time is None else (time - model.scaling.origin) / model.scaling.unit
        u = model.forcing.clock.extend(
            u.reshape(len(z), given.shape[-1]), z.new_full((len(z),), when)
        )
        return cls(z.to(like), u.to(like), tuple(points.shape))


def meaningful_names(model: LatentModel, labels: Labels) -> list[str]:
    """Of the leading coordinates that have a meaning of their own."""
    plan, scaling = model.plan, model.scaling
    if plan.physics and plan.physics.states:
        return list(plan.physics.states)
    if (coding := model.coding) is not None:
        return _code_names(coding.scene.names, coding.objects, plan.effects, plan.order)
    if plan.decoder != "identity":
        return []
    prefix = "log " if scaling.log and not scaling.state_scale else ""
    names = [
        prefix + name for name, kept in zip(labels.channels, scaling.keep, strict=True) if kept
    ]
    if plan.order == 2 and 2 * len(names) == plan.latent_dim:
        names += [f"{name}'" for name in names]
    return names


def _code_names(codes: list[str], objects: int, effects: int, order: int) -> list[str]:
    """At order 2 an effect is a speed that never changes, and its position means nothing."""
    positions, speeds = [], []
    for k, own in enumerate(np.array_split(codes, objects)):
        names = [f"effect {k * effects + j + 1}" for j in range(effects)]
        positions += [*map(str, own), *(names if order == 1 else (f"sum of {n}" for n in names))]
        speeds += [*(f"{name}'" for name in own), *names]
    return positions + speeds * (order == 2)


def state_names(model: LatentModel, labels: Labels) -> list[str]:
    names = meaningful_names(model, labels)
    return names + [f"state {k + 1}" for k in range(len(names), model.plan.latent_dim)]


def _expected(posterior: Posterior, leading: np.ndarray) -> np.ndarray:
    """The other coordinates' mean given these, along the training paths.

    A linear regression goes on beyond the data, and near it the neighbours add what that misses.
    """
    data = posterior.estimator.data
    data = data.packed((data.observed.cumsum(1) <= MOST_ROWS) & np.isfinite(data.t))
    data = data[: max(1, MOST_ROWS // data.t.shape[1])]
    drawn = sample_paths(posterior, from_context(posterior, data, None), PATH_DRAWS, 0).states
    paths = drawn.double().cpu()[:, data.observed].flatten(0, 1).numpy()
    known, hidden = np.split(paths, [leading.shape[1]], 1)
    design = np.column_stack([known, np.ones(len(known))])
    weights = np.linalg.lstsq(design, hidden)[0]
    count = max(2, round(len(known) ** (2 / 3)))
    near = KDTree(known).query(np.nan_to_num(leading), count)[1]
    return leading @ weights[:-1] + weights[-1] + (hidden - design @ weights)[near].mean(1)
