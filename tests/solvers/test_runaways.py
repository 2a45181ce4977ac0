"""The one rule for paths that run away, against the closed forms of equations that blow up."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_gpode as pg
from tests.examples import spirals

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves the region", "ignore:.*ran off")

T = np.linspace(0, 0.5, 8)


def quadratic(sign, **options):
    """`x' = a x^2` from 1 reaches infinity at `1 / a`. With a `sign` of -1, it is mirrored. The
    second state only decays."""
    x = sign / (1 - 0.5 * T) + np.random.default_rng(0).normal(0, 0.03, len(T))
    physics = pg.Physics(
        lambda z, u, a: torch.stack([sign * a * z[..., 0] ** 2, -z[..., 1]], -1),
        {"a": dist.LogNormal(-0.7, 0.5)},
        states={"x": float(sign), "other": 1.0},
    )
    table = pd.DataFrame({"t": T, "x": x})
    options = {"model": "ode"} | options
    return pg.fit(table, physics=physics, prior="none", steps=5, progress=False, **options)


@pytest.fixture(scope="module")
def rising():
    return quadratic(1)


@pytest.mark.parametrize(
    "sign, options", [(-1, {}), (1, {"solver": "rk4"}), (-1, {"model": "sde"}), (1, {"log": True})]
)
def test_under_physics_paths_that_run_away_stay_and_cross(sign, options):
    result = quadratic(sign, **options)
    ends = 1 / result.parameters()["a"]
    end, side = np.quantile(ends, 0.7), "above" if sign > 0 else "below"
    with pytest.warns(UserWarning, match="stay in the samples"):
        found = result.simulate({}, np.linspace(0, end + 0.05, 60))
    crossing = found.first_crossing("x", **{side: sign * 20})
    assert crossing.probability(end)[0] == pytest.approx((0.95 * ends <= end).mean(), abs=0.12)
    assert (sign * found.quantile([0.4, 0.6])[:, 0, -1, 0] > 20).all()
    assert (found.samples[:, 0, -1, 0] == sign * np.inf).mean() == found.ran_away > 0.5
    assert not np.isnan(found.samples).any() and np.isfinite(found.latent[..., 1]).all()


def test_every_answer_holds_the_paths_that_ran_away(rising, tmp_path):
    ends = 1 / rising.parameters()["a"]
    times = np.array([1.0, np.quantile(ends, 0.3), np.quantile(ends, 0.8), 30])
    table = pd.DataFrame({"t": [*T, *times], "x": [*rising.data.y[0, :, 0], *[np.nan] * 4]})
    answers = [
        rising.predict(table, only_future=True),
        rising.filter(rising.data).predict(times),
        rising.predict(table),
    ]
    for found in answers:
        shares = np.isinf(found.noise_free[:, 0, -4:, 0]).mean(0)
        assert_allclose(shares, [0, 0.3, 0.8, 1], atol=0.01)
        assert np.isinf(found.to_frame().x_q95.to_numpy()[-4:]).tolist() == [False, *[True] * 3]
        assert found.first_crossing("x", above=1e30).probability(times[2]) == shares[2]
        assert found.mean[0, -1, 0] == found.std[0, -1, 0] == np.inf
    assert rising.evaluate(table.fillna(5), context=8)["crps"] == np.inf
    pg.plots.forecast(answers[2]).savefig(tmp_path / "runaways.png")


def test_equations_that_give_no_value_are_refused_and_not_swapped():
    level = (1 - 0.2 * T) ** 2 + np.random.default_rng(0).normal(0, 0.02, len(T))
    parts = lambda z, u, k: -k[..., None] * z.sqrt(), {"k": dist.LogNormal(-1.0, 0.5)}, {"h": 1.0}
    table = pd.DataFrame({"t": T, "h": level})
    options = {"model": "ode", "prior": "none", "progress": False}
    tank = pg.fit(table, physics=pg.Physics(*parts), steps=5, **options)
    empty = np.quantile(2 / tank.parameters()["k"], 0.1)
    with pytest.raises(pg.DivergenceError, match="positive=True"):
        tank.simulate({}, [0, empty])
    tank = pg.fit(table, physics=pg.Physics(*parts, positive=True), steps=5, **options)
    assert 0.02 < (tank.simulate({}, [0, empty]).noise_free[:, 0, 1] < 1e-9).mean() < 0.2


class Explosive(pg.models.GPODE):
    """The draws whose first weight is above a threshold blow up."""

    threshold = torch.inf

    def dynamics(self, sites):
        is_lost = sites["inducing_linear"][:, :1, :1] > self.threshold
        return super().dynamics(sites).plus("blast", lambda x: is_lost * 50 * x**3)


@pytest.fixture(scope="module")
def learned():
    return pg.fit(spirals(), model=Explosive, prior="linear", steps=2, progress=False)


def losing(result, share, monkeypatch):
    weights = result.parameters()["inducing_linear"][:, 0, 0]
    monkeypatch.setattr(Explosive, "threshold", np.quantile(weights, 1 - share))


@pytest.mark.parametrize("together", [True, False])
def test_a_few_draws_of_a_learned_field_are_drawn_again(learned, together, monkeypatch):
    losing(learned, 0.1, monkeypatch)
    monkeypatch.setattr(learned.model, "takes_draws_together", together)
    with pytest.warns(UserWarning, match="other draws stand in"):
        found = learned.simulate({"y0": 1, "y1": 1}, np.arange(3.0), num_samples=200)
    assert abs(found.samples).max() < 5 and found.ran_away == pytest.approx(0.1, abs=0.04)


def test_draws_that_are_lost_on_the_rows_given_are_drawn_again(learned, monkeypatch):
    losing(learned, 0.1, monkeypatch)
    later = learned.predict(until=learned.data.t.max() + 1, only_future=True)
    assert 0.03 < later.ran_away < 0.2 and np.isfinite(later.samples).all()


@pytest.mark.parametrize("share", [0.25, 1.0])
def test_past_a_fifth_the_forecast_names_the_time_and_earlier_ones_stand(
    learned, share, monkeypatch
):
    losing(learned, share, monkeypatch)
    start, times = {"y0": 0.4, "y1": 0.4}, np.array([0, 0.001, 1, 2])
    with pytest.raises(pg.DivergenceError, match=r"at time 1\.0: there more than a fifth"):
        learned.simulate(start, times)
    assert learned.simulate(start, times[:2]).ran_away == 0


def test_monomials_that_a_law_lacks_do_not_throw_off_paths_from_far_away():
    t = np.linspace(0, 6, 80)
    y = 16 - 5 * np.exp(-t) + 0.3 * np.random.default_rng(0).normal(size=80)
    result = pg.fit(pg.Sequences(y[None, :, None], t), progress=False)
    with pytest.warns(UserWarning, match="leaves the region"):
        low, high = result.simulate({"y0": 0.0}, t).quantile([0.05, 0.95])[:, 0, :, 0]
    truth = 16 - 16 * np.exp(-t)
    assert ((low <= truth) & (truth <= high))[1:].mean() > 0.9 and high[-1] < 18
