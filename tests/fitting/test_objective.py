"""What training optimizes is chosen on purpose."""

import numpy as np
import pytest
import torch

import pyro_gpode as pg
from tests.examples import QUICK, spirals


def share_of_rows_that_update(channels, **options):
    shares = []

    class Watched(pg.models.GPSDE):
        def forward(self, batch):
            if batch.weight != 1 and torch.is_grad_enabled():  # a training step
                shares.append((batch.context.sum() / batch.observed.sum()).item())
            return super().forward(batch)

    data = spirals(2, 27)
    mixed = pg.Sequences(data.y @ np.random.default_rng(0).normal(size=(2, channels)), data.t)
    sizes = {"context": 5, "window": 27, "steps": 6, "batch_size": 32, "guide_start": "guess"}
    result = pg.fit(mixed, model=Watched, **QUICK | sizes | options)
    return result.plan.decoder, np.mean(shares)


def test_the_decoder_does_not_change_what_the_filter_is_given():
    (few, direct), (many, decoded) = map(share_of_rows_that_update, (6, 7))
    assert (few, many) == ("identity", "linear")
    assert decoded == pytest.approx(direct, abs=0.02) and decoded > 0.5
    assert share_of_rows_that_update(7, forecast_share=0)[1] == 1


@pytest.mark.parametrize("likelihood", ["student-t", "poisson"])
def test_process_noise_is_learned_whatever_the_likelihood(likelihood):
    rng, level = np.random.default_rng(0), np.zeros(300)
    for k in range(1, 300):
        level[k] = 0.9 * level[k - 1] + 0.3 * rng.normal()
    if likelihood == "poisson":
        y = rng.poisson(np.exp(3 + level))
    else:
        y = level + 0.1 * rng.standard_t(4, 300)
    options = QUICK | {"steps": 120, "prior": "linear", "latent_dim": 1, "forecast_share": 0}
    result = pg.fit(y, model="sde", likelihood=likelihood, **options)
    assert result.diffusion([[0.0]]).item() ** 0.5 == pytest.approx(0.3 / 0.9**0.5, rel=0.25)
