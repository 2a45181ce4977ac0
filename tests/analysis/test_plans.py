"""Plans against linear programming and fresh samples, and their search against SciPy's SLSQP."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import pyro_gpode as pg
from pyro_gpode.analysis.control import programming
from tests.analysis.test_control import GAIN, GAP, SHARE, linear_fit, record

pytestmark = pytest.mark.filterwarnings("ignore:T cannot reach")

TIMES = 78 + GAP * np.arange(16)
LIMITS = {"T": (None, np.where(TIMES > 86, 28, np.nan))}


@pytest.fixture(scope="module")
def plant():
    return linear_fit(record(delay=0), delay=0)


@pytest.fixture
def live(plant):
    return plant.filter(record(40, seed=1, delay=0))


@pytest.mark.parametrize("seed", range(12))
def test_the_search_finds_what_slsqp_does(seed):
    rng = np.random.default_rng(seed)
    a, b, prices = (
        rng.normal(size=(3 * (seed % 3), 5)),
        3 * rng.normal(size=3 * (seed % 3)),
        rng.normal(size=5),
    )
    rows, low, high = rng.normal(size=(3, 5)), np.full(5, -2.0), np.full(5, 9.0)
    problem = SimpleNamespace(
        prices=prices,
        low=low,
        high=high,
        values=lambda x: (a @ x - b, rows @ x + 0.1 * x[:3] ** 2 - 1),
        slopes=lambda x: (a, rows + 0.2 * np.eye(3, 5) * x),
    )

    def cost(x):
        return np.square(a @ x - b).sum() + prices @ x

    limits = {"type": "ineq", "fun": lambda x: -problem.values(x)[1]}
    expected = optimize.minimize(cost, 0 * low, bounds=np.c_[low, high], constraints=limits)
    x, converged = programming.solved(problem, np.full(5, 3.0))
    assert converged and problem.values(x)[1].max() < 1e-3
    assert cost(x) == pytest.approx(expected.fun, abs=0.01)


def test_a_plan_depends_neither_on_untouched_bounds_nor_on_how_far_its_target_is(plant):
    def plan(target, bounds):
        live = plant.filter(record(40, seed=1, delay=0))
        return live.optimize_inputs(TIMES, {"T": target}, {"Q": bounds}, {"T": (None, 33)})

    near, *others = (
        plan(*asked) for asked in [(34, (-90, 90)), (1e4, (-90, 90)), (34, (-1e7, 1e9))]
    )
    assert near.keeps_limits and 32.5 < near.forecast.mean[0, -1, 0] < 33
    for other in others:
        assert_allclose(other.inputs, near.inputs, atol=1e-3)


@pytest.mark.parametrize("probability", [0.6, 0.95, 0.999])
def test_the_probability_that_a_plan_claims_holds_in_fresh_samples(plant, live, probability):
    best = live.optimize_inputs(TIMES, {"T": 35}, {"Q": (0, 4)}, LIMITS, probability)
    other = plant.filter(record(40, seed=1, delay=0))
    paths = other.predict(TIMES, best.inputs, 60_000).noise_free[:, 0, TIMES > 86, 0]
    assert best.keeps_limits and best.probability >= probability
    assert 0.3 < (paths > 28).mean() / (1 - probability) < 1


def test_a_probability_that_the_samples_cannot_show_is_not_claimed(live):
    with pytest.warns(UserWarning, match="40,000 samples show that they do with 0.9999"):
        best = live.optimize_inputs(
            TIMES[:7], {"T": 20}, {"Q": (0, 4)}, {"T": (None, 90)}, 1 - 1e-7
        )
    assert not best.keeps_limits


@pytest.mark.parametrize("prices", [1.0, 1e-6, np.where(TIMES < 96, 1, 4)])
def test_the_least_energy_that_keeps_a_level_is_that_of_linear_programming(live, prices):
    floor = np.where(TIMES >= 100, 26, np.nan)
    best = live.optimize_inputs(
        TIMES, bounds={"Q": (0, 4)}, limits={"T": (floor, None)}, prices={"Q": prices}
    )
    lags = np.subtract.outer(*[np.arange(len(TIMES))] * 2)
    response = np.where(lags > 0, GAIN * (1 - SHARE) * SHARE ** (lags - 1.0), 0)[TIMES >= 100]
    free = 20 + (best.forecast.mean[0, 0, 0] - 20) * SHARE ** lags[TIMES >= 100, 0]
    margin = 1.8 * best.forecast.noise_free[:, 0, TIMES >= 100, 0].std(0)
    costs = (
        np.broadcast_to(prices, len(TIMES))
        / np.max(prices)
        * (np.diff(TIMES, append=TIMES[-1]) > 0)
    )
    expected = optimize.linprog(costs, -response, free - 26 - margin, bounds=(0, 4))
    assert best.keeps_limits and best.converged and best.inputs.Q.iloc[0] == 0
    assert costs @ best.inputs.Q == pytest.approx(expected.fun, rel=0.04)


def test_a_price_trades_against_a_target_in_the_users_units(live):
    """At rest, `w (T - 29)^2 + price Q dt` is least at `T = 29 - price dt / (2 w gain)`."""
    times, asked = 78 + GAP * np.arange(50), {"weights": {"T": 2.0}, "prices": {"Q": 6.0}}
    best = live.optimize_inputs(times, {"T": 29}, {"Q": (0, 9)}, **asked)
    assert best.forecast.mean[0, 15, 0] == pytest.approx(29 - 6 * GAP / (4 * GAIN), abs=0.1)


def test_a_search_that_fails_says_so(live, monkeypatch):
    monkeypatch.setattr(programming, "MOST_STEPS", 1)
    with pytest.warns(UserWarning, match="did not settle"):
        assert not live.optimize_inputs(TIMES, {"T": 90}, {"Q": (0, 90)}).converged


def test_a_plan_needs_a_target_or_a_price(live):
    with pytest.raises(pg.UsageError, match=r"target .* or prices"):
        live.optimize_inputs(TIMES, bounds={"Q": (0, 4)}, limits=LIMITS)
