"""What the choice of model found, as a run stores it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Choice:
    scores: dict[str, float] = field(default_factory=dict)
    """Each candidate's CRPS on the rows kept back, in standard deviations of the data."""
    log_evidence: float | None = None
    converged: bool | None = None
    """These two are the Laplace fit's, in the model's units, if there was one."""
    rival: str | None = None
    """A sentence on another mode of a mechanism's posterior, if one fits about as well."""
    weight: float = 1.0
    """This model's share of the pool."""
    log_bayes_factor: float | None = None
    """Of what was stated, against the same fit without it."""
    time_limit: float | None = None
    """In seconds, if it ended the fit early."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Choice:
        scores = {str(name): float(score) for name, score in values["scores"].items()}
        kinds = {"log_evidence": float, "converged": bool, "rival": str, "weight": float}
        kinds |= {"log_bayes_factor": float, "time_limit": float}
        found: dict[str, Any] = {
            k: kind(values[k]) for k, kind in kinds.items() if values.get(k) is not None
        }
        return cls(scores, **found)
