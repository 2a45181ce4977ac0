"""Take the growth out of a drawn linear field.

A linear field that is fitted to short stretches often has a faint mode that grows a little. That
does no harm in those stretches, and swamps a long forecast.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import Affine, Part

MOST_ROUNDS, NEGLIGIBLE = 20, 1e-4
"""Each round is exact to the first order. They end when no mode grows faster than the second."""

RIDGE = 1e-4
"""Is added to the states' variances, which are about 1."""


def whitener_of(states: Tensor) -> Tensor:
    """`W`, such that `W z` has unit second moments over these `(point, state)`."""
    moments = states.T.double() @ states.double() / len(states)
    return torch.linalg.cholesky(moments + RIDGE * torch.eye(len(moments))).inverse()


def without_growth(linear: Part, whitener: Tensor) -> Affine:
    """No eigenvalue has a positive real part any more, and the rates at the whitener's states
    change as little as that allows. So a mode that the data hardly shows is damped for free."""
    assert isinstance(linear, Affine)
    states, whitener = len(whitener), whitener.to(linear.matrix.device)
    slopes = linear.matrix.detach()[:, :states].mT.double().nan_to_num(0, 0, 0)
    change = torch.zeros_like(slopes)
    for _ in range(MOST_ROUNDS):
        if not (more := _damping(slopes + change, whitener)).any():
            break
        change += more
    others = linear.matrix.shape[1] - states
    return Affine(linear.matrix + pad(change.mT, (0, 0, 0, others)).to(linear.matrix))


def _damping(slopes: Tensor, whitener: Tensor) -> Tensor:
    """A change of the `(draw, output, state)` slopes, which are the last rows of `dz/dt = A z`.

    With the left and right eigenvectors `w` and `v`, an eigenvalue moves by `w dA v`. This is the
    least `dA`, in whitened states, that so brings the real part of each growing mode to 0.
    """
    draws, outputs, states = slopes.shape
    velocities = torch.eye(states).to(slopes)[outputs:].expand(draws, -1, -1)
    values, right = torch.linalg.eig(torch.cat([velocities, slopes], 1))
    left, whitened = torch.linalg.pinv(right)[..., -outputs:], (whitener.to(right) @ right).mT
    gradients = (left[..., None] * whitened[:, :, None]).real.flatten(2)
    sizes, grows = gradients.norm(dim=2).clamp(min=1e-30), values.real > NEGLIGIBLE
    directions = gradients * (grows / sizes)[..., None]
    weights = torch.linalg.pinv(directions @ directions.mT, rtol=1e-8, hermitian=True)
    change = (-values.real * grows / sizes)[:, None] @ weights @ directions
    return change.view_as(slopes) @ whitener
