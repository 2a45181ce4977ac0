"""The GP-ODE paper's first-order model with an RBF prior."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="rbf", order=1, latent_dim=6, guide_start="guess")
