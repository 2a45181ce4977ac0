"""The noise of a mechanism, by the evidence: counts, heavy tails, and process noise."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pyro_gpode.data.outliers import wild_values
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.assembly import build_as_asked, build_guide
from pyro_gpode.fitting.populations.disturbances import with_disturbances
from pyro_gpode.forecasting import importance
from pyro_gpode.forecasting.posterior import prepared
from pyro_gpode.models import LatentModel

COUNTS = "negative-binomial"
"""It holds Poisson's distribution as a limit."""

DRAWS = 256


def with_likeliest_noise(
    data: Sequences, asked: dict[str, Any], common: dict[str, Any], may_drive: bool
) -> LatentModel:
    """With `may_drive`, it may become an SDE."""
    model, others = build_as_asked(data, asked, **common), []
    physics = asked.get("physics")
    if physics and physics.states and data.are_counts and "log" not in asked:
        others.append(COUNTS)
    if wild_values(data).any():
        others.append("student-t")
    others = [] if "likelihood" in asked else others
    best = log_evidence(model, data) if others else 0.0
    for name in others:
        with suppress(NumericalError, UsageError):
            other = build_as_asked(data, asked, **common, likelihood=name)
            if (evidence := log_evidence(other, data)) > best:
                plan = other.plan.because(
                    "it has more evidence than Gaussian noise", likelihood=name
                )
                model, best = other.with_plan(plan), evidence
    return with_disturbances(model, data) if may_drive else model


def log_evidence(model: LatentModel, data: Sequences) -> float:
    """In the user's units. Counts lie 1 apart, so their probabilities compare with a density."""
    posterior = prepared(model, build_guide(model, data), data)
    return importance.weighed(posterior, DRAWS).log_evidence + importance.log_jacobian(posterior)
