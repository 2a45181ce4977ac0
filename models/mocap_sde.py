"""Motion capture by the GP-SDE, whose filter reads a context of any length."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(
        data, model="sde", latent_dim=8, same_units=True, num_inducing=32, particles=1, steps=1200
    )
