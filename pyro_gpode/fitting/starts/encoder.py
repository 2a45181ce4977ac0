"""Teach a state guide the states that the Laplace fit found, so that it guesses well."""

from __future__ import annotations

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.smoothing import speeds_of
from pyro_gpode.fitting.svi.optimizer import GuardedAdam
from pyro_gpode.guides import Guide, PerSequence, StateGuide
from pyro_gpode.guides.swapped_codes import GuessedCodes
from pyro_gpode.guides.tensors import stored_tensors
from pyro_gpode.models import LatentModel

MOST_STEPS, WINDOWS, RATE = 300, 64, 0.03

CLOSE_ENOUGH = 0.15
"""The root mean square error of a guess that Newton's method needs, in standardized units."""


def teach_guide(guide: Guide, model: LatentModel, data: Sequences) -> None:
    """A model that is rebuilt to take saved parameters has nothing to teach."""
    states, start = guide.states, model.start
    if isinstance(states, GuessedCodes) and model.gaussian is not None:
        targets = _states_of_codes(states, model, data)
        _teach(states.own, model, data, targets, targets.isfinite().all(-1))
    elif guide.fits and states and start and not isinstance(states, PerSequence):
        rows = start.fitted_rows
        if rows is not None and rows.shape == data.t.shape:
            _teach(states, model, data, start.states, rows)


def _states_of_codes(guide: GuessedCodes, model: LatentModel, data: Sequences) -> Tensor:
    """The codes of each frame, and their speeds by differences."""
    codes = guide.coding.read(data).codes
    speeds = np.array([*map(speeds_of, codes, model.scaling.times(data))])
    parts = map(torch.tensor, (codes, speeds)[: guide.order])
    return torch.stack([guide.in_state(part, k) for k, part in enumerate(parts)]).sum(0)


@torch.enable_grad()
def _teach(
    states: StateGuide, model: LatentModel, data: Sequences, targets: Tensor, rows: Tensor
) -> None:
    """`targets` is `(sequence, time, state)`, and holds at the `rows`."""
    trained = {
        one.tensor: one.role for one in stored_tensors(states, "") if one.tensor.requires_grad
    }
    if not trained:
        return
    everything, plan = model.batch(data), model.plan
    rows = rows.to(everything.t.device)
    rank = everything.context.cumsum(1)
    is_first = rank == 1
    has_room = rank + plan.context <= rank[:, -1:] + 1
    places = (rows & (is_first | (has_room & states.amortized))).nonzero()
    targets, recent = targets.to(everything.y), torch.inf
    optimizer = GuardedAdam(trained, RATE, lambda: True)
    for step in range(MOST_STEPS if len(places) else 0):
        owners, first = places[torch.randint(len(places), (WINDOWS,))].T
        stop = everything.lengths[owners].minimum(first + 4 * plan.context)
        with pyro.get_param_store().scope():
            loc, scale = states(everything.cut(owners, first, stop))
        residuals: Tensor = loc - targets[owners, first]
        error = float(residuals.detach().square().mean().sqrt())
        recent = error if step == 0 else 0.8 * recent + 0.2 * error
        if recent < CLOSE_ENOUGH:
            return
        # The scale learns the size of the residuals, and has no say in which of them count.
        loss = (
            residuals.square().mean() / error**2
            + (scale.log() + (residuals.detach() / scale) ** 2 / 2).mean()
        )
        if not loss.requires_grad:
            return
        loss.backward()
        optimizer.schedule(step / MOST_STEPS, 1.0)
        optimizer(None)
