"""Pyro's low-rank Gaussian over the whole field, with amortized initial states."""

from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from torch import nn

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_guide(model: LatentModel, data: pg.Sequences) -> nn.Module:
    return pg.guides.autoguide(
        AutoLowRankMultivariateNormal, model, data, states="amortized", rank=8, init_scale=0.01
    )
