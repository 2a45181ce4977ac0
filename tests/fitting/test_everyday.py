"""What real series have: seasons, a level that wanders, surprises, angles and odd noise."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.data.outliers import wild_values
from pyro_gpode.fitting.choice.candidate import Candidate
from pyro_gpode.forecasting.baselines import at_spacing_of, seasonal_naive

LINEAR = {"start": "linear-only", "steps": 5, "progress": False}


def lasting(rows, seed=0):
    return signal.lfilter([0.6], [1, -0.8], np.random.default_rng(seed).normal(size=rows))


def test_a_sharp_week_is_found_from_the_dates_and_is_stored(tmp_path):
    week, days = np.array([0, 0, 5, 1, 0, -4, -4.0]), np.arange(98)
    table = pd.DataFrame({"date": pd.date_range("2030-01-01", periods=98)})
    table["y"] = week[days % 7] + 0.3 * lasting(98)
    pg.fit(table[:84], out=tmp_path, **LINEAR)
    result = pg.load(tmp_path)
    found = result.predict(until=table.date[97], only_future=True)
    assert_allclose(found.mean[0, :, 0], week[days[84:] % 7], atol=0.5)
    simulated = result.simulate({"y": 5.0}, table.date[2:6]).mean[0, :, 0]
    assert_allclose(simulated, week[2:6], atol=0.5)
    assert not pg.fit(table[:84], seasons="none", **LINEAR).plan.seasons


def test_a_season_outlives_a_hidden_state_that_runs_away(monkeypatch):
    validate = Candidate.validate

    def with_idle_states(data, asked, options, *others):
        return built(
            data, asked, {**options, "latent_dim": options.get("latent_dim") or 3}, *others
        )

    def running_away(candidate, validation):
        validate(candidate, validation)
        if candidate.plan.seasons and candidate.states > 1:
            candidate.score = np.inf

    built = Candidate.built
    monkeypatch.setattr(Candidate, "built", with_idle_states)
    monkeypatch.setattr(Candidate, "validate", running_away)
    y = np.tile([0, 0, 5, 1, 0, -4, -4.0], 20) + 0.3 * lasting(140)
    result = pg.fit(y, period=7, **LINEAR)
    assert result.plan.seasons and result.plan.latent_dim == 1


def test_two_periods_and_a_wandering_level_go_through_the_command_line(tmp_path, capsys):
    t = np.arange(90)
    y = np.sin(2 * np.pi * t / 5) + np.sign(np.sin(2 * np.pi * t / 8 + 0.1)) + 0.1 * lasting(90)
    pd.DataFrame({"t": t, "y": y}).to_csv(data := tmp_path / "y.csv", index=False)
    run = str(tmp_path / "run")
    fit = ["fit", str(data), "--out", run, "--seasons", "5,8", "--wander", "--holdout", "10"]
    assert main([*fit, "--steps", "3"]) == 0
    assert main([*fit, "--steps", "3", "--resume"]) == 0
    assert main(["compare", run, "--out", str(tmp_path / "compare.png")]) == 0
    capsys.readouterr()
    assert main(["evaluate", run]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["mse"] < 0.05
    assert scores["by_channel"]["y"]["crps"] == pytest.approx(scores["crps"])


def test_a_wandering_level_spreads_as_a_random_walk_and_its_trend_fades():
    walk = np.random.default_rng(1).normal(size=300).cumsum()
    result = pg.fit(walk, wander=True, steps=5, progress=False)
    with pytest.raises(pg.UsageError, match="assumed and not learned"):
        result.field([[0.0]])
    found = result.predict(until=324, only_future=True, num_samples=400)
    assert_allclose(found.std[0, [0, 24], 0], [1, (walk[25:] - walk[:-25]).std()], rtol=0.2)
    assert abs(found.mean[0, -1, 0] - walk[-1]) < 5  # a random walk's spread after 25 rows


def test_rows_that_surprise_the_model_widen_only_their_own_forecast():
    result = pg.fit(lasting(200), latent_dim=1, **LINEAR)
    calm = lasting(40, seed=1)
    both = pg.Sequences(np.stack([calm, 6 * calm])[..., None])
    spread = result.predict(both, until=45, only_future=True).std[:, -1, 0]
    assert 0.7 < spread[0] < 1.3 and spread[1] > 3


def test_an_angle_goes_on_through_its_wrap():
    angle = (11.0 * np.arange(70) + np.random.default_rng(0).normal(size=70)) % 360
    found = pg.fit(angle[:55], steps=5, progress=False).predict(until=69, only_future=True)
    assert_allclose(found.mean[0, :, 0], angle[55:], atol=10)


def test_wild_values_and_rare_counts_get_their_likelihoods():
    spiked = np.sin(np.arange(90) / 3) + 0.1 * lasting(90)
    spiked[[20, 50]] = 30, -20
    assert pg.fit(spiked, **LINEAR).plan.likelihood == "student-t"
    counts = np.random.default_rng(0).poisson(0.4, 150)
    samples = pg.fit(counts, **LINEAR).predict(until=170, only_future=True).samples
    assert samples.min() == 0 and not (samples % 1).any()
    assert samples.mean() == pytest.approx(counts.mean(), abs=0.2)


def test_a_constant_channel_that_moves_is_refused_until_an_update():
    y = np.stack([lasting(80), np.where(np.arange(80) < 40, 1, lasting(80, 1))], -1)[None]
    result = pg.fit(pg.Sequences(y[:, :40]), **LINEAR)
    with pytest.raises(pg.UsageError, match="y1 never changed"):
        result.predict(pg.Sequences(y), until=85)
    assert result.update(pg.Sequences(y)).predict(until=85).std[0, -1, 1] > 0.1


def test_the_seasonal_forecast_sees_the_season_before_its_window():
    whole = pg.read(np.tile(np.arange(10.0), 4))
    window = pg.Sequences(whole.y[:, 27:], whole.t[:, 27:])
    mean, _ = seasonal_naive(whole, window, window.context_rows(3), 10.0, whole)
    assert_allclose(mean[0, 3:], window.y[0, 3:])


def test_the_autoregression_is_fitted_at_the_new_spacing():
    t = np.arange(30.0)
    trained = pg.Sequences(t[None, :, None], t, t[None, :, None])
    coarse = at_spacing_of(trained, pg.Sequences(np.zeros((1, 4, 1)), 3 * t[:4]))
    assert_allclose(coarse.y[0, :3, 0], [0, 3, 6])
    assert_allclose(coarse.u[0, :3, 0], [1, 4, 7])
    assert at_spacing_of(trained, pg.Sequences(np.zeros((1, 4, 1)), t[:4] / 3)) is None


def test_noise_that_grows_with_the_level_is_not_taken_for_wild_values():
    logs = signal.lfilter([1], [1, -0.8], 0.7 * np.random.default_rng(2).normal(size=150))
    data = pg.read(np.exp(logs))
    assert wild_values(data).any()
    plan = pg.fit(data, start="linear-only", latent_dim=1, steps=2, progress=False).plan
    assert (plan.scale, plan.likelihood) == ("log", "gaussian")
