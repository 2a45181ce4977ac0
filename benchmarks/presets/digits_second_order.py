"""The GP-ODE paper's second-order model: six positions, six velocities, an RBF acceleration."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="rbf", order=2, latent_dim=12, guide_start="guess")
