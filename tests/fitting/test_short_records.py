"""Records so short that no rows are kept back, and the evidence alone would choose."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import pyro_gpode as pg


def van_der_pol(t, x):
    return [x[1], 0.5 * x[1] * (1 - x[0] ** 2) - x[0]]


def lotka_volterra(t, x):
    return [x[0] * (1 - x[1]), x[1] * (x[0] - 1)]


@pytest.mark.parametrize(
    ("rate", "start", "span", "noise", "seed"),
    [(van_der_pol, [-1.5, 2.5], 7, 0.22, 3), (lotka_volterra, [2.2, 1], 9, 0.08, 5)],
    ids=["the likelier field is sound", "the likelier field is on a logarithmic scale"],
)
def test_a_field_whose_draws_leave_the_data_stays_out_of_forecasts(rate, start, span, noise, seed):
    t = np.arange(37) * span / 24
    truth = solve_ivp(rate, (0, t[-1]), start, t_eval=t, rtol=1e-8).y.T
    y = truth + noise * np.random.default_rng(seed).normal(size=truth.shape)
    y[13:19] = y[25:] = np.nan
    is_given = np.isfinite(y[:, 0])
    result = pg.fit(pg.Sequences(y[None, is_given], t[is_given]), model="ode", progress=False)
    mean = result.predict(pg.Sequences(y[None], t)).mean[0]
    assert np.square(mean - truth)[~is_given].mean() < truth.var(0).mean() / 4
