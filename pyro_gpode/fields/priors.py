"""A user's prior on the model's device. `Module.to` does not reach into a distribution."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform


def on_device(part: Any, device: torch.device) -> Any:
    """The distribution itself on the CPU, and otherwise a copy with its tensors moved."""
    if device.type == "cpu":
        return part
    if isinstance(part, Tensor):
        return part.to(device)
    if type(part) in (list, tuple):
        return type(part)(on_device(item, device) for item in part)
    if not isinstance(part, Distribution | Transform):
        return part
    moved = copy.copy(part)
    vars(moved).update({name: on_device(value, device) for name, value in vars(part).items()})
    return moved
