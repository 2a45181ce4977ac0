"""The linear start, against the SDE's own filter and known systems."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import signal

import pyro_gpode as pg
from pyro_gpode.fitting.assembly import build_candidate
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.linear import search
from pyro_gpode.models.filtering import state_space
from pyro_gpode.models.plan import Draft
from pyro_gpode.solvers.grid import Grid
from pyro_gpode.solvers.schedule import Forcing


def ragged():
    """Two channels with an input, uneven times and gaps."""
    rng = np.random.default_rng(0)
    t = rng.choice([0.4, 1, 1, 2.3], (2, 25)).cumsum(1)
    y = np.stack([np.sin(t / 2), np.cos(t / 3)], -1) + 0.2 * rng.normal(size=(2, 25, 2))
    y[0, 5:8] = y[1, ::4, 0] = np.nan
    return pg.Sequences(y, t, rng.normal(size=(2, 25, 1)))


def test_the_sde_starts_as_the_very_model_that_was_identified():
    data = ragged()
    options = {"start": "linear-only", "between_rows": "linear", "period": 7, "harmonics": 2}
    settings = pg.Settings(model="sde", latent_dim=2, steps=20, backend="torch", **options)
    model, settled = build_candidate(data, Draft(settings, ()), TrialSetup())
    with torch.no_grad():
        sites = {site: value[None] for site, value in model.start.inducing.items()}
        batch = model.batch(data)
        filtered = state_space(model, batch, sites).filter(batch).log_likelihood.sum()
    assert filtered.item() == pytest.approx(settled.linear.log_likelihood, abs=0.3)


def test_a_fourth_order_system_is_found_with_its_modes():
    rng = np.random.default_rng(0)
    modes = np.array([-0.03 + 0.3j, -0.05 + 1.0j])
    poles = np.poly(np.exp([*modes, *modes.conj()])).real
    u = rng.normal(size=400)
    y = signal.lfilter([0, 1], poles, u)
    y = y / y.std() + 0.03 * rng.normal(size=400)
    series = Series(
        y[None, :, None], np.arange(400.0)[None], u[None, :, None], 0.5, Forcing(), "gaussian"
    )
    found = search.smallest_good(search.by_size(series)).system
    rates = np.linalg.eigvals(found.drift)
    assert found.size == 4 and found.noise == pytest.approx(0.03, rel=0.15)
    assert_allclose(sorted(rates[rates.imag > 0], key=abs), modes, atol=0.005)


def test_inputs_run_straight_between_rows():
    t, u = torch.tensor([[0.0, 1, 3]]).double(), torch.tensor([[[0.0], [4], [0]]])
    assert_allclose(
        Grid.from_times(t, u, 0.5, ramps=True).inputs.flatten(), [1, 3, 3.5, 2.5, 1.5, 0.5]
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model": "ode", "wander": True}, "the ODE"),
        ({"start": "linear", "prior": "rbf"}, "this --prior"),
        ({"scale": "log", "log": True}, "--scale"),
        ({"harmonics": 2}, "needs --period"),
        ({"horizon": 0}, "--horizon"),
    ],
)
def test_options_that_cannot_go_together_are_refused(options, said):
    with pytest.raises(pg.UsageError, match=said):
        pg.fit(np.exp(np.sin(np.arange(40) / 3)), steps=2, progress=False, **options)
