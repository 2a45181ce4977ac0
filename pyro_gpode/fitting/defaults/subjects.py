"""Defaults for a population: named states, doses or effects."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.models.plan import USUAL, Draft
from pyro_gpode.statements import stated_in

UNITS_IN_A_SEQUENCE, LEAST_STEPS = 4, 8
"""A typical sequence lasts so many of the model's units of time, and solver steps at least."""

ENOUGH_SUBJECTS, MOST_SUBJECTS_AT_ONCE = 8, 128


def choose_effort(data: Sequences, draft: Draft) -> None:
    longest = int(np.isfinite(data.t).sum(1).max())
    draft.default(
        "a population is trained on whole sequences",
        window=max(2, longest),
        stride=1,
        batch_size=min(len(data), MOST_SUBJECTS_AT_ONCE),
        restarts=1,
    )
    draft.default("training only corrects Laplace's approximation", **effort.POPULATION.options)


def in_natural_units(data: Sequences, draft: Draft, scaling: Scaling) -> Scaling:
    """Fill the other options. The sizes of named states, and the step, are found at the start."""
    physics, labels = draft.settings.physics, data.labels
    spans = np.nanmax(data.t, 1) - data.t[:, 0]
    span = float(np.median(spans[spans > 0]))
    sizes = np.sqrt(np.nanmean(np.square(scaling.select(data.y)), (0, 1))).tolist()
    is_many = len(data) >= ENOUGH_SUBJECTS
    if physics and physics.states:
        draft.default("the physics names its states", latent_dim=len(physics.states))
        learns = physics.learn is None or len(physics.learn)
        reason = "a linear term would stand in for the parameters"
        draft.default(reason, prior="rbf" if learns else "none")
        if not learns and draft.settings.prior != "none":
            raise UsageError('learn is empty, so no rate has a GP. Give prior="none".')
        sizes = []
    else:
        if physics:
            draft.default("the physics acts on the channels", latent_dim=len(sizes))
        elif is_many and draft.settings.model == "ode" and not stated_in(vars(draft.settings)):
            draft.default("subjects differ in what a dose does, and for how long", effects=2)
        draft.default("a dose may pass through a hidden state", latent_dim=len(sizes) + 1)
        draft.default("its linear part goes on beyond the data", prior="rbf+linear")
        if draft.filled.latent_dim < len(sizes):
            raise UsageError("Doses need a state for each channel. Raise --latent-dim.")
    rows = int(np.median(data.observed.sum(1)))
    draft.default(
        "half of a sequence's samples", context=max(1, rows // 2), horizon=max(1, rows // 2)
    )
    draft.default("halving it changes the paths little", max_step=span / LEAST_STEPS)
    draft.default(USUAL, effects=0, order=1, decoder="identity", encoder="projection", width=64)
    if draft.settings.model == "sde":
        draft.default(USUAL, diffusion="conditional")

    offset, scale = scaling.input_offset.copy(), scaling.input_scale.copy()
    for column in range(len(labels.held) - len(labels.infusions), len(labels.inputs)):
        amounts = data.u[..., column][np.nan_to_num(data.u[..., column]) != 0]
        if not (len(amounts) or labels.infusions or (physics and physics.states)):
            raise UsageError(f"{labels.inputs[column]} holds no dose to learn its effect from.")
        offset[column], scale[column] = 0, abs(amounts).mean() if len(amounts) else 1
    return replace(
        scaling,
        input_offset=offset,
        input_scale=scale,
        spacing=data.spacing if np.isnan(scaling.spacing) else scaling.spacing,
        unit=span / UNITS_IN_A_SEQUENCE,
        channels=labels.channels,
        doses=labels.doses,
        state_scale=sizes + [1.0] * (draft.filled.latent_dim - len(sizes)),
    )
