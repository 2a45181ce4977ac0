"""Watching, analysing and steering, against Kalman's filter, python-control and closed forms."""

import pickle
from dataclasses import replace

import control
import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, signal

import pyro_gpode as pg
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.crossing import Crossing
from pyro_gpode.forecasting.surprise import RECENT_ROWS
from tests.examples import images, spirals

GAIN, CONSTANT, GAP, DELAY = 3.0, 10.0, 2.0, 6.0
SHARE = np.exp(-GAP / CONSTANT)


def record(rows=240, seed=0, delay=DELAY):
    """A first-order lag around 20, with a dead time and both kinds of noise."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(0, 4, rows // 8).repeat(8)
    acting = np.append(np.full(round(delay / GAP), u[0]), u)[:rows]
    pushes = GAIN * (1 - SHARE) * acting + 0.05 * rng.normal(size=rows)
    y = 20 + signal.lfilter([0, 1], [1, -SHARE], pushes) + 0.1 * rng.normal(size=rows)
    return pd.DataFrame({"time": GAP * np.arange(rows), "T": y, "Q": u})


def linear_fit(table, **options):
    options |= {"start": "linear-only", "latent_dim": 1, "scale": "plain", "between_rows": "hold"}
    return pg.fit(pg.read(table, inputs="Q"), steps=5, progress=False, **options)


@pytest.fixture(scope="module")
def plant():
    return linear_fit(record(), delay=DELAY)


def fed(live, table):
    return [live.update(row.time, {"T": row.T}, {"Q": row.Q}) for row in table.itertuples()]


def test_the_filter_is_kalmans_under_one_draw_on_uneven_times_with_gaps():
    result = linear_fit(record(delay=0), delay=0)
    one = Chains(result._posterior.sites(1), None)
    result = replace(result, _posterior=replace(result._posterior, chains=one))
    table = record(40, seed=1, delay=0).iloc[[0, 1, 2, 4, 5, 6, 9, 10, 11, 12]].copy()
    table.loc[5, "T"] = np.nan
    linear, noise = result.linearize({"Q": 0}, num_samples=1), result.parameters(1)["noise"].item()
    a, b, rest = linear.A.item(), linear.B.item(), linear.outputs["T"]
    shocks, scaling = result.diffusion([[rest]]).item(), result.model.scaling
    mean, variance = scaling.offset.item(), scaling.scale.item() ** 2
    gaps = np.append(np.diff(table.time), 0)
    for row, seen, gap in zip(table.itertuples(), fed(result.filter(), table), gaps, strict=True):
        spread = np.sqrt(variance + noise**2)
        assert_allclose([seen.mean["T"], seen.std["T"]], [mean, spread], rtol=0.02)
        assert_allclose(seen.z["T"], (row.T - mean) / spread, atol=0.05)
        if not np.isnan(row.T):
            mean += variance / spread**2 * (row.T - mean)
            variance *= noise**2 / spread**2
        level, share = rest - b / a * row.Q, np.exp(a * gap)
        mean = level + share * (mean - level)
        variance = share**2 * variance + shocks * (share**2 - 1) / (2 * a)


def test_an_sdes_solver_error_holds_none_of_its_noise(plant):
    assert plant.diagnostics.solver_error < 0.05


def test_rows_one_by_one_give_the_residuals_which_are_white(plant):
    table = record(seed=1)
    z = plant.residuals(table)
    assert list(z) == ["time", "T_z"] and 0.85 < z.T_z[5:].std() < 1.15
    assert abs(z.T_z[5:].autocorr()) < 0.2
    assert_allclose(
        [seen.z["T"] for seen in fed(plant.filter(), table[:30])], z.T_z[:30], atol=1e-3
    )
    later = fed(plant.filter(table[:20]), table[20:30])
    assert_allclose([seen.z["T"] for seen in later], z.T_z[20:30], atol=1e-3)
    assert len(pg.plots.residuals(plant, table).axes) == 2


@pytest.mark.parametrize(
    "row",
    [
        (0, {"T": 25}),
        (99, {"t1": 25}),
        (99, {"T": "hot"}),
        (99, {"T": np.inf}),
        (99, {"T": -9e9}),
        (99, {"T": 25}, {"q": 1}),
        (np.nan, {"T": 25}),
        (99, [25]),
    ],
)
def test_a_bad_row_is_refused_and_the_filter_goes_on_as_its_pickled_copy(plant, row):
    table = record(24, seed=1)
    live = plant.filter(table[:20])
    copy = pickle.loads(pickle.dumps(live))
    with pytest.raises(pg.UsageError):
        live.update(*row)
    assert fed(live, table[20:]) == fed(copy, table[20:])


def test_a_second_call_sets_the_inputs_and_memory_stays_bounded(plant):
    table, apart = record(seed=1), plant.filter()
    for row in table.itertuples():
        seen = apart.update(row.time, {"T": row.T})
        apart.update(row.time, inputs={"Q": row.Q})
    assert seen == fed(plant.filter(), table)[-1]
    assert len(apart._memory.rows.t) <= DELAY / GAP + RECENT_ROWS


def test_a_live_forecast_is_that_of_predict(plant):
    table = record(64, seed=2)
    whole = plant.predict(table, context=44, only_future=True, num_samples=600)
    live = plant.filter(table[:44]).predict(table.time[44:], {"Q": table.Q[44:]}, 600)
    assert_array_equal(live.t, whole.t)
    assert_allclose(live.mean, whole.mean, atol=0.06)
    assert_allclose(live.std, whole.std, rtol=0.2)


def test_the_linear_model_is_the_plants_and_python_controls(plant):
    linear = plant.linearize({"Q": 2})
    assert linear.outputs["T"] == pytest.approx(20 + 2 * GAIN, abs=0.15)
    assert linear.gain.mean() == pytest.approx(GAIN, rel=0.04) and linear.delay == [DELAY]
    assert -1 / linear.poles.real.mean() == pytest.approx(CONSTANT, rel=0.05)
    t = np.linspace(0, 60, 31)
    wanted = GAIN * (1 - np.exp(-(t - DELAY).clip(0) / CONSTANT))
    assert_allclose(linear.step(t).mean(0)[:, 0, 0], wanted, atol=0.1)
    assert_allclose(control.step_response(linear.to_control(), t).outputs, wanted, atol=0.2)
    assert_allclose(linear.to_control(0).poles(), linear.poles.mean(0), rtol=0.01)
    assert "gain Q -> T" in repr(linear) and len(pg.plots.step(linear).axes) == 1


def test_gains_and_equilibria_hold_with_a_hidden_state_on_a_curved_scale():
    rng, a = np.random.default_rng(0), np.array([[-0.2, 0.2], [0, -0.4]])
    u, step = rng.uniform(0, 1, 30).repeat(10), linalg.expm(a)
    push = np.linalg.solve(a, step - np.eye(2)) @ [[0], [0.4]]
    y = 10 * np.exp(
        signal.dlsim((step, push, [[1, 0]], [[0]], 1), u)[1] + rng.normal(0, 0.01, (300, 1))
    )
    data = pg.Sequences(y[None], u=u[None, :, None])
    result = pg.fit(data, start="linear-only", latent_dim=2, scale="log", steps=5, progress=False)
    linear, level = result.linearize({"u0": 0.7}), 10 * np.exp(0.7)
    assert np.median(linear.gain) == pytest.approx(level, rel=0.04)
    assert (linear.D - linear.C @ np.linalg.solve(linear.A, linear.B)).item() == pytest.approx(
        level, rel=0.04
    )
    assert_allclose(result.equilibria({"u0": 0.7}, 16).y0_mean, [level], rtol=0.02)


def test_a_plan_reaches_its_target_and_keeps_a_limit_with_its_probability(plant):
    live, times = plant.filter(record(40, seed=1)), 78 + GAP * np.arange(21)
    best = live.optimize_inputs(times, {"T": 29}, {"Q": (0, 4)})
    assert not best.shortfall and best.inputs.Q.iloc[12] == pytest.approx(3, abs=0.15)
    assert best.forecast.mean[0, -1, 0] == pytest.approx(29, abs=0.1)
    limit = np.where(times > 100, 28, np.nan)
    with pytest.warns(UserWarning, match="T cannot reach"):
        best = live.optimize_inputs(times, {"T": 29}, {"Q": (0, 4)}, {"T": (None, limit)}, 0.9)
    broken = (live.predict(times, best.inputs, 1000).noise_free[:, 0, times > 100] > 28).mean()
    assert best.keeps_limits and 0.04 < broken < 0.18 and 1 < best.shortfall["T"] < 1.3
    with pytest.warns(UserWarning) as told:
        best = live.optimize_inputs(times, {"T": 40}, {"Q": (0, 4)}, {"T": (35, None)})
    assert not best.keeps_limits and len(told) == 2 and best.inputs.Q.iloc[5] == 4


@pytest.mark.filterwarnings("ignore:T cannot reach")
def test_a_closed_loop_has_no_offset_under_a_disturbance(plant):
    live, level, acting = plant.filter(), 26.0, [2.0] * 3
    for t in GAP * np.arange(110):
        live.update(t, {"T": level})
        best = live.optimize_inputs(t + GAP * np.arange(10), {"T": 26}, {"Q": (0, 4)})
        live.update(t, inputs=best.inputs.iloc[0])
        acting.append(best.inputs.Q.iloc[0])
        level = 20 + SHARE * (level - 20) + GAIN * (1 - SHARE) * (acting.pop(0) - 0.7)
    assert level == pytest.approx(26, abs=0.1)  # the disturbance alone would take 2.1


@pytest.mark.parametrize(
    "change",
    [
        {"target": {"X": 1}},
        {"target": {"T": [1, 2]}},
        {"bounds": {"Q": (4, 0)}},
        {"bounds": {"Q": (0, None)}},
        {"bounds": {"Q": 4}},
        {"probability": 95},
        {"times": [0, 1, 2]},
    ],
)
def test_a_bad_goal_is_refused(plant, change):
    asked = {"times": [78, 80, 82], "target": {"T": 25}, "bounds": {"Q": (0, 4)}} | change
    with pytest.raises(pg.UsageError):
        plant.filter(record(40)).optimize_inputs(**asked)


def test_a_subject_is_followed_and_dosed(tmp_path):
    rng, t = np.random.default_rng(0), np.arange(8.0)
    rates = 0.3 * np.exp(0.3 * rng.normal(size=(8, 1)))
    y = 10 * np.exp(-rates * t) + rng.normal(0, 0.05, (8, 8))
    table = pd.DataFrame({"id": np.arange(8).repeat(8), "t": np.tile(t, 8), "C": y.ravel()})
    table["AMT"], table.loc[table.t == 0, "C"] = 10.0 * (table.t == 0), np.nan
    physics = pg.Physics(
        lambda z, u, k: -k[..., None] * z,
        {"k": dist.LogNormal(-1.0, 1.0)},
        states={"C": 0.0},
        varying=["k"],
        doses={"AMT": "C"},
    )
    data = pg.read(table, time="t", sequence="id", doses="AMT")
    result = pg.fit(data, physics=physics, prior="none", steps=5, progress=False)
    result.save(tmp_path)
    assert (
        pg.load(tmp_path, physics=physics).diagnostics.pareto_k
        == result.diagnostics.pareto_k
        is not None
    )
    live = pg.load(tmp_path, physics=physics).filter()
    live.update(0, inputs={"AMT": 10})
    first, second = (live.update(k, {"C": 10 * np.exp(-0.4 * k)}) for k in (1, 2))
    assert second.std["C"] < first.std["C"] / 3 and abs(second.z["C"]) < 2
    best = live.optimize_inputs([2, 4], {"C": 5}, {"AMT": (0, 30)})
    assert_allclose(best.inputs.AMT, [5 * np.exp(0.8) - 10 * np.exp(-0.8), 0], atol=0.25)
    assert result.linearize(state={"C": 3}, num_samples=32).A.item() == pytest.approx(
        -0.3, abs=0.08
    )


def test_an_ode_and_images_are_followed(fitted, fitted_images):
    one = spirals(1, 12, seed=5)
    assert 0.5 < fitted.residuals(one).iloc[4:, 1:].to_numpy().std() < 1.8
    film, live = images(1), fitted_images.filter()
    seen = [live.update(t, frame) for t, frame in zip(film.t[0, :3], film.y[0], strict=False)]
    assert seen[-1].z["frame"].shape == film.y.shape[2:] and np.isfinite(seen[-1].z["frame"]).all()
    assert live.predict(film.t[0, 3:], num_samples=2).mean.shape == film.y[:, 3:].shape


def test_dates_and_angles_are_followed():
    angle = (11.0 * np.arange(90) + np.random.default_rng(0).normal(size=90)) % 360
    table = pd.DataFrame({"date": pd.date_range("2030-01-01", periods=90), "angle": angle})
    result = pg.fit(table[:55], wander=True, steps=5, progress=False)
    live = result.filter(table[:55])
    seen = [live.update(row.date, {"angle": row.angle}) for row in table[55:80].itertuples()]
    assert max(abs(one.z["angle"]) for one in seen) < 4 and live.time == table.date[79]
    assert_allclose(live.predict(table.date[80:]).mean[0, :, 0], angle[80:], atol=6)


def test_a_crossing_lies_between_rows_and_after_those_given():
    t, given = np.array([[0.0, 1, 2, 4]]), np.array([[True, True, False, False]])
    excess = np.array([[5.0, -3, -1, 3], [-1, -1, -1, -1], [0, 2, -1, 1]])[:, None]
    crossing = Crossing.from_excess(excess, t, given, pg.read(np.arange(9.0) % 4).labels)
    assert_array_equal(crossing.times[:, 0], [2.5, np.inf, 1])
    assert_allclose([crossing.probability(2), crossing.never], [[1 / 3], [1 / 3]])
    assert_array_equal(crossing.quantile([0.5, 0.9]), [[2.5], [np.inf]])


def test_a_step_crosses_when_the_closed_form_does(plant):
    found = plant.simulate({"T": 20}, np.arange(0, 40, 2), {"Q": 4})
    median = found.first_crossing("T", above=26).quantile(0.5)
    assert median == pytest.approx(CONSTANT * np.log(2), abs=0.4)
    assert found.first_crossing("T", below=19.95).never == 1  # its noise would often be below
    with pytest.raises(pg.UsageError, match="either"):
        found.first_crossing("T")
