"""Ocean drifters in a steady current that is the sum of a swirling and a spreading part."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, prior="divergence-free+curl-free", latent_dim=2, steps=600)
