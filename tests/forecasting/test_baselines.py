"""The simple forecasts that a model is set beside."""

import numpy as np
import pytest

import pyro_gpode as pg
from pyro_gpode.forecasting.baselines import Autoregression, by_autoregression


def test_a_short_context_gets_an_autoregression_of_its_own_length():
    phases = np.random.default_rng(0).uniform(0, 6.3, (2, 40, 1))
    t = np.arange(20)
    y = np.sin(0.3 * t + phases[0]) + 0.1 * np.sin(0.7 * t + phases[1])
    data = pg.Sequences(y[..., None])
    given = t < np.array([2, 12] * 20)[:, None]
    together = by_autoregression(data, data, given)[0]
    for start, count in enumerate((2, 12)):
        alone = Autoregression.fitted(data, count).forecast(data[start::2], given[start::2])[0]
        assert together[start::2] == pytest.approx(alone)
