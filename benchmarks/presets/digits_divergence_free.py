"""The GP-ODE paper's best model: first order, with a divergence-free prior."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="divergence-free", latent_dim=6, guide_start="guess")
