"""Motion capture from a few frames. More states let a pose say more about the walk's speed.

The prior has no linear part, because among so many states some draws of one are unstable.
"""

import pyro_gpode as pg
from pyro_gpode.models import LatentModel


def build_model(data: pg.Sequences) -> LatentModel:
    sizes = {"latent_dim": 12, "num_inducing": 48, "batch_size": 6, "particles": 1, "steps": 1400}
    return pg.build_model(
        data,
        model="sde",
        prior="rbf",
        moments="linearized",
        same_units=True,
        forecast_share=1,
        **sizes,
    )
