"""A mechanism gets the noise that the evidence wants, and a start under any prior."""

from types import SimpleNamespace

import numpy as np
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pyro_gpode as pg
from pyro_gpode.fitting.laplace import search
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.fitting.laplace.noise import Noise, Sensors
from pyro_gpode.models.noise_sites import PRIOR_SPREAD, USUAL
from tests.fitting.test_programs import fit


def room(seed, pushes):
    rng, level, rows = np.random.default_rng(seed), 0.0, []
    power = np.repeat([0.0, 3, 0, 3], 25)
    for now in power:
        rows.append(level + 0.03 * rng.normal())
        level = 2 * now + (level - 2 * now) * np.exp(-1 / 8) + pushes * rng.normal()
    return pg.Sequences(np.array(rows)[None, :, None], np.arange(100.0), power[None, :, None])


def heating(states):
    priors = {"gain": dist.LogNormal(0.5, 1.0), "lag": dist.LogNormal(2.0, 1.0)}

    def rate(x, u, gain, lag):
        return (gain[..., None] * u - x) / lag[..., None]

    return pg.Physics(rate, priors, states=states)


@pytest.mark.parametrize("states", [{"y0": dist.Normal(0.0, 1.0)}, None])
def test_a_mechanism_gets_process_noise_only_if_it_is_disturbed(states):
    options = {"physics": heating(states), "prior": "none" if states else None}
    assert fit(room(0, 0.0), **options).plan.model == "ode"
    result = fit(room(0, 0.15), **options)
    assert result.plan.model == "sde"
    lag = result.parameters(400)["lag"]
    assert abs(lag.mean() - 8) < 3 * lag.std() and lag.std() > 0.25


def test_process_noise_wins_where_its_whole_evidence_is_the_greater():
    """By quadrature, for a likelihood that is flat in small noise, with a bump at large noise."""
    sensors = Sensors("gaussian", np.zeros(1, int))
    noise = Noise.from_guesses(sensors, np.ones(1), np.array([[0.4]]), False)
    mode = Mode(SimpleNamespace(noise=noise), None, np.diag([0.1, 0.3]), 0.0, True)
    needed = search._at_even_odds(mode)

    logs = np.linspace(-16, 4, 4001)
    prior = stats.norm.pdf(logs, np.log(USUAL), PRIOR_SPREAD) * (logs[1] - logs[0])
    bump = np.exp(-(((logs - np.log(0.4)) / 0.3) ** 2) / 2)
    flat = (1 - bump) * (logs < np.log(0.4))
    whole = prior @ flat + np.exp(needed)  # over that without noise, at the bump's needed mass
    assert needed < -1 and whole == pytest.approx(1, abs=0.02)


def test_a_mechanism_gets_heavy_tails_for_a_wild_value():
    data = room(1, 0.0)
    y = data.y.copy()
    y[0, 40] *= 10
    physics = heating({"y0": dist.Normal(0.0, 1.0)})
    result = fit(pg.Sequences(y, data.t, data.u), physics=physics, prior="none")
    assert result.plan.likelihood == "student-t"
    assert np.median(result.parameters()["lag"]) == pytest.approx(8, rel=0.02)


@pytest.mark.parametrize("prior", [dist.Uniform(0.0, 1e6), dist.Gamma(1e-3, 1e-3)])
def test_flat_priors_are_searched_at_the_datas_scales(prior):
    t = np.linspace(0, 300, 25)
    y = 8 / (1 + 79 * np.exp(-0.03 * t)) + 0.1 * np.random.default_rng(0).normal(size=25)

    def growth(x, u, rate, room):
        return rate[..., None] * x * (1 - x / room[..., None])

    physics = pg.Physics(growth, {"rate": prior, "room": prior}, states={"y0": 0.1})
    drawn = fit(pg.Sequences(y[None, :, None], t), physics=physics, prior="none").parameters()
    assert_allclose([np.median(drawn["rate"]), np.median(drawn["room"])], [0.03, 8], rtol=0.03)
