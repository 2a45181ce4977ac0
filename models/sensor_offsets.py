"""Sites of your own: each sequence was recorded by a sensor with its own unknown offsets.

They get a guide, appear in `result.parameters()` and in NUTS, and are inferred for new sequences.
"""

import pyro
import pyro.distributions as dist
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import GPODE, Batch, LatentModel


class SensorOffsets(GPODE):
    def forward(self, batch: Batch) -> Tensor:
        dynamics = self.dynamics(self.sample_field())
        # Like all else in the model, offsets are in standard deviations of each channel.
        spread = pyro.sample("offset_spread", dist.HalfNormal(batch.y.new_tensor(0.5)))

        with batch.plate():
            zeros = batch.y.new_zeros(batch.y.shape[-1])
            offset = pyro.sample("offset", dist.Normal(zeros, spread[..., None]).to_event(1))
            path = dynamics.solve(self.sample_state(), batch)

            # Sites may arrive with an axis of draws in front, so index them from the right.
            values = self.likelihood(self.decode(path) + offset[..., None, :])
            return pyro.sample(
                "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
            )


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, model=SensorOffsets)
