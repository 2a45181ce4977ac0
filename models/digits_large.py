"""A larger model for the rotating digits, which keeps each digit's own shape."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="rbf+rotation", latent_dim=24, decoder="conv", steps=5000)
