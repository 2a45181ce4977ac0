"""What follows from a forward sweep: smoothed moments and coherent sample paths."""

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.solvers.moments import Sweep, factor


def smooth(sweep: Sweep) -> tuple[Tensor, Tensor]:
    """The mean and covariance given all observations, by Rauch, Tung and Striebel's recursion."""
    gains, offsets, left = _backward_kernels(sweep)
    covariances = [sweep.covariance[:, :, -1].double()]
    for gain, rest in zip(reversed(gains.unbind(2)), reversed(left.unbind(2)), strict=True):
        covariances.append(gain @ covariances[-1] @ gain.mT + rest)
    mean = _recur(sweep.mean[:, :, -1].double(), gains.flip(2), offsets.flip(2)).flip(2)
    return mean.to(sweep.mean), torch.stack(covariances[::-1], 2).to(sweep.mean)


def covariances_with_first(sweep: Sweep, smoothed: Tensor) -> Tensor:
    """`Cov(z_0, z_k)` given all observations, from the `smoothed` covariance of each `z_k`."""
    products = [
        torch.eye(smoothed.shape[-1]).to(smoothed.device).double().expand_as(smoothed[:, :, 0])
    ]
    for gain in _backward_kernels(sweep)[0].unbind(2):
        products.append(products[-1] @ gain)
    return (torch.stack(products, 2) @ smoothed.double()).to(smoothed)


def sample_smoothed(sweep: Sweep, draws: int) -> Tensor:
    """Paths `(draw, row, time, state)` given all observations, drawn from the last time back."""
    gains, offsets, left = _backward_kernels(sweep)
    noise = _scaled(torch.cat([left, sweep.covariance[:, :, -1:]], 2), draws)
    last = sweep.mean[:, :, -1] + noise[:, :, -1]
    return _recur(last, gains.flip(2), (offsets + noise[:, :, :-1]).flip(2)).flip(2).to(sweep.mean)


def sample_forward(mean: Tensor, covariance: Tensor, transition: Tensor) -> Tensor:
    """Paths of the Gauss-Markov process that has these moments, `(draw, row, time, ...)`."""
    covariance, slopes = covariance.double(), transition[:, :, 1:].double()
    fresh = covariance[:, :, 1:] - slopes @ covariance[:, :, :-1] @ slopes.mT
    noise = _scaled(torch.cat([covariance[:, :, :1], fresh], 2), len(mean))
    return mean + _recur(noise[:, :, 0], slopes, noise[:, :, 1:]).to(mean)


def path_noise(draws: int, rows: int, times: int, size: int) -> Tensor:
    """Standard normals that follow torch's seed, and stay as they are when times are added."""
    generator = np.random.default_rng(int(torch.randint(2**62, ())))
    return torch.from_numpy(generator.standard_normal((times, draws, rows, size))).movedim(0, 2)


def _backward_kernels(sweep: Sweep) -> tuple[Tensor, Tensor, Tensor]:
    """Given the next state `z`, a state has the mean `gain z + offset` and this covariance."""
    covariance = sweep.covariance[:, :, :-1].double()
    cross = sweep.transition[:, :, 1:].double() @ covariance
    predicted = (sweep.predicted_covariance + sweep.jumped)[:, :, 1:]
    gains = torch.cholesky_solve(cross, factor(predicted).double()).mT
    offsets = (
        sweep.mean[:, :, :-1] - (gains @ sweep.predicted_mean[:, :, 1:, :, None].double())[..., 0]
    )
    return gains, offsets, covariance - gains @ cross


def _scaled(covariance: Tensor, draws: int) -> Tensor:
    """Gaussian noise. A difference of covariances can be a rounding error short of definite."""
    root = factor(covariance)
    short = root.isnan().any(-1).any(-1) & covariance.isfinite().all(-1).all(-1)
    values, vectors = torch.linalg.eigh(covariance[short])
    root = root.index_put((short,), vectors * values.clamp(min=0).sqrt()[:, None])
    return (root @ path_noise(draws, *root.shape[1:4]).to(root)[..., None])[..., 0]


def _recur(first: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
    states = [first]
    for slope, offset in zip(slopes.unbind(2), offsets.unbind(2), strict=True):
        states.append((slope * states[-1][..., None, :]).sum(-1) + offset)
    return torch.stack(states, 2)
