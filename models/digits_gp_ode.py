"""The GP-ODE of images, written out. Copy it and edit `forward`: forecasts follow the edit.

f ~ GP        z(t0) ~ N(0, I)        dz/dt = f(z)        pixel ~ Bernoulli(decoder(z(t)))
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPODE, Batch, LatentModel


class ImageODE(GPODE):
    def forward(self, batch: Batch) -> Tensor:
        # Inducing values and the noise of a prior draw, which together make one whole function.
        sites = self.sample_field()
        dynamics = self.dynamics(sites)

        with batch.plate():
            origin = batch.y.new_zeros(self.plan.latent_dim)
            state = pyro.sample("position", dist.Normal(origin, 1.0).to_event(1))
            path = pyro.deterministic("path", dynamics.solve(state, batch), event_dim=2)

            # A training step decodes a few frames, which are weighted to stand for all.
            path, frames, mask, weight = batch.at_frames(path)
            # Validation would refuse grey pixels.
            pixels = dist.Bernoulli(logits=self.decode(path), validate_args=False)
            with pyro.poutine.scale(scale=weight):
                return pyro.sample(
                    "obs",
                    pixels.mask(mask).to_event(frames.dim() - 1),
                    obs=frames if batch.scored else None,
                )


def build_model(data: pg.Sequences) -> LatentModel:
    # The paper trains a window encoder and a decoder from a rough guess. Without `guide_start`,
    # this program gets the default's codes, networks and fit.
    return pg.build_model(data, model=ImageODE, order=1, guide_start="guess")
