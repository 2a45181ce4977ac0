"""The priors of sites: the standard normal for most, and users' own on the model's device."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from pyro_gpode.fields.physics import Physics
from pyro_gpode.kernels import Kernel
from pyro_gpode.runtime.randomness import Stream, seeded

MEDIAN_DRAWS = 101


def median_of(prior: Distribution) -> Tensor:
    """From fixed draws, since few distributions give their quantiles."""
    with seeded(0, Stream.MODEL):
        return prior.sample((MEDIAN_DRAWS,)).median(0).values


def standard_normal(event: tuple[int, ...], like: Tensor) -> dist.Independent:
    return _shared((), tuple(event), like.dtype, like.device)


def is_standard_normal(prior: Distribution) -> bool:
    while isinstance(prior, torch.distributions.Independent):
        prior = prior.base_dist
    is_normal = isinstance(prior, torch.distributions.Normal)
    return is_normal and bool(((prior.mean == 0) & (prior.stddev == 1)).all())


class _Standard(dist.Independent):
    """As `Normal(0, 1).to_event()`, without the arithmetic on its zeros and ones."""

    def expand(self, batch_shape: tuple[int, ...], _instance: None = None) -> dist.Independent:
        zero = self.base_dist.loc
        return _shared(tuple(batch_shape), tuple(self.event_shape), zero.dtype, zero.device)

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return self.base_dist.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()

    def log_prob(self, value: Tensor) -> Tensor:
        flat = value.flatten(-len(self.event_shape))
        density = -0.5 * (torch.linalg.vecdot(flat, flat) + flat.shape[-1] * math.log(2 * math.pi))
        if density.shape == self.batch_shape:
            return density
        return density + density.new_zeros(self.batch_shape)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _shared(
    batch: tuple[int, ...], event: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> dist.Independent:
    zero = torch.zeros((), dtype=dtype, device=device).expand(*batch, *event)
    return _Standard(dist.Normal(zero, 1.0, validate_args=False), len(event), validate_args=False)


def on_device(part: Any, device: torch.device) -> Any:
    """A user's prior itself on the CPU, and otherwise a copy with its tensors moved.

    `Module.to` does not reach into a distribution.
    """
    return part if device.type == "cpu" else _mapped(part, lambda tensor: tensor.to(device), {})


def in_precision(part: Any, dtype: torch.dtype) -> Any:
    """A copy of a prior, or of a kernel or physics with its priors, as if made in this dtype."""
    return _mapped(part, lambda t: t.to(dtype) if t.is_floating_point() else t, {})


def _mapped(part: Any, change: Callable[[Tensor], Tensor], done: dict[int, Any]) -> Any:
    """`done` holds the copies so far, since a transform and its inverse point to each other."""
    if isinstance(part, Tensor):
        return change(part)
    if type(part) in (list, tuple):
        return type(part)(_mapped(item, change, done) for item in part)
    if type(part) is dict:
        return {key: _mapped(value, change, done) for key, value in part.items()}
    if not isinstance(part, Distribution | Transform | Physics | Kernel):
        return part
    if id(part) not in done:
        done[id(part)] = copied = copy.copy(part)
        vars(copied).update(_mapped(dict(vars(part)), change, done))
    return done[id(part)]
