"""`--model auto`, and the reports beside the baselines."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.fitting.choice.variants import is_wide
from pyro_gpode.forecasting.baselines import Autoregression, seasonal_naive, strongest_season
from pyro_gpode.forecasting.origins import Origins, rows_seen
from tests.examples import spirals

BRIEF = {"steps": 30, "progress": False}


def growing_cycle(rows=130):
    t = np.arange(rows)
    return np.exp(0.03 * t + 0.5 * np.sin(t / 2) + np.random.default_rng(0).normal(0, 0.03, rows))


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    return pg.fit(growing_cycle(), holdout=30, out=folder, steps=60, progress=False), folder


def test_a_growing_cycle_is_followed_on_a_scale_that_the_user_never_sees(grown):
    result, y = grown[0], growing_cycle()
    forecast = result.predict(context=100)
    assert result.plan.scale == "log" and "kept back" in result.plan.reasons["model"]
    assert_allclose(forecast.mean[0, 100:, 0], y[100:], rtol=0.2)
    assert_allclose(forecast.latent[..., :100, 0].mean(0)[0], y[:100], rtol=0.12)
    state = forecast.latent[:, 0, 80].mean(0)
    rate = result.field(state, num_samples=20).mean(0)[0]
    assert rate == pytest.approx(state[0] * (0.03 + 0.25 * np.cos(40)), rel=0.3)
    assert np.isfinite(result.predict([3.0, 0, -1, np.nan], num_samples=3).mean).all()
    with pytest.warns(UserWarning, match="by construction"):
        result.field(state, num_samples=2, prior=True)


def test_leading_coordinates_get_the_others_expectation():
    result = pg.fit(spirals(4), model="ode", prior="linear", steps=60, progress=False)
    paths = result.predict(num_samples=8).latent.reshape(-1, 2)
    hidden = paths[abs(paths[:, 0] - 0.5) < 0.3, 1].mean()
    partial, whole = (result.field(s, num_samples=8) for s in ([[0.5]], [[0.5, hidden]]))
    assert partial.shape == (8, 1, 1)
    assert_allclose(partial, whole[..., :1], atol=0.25)


def test_an_ode_does_not_call_a_rise_and_fall_noise():
    rng = np.random.default_rng(0)
    t = np.array([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    absorption = np.exp(rng.normal(0.4, 0.6, (10, 1)))
    y = 10 * (np.exp(-0.08 * t) - np.exp(-absorption * t)) + rng.normal(0, 0.6, (10, 11))
    result = pg.fit(pg.Sequences(y[..., None], t), model="ode", steps=2, seed=1, progress=False)
    assert result.plan.latent_dim > 1  # one state cannot turn back


def test_loading_and_resuming_never_choose_again(grown, monkeypatch):
    result, folder = grown
    monkeypatch.setattr("pyro_gpode.fitter.pool_for", None)
    for again in (pg.load(folder), pg.fit(out=folder, resume=True, model="auto")):
        assert again.choice == result.choice and again.plan.reasons == result.plan.reasons
        assert_array_equal(
            *(r.predict(context=100, num_samples=4).samples for r in (again, result))
        )


def test_a_backtest_scores_unseen_origins_by_horizon(grown, capsys):
    result, folder = grown
    assert main(["backtest", str(folder), "--horizon", "7", "--origins", "5"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.keys() > result.evaluate().keys() and (folder / "figures/backtest.png").exists()
    assert len(scores["crps_by_horizon"]["autoregression"]) == 7
    assert np.mean(scores["crps_by_horizon"]["model"]) == pytest.approx(scores["crps"])
    assert np.mean(scores["coverage90_by_horizon"]["model"]) == pytest.approx(scores["coverage90"])
    with pytest.warns(UserWarning, match="Training saw"):
        result.backtest(result.data, 3, 2)


def test_origins_lie_after_the_training_rows_and_keep_the_gaps():
    y = np.arange(20.0)
    y[[3, 13]] = np.nan
    data = pg.read(y)
    seen = rows_seen(data, data.packed(data.t < 10))
    origins = Origins.spread_over(data, seen, horizon=4, count=2, past=3)
    assert seen == 9 and origins.distinct == 8
    scored = origins.by_rows_ahead(origins.windows.y)[..., 0]
    assert_array_equal(scored, [[10, 11, 12, 14], [16, 17, 18, 19]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"guide": "map"}, {"guide": "map"}),
        ({"solver": "dopri5", "start": "slopes", "latent_dim": 2}, {"model": "ode"}),
        ({"model": "sde", "variance": 1.0}, {"prior": "polynomial+rbf", "variance": 1.0}),
        ({"prior": "rbf"}, {"prior": "rbf", "guide_start": "laplace"}),
        ({"model": "sde", "latent_dim": 3, "horizon": 4}, {"latent_dim": 3, "horizon": 4}),
    ],
)
def test_explicit_options_are_obeyed(options, expected):
    result = pg.fit(spirals(1, 30), steps=2, progress=False, **options)
    assert vars(result.plan).items() >= expected.items()


def test_build_gives_the_model_that_fit_trains():
    built, fitted = pg.build(spirals(1, 30))[0], pg.fit(spirals(1, 30), progress=False).model
    assert built.plan.settings == fitted.plan.settings
    assert_array_equal(built.gaussian[0], fitted.gaussian[0])


def test_options_that_spell_out_their_defaults_change_nothing():
    defaults = {name: value for name, value in vars(pg.Settings()).items() if value is not None}
    plain, spelled = (
        pg.fit(spirals(1, 90), steps=2, progress=False, **given) for given in ({}, defaults)
    )
    assert defaults["guide"] == "amortized" and plain.choice.scores
    assert (plain.plan, plain.choice) == (spelled.plan, spelled.choice)


def test_data_too_short_to_keep_rows_back_is_judged_by_its_evidence():
    result = pg.fit(np.random.default_rng(0).normal(size=16), **BRIEF)
    assert "too few rows" in result.plan.reasons["model"]
    low, high = result.predict(until=20).quantile([0.05, 0.95])[:, 0, -1, 0]
    assert high - low == pytest.approx(3.3, rel=0.4)


def test_wild_values_are_named_or_under_student_t_passed_over():
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(130) / 3) + 0.1 * rng.normal(size=130)
    spoiled = y[:115].copy()
    spoiled[[20, 61, 112]] = 40, -25, 60
    with pytest.warns(UserWarning, match="3 value.* y0 = 40 at t 20"):
        pg.fit(spoiled, likelihood="gaussian", guide_start="guess", steps=1, progress=False)
    result = pg.fit(spoiled, likelihood="student-t", start="linear-only", **BRIEF)
    forecast = result.predict(until=129, num_samples=50)
    assert np.mean((forecast.mean[0, 115:, 0] - y[115:]) ** 2) < 0.025


def test_a_winning_baseline_and_narrow_intervals_are_named(fitted):
    data = spirals(seed=3)
    with pytest.warns(UserWarning) as told:
        fitted.evaluate(pg.Sequences(data.y, 1.35 * data.t), context=8, num_samples=20)
    text = " ".join(str(warning.message) for warning in told)
    assert "autoregression forecast is better" in text and "too narrow" in text


def test_the_autoregression_has_the_closed_forms_mean_and_variance():
    rng = np.random.default_rng(0)
    u = rng.normal(size=6000)
    y = signal.lfilter([1], [1, -0.8], 2 * u + 0.5 * rng.normal(size=6000))
    fitted = Autoregression.fitted(pg.Sequences(y[None, :, None], u=u[None, :, None]), 1)
    asked = pg.Sequences([[[5.0], [0], [0], [0]]], u=[[[0.0], [1], [0], [0]]])
    mean, variance = fitted.forecast(asked, asked.context_rows(1))
    assert_allclose(mean[0, 1:, 0], [6, 4.8, 3.84], rtol=0.02)
    assert_allclose(variance[0, 1:, 0], 0.25 * np.cumsum([1, 0.64, 0.4096]), rtol=0.05)


def test_the_seasonal_forecast_repeats_the_last_season():
    data = pg.read(np.tile([1.0, 5, 2, 0, 3], 8) + 0.01 * np.arange(40))
    mean, variance = seasonal_naive(data, data, data.context_rows(30), strongest_season(data), data)
    assert_array_equal(mean[0, 30:], np.tile(data.y[0, 25:30], (2, 1)))
    assert variance[0, 35, 0] == pytest.approx(2 * variance[0, 30, 0])


def test_the_choice_takes_many_channels_and_inputs_that_are_seldom_written():
    rng, data = np.random.default_rng(0), spirals(1, 90)
    u = np.full((1, 90, 1), np.nan)
    u[0, [0, 80], 0] = 0, 1
    wide = pg.Sequences(data.y @ rng.normal(size=(2, 8)) + rng.normal(0, 0.1, (1, 90, 8)), u=u)
    scores = pg.fit(wide, latent_dim=2, steps=2, progress=False).choice.scores
    assert scores.keys() - {"autoregression"} and np.isfinite(list(scores.values())).all()
    windows = Origins.spread_over(wide, np.array([78]), horizon=12, count=1, past=4).windows
    assert_array_equal(windows.u[0, :, 0], windows.t[0] >= 80)


def test_an_input_that_follows_the_channels_does_not_give_the_next_row_away():
    y = signal.lfilter([1], [1, -0.4], np.random.default_rng(0).normal(size=100))[None, :, None]
    result = pg.fit(pg.Sequences(y, u=-2 * y), start="linear-only", **BRIEF)
    assert result.plan.between_rows == "hold"
    assert result.simulate([0], np.arange(9), np.ones(9)).std[0, -1, 0] > 0.7


@pytest.mark.parametrize("options", [{"prior": "polynomial+rbf"}, {"prior": "polynomial"}])
def test_a_polynomial_can_be_asked_for_beside_a_constant_channel(options):
    y = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=60))
    result = pg.fit(pg.Sequences(np.stack([y, 0 * y], -1)[None]), **BRIEF | options)
    assert result.plan.prior == options["prior"]
    assert result.field([[2.0] + [0] * (result.plan.latent_dim - 1)]).mean(0)[0, 0] < 0


def test_a_table_of_very_many_factors_is_left_to_svi_and_says_so():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(2, 60, 11)).cumsum(1)
    for count, is_left in ((11, True), (3, False)):
        y = factors[..., :count] @ rng.normal(size=(count, 30)) + 0.01 * rng.normal(
            size=(2, 60, 30)
        )
        assert is_wide(pg.Sequences(y), {}) is is_left
    y = factors @ rng.normal(size=(11, 30))
    plan = pg.fit(y, model="ode", steps=1, progress=False).plan
    assert "so many factors" in plan.reasons["guide_start"]
