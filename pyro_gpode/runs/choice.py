"""What the choice of model found, as a run keeps it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pyro_gpode.prediction.calibration import Calibration


@dataclass(frozen=True)
class Choice:
    scores: dict[str, float] = field(default_factory=dict)
    """Each candidate's CRPS on the rows kept back, in standard deviations of the data."""
    calibration: Calibration = Calibration()

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Choice:
        scores = {str(name): float(score) for name, score in values["scores"].items()}
        calibration = Calibration(**{k: float(v) for k, v in values["calibration"].items()})
        return cls(scores, calibration)
