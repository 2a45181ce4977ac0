"""A mechanism with a GP: a pendulum of unknown stiffness. The GP learns the rest, such as friction.

k ~ LogNormal        f ~ GP        dz/dt = swing(z, k) + f(z)        y ~ N(z(t), noise)

The channels are the angle, in radians from rest, and the angular velocity.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPODE, Batch, LatentModel


def swing(state: Tensor, inputs: Tensor, stiffness: Tensor) -> Tensor:
    """In the data's own units. `pg.Physics` converts to and from the model's."""
    angle, velocity = state.unbind(-1)
    return torch.stack([velocity, -stiffness * angle.sin()], -1)


class Pendulum(GPODE):
    def forward(self, batch: Batch) -> Tensor:
        # The stiffness is drawn with the GP, and the field is the sum of the two parts.
        sites = self.sample_field()
        dynamics = self.dynamics(sites)

        with batch.plate():
            state = pyro.sample("position", dist.Normal(batch.y.new_zeros(2), 1.0).to_event(1))
            path = pyro.deterministic("path", dynamics.solve(state, batch), event_dim=2)

            values = self.likelihood(self.decode(path))
            return pyro.sample(
                "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
            )


def build_model(data: pg.Sequences) -> LatentModel:
    physics = pg.Physics(swing, {"stiffness": dist.LogNormal(0.0, 1.0)})
    # A GP that starts weak leaves the physics to explain what it can.
    residual = pg.kernels.RBF(variance=0.01)
    return pg.build_model(data, model=Pendulum, physics=physics, prior=residual, latent_dim=2)
