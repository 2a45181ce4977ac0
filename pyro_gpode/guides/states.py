"""Guides for initial states."""

import math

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


class StateGuide(nn.Module):
    """A subclass gives `forward`; `sample` is called inside the sequence plate."""

    amortized = False
    """Whether it gives the state of any window of any sequence. Training then uses windows."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__()
        self.sites = model.state_sites

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The location and scale of the state at the first context row: `(sequence, state)`."""
        raise NotImplementedError

    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Normal(loc, scale, validate_args=False)

    def sample_under(self, sites: Sites, batch: Batch) -> None:
        """As `sample`, for a guide whose states depend on these draws of the global sites."""
        self.sample(batch)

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
        self.loc = nn.Parameter(start)
        self.log_scale = nn.Parameter(torch.full_like(start, math.log(0.02)))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.source != self.source:
            raise UsageError(
                "This guide holds the states of its training sequences only. For other data, "
                "use the fitted result's predict, which refits them, or an amortized guide."
            )
        return self.loc[batch.indices, 0], self.log_scale[batch.indices, 0].exp()

    def sample(self, batch: Batch) -> None:
        super().sample(batch)
        exists = batch.anchors(self.every)[1][:, 1:, None]
        if count := exists.shape[1]:
            index = batch.indices, slice(1, count + 1)
            later = self.family(self.loc[index], self.log_scale[index].exp())
            pyro.sample("segments", later.mask(exists).to_event(2))


class MAP(PerSequence):
    """One point for each training sequence."""

    def family(self, loc: Tensor, scale: Tensor) -> dist.TorchDistribution:
        return dist.Delta(loc)
