"""The live filter treats a row as `predict` does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pyro_gpode as pg
from tests.analysis.test_control import GAP, fed, linear_fit, record
from tests.examples import QUICK, images, spirals

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves the region", "ignore:.*far from their")


@pytest.fixture(scope="module")
def plant():
    return linear_fit(record(), delay=0)


@pytest.mark.parametrize("column, code", [("T", -999), ("T", 9999), ("T", 1e30), ("Q", -9999)])
def test_a_code_for_no_value_is_refused_by_both(plant, column, code):
    table = record(24, seed=1)
    table.loc[20, column] = code
    live = plant.filter(table[:20])
    for ask in (lambda: plant.predict(table), lambda: fed(live, table[20:])):
        with pytest.raises(pg.UsageError, match=f"{column} holds .* far from its other values"):
            ask()
    assert live.time == table.time[19]


def test_a_code_that_the_run_was_read_with_is_no_value():
    data = pg.read(record().replace({"T": {record()["T"][9]: -127}}), inputs="Q", missing=-127)
    result = pg.fit(data, start="linear-only", latent_dim=1, steps=5, progress=False)
    coded, empty = (result.filter(record(24, seed=1)) for _ in range(2))
    assert np.isnan(coded.update(48, {"T": -127}, {"Q": -127}).z["T"])
    empty.update(48)
    assert_allclose(coded.predict([60]).samples, empty.predict([60]).samples)


def test_a_level_that_rises_through_999_is_no_code(plant):
    live, rows = plant.filter(), np.linspace(26, 999, 30).round()
    for k, level in enumerate(rows):
        live.update(GAP * k, {"T": level}, {"Q": (level - 20) / 3})
    assert live.time == GAP * 29


def test_a_value_with_no_likelihood_is_refused_at_once_under_the_ode_too():
    data = pg.Sequences(np.exp(spirals().y), spirals().t)
    live = pg.fit(data, model="ode", log=True, **QUICK).filter(data[0])
    with pytest.raises(pg.UsageError, match="no logarithm"):
        live.update(9, {"y0": -1})
    assert np.isfinite(live.predict([9], num_samples=4).mean).all()


@pytest.mark.parametrize("spike", [30, -300])
@pytest.mark.parametrize("since", [1, 6])
def test_a_wild_value_moves_neither(spike, since):
    table = record(seed=2, delay=0)
    table.loc[[40, 90, 200], "T"] += [25, -20, spike]
    result = linear_fit(table[:160], delay=0, likelihood="student-t")
    live, given = result.filter(table[:190]), 201 + since
    fed(live, table[190:given])
    later, future = result.predict(table, context=given, only_future=True), table[given:]
    assert_allclose(live.predict(future.time, {"Q": future.Q}).mean, later.mean, atol=0.12)


def test_rows_that_surprise_the_model_widen_both():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": range(260), "y": rng.normal(size=260).cumsum()})
    table.loc[220:, "y"] += 8 * rng.normal(size=40).cumsum()
    options = {"start": "linear-only", "latent_dim": 1, "likelihood": "gaussian", "steps": 5}
    result = pg.fit(table[:200], progress=False, **options)
    batch = result.predict(table, until=265, only_future=True)
    assert batch.std[0, -1] > 8
    assert_allclose(result.filter(table).predict(batch.t[0]).std[0, 2:], batch.std[0, 2:], rtol=0.3)


def test_pixels_are_widened_alike(fitted_images):
    film = images(1)
    live = fitted_images.filter(pg.Sequences(film.y[:, :4])).predict(film.t[0, 4:], num_samples=16)
    batch = fitted_images.predict(film, context=4, only_future=True)
    assert_allclose(live.std.mean(), batch.std.mean(), rtol=0.05)
    assert_allclose(live.quantile(0.95).mean(), batch.quantile(0.95).mean(), rtol=0.05)
    assert_allclose(live.surprise, batch.surprise)


@pytest.mark.parametrize("days", [7, 116])
def test_a_row_far_beyond_the_solvers_steps_is_refused_by_both(plant, days):
    table, time = record(24, seed=1), days * 86400
    far = pd.concat([table, pd.DataFrame({"time": [time], "Q": [1.0]})])
    for ask in (lambda: plant.predict(far), lambda: plant.filter(table).predict([time])):
        with pytest.raises(pg.UsageError, match="nearer time"):
            ask()
