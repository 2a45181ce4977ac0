"""Known physics as the GP's mean function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_gpode.data.curves import Curve
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import Function


@dataclass(frozen=True)
class Physics:
    """The part of the equations that is known, in the user's units of state and time.

    `function(state, inputs, **parameters)` maps `(..., state)` and `(..., input)` to the rate of
    change of the state or, at order 2, to the acceleration. `parameters` maps the name of each
    unknown scalar to its prior; it arrives in a shape that broadcasts with `state[..., 0]`.
    """

    function: Callable[..., Tensor]
    parameters: dict[str, Distribution] = field(default_factory=dict)

    def part(self, sites: dict[str, Tensor], units: StateUnits) -> Function:
        """The known field at the drawn parameters, in the model's units."""
        values = {name: sites[name][:, None] for name in self.parameters}
        states = len(units.scale)

        def rate(x: Tensor) -> Tensor:
            state = units.to_user(x[..., :states])
            inputs = x[..., states : states + len(units.input_scale)]
            inputs = inputs * units.input_scale.to(x) + units.input_offset.to(x)
            known = self.function(state, inputs, **values)
            expected = (*x.shape[:-1], states // units.order)
            if known.shape != expected:
                raise UsageError(
                    f"The physics returned shape {tuple(known.shape)}; expected {expected}. "
                    "Stack one rate for each state, or each position at order 2, on the last axis."
                )
            return (known * (units.time / units.scale[-expected[-1] :]).to(x)).to(x)

        return Function(rate)


@dataclass(frozen=True)
class StateUnits:
    """`state in the user's units = scale * state + offset`, and likewise for inputs and time."""

    offset: Tensor
    scale: Tensor
    input_offset: Tensor
    input_scale: Tensor
    time: float
    order: int
    curve: Curve | None = None
    """If the first coordinates are channels on a curved scale, which is then undone too."""

    def to_user(self, state: Tensor) -> Tensor:
        state = torch.addcmul(self.offset.to(state), state, self.scale.to(state))
        return state if self.curve is None else self._on_channels(self.curve.straighten, state)

    def to_model(self, state: Tensor) -> Tensor:
        if self.curve is not None:
            state = self._on_channels(self.curve.bend, state)
        return (state - self.offset.to(state)) / self.scale.to(state)

    def slope(self, state: Tensor) -> Tensor:
        """The derivative of `to_user`, at a state in the model's units."""
        slope = self.scale.to(state).expand_as(state).clone()
        if self.curve is not None:
            count = len(self.curve.knee)
            bent = (state * slope + self.offset.to(state))[..., :count].cpu().numpy()
            slope[..., :count] *= torch.from_numpy(np.exp(-self.curve.log_slope(bent))).to(state)
        return slope

    def _on_channels(self, function: Callable[[np.ndarray], np.ndarray], state: Tensor) -> Tensor:
        assert self.curve is not None
        count = len(self.curve.knee)
        channels = torch.from_numpy(function(state[..., :count].cpu().numpy())).to(state)
        return torch.cat([channels, state[..., count:]], -1)
