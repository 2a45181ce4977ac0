"""What training optimizes is chosen on purpose."""

import numpy as np
import pytest

import pyro_gpode as pg
from tests.examples import QUICK, spirals


def share_of_rows_that_update(channels, **options):
    shares = []

    class Watched(pg.models.GPSDE):
        def forward(self, batch):
            if batch.weight != 1:  # a training step
                shares.append((batch.context.sum() / batch.observed.sum()).item())
            return super().forward(batch)

    data = spirals(2, 27)
    mixed = pg.Sequences(data.y @ np.random.default_rng(0).normal(size=(2, channels)), data.t)
    sizes = {"context": 5, "window": 27, "steps": 6, "batch_size": 32}
    result = pg.fit(mixed, model=Watched, **QUICK | sizes | options)
    return result.settings.decoder, np.mean(shares)


def test_the_decoder_does_not_change_what_the_filter_is_given():
    (few, direct), (many, decoded) = map(share_of_rows_that_update, (6, 7))
    assert (few, many) == ("identity", "linear")
    assert decoded == pytest.approx(direct, abs=0.02) and decoded > 0.5
    assert share_of_rows_that_update(7, forecast_share=0)[1] == 1
