"""Motion capture by the GP-SDE, whose filter reads a context of any length."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    sizes = {"latent_dim": 8, "num_inducing": 32, "particles": 1, "steps": 1200}
    return pg.build_model(data, model="sde", same_units=True, forecast_share=1, **sizes)
