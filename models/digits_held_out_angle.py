"""The larger digits model at the latent size of the held-out angle protocol."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="rbf+rotation", latent_dim=16, decoder="conv", steps=4000)
