"""The weights of a contest, and a result that has several members."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import pyro_gpode as pg
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.choice.tables import TableContest
from pyro_gpode.fitting.choice.validation import Validation
from pyro_gpode.fitting.choice.weights import weighed
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.forecasting.metrics import crps, energy_score
from pyro_gpode.forecasting.pooling import answers, pooled_moments, within_reach
from tests.examples import spirals

QUIET = {"steps": 2, "progress": False}


def candidate(score, log_evidence=0.0, looks_right=False, states=1, is_linear=False, family=None):
    return SimpleNamespace(**locals() | {"family": family or object()})


def weights(*candidates, are_scored=True):
    found = {id(one): weight for weight, one in weighed(list(candidates), are_scored)}
    return [found.get(id(one), 0) for one in candidates]


def test_weights_fall_with_the_fourth_power_of_the_score():
    assert weights(candidate(2.0), candidate(1.0), candidate(9.0)) == pytest.approx(
        [1 / 17, 16 / 17, 0]
    )


def test_only_the_best_two_of_a_family_are_members():
    variants = [candidate(score, family="linear") for score in (1.1, 1.0, 1.0, 1.1)]
    assert weights(candidate(1.0), *variants) == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3, 0])


def test_overwhelming_evidence_counts_only_with_white_residuals():
    assert weights(candidate(1.0, 50, looks_right=True), candidate(1.0)) == [1, 0]
    assert weights(candidate(1.0, 50), candidate(1.0)) == [0.5, 0.5]
    assert weights(candidate(0.0, 50), candidate(0.0), are_scored=False) == [1, 0]


def test_far_better_forecasts_outweigh_any_evidence():
    assert weights(candidate(10.0, 1e4, looks_right=True), candidate(1.0))[1] > 0.99


def test_among_equals_the_fewest_states_come_first():
    assert weighed([candidate(1.0, states=3), candidate(1.02, states=1)])[0][1].states == 1


def test_without_scores_a_linear_model_wins_a_tie():
    curved, linear = candidate(0.0, 0.2), candidate(0.0, is_linear=True)
    assert weighed([curved, linear], are_scored=False)[0][1] is linear


def test_paths_that_run_away_lose_to_any_others():
    assert weights(candidate(np.inf, 50, looks_right=True), candidate(5.0)) == [0, 1]


@pytest.mark.parametrize("count", [1, 8])
def test_each_stretch_is_scored_on_rows_that_it_does_not_fit(count):
    y = np.arange(80.0 * count).reshape(count, 80, 1)
    scored = []
    for part in (0, 1):
        validation = Validation.kept_back(pg.Sequences(y), 5, 10, part)
        origins = validation.origins
        scored.append(set(origins.by_rows_ahead(origins.windows.y).ravel()))
        assert scored[-1].isdisjoint(y[validation.fitted_rows].ravel())
        assert validation.fitted_rows.mean() == 0.75
    assert scored[0].isdisjoint(scored[1])


def test_the_energy_score_of_one_value_is_the_crps():
    samples = np.random.default_rng(0).normal(size=(400, 5, 1))
    assert energy_score(samples - 0.7, 0) == pytest.approx(crps(samples, 0.7).mean(), abs=3e-3)


def test_pooled_moments_are_those_of_the_mixture():
    rng, means = np.random.default_rng(0), np.array([[0.0, 1], [2, -1]])
    covariances = np.array([[[1, 0.5], [0.5, 1]], [[3, 0], [0, 0.2]]])
    parts = list(zip([0.25, 0.75], zip(means, covariances, strict=True), strict=True))
    draws = np.vstack([rng.multivariate_normal(*part, int(1e5 * share)) for share, part in parts])
    mean, covariance = pooled_moments(parts, 2)
    assert_allclose(mean, draws.mean(0), atol=0.02)
    assert_allclose(covariance, np.cov(draws.T), atol=0.05)


def heated(rows=120):
    rng = np.random.default_rng(0)
    u = rng.uniform(-1, 1, rows // 6).repeat(6)
    y = signal.lfilter([0, 1], [1, -0.8], 0.5 * u + 0.3 * rng.normal(size=rows))
    return pg.Sequences((y + 0.1 * rng.normal(size=rows))[None, :, None], u=u[None, :, None])


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooled")
    return pg.fit(heated(), holdout=20, out=folder, **QUIET), folder


def test_states_and_sites_are_the_heaviest_members(pooled):
    result = pooled[0]
    shares, members = zip(*result.members, strict=True)
    assert len(members) > 1 and sum(shares) == pytest.approx(1)
    assert list(shares) == sorted(shares, reverse=True) and f"{shares[0]:.0%} of" in str(result)
    assert result.model is members[0].model and result.plan.latent_dim == 1
    whole, own = (one.predict(context=100, num_samples=20) for one in (result, members[0]))
    assert_array_equal(whole.latent, own.latent)


def test_each_sample_is_a_whole_path_of_one_member(pooled):
    result, count = pooled[0], 100
    samples = result.predict(context=100, num_samples=count).samples
    paths = result.members[0][1].predict(context=100, num_samples=count).samples
    is_same = samples == paths
    assert (is_same.all((1, 2, 3)) == is_same.any((1, 2, 3))).all()
    assert is_same.mean() == pytest.approx(result.members[0][0], abs=0.011)


def test_a_pool_reopens_whole(pooled):
    result, folder = pooled
    again = pg.load(folder)
    assert json.loads((folder / "settings.json").read_text())["format"] == 4
    assert [weight for weight, _ in again.members] == [weight for weight, _ in result.members]
    assert_array_equal(
        *(one.predict(context=100, num_samples=30).samples for one in (again, result))
    )


def test_a_pool_resumes_in_a_later_member(pooled, tmp_path, monkeypatch):
    step, calls = Trainer.step, []

    def failing(trainer, keep=False):
        calls.append(trainer)
        if len(calls) == QUIET["steps"] + 2:
            raise KeyboardInterrupt
        return step(trainer, keep)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", failing)
        pg.fit(heated(), holdout=20, out=tmp_path, **QUIET)
    again = pg.fit(out=tmp_path, resume=True, progress=False)
    found = (one.predict(context=100, num_samples=30).samples for one in (again, pooled[0]))
    assert_array_equal(*found)


def test_an_update_keeps_the_members(pooled):
    later = pooled[0].update(heated(), progress=False)
    assert [weight for weight, _ in later.members] == [weight for weight, _ in pooled[0].members]
    assert all(one.data.observed.sum() == 120 for _, one in later.members)


def test_the_live_filter_and_its_plans_draw_from_the_pool(pooled):
    result, data = pooled[0], heated()
    live, t = result.filter(data.packed(data.t < 100)), np.arange(100.0, 120)
    found = live.predict(t, data.u[0, 100:], num_samples=800)
    expected = result.predict(context=100, num_samples=800, only_future=True)
    assert_allclose(found.mean, expected.mean, atol=0.15)
    assert_allclose(found.std, expected.std, rtol=0.25)
    plan = live.optimize_inputs(t, target={"y0": 1.0}, bounds={"u0": (-1, 1)})
    assert plan.forecast.mean[0, 10:].mean() == pytest.approx(1.0, abs=0.2)


def test_every_member_obeys_the_options():
    result = pg.fit(heated(), model="ode", latent_dim=2, **QUIET)
    assert {(one.plan.model, one.plan.latent_dim) for _, one in result.members} == {("ode", 2)}
    assert "autoregression" in result.choice.scores


def test_no_candidate_is_a_member_twice():
    result = pg.fit(spirals(1, 45), model="ode", prior="rbf", latent_dim=2, **QUIET)
    assert len(result.members) == 1


def test_a_clean_system_has_one_member():
    assert len(pg.fit(spirals(6), **QUIET).members) == 1


def test_a_walk_is_not_drawn_back_from_a_level_that_it_never_had():
    y = np.random.default_rng(3).normal(size=150).cumsum()
    result = pg.fit(y, scale="plain", **QUIET)
    later = y[-30:] + 4 * np.ptp(y)
    found = result.predict(later, until=39, only_future=True)
    assert len(result.members) > 1 and abs(found.mean[0, -1, 0] - later[-1]) < 2


def test_paths_far_beyond_the_data_and_the_linear_member_are_replaced():
    def forecast(paths):
        paths = np.array(paths, float)[:, None, :, None]
        data, mean = pg.Sequences(np.full((1, 2, 1), np.nan)), paths.mean(0)
        parts = mean, paths.std(0), paths.copy(), paths, mean
        return pg.Forecast(data, np.zeros((1, 2), bool), *parts, noise_free=paths)

    trained, curved = pg.read(np.array([0.0, 1.0])), forecast([[0, 1], [1, 9], [1, 500]])
    found = within_reach(curved, trained, lambda count: forecast([[1, 5]] * count))
    assert_array_equal(found.samples[:, 0, 1, 0], [1, 9, 5])
    assert found.mean[0, 1, 0] == 5 and found.ran_away == pytest.approx(1 / 3)


def test_a_zero_does_not_break_a_logarithm_that_nobody_asked_for():
    rng = np.random.default_rng(0)
    y = 100 * np.exp(signal.lfilter([1], [1, -0.9], 0.5 * rng.normal(size=200)))
    result = pg.fit(y, start="linear-only", **QUIET)
    assert result.plan.scale == "log"
    later = np.append(y[-20:], [0, *y[-2:]])
    median = result.predict(later, until=25, only_future=True).quantile(0.5)
    assert np.all(median > 0.3 * y[-2:].min()) and np.all(median < 2 * y.mean())


def test_an_ode_that_no_quiet_path_fits_even_in_pieces_starts_from_a_guess(monkeypatch):
    def fails(*_):
        raise np.linalg.LinAlgError

    monkeypatch.setattr("pyro_gpode.fitting.laplace.search._without_process_noise", fails)
    walk = np.random.default_rng(0).normal(size=(1, 15, 1)).cumsum(1)
    with pytest.warns(UserWarning, match="starts from a guess"):
        result = pg.fit(walk, model="ode", steps=2, progress=False)
    assert np.isfinite(result.predict(context=5, num_samples=4).samples).all()


@pytest.mark.parametrize(("weight", "ran_away"), [(0.7, 0.25), (0.15, 1.0), (0.9, 0.0), (0.7, 0.4)])
def test_a_pool_refuses_once_a_fifth_of_all_its_paths_run_away(weight, ran_away):
    def ask(member):
        if member == "wild":
            error = pg.DivergenceError("It diverges.")
            error.ran_away = ran_away
            raise error
        return member

    members = [(weight, "wild"), (1 - weight, "calm")]
    if weight * ran_away > 0.2:
        with pytest.raises(pg.DivergenceError):
            answers(members, ask)
    else:
        with pytest.warns(UserWarning, match="cannot answer"):
            assert answers(members, ask) == [(1.0, "calm")]


@pytest.mark.parametrize("leading_score", [1e-6, 1e6])
def test_only_a_candidate_that_is_far_behind_is_stopped_early(leading_score, monkeypatch):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args, **kw: steps.append(1) or step(*args, **kw))
    contest = TableContest.opened(spirals(5), {"steps": 30}, {"model": "ode"})
    trials = replace(contest._trials, leading_score=leading_score, has_candidates=True)
    outcome = trials.timed({"guide_start": "guess", "start": "slopes"})[0]
    is_stopped = leading_score < 1
    assert isinstance(outcome, NumericalError) == is_stopped
    assert len(steps) == (9 if is_stopped else 21)


@pytest.mark.parametrize("seed, states", [(0, None), (1, None), (2, None), (0, 2), (1, 2)])
def test_no_member_pins_a_plants_time_constant_with_an_idle_state(seed, states):
    rng, decay = np.random.default_rng(seed), np.exp(-1 / 10)
    power, y = rng.uniform(0, 40, 12).repeat(15), np.zeros(180)
    for k in range(179):
        y[k + 1] = power[k] + decay * (y[k] - power[k]) + rng.normal(0, 0.05)
    data = pg.Sequences((y + rng.normal(0, 0.1, 180))[None, :, None], u=power[None, :, None])
    result = pg.fit(data, between_rows="hold", progress=False, steps=1, latent_dim=states)
    assert result.plan.scale == "plain"  # a state too many is no reason for a wrong scale
    for _, member in result.members:
        _, low, high = member.linearize({"u0": 20}).table().loc["time constant 1"]
        # Least squares on the true model gives a width of about 0.15.
        assert high - low > 0.08 and low < 10.2 and high > 9.8


def test_idle_hidden_states_earn_no_evidence():
    t = np.arange(60) * 0.18
    clean = np.exp(-0.1 * t)[:, None] * np.column_stack([np.cos(t), np.sin(t + 0.3)])
    y = clean + 0.03 * np.random.default_rng(0).normal(size=clean.shape)
    members = pg.fit(pg.Sequences(y[None], t), progress=False, steps=1).members
    assert sum(weight for weight, one in members if one.plan.latent_dim == 2) > 0.9
    small, large = (
        pg.fit(pg.Sequences(y[None], t), progress=False, steps=1, start="linear-only", latent_dim=k)
        for k in (2, 4)
    )
    assert large.log_evidence() < small.log_evidence() + 3
