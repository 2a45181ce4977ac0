"""Whether a mechanism's whole numbers are counts, whose noise grows with them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyro_gpode.building.assembly import build
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.models import LatentModel
from pyro_gpode.prediction import importance
from pyro_gpode.prediction.posterior import prepared

Built = tuple[LatentModel, Callable[..., Any]]

COUNTS = "negative-binomial"
"""It holds Poisson's distribution as a limit."""

DRAWS = 256


def with_likelier_noise(gaussian: Built, data: Sequences, options: dict[str, Any]) -> Built:
    """The same mechanism under a likelihood of counts, if that has more evidence."""
    physics = options.get("physics")
    is_open = physics and physics.states and not options.keys() & {"likelihood", "log"}
    if not (is_open and data.are_counts):
        return gaussian
    try:
        model, guide = build(data, **options, likelihood=COUNTS)
    except (NumericalError, UsageError):
        return gaussian
    if not _log_evidence((model, guide), data) > _log_evidence(gaussian, data):
        return gaussian
    plan = model.plan.because("it has more evidence than Gaussian noise", likelihood=COUNTS)
    return model.with_plan(plan), guide


def _log_evidence(built: Built, data: Sequences) -> float:
    """In the user's units. Counts lie 1 apart, so their probabilities compare with a density."""
    posterior = prepared(*built, data)
    found = importance.weighed(posterior, DRAWS).log_evidence
    return found + importance.log_jacobian(posterior)
