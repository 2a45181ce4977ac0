"""The second-order GP-ODE, written out: the GP is an acceleration, and only positions are seen.

f ~ GP        s(t0), v(t0) ~ N(0, I)        ds/dt = v,  dv/dt = f(s, v, u)        y ~ N(s, noise)
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPODE, Batch, LatentModel


class SecondOrder(GPODE):
    def forward(self, batch: Batch) -> Tensor:
        # At order 2 the drawn function gives dv/dt, and the dynamics add ds/dt = v.
        sites = self.sample_field()
        dynamics = self.dynamics(sites)

        with batch.plate():
            origin = batch.y.new_zeros(self.plan.latent_dim // 2)
            position = pyro.sample("position", dist.Normal(origin, 1.0).to_event(1))
            velocity = pyro.sample("velocity", dist.Normal(origin, 1.0).to_event(1))
            state = torch.cat([position, velocity], -1)
            path = pyro.deterministic("path", dynamics.solve(state, batch), event_dim=2)

            # The decoder is given the position alone.
            values = self.likelihood(self.decode(path))
            return pyro.sample(
                "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
            )


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, model=SecondOrder, order=2)
