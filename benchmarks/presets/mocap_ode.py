"""Motion capture as in Hegde et al. (2022): five states behind 50 angles in one unit."""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    return pg.build_model(data, model="ode", latent_dim=5, same_units=True)
