"""A pendulum whose stiffness is unknown. The GP learns only what that leaves out, such as friction.

The channels are the angle, in radians from rest, and the angular velocity.
"""

import pyro.distributions as dist
import torch
from torch import Tensor

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def swing(state: Tensor, inputs: Tensor, stiffness: Tensor) -> Tensor:
    angle, velocity = state.unbind(-1)
    return torch.stack([velocity, -stiffness * angle.sin()], -1)


def build_model(data: pg.Sequences) -> LatentModel:
    physics = pg.Physics(swing, {"stiffness": dist.LogNormal(0.0, 1.0)})
    return pg.build_model(data, physics=physics, prior="rbf", variance=0.01, latent_dim=2)
