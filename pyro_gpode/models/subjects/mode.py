"""A population's posterior at its mode, which is where its guide begins."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class PopulationPoint:
    shared: Tensor
    """`(..., shared)`: the free values of the global sites."""
    separate: Tensor
    """`(..., sequence, own)`: each subject's values themselves, and not their deviations."""

    def alone(self, copies: int = 1) -> PopulationPoint:
        """With a leading axis."""
        return PopulationPoint(self.shared.expand(copies, -1), self.separate.expand(copies, -1, -1))


@dataclass(frozen=True)
class PopulationMode:
    """A point, and the posterior's quadratic form there."""

    point: PopulationPoint
    shared_root: Tensor
    """A lower triangular root of the global values' marginal covariance."""
    own_root: Tensor
    """`(sequence, own, own)`: likewise of a subject's, given the global ones."""
    own_information: Tensor
    cross_information: Tensor
    own_slope: Tensor
    """These three are the likelihood's alone, without the population's prior."""
    evidence: float
    rival: str | None = None
    """A sentence on another mode, if one fits about as well."""
