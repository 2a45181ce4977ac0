"""The GP-ODE of vectors, written out. Copy it and edit `forward`: forecasts follow the edit.

f ~ GP        z(t0) ~ N(0, I)        dz/dt = f(z, u)        y ~ N(decoder(z(t)), noise)
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPODE, Batch, LatentModel


class FirstOrder(GPODE):
    def forward(self, batch: Batch) -> Tensor:
        # Inducing values and the noise of a prior draw, which together make one whole function.
        # All sequences share it, so it is drawn outside their plate.
        sites = self.sample_field()
        dynamics = self.dynamics(sites)

        with batch.plate():
            origin = batch.y.new_zeros(self.plan.latent_dim)
            state = pyro.sample("position", dist.Normal(origin, 1.0).to_event(1))
            path = pyro.deterministic("path", dynamics.solve(state, batch), event_dim=2)

            # By default the likelihood is dist.Normal(decoded, self.likelihood.noise), censored in
            # a channel that has held a 0. Any other distribution may take its place.
            # The mask leaves out missing values. A batch that is not scored is being forecast.
            values = self.likelihood(self.decode(path))
            return pyro.sample(
                "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
            )


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, model=FirstOrder, order=1)
