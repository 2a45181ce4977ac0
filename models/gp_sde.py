"""The GP-SDE of vectors, written out. Copy it and edit `forward`: forecasts follow the edit.

f ~ GP        z(t0) ~ N(0, I)        dz = E[f](z) dt + L(z) dB        y ~ N(C z(t) + c, noise)

While `obs` stays linear in the state, a filter integrates the state and the path out.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPSDE, Batch, LatentModel


class VectorSDE(GPSDE):
    def forward(self, batch: Batch) -> Tensor:
        # Given the inducing values, the GP's mean is the drift and its covariance joins L L^T.
        sites = self.sample_field()
        dynamics = self.dynamics(sites)

        with batch.plate():
            origin = batch.y.new_zeros(self.plan.latent_dim)
            state = pyro.sample("position", dist.Normal(origin, 1.0).to_event(1))
            path = pyro.deterministic("path", dynamics.solve(state, batch), event_dim=2)

            values = self.likelihood(self.decode(path))
            return pyro.sample(
                "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
            )


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, model=VectorSDE, order=1)
