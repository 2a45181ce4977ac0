"""The choice for data that is too short to keep rows back: by how all its rows are explained."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.choosing.candidate import Candidate, needs_gp
from pyro_gpode.choosing.variants import LIKELIER, variants
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.linear import search
from pyro_gpode.randomness import Stream, seeded
from pyro_gpode.training.objective import Objective

VALUES_PER_CHANNEL = 12
"""With fewer, even the smallest linear model would fit the noise."""

ODE_SHARE, PARTICLES = 0.5, 128


def safest(data: Sequences, asked: dict[str, Any]) -> tuple[Candidate, str]:
    """A linear SDE, unless the rows clearly follow one curved path; and the reason."""
    groundwork = Groundwork()

    def built(options: dict[str, Any]) -> Candidate:
        return Candidate.of(data, asked, options, groundwork, data)

    reason = "the data is too short to keep rows back, and this is the safest model"
    if np.isfinite(data.y).sum((0, 1)).mean() < VALUES_PER_CHANNEL:
        return built({"model": "sde", "start": "slopes"}), reason  # its priors are wide
    best = built({"model": "sde", "start": "linear-only"})
    # So few rows would buy states by chance under AIC.
    smallest = search.smallest_good(next(iter(groundwork.systems.values()))).system.size
    best = built(best.options | {"latent_dim": smallest})
    for variant in variants(data, asked, best.plan):
        other = built(best.options | variant)
        best = other if other.criterion < best.criterion - LIKELIER else best
    if needs_gp(asked):
        best = built(best.options | {"start": "linear"})
    if "model" in asked or best.linear is None:
        return best, reason
    ode = built({"model": "ode", "scale": best.plan.scale})
    if ode.posterior.model.features < ode.posterior.model.scaling.modelled[0]:
        return best, reason  # the linear model's likelihood is of a few components only
    # The test is uneven on purpose. The linear model is at its best fit and has process noise; the
    # ODE is averaged over its doubt, and has to hold one path through each whole sequence.
    gain = _expected_fit(ode) - best.linear.log_likelihood
    if 2 * gain > LIKELIER:
        return ode, (
            "the data is too short to keep rows back, and one curved path explains it better "
            f"than the best linear SDE, by {gain:.0f} in log-likelihood"
        )
    return best, reason


def _expected_fit(candidate: Candidate) -> float:
    """The ELBO without the field's KL term."""
    fitted, batch = candidate.posterior.fitted, candidate.posterior.estimator.rows.all
    if not candidate.train(ODE_SHARE):
        return -math.inf
    objective = Objective(PARTICLES, [])
    try:
        with seeded(candidate.plan.seed, Stream.TRIAL_FORECASTS), fitted.scope(), torch.no_grad():
            objective.loss(fitted.model, fitted.guide, batch)
    except NumericalError:
        return -math.inf
    likelihood, state_kl, _ = objective.terms
    return likelihood - state_kl
