"""Ocean drifters in a steady current with no assumed structure."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="rbf", latent_dim=2, steps=600)
