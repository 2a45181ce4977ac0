"""A decoder of your own, for things that turn: it knows what a quarter turn does to a picture.

A plain decoder has to guess how an angle that it never saw looks. This one has seen the same
pictures a quarter turn on.
"""

import torch
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import LatentModel
from pyro_gpode.models.decoders import Conv

STATES, WIDTH = 16, 256

# What a quarter turn does to the state: 4 coordinates stay, 4 change sign, and 4 pairs turn too.
QUARTER = torch.block_diag(torch.eye(4), -torch.eye(4), *[torch.tensor([[0.0, 1], [-1, 0]])] * 4)


class QuarterTurns(Conv):
    """It draws from a turned state, and turns the picture back."""

    def forward(self, position: Tensor) -> Tensor:
        if self.training:  # each row takes one of the four ways
            parts = position.tensor_split(4)
            first = int(torch.randint(4, ()))
            return torch.cat([self.turned(part, first + k) for k, part in enumerate(parts)])
        return torch.stack([self.turned(position, k) for k in range(4)]).mean(0)

    def turned(self, position: Tensor, quarters: int) -> Tensor:
        if self.event[-2] != self.event[-1]:
            quarters *= 2  # only half turns keep the shape of an oblong picture
        state = position @ QUARTER.to(position).matrix_power(quarters)
        return super().forward(state).rot90(-quarters, (-2, -1))


def build_model(data: pg.Sequences) -> LatentModel:
    decoder = QuarterTurns(STATES, data.y.shape[2:], WIDTH)
    options = {"steps": 3000, "learning_rate": 0.02}
    return pg.build_model(data, prior="rbf+rotation", latent_dim=STATES, decoder=decoder, **options)
