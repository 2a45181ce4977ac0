"""Kernels whose fields are derivatives of a smooth potential."""

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.kernels.base import StationaryKernel, equal_scales


class StructuredKernel(StationaryKernel):
    """`B [a d d^T + (b - c |d|^2) I] B^T exp(-|d|^2 / 2)`.

    The exponential sees states and inputs, and the rest sees the states alone. `B` is normalized
    so that `variance` is the mean variance of one output, whatever the lengthscales.
    """

    square = True

    def coefficients(self, states: int) -> tuple[int, int, int]:
        """`a`, `b` and `c`."""
        return -1, 1, 0

    def _mixing(self, lengthscale: Tensor) -> Tensor:
        raise NotImplementedError

    def _spectral(self, w: Tensor, e: Tensor) -> Tensor:
        return w * e[..., :1]

    def mixing(self, lengthscale: Tensor, states: int) -> Tensor:
        """`B`, of shape `(draw, state, state)`."""
        mixing = self._mixing(lengthscale[..., :states])
        b = self.coefficients(states)[1]
        return mixing * (b / states * mixing.square().sum((-1, -2), keepdim=True)).rsqrt()

    def matrix(self, d: Tensor, lengthscale: Tensor, outputs: int) -> Tensor:
        a, b, c = self.coefficients(outputs)
        mixing, own = self.mixing(lengthscale, outputs), d[..., :outputs]
        decay = torch.exp(-0.5 * d.square().sum(-1, keepdim=True))
        mixed = own @ mixing[:, None].mT
        radial = (b - c * own.square().sum(-1, keepdim=True)) * decay
        outer = (a * decay * mixed)[..., None] * mixed[..., None, :]
        return torch.addcmul(outer, radial[..., None], (mixing @ mixing.mT)[:, None, None])

    def amplitudes(self, w: Tensor, e: Tensor, lengthscale: Tensor) -> Tensor:
        states = e.shape[-1]
        return self._spectral(w[..., :states], e) @ self.mixing(lengthscale, states).mT


class DivergenceFree(StructuredKernel):
    """Fields that preserve volume: no sources and no sinks."""

    name = "divergence-free"
    min_states = 2

    def coefficients(self, states: int) -> tuple[int, int, int]:
        return 1, states - 1, 1

    def _mixing(self, lengthscale: Tensor) -> Tensor:
        return lengthscale.diag_embed()

    def _spectral(self, w: Tensor, e: Tensor) -> Tensor:
        norm = (w.square().sum(-1, keepdim=True) + 1e-20).sqrt()
        return norm * e - w * (w * e).sum(-1, keepdim=True) / norm


class CurlFree(StructuredKernel):
    """Gradients of a potential."""

    name = "curl-free"

    def _mixing(self, lengthscale: Tensor) -> Tensor:
        return lengthscale.reciprocal().diag_embed()

    def channel_scales(self, scales: np.ndarray, states: int) -> np.ndarray:
        return equal_scales(scales)


class Hamiltonian(StructuredKernel):
    """`(dH/dp, -dH/dq)` for a GP energy `H`. Positions come before momenta."""

    name = "hamiltonian"
    min_states = 2

    def check(self, states: int, order: int) -> None:
        super().check(states, order)
        if states % 2:
            raise UsageError(
                f"The {self.name} prior pairs positions with momenta, but there are {states} "
                "states. Give an even --latent-dim."
            )

    def _mixing(self, lengthscale: Tensor) -> Tensor:
        by_position, by_momentum = lengthscale.reciprocal().diag_embed().chunk(2, dim=-2)
        return torch.cat([by_momentum, -by_position], dim=-2)

    def channel_scales(self, scales: np.ndarray, states: int) -> np.ndarray:
        if len(scales) < states:
            return equal_scales(scales)
        # Rescaling keeps a field Hamiltonian when it stretches every pair's area alike.
        areas = np.prod(np.split(scales, 2), axis=0)
        return scales * np.tile(np.sqrt(np.exp(np.log(areas).mean()) / areas), 2)


class Dissipative(Hamiltonian):
    """`(J - R) grad H`: a port-Hamiltonian GP (Beckers et al., 2022; Tanaka et al., 2022).

    `H` never rises, since `dH/dt = -grad H . R grad H`. The kernel is that of `J grad H`. The
    diagonal `R` is the site `damping`, by which a field turns that into `(I + R J) J grad H`.
    """

    name = "dissipative"


DAMPING, DAMPING_SPREAD = "damping", 2.0
"""The site, and the spread of its logarithm's prior."""

POSITION_DAMPING, MOMENTUM_DAMPING = 1e-3, 0.03
"""The prior's medians. In the model's units `R` is twice the damping ratio. Small swings decay
alike whichever of a pair is damped, and friction acts on the momentum."""


def usual_damping(states: int) -> Tensor:
    return torch.tensor([POSITION_DAMPING, MOMENTUM_DAMPING]).repeat_interleave(states // 2)


def damped(damping: Tensor) -> Tensor:
    """`I + R J`, `(..., state, state)`, from the diagonal of `R`."""
    identity = torch.eye(damping.shape[-1]).to(damping)
    by_position, by_momentum = identity.chunk(2)
    return identity + damping[..., None] * torch.cat([by_momentum, -by_position])
