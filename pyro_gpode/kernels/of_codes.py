"""Kernels with finitely many weights, for what the codes of images are known to be."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.kernels.base import Kernel

NEAREST, FURTHEST, BUMPS = 0.1, 6.0, 16
"""Bumps lie evenly on the logarithm of the distance, which is in standard deviations of a place.
With independent weights, their sum is a GP with an RBF kernel."""

HARMONICS = 6


class CodesKernel(Kernel):
    size: ClassVar[int]
    """Its number of functions. Each output has a weight for each."""


class Pairwise(CodesKernel):
    """The force between two like objects: along the line that joins them, and a GP in their
    distance. Beside it, the prior's other terms act on each object alone."""

    name = "pairwise"
    size = 2 * BUMPS


class Periodic(CodesKernel):
    """A GP in the first coordinate, which is an angle in radians: a short Fourier series."""

    name = "periodic"
    size = 2 * HARMONICS


def harmonics() -> tuple[np.ndarray, np.ndarray]:
    """The periodic kernel's functions are `cos(multiple * angle + phase)`."""
    return np.arange(1.0, HARMONICS + 1).repeat(2), np.tile([0, -math.pi / 2], HARMONICS)


def pair_features(apart: Tensor) -> Tensor:
    """`(..., 2 * BUMPS)`, from the offsets from the other objects, `(..., other, 2)`."""
    distance = (apart.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    spacing = math.log(FURTHEST / NEAREST) / (BUMPS - 1)
    place = (distance.clamp(NEAREST, FURTHEST) / NEAREST).log() / spacing
    squares = (place - torch.arange(BUMPS).to(apart)).square().clamp(max=80)  # no denormal numbers
    return ((apart / distance).mT @ torch.exp(-squares / 2)).flatten(-2)
