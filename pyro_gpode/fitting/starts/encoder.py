"""Teach a state guide the states that the Laplace fit found, so that it guesses well."""

from __future__ import annotations

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fitting.svi.optimizer import GuardedAdam
from pyro_gpode.guides import PerSequence, StateGuide
from pyro_gpode.guides.tensors import stored_tensors
from pyro_gpode.models import LatentModel

MOST_STEPS, WINDOWS, RATE = 300, 64, 0.03

CLOSE_ENOUGH = 0.15
"""The root mean square error of a guess that Newton's method needs, in standardized units."""


@torch.enable_grad()
def teach_states(states: StateGuide, model: LatentModel, data: Sequences) -> None:
    start = model.start
    trained = {
        one.tensor: one.role for one in stored_tensors(states, "") if one.tensor.requires_grad
    }
    if isinstance(states, PerSequence) or not trained or start is None or start.fitted_rows is None:
        return
    everything, plan = model.batch(data), model.plan
    if start.fitted_rows.shape != everything.t.shape:
        return
    rows = start.fitted_rows.to(everything.t.device)
    rank = everything.context.cumsum(1)
    is_first = rank == 1
    has_room = rank + plan.context <= rank[:, -1:] + 1
    places = (rows & (is_first | (has_room & states.amortized))).nonzero()
    targets, recent = start.states.to(everything.y), torch.inf
    optimizer = GuardedAdam(trained, RATE, lambda: True)
    for step in range(MOST_STEPS if len(places) else 0):
        owners, first = places[torch.randint(len(places), (WINDOWS,))].T
        stop = everything.lengths[owners].minimum(first + 4 * plan.context)
        with pyro.get_param_store().scope():
            loc, scale = states(everything.cut(owners, first, stop))
        misses: Tensor = loc - targets[owners, first]
        error = float(misses.detach().square().mean().sqrt())
        recent = error if step == 0 else 0.8 * recent + 0.2 * error
        if recent < CLOSE_ENOUGH:
            return
        # The scale learns the size of the misses, and has no say in which of them count.
        loss = (
            misses.square().mean() / error**2
            + (scale.log() + (misses.detach() / scale) ** 2 / 2).mean()
        )
        if not loss.requires_grad:
            return
        loss.backward()
        optimizer.schedule(step / MOST_STEPS, 1.0)
        optimizer(None)
