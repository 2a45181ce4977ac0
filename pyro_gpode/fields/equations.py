"""A user's equations between the model's units and their own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.data.labels import infusion_of
from pyro_gpode.data.units import FieldUnits
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import LEAST_STATE, Known
from pyro_gpode.fields.physics import TIME, Equation, Physics


@dataclass(frozen=True)
class Equations:
    physics: Physics
    units: FieldUnits
    dtype: torch.dtype

    def part(self, sites: dict[str, Tensor]) -> Known:
        """The known term of the field, at `(draw,)` or `(draw, row)` parameters."""
        values = [sites[name].reshape(len(sites[name]), -1) for name in self._unknowns]
        origin = self.units.origin / self.units.time if self.physics.rates_need_time else None
        if not values:
            return Known(self, torch.zeros(1, 1, 0, dtype=self.dtype), None, origin)
        return Known(self, torch.stack(torch.broadcast_tensors(*values), -1), None, origin)

    def __call__(self, x: Tensor, parameters: Tensor) -> Tensor:
        """The rates in the model's units, at the field's argument and `(draw, row, parameter)`."""
        physics, units, states = self.physics, self.units, len(self.units.state)
        outputs, seen = states // units.order, x[..., states + units.effects :]
        state, stretch, bend = self._natural(x[..., :states])
        if physics.positive:  # a stage of the solver may overshoot
            state = state.clamp(min=LEAST_STATE)
        inputs, known = self._inputs(seen)
        if physics.rates_need_time:  # the clock's first reading runs from -1 to 1
            known[TIME] = units.origin + units.span * (seen[..., len(units.inputs)] + 1) / 2
        known |= zip(self._unknowns, parameters.unbind(-1), strict=True)
        rates = physics.call(physics.function, known, state, state, inputs)
        if getattr(rates, "shape", None) != (expected := (*x.shape[:-1], outputs)):
            raise UsageError(
                f"The physics returned {_described(rates)}; expected {expected}. "
                "Stack one rate for each state, or each position at order 2, on the last axis."
            )
        for dose, target in physics.doses.items():
            if infusion_of(dose) in units.names:
                into = x.new_tensor([name == target for name in physics.states])
                rates = rates + known[infusion_of(dose)][..., None] * into
        to_model = units.time / units.state.scale[-outputs:]
        return ((rates / stretch - bend) * to_model.to(x)).to(x)

    def observed(
        self, state: Tensor, t: Tensor, u: Tensor, parameters: dict[str, Tensor], channels: int
    ) -> Tensor:
        """What `observe` makes of `(..., state)` in the user's units: `(..., channel)`."""
        physics, expected = self.physics, (*state.shape[:-1], channels)
        assert physics.observe is not None
        inputs, known = self._inputs(u.expand(*state.shape[:-1], -1))
        known |= {TIME: self._time(t).to(state).expand(state.shape[:-1])} | parameters
        seen = physics.call(physics.observe, known, state, state, inputs)
        if channels == 1 and getattr(seen, "shape", None) == expected[:-1]:
            seen = seen[..., None]
        if getattr(seen, "shape", None) != expected:
            raise UsageError(
                f"observe returned {_described(seen)}; expected {expected}. Stack one value for "
                "each channel on the last axis."
            )
        return seen.to(state)

    def start(
        self, equation: Equation, t: Tensor, u: Tensor, parameters: dict[str, Tensor]
    ) -> Tensor:
        """A state's first value, from each sequence's first time and inputs."""
        known = self._inputs(u[None])[1] | {TIME: self._time(t[None]).to(u)} | parameters
        return torch.as_tensor(self.physics.call(equation, known, u)).to(u)

    @property
    def _unknowns(self) -> list[str]:
        physics = self.physics
        return [name for name in physics.names_in(physics.function) if name in physics.priors]

    def _time(self, t: Tensor) -> Tensor:
        return self.units.origin + self.units.time * t

    def _inputs(self, seen: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """In the user's units: without the infusions as a vector, and all of them by name."""
        inputs, names = self.units.inputs_to_user(seen), self.units.names
        infusions = sum(infusion_of(dose) in names for dose in self.physics.doses)
        by_name = dict(zip(names, inputs.unbind(-1), strict=False))
        return inputs[..., : inputs.shape[-1] - infusions], by_name

    def _natural(self, z: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The state in the user's units, and `stretch` and `bend`.

        Where the model holds `x = log y`, `x' = y' / y` and `x'' = y'' / y - x'^2`. Both are
        `rate / stretch - bend`.
        """
        units = self.units
        if units.logarithm is None:
            return units.state.to_user(z), 1.0, 0.0
        logs, state = units.state.to_user(z), replace(units.state, curve=units.logarithm).to_user(z)
        outputs = len(units.state) // units.order
        is_logged = z.new_tensor([k < len(units.logarithm.shift) for k in range(outputs)])
        stretch = (logs[..., :outputs] * is_logged).exp()
        if units.order == 1:
            return state, stretch, 0.0
        speeds = logs[..., outputs:]
        state = torch.cat([state[..., :outputs], speeds * stretch], -1)
        return state, stretch, is_logged * speeds**2


def _described(value: object) -> str:
    return (
        f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
