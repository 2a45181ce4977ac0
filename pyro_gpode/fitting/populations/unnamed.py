"""Laplace's approximation for physics with no named states, where fixed steps cannot follow it.

The equations are stiff, or switch in time. Such a model may start at any row. So its data is cut
into pieces, and the search for a population's mode takes each piece for a subject with an initial
state of its own.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.fields.free_values import places_of, shared_sites, size_of
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.populations.start import start_population
from pyro_gpode.fitting.starts.slopes import for_guides
from pyro_gpode.models import LatentModel
from pyro_gpode.models.own_modules import copied
from pyro_gpode.models.subjects.learned import LearnedPopulation

WINDOWS_IN_A_PIECE = 2

OWN_SPREAD = 0.05
"""Relative to their priors, where the guide of the user's own sites begins."""

MOST_ROWS = 2000
"""Of longer data, evenly spread pieces are taken."""


@torch.no_grad()
def start_physics(model: LatentModel, data: Sequences, survey: Survey) -> LatentModel:
    """The model, which has its first guesses, with its kernels, noise, step and Gaussian found."""
    assert model.start is not None
    longest = int(data.observed.sum(1).max())
    rows = math.ceil(longest / math.ceil(longest / (WINDOWS_IN_A_PIECE * model.plan.window)))
    pieces, first_rows = _pieces(data, rows)
    anchored = model.with_plan(replace(model.plan, segment=rows))
    states = for_guides(anchored, data, survey, model.start.lift.numpy(), {}).states[first_rows]

    helper = copied(model)[0]
    helper.own_sites = dict(model.own_sites)
    helper.start = replace(model.start, states=states[:, None])
    helper.subjects = LearnedPopulation(helper.process, helper.scaling)
    helper = start_population(helper, pieces)
    assert helper.mode is not None
    model.load_state_dict(helper.state_dict())
    model.process.requires_grad_(False)  # a change would move the field off its guide's ridges

    places, mode = places_of(helper.population.shared), helper.mode
    everything = torch.arange(len(mode.point.shared))
    own = torch.cat([everything[places[name]] for name in shared_sites(model.process)])
    root = mode.shared_root[own]
    held = root.new_zeros(size_of(model.global_own_sites))  # the search does not move these
    lower = torch.block_diag((held + OWN_SPREAD).diag(), torch.linalg.cholesky(root @ root.T))
    model.gaussian = torch.cat([held, mode.point.shared[own]]), lower
    is_whole = pieces.observed.sum() == data.observed.sum()
    model.mode = mode if is_whole else replace(mode, evidence=math.nan)
    plan = replace(model.plan, max_step=helper.plan.max_step)
    if not plan.was_asked("window") and rows < longest:
        plan = plan.because("one path was fitted to so many rows", window=rows)
    return model.with_plan(plan)


def _pieces(data: Sequences, rows: int) -> tuple[Sequences, tuple[np.ndarray, np.ndarray]]:
    """Pieces of so many rows that hold a value, and an index of the first row of each."""
    begins = data.observed & ((data.observed.cumsum(1) - 1) % rows == 0)
    owners, start = begins.nonzero()
    is_last = np.append(owners[1:] != owners[:-1], True)
    stop = np.where(is_last, data.flat.lengths[owners], np.roll(start, -1))
    some = slice(None, None, math.ceil(data.observed.sum() / MOST_ROWS))
    filled = Sequences(data.y, data.t, held_inputs(data), data.labels)
    return stretches(filled, owners[some], start[some], stop[some]), (owners[some], start[some])
