"""An amortized guide, written out: a recurrent network reads the context back to its first row."""

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

import pyro_gpode as pg
from pyro_gpode.models import Batch, LatentModel

WIDTH = 32
START_SCALE = 0.05


class RecurrentEncoder(pg.guides.StateGuide):
    amortized = True  # it serves any window of any sequence, so training may use windows

    def __init__(self, model: LatentModel, data: pg.Sequences) -> None:
        super().__init__(model, data)
        self.rows, self.standardized = model.plan.context, model.likelihood.standardized
        self.cell = nn.GRUCell(math.prod(model.scaling.modelled) + 1, WIDTH)
        self.out = nn.Linear(WIDTH, 2 * model.plan.latent_dim)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        window = batch.head(self.rows)
        values = (self.standardized(window.y) * window.mask).flatten(2)
        times = (window.t - window.t[:, :1]).to(values)
        rows = torch.cat([values, times[..., None]], -1)
        summary = values.new_zeros(len(window), WIDTH)
        for k in reversed(range(rows.shape[1])):
            summary = torch.where(
                window.context[:, k, None], self.cell(rows[:, k], summary), summary
            )
        loc, log_scale = self.out(summary).chunk(2, -1)
        return loc, START_SCALE * log_scale.exp()

    def sample(self, batch: Batch) -> None:
        """Runs inside the plate of the sequences. At order 2 there is a velocity too."""
        locs, scales = (part.chunk(len(self.sites), -1) for part in self(batch))
        for site, loc, scale in zip(self.sites, locs, scales, strict=True):
            pyro.sample(site, dist.Normal(loc, scale).to_event(1))


def build_guide(model: LatentModel, data: pg.Sequences) -> nn.Module:
    return pg.guides.Guide(model, data, states=RecurrentEncoder)
