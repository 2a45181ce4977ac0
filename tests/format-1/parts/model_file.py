"""The model of the run `trained-model-file`. It leaves nearly everything to the defaults."""

import pyro_gpode as pg


def build_model(data):
    return pg.build_model(data, num_inducing=8)
