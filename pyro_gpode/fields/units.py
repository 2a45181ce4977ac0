"""The units of the state, the inputs and time, as the field meets them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.data.curves import Curve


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
    effects: int = 0
    """How many of a sequence's own numbers the field sees between the state and the inputs."""

    def inputs_to_user(self, inputs: Tensor) -> Tensor:
        """Without the clock or the doses that may follow them."""
        inputs = inputs[..., : len(self.input_scale)]
        if not len(self.input_scale):
            return inputs
        return torch.addcmul(self.input_offset.to(inputs), inputs, self.input_scale.to(inputs))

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
