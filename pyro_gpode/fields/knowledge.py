"""All that was stated to hold exactly: by place in the user's units, and then in the model's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyro_gpode.data.units import FieldUnits, Logarithm, Units
from pyro_gpode.fields.drawn import Affine, Function, Part
from pyro_gpode.fields.equilibria import Equilibria
from pyro_gpode.fields.field_map import FieldMap
from pyro_gpode.kernels.structured import StructuredKernel


@dataclass(frozen=True, eq=False)
class Stated:
    """The first six are as in `FieldMap`, but all in the user's units."""

    flips: Tensor
    per_capita: Tensor
    is_given: Tensor
    derivatives: Tensor
    sums: Tensor
    least: Tensor
    equilibria: Tensor
    """`(equilibrium, argument)`. NaN marks a hidden coordinate, which rests at the model's 0."""
    kernel: StructuredKernel | None
    logarithm: Logarithm | None
    """Where the state holds logarithms."""

    def in_units(self, units: FieldUnits, dtype: torch.dtype) -> Knowledge:
        state, outputs = units.state, len(self.per_capita)
        state = replace(state, curve=self.logarithm or state.curve)
        own = Units(state.offset[:outputs], state.scale[:outputs], state.curve)
        zeros = own.to_model(torch.zeros(outputs, dtype=torch.float64)).to(dtype).double()
        rates = self.derivatives * units.time
        least = torch.where(self.least.isfinite(), own.to_model(self.least), -torch.inf)
        parts = self.flips, self.per_capita, zeros, self.is_given, rates, self.sums, least
        field_map = FieldMap(own, *parts)
        if not len(self.equilibria):
            return Knowledge(field_map, state)
        resting, inputs = self.equilibria.tensor_split([len(state)], 1)
        points = torch.cat([state.to_model(resting), units.inputs.to_model(inputs)], 1)
        points = torch.where(self.equilibria.isnan(), 0, points)
        binds = ~(self.per_capita & (resting[:, :outputs] == 0))
        kernel = self.kernel if binds.all() else None
        return Knowledge(field_map, state, Equilibria(points, binds, kernel))


@dataclass(frozen=True, eq=False)
class Knowledge:
    field_map: FieldMap
    units: Units
    """From the whole state to the user's units."""
    equilibria: Equilibria | None = None

    def given_part(self, like: Tensor) -> Part | None:
        """The rates that are other coordinates, if there are any."""
        if not self.field_map.derivatives.any():
            return None
        if not self.field_map.is_affine:
            return Function(self.field_map.given_rates)
        return Affine(self._given_matrix[None].to(like))

    def images(self, x: Tensor) -> Tensor:
        """Every point at which the unmapped field is asked, for the rates at `(point, argument)`.
        The equilibria come last."""
        mirrored = (self.field_map.flips.to(x)[:, None] * x).flatten(0, 1)
        if self.equilibria is None:
            return mirrored
        return torch.cat([mirrored, self.equilibria.points.to(x)])

    @cached_property
    def _given_matrix(self) -> Tensor:
        arguments = self.field_map.flips.shape[1]
        values = self.field_map.given_rates(torch.eye(arguments + 1, arguments).double())
        return torch.cat([values[:-1] - values[-1], values[-1:]])
