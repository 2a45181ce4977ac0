"""Guides for initial states."""

import math
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.ode import TIE

START_SCALE = 0.02

TIE_SHARE = 0.3
"""A segment's state is tied to both its neighbours, and to its own rows."""


class StateGuide(nn.Module):
    """A subclass gives `forward`; `sample` is called inside the sequence plate.

    After a Laplace fit, `forward` gives the first guess of a Newton fit under each drawn
    field, and the state is drawn from `whitened` around that.
    """

    amortized = False
    """Whether it gives the state of any window of any sequence. Training then uses windows."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__()
        self.sites, self.size = model.state_sites, model.plan.latent_dim

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The location and scale of the state at the first context row: `(sequence, state)`."""
        raise NotImplementedError

    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale, validate_args=False)

    def whitened(self, batch: Batch) -> dist.TorchDistribution:
        """After a Laplace fit: the family, where Laplace's Gaussian is standard normal."""
        zeros = batch.y.new_zeros(self.size)
        return self.family(zeros, zeros + 1).to_event(1)

    def sampler_under(self, sites: Sites, batch: Batch) -> Callable[[Batch], None]:
        """`sample`, for a guide whose states depend on these draws of the global sites. This is
        called outside the plate, and what it returns inside."""
        return self.sample

    def sample(self, batch: Batch) -> None:
        self.sample_at(*self(batch))

    def sample_at(self, loc: Tensor, scale: Tensor) -> None:
        locs, scales = (part.chunk(len(self.sites), -1) for part in (loc, scale))
        for site, own_loc, own_scale in zip(self.sites, locs, scales, strict=True):
            pyro.sample(site, self.family(own_loc, own_scale).to_event(1))


class Amortized(StateGuide):
    """An encoder reads the first rows of the context, so it serves any window of any sequence."""

    amortized = True

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__(model, data)
        plan = model.plan
        if isinstance(plan.encoder, str):
            self.encoder = tables.member(tables.ENCODERS, plan.encoder)(model)
        else:
            self.encoder = plan.encoder
        self.rows, self.stride = math.ceil(plan.context / plan.stride), plan.stride
        self.standardized = model.likelihood.standardized

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # Training windows come thinned already.
        window = batch.head(self.rows, max(1, self.stride // batch.stride))
        times = (window.t - window.t[:, :1]).to(window.y)
        values = self.standardized(window.y) * window.mask
        loc, scale = self.encoder(values, window.mask, times, window.u)
        if (scale < 0).any():
            raise UsageError(
                "The encoder returned a negative scale. It has to return a standard deviation, "
                "such as (log_variance / 2).exp(), and not its logarithm."
            )
        return loc, scale


class PerSequence(StateGuide):
    """A free Gaussian for each training sequence or, under shooting, for each of its segments."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__(model, data)
        self.source, self.every = data.fingerprint, model.plan.segment or data.t.shape[1]
        anchors = model.batch(data).anchors(self.every)[0].cpu()
        start = torch.zeros(*anchors.shape, model.plan.latent_dim)
        if model.start:
            start = model.start.states[torch.arange(len(data))[:, None], anchors]
        self.guess = nn.Buffer(start) if model.plan.from_laplace else None
        """With it, `loc` and `log_scale` are in whitened coordinates, or in those of a tie."""
        self.loc = nn.Parameter(start if self.guess is None else torch.zeros_like(start))
        self.log_scale = nn.Parameter(torch.full_like(start, math.log(START_SCALE)))
        if self.guess is not None:
            self.log_scale.data[:, 0], self.log_scale.data[:, 1:] = 0, math.log(TIE_SHARE)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.source != self.source:
            raise UsageError(
                "This guide holds the states of its training sequences only. For other data, "
                "use the fitted result's predict, which refits them, or an amortized guide."
            )
        if self.guess is not None:
            guess = self.guess[batch.indices, 0]
            return guess, torch.ones_like(guess)
        return self.loc[batch.indices, 0], self.log_scale[batch.indices, 0].exp()

    def whitened(self, batch: Batch) -> dist.TorchDistribution:
        index = batch.indices, 0
        return self.family(self.loc[index], self.log_scale[index].exp()).to_event(1)

    def sample(self, batch: Batch) -> None:
        super().sample(batch)
        self.sample_segments(batch, None)

    def sample_segments(self, batch: Batch, path: Tensor | None) -> None:
        """Around an unbroken `path`, `(..., sequence, time, state)`, if there is one."""
        anchors, exists = (part[:, 1:] for part in batch.anchors(self.every))
        if not (count := exists.shape[1]):
            return
        index = batch.indices, slice(1, count + 1)
        loc, scale = self.loc[index], self.log_scale[index].exp()
        if self.guess is not None:
            sequences = torch.arange(len(batch), device=loc.device)[:, None]
            centre = self.guess[index] if path is None else path[..., sequences, anchors, :]
            loc, scale = centre + TIE * loc, TIE * scale
        pyro.sample("segments", self.family(loc, scale).mask(exists[..., None]).to_event(2))


class MAP(PerSequence):
    """One point for each training sequence."""

    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Delta(loc)
