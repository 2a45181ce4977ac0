"""The latent GP-ODE."""

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.base import LatentModel, by_draw
from pyro_gpode.models.segments import Chain


class GPODE(LatentModel):
    """`f ~ GP`, `z(t0) ~ N(0, I)`, `dz/dt = f(z, u)`, `y ~ p(y | decoder(position))`."""

    def forward(self, batch: Batch) -> Tensor:
        field = self.process.field(self.sample_field())
        with batch.plate():
            state, lead = by_draw(self.sample_state(), field.draws)
            every = self.plan.segment
            if every and batch.context.sum(1).max() > every:
                chain = Chain(self.solver, field, state, lead, batch, every)
                path = chain.path(pyro.sample("segments", chain))
            else:
                path = self.solver.rollout(field, state, batch.t, batch.u, batch.start)
            return self.emit(path.reshape(*lead, *path.shape[1:]), batch)

    def paths(
        self,
        sites: Sites,
        batch: Batch,
        state: tuple[Tensor, Tensor] | None,
        moments: str | None = None,
    ) -> Tensor:
        assert state is not None
        field, (loc, scale) = self.process.field(sites), state
        drawn = loc + scale * torch.randn(field.draws, *loc.shape[1:]).to(loc)
        return self.solver.rollout(field, drawn, batch.t, batch.u, batch.start)
