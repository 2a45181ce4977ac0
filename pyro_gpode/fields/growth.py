"""Take the growth out of a drawn linear field.

A linear field that is fitted to short stretches often has a faint mode that grows a little. That
does no harm in those stretches, and swamps a long forecast.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import Affine, Part

ROUNDS = 4
"""Each is exact to the first order. Modes of nearly the same frequency need more than one."""


def without_growth(linear: Part, states: int) -> Affine:
    """No eigenvalue has a positive real part any more. The frequencies stay."""
    assert isinstance(linear, Affine)
    slopes = linear.matrix.detach()[:, :states].mT.double().nan_to_num(0, 0, 0)
    change = torch.zeros_like(slopes)
    for _ in range(ROUNDS):
        change += _damping(slopes + change)
    others = linear.matrix.shape[1] - states
    return Affine(linear.matrix + pad(change.mT, (0, 0, 0, others)).to(linear.matrix))


def _damping(slopes: Tensor) -> Tensor:
    """A change of the `(draw, output, state)` slopes, which are the last rows of `dz/dt = A z`.

    A mode with the left eigenvector `w` gets the feedback `g w`. That moves its eigenvalue by
    `b . g`, where `b` is the part of `w` at the outputs, and to the first order moves no other.
    """
    draws, outputs, states = slopes.shape
    velocities = torch.eye(states).to(slopes)[outputs:].expand(draws, -1, -1)
    values, transposed = torch.linalg.eig(torch.cat([velocities, slopes], 1).mT)
    at_outputs = transposed[:, -outputs:]
    gains = -values.real.clamp(min=0) / at_outputs.abs().square().sum(1).clamp(min=1e-12)
    return ((gains[:, None] * at_outputs.conj()) @ transposed.mT).real
