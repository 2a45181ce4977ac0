"""The force between like objects: along the line that joins them, and a GP in their distance."""

import math

import torch
from torch import Tensor

from pyro_gpode.kernels.base import Kernel

NEAREST, FURTHEST, BUMPS = 0.1, 6.0, 16
"""Bumps lie evenly on the logarithm of the distance, which is in standard deviations of a place.
With independent weights, their sum is a GP with an RBF kernel."""


class Pairwise(Kernel):
    """For films of like objects. Beside it, the prior's other terms act on each object alone."""

    name = "pairwise"
    size = 2 * BUMPS


def pair_features(apart: Tensor) -> Tensor:
    """`(..., 2 * BUMPS)`, from the offsets from the other objects, `(..., other, 2)`."""
    distance = (apart.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    spacing = math.log(FURTHEST / NEAREST) / (BUMPS - 1)
    place = (distance.clamp(NEAREST, FURTHEST) / NEAREST).log() / spacing
    squares = (place - torch.arange(BUMPS).to(apart)).square().clamp(max=80)  # no denormal numbers
    return ((apart / distance).mT @ torch.exp(-squares / 2)).flatten(-2)
