"""Forecasts, their scores, and what they may depend on."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

import pyro_gpode as pg
from pyro_gpode.forecasting.metrics import crps
from tests.examples import QUICK, spirals


@pytest.fixture(params=["fitted", "fitted_sde", "fitted_images"])
def result(request):
    return request.getfixturevalue(request.param)


def test_a_prediction_ignores_data_past_the_context(result):
    data = result.data
    y = data.y.copy()
    y[:, 3:] = y[::-1, 3:]
    first, second = (
        result.predict(pg.Sequences(v, data.t), context=3, num_samples=4) for v in (data.y, y)
    )
    assert_array_equal(first.samples, second.samples)


def test_a_prediction_ignores_the_other_times_asked_for(fitted):
    data = spirals(seed=1)
    keep = np.isin(np.arange(24), [0, 1, 2, 3, 4, 11, 20])
    whole = fitted.predict(data, context=5, until=12, num_samples=8)
    sparse = fitted.predict(
        pg.Sequences(data.y[:, keep], data.t[:, keep]), context=5, num_samples=8
    )
    assert_allclose(sparse.mean, whole.mean[:, :24][:, keep], atol=2e-3)


@pytest.mark.parametrize("name", ["fitted", "fitted_sde"])
def test_more_context_lowers_the_error(name, request):
    result, (data, truth) = request.getfixturevalue(name), (spirals(24, 24, n, 1) for n in (0.1, 0))
    errors = [
        np.mean((result.predict(data, context=k, num_samples=32).mean - truth.y)[:, 16:] ** 2)
        for k in (1, 16)
    ]
    assert errors[1] < 0.6 * errors[0] and errors[1] < 0.01


def test_a_loaded_run_predicts_the_same(result, tmp_path):
    result.save(tmp_path / "run")
    before, after = (
        r.predict(num_samples=3, context=4) for r in (result, pg.load(tmp_path / "run"))
    )
    assert_array_equal(before.samples, after.samples)


def test_gaps_and_short_sequences_come_back_filled_and_padded(fitted_sde):
    data, truth = spirals(2), spirals(2, noise=0)
    y, t = data.y.copy(), data.t.copy()
    y[0, :2] = y[0, 8:14] = t[1, 20:] = np.nan
    found = fitted_sde.predict(pg.Sequences(y, t), num_samples=50)
    assert np.isnan(found.samples[:, 1, 20:]).all() and np.isfinite(found.samples[:, :, :20]).all()
    assert abs(found.mean[0] - truth.y[0]).max() < 0.3


@pytest.mark.parametrize("method", ["linearized", "cubature", "euler-maruyama"])
def test_sde_samples_are_coherent_paths_around_the_moments(fitted_sde, method):
    path = fitted_sde.predict(spirals(1), context=2, num_samples=96, moments=method).latent[:, 0]
    assert np.corrcoef(path[:, 12, 0], path[:, 13, 0])[0, 1] > 0.6
    mean, covariance = fitted_sde.moments(spirals(1), context=2)
    assert_allclose(path.mean(0)[:12], mean[0, :12], atol=0.1)
    assert np.trace(covariance[0, -1]) == pytest.approx(path[:, -1].var(0).sum(), rel=0.6)


def test_the_diffusion_is_the_rate_at_which_variance_grows(fitted_sde):
    asked = pg.Sequences([[[1, 0], [np.nan] * 2]], [0, 1e-3])
    mean, covariance = fitted_sde.moments(asked)
    slope = np.diff(fitted_sde.field(mean[0, 0] + [[[0, 0], [0.01, 0]]]).mean(0)[0], axis=0)
    carried = 2 * slope[0, 0] / 0.01 * covariance[0, 0, 0, 0]
    grown = np.diff(covariance[0, :, 0, 0])[0] / 1e-3 - carried
    assert fitted_sde.diffusion(mean[0, 0])[0, 0] == pytest.approx(grown, rel=0.1, abs=2e-4)


def test_the_field_is_in_the_users_units_and_its_terms_add_up(fitted):
    states = np.array([[1.0, 0], [0, -1.2]])
    whole = fitted.field(states)
    assert_allclose(whole.mean(0), states @ [[-0.05, 1], [-1, -0.05]], atol=0.12)
    assert_allclose(
        sum(fitted.field(states, term=k) for k in ("rbf", "polynomial")), whole, atol=1e-5
    )


def test_prior_predictive_samples_ignore_the_data(fitted):
    first, second = (fitted.predict(spirals(seed=s), prior=True, num_samples=4) for s in (1, 2))
    assert_array_equal(first.samples, second.samples)


def test_crps_equals_its_integral():
    samples = np.random.default_rng(0).normal(1, 2, (40_000, 1))
    exact = integrate.quad(
        lambda x: (stats.norm.cdf(x, 1, 2) - (x > 0.3)) ** 2, -20, 20, points=[0.3]
    )
    assert crps(samples, np.array([0.3]))[0] == pytest.approx(exact[0], rel=0.02)


def test_scores_follow_their_definitions(fitted):
    data = spirals(seed=2)
    scores, found = fitted.evaluate(data, context=6), fitted.predict(data, context=6)
    y, noise = data.y[:, 6:], fitted.model.likelihood.noise.detach().numpy()
    density = stats.norm.pdf(y, found.latent[:, :, 6:], noise * fitted.model.scaling.scale).mean(0)
    assert scores["nll"] == pytest.approx(-np.log(density).mean(), abs=1e-3)
    assert scores["mse"] == pytest.approx(np.mean((found.mean[:, 6:] - y) ** 2))
    assert scores["mse_per_sample"] == pytest.approx(np.mean((found.samples[:, :, 6:] - y) ** 2))
    assert scores["trivial"]["last"]["mse"] == pytest.approx(np.mean((data.y[:, 5:6] - y) ** 2))
    low, high = np.quantile(found.samples[:, :, 6:], [0.05, 0.95], 0, method="weibull")
    assert scores["coverage90"] == pytest.approx(np.mean((low <= y) & (y <= high)))


def test_the_nll_is_stable_where_the_noise_is_small():
    walk = np.random.default_rng(0).normal(size=(30, 12, 1)).cumsum(1)
    model = pg.build_model(pg.Sequences(walk), model="sde", prior="linear", latent_dim=1)
    model.likelihood.log_noise.requires_grad_(False).fill_(-7)
    result = pg.fit(walk, model=model, steps=30, progress=False)
    # Data that the model itself drew has a Gaussian forecast, whose score is known.
    walk[:, 6:] = result.predict(context=6, num_samples=1, seed=1).samples[0, :, 6:]
    forecast = result.predict(walk, context=6, num_samples=1000)
    gaussian = -stats.norm.logpdf(walk, forecast.mean, forecast.std)[:, 6:].mean()
    for count in (20, 200, 1000):
        nll = result.evaluate(walk, context=6, num_samples=count)["nll"]
        assert nll == pytest.approx(gaussian, abs=0.1)


@pytest.mark.parametrize("kind", ["ode", "sde"])
def test_units_change_the_forecast_by_those_units_alone(kind):
    data, scale, shift = spirals(), np.array([1e6, 1e-4]), np.array([-3e7, 5])
    dates = np.datetime64("2031-01-01") + np.round(data.t * 1e6).astype("timedelta64[ms]")
    plain, other = (
        pg.fit(d, model=kind, **QUICK).predict(context=8, num_samples=8).mean
        for d in (data, pg.Sequences(data.y * scale + shift, dates))
    )
    assert_allclose((other - shift) / scale, plain, atol=5e-3)


def test_a_diverging_forecast_names_its_time():
    t = np.arange(20.0)
    growing = pg.fit(pg.Sequences(np.exp(0.2 * t)[None, :, None], t), prior="linear", **QUICK)
    with pytest.raises(pg.DivergenceError, match=r"diverges at time \d+"):
        growing.predict(until=3000, num_samples=4)


@pytest.mark.parametrize("request_", [{"num_samples": 10**7}, {"until": 1e12}])
def test_requests_past_the_limits_are_refused_at_once(fitted, request_):
    with pytest.raises(pg.UsageError, match="past the limit"):
        fitted.predict(**request_)


def test_the_arviz_export_has_named_axes(fitted):
    exported = fitted.to_arviz(num_samples=5)
    assert exported.posterior_predictive["obs"].dims == (
        "chain",
        "draw",
        "sequence",
        "row",
        "channel",
    )
    assert exported.posterior["inducing_rbf"].shape == (1, 5, 6, 2)


def test_the_crps_is_its_definition_and_survives_a_huge_sample():
    samples, truth = np.random.default_rng(0).normal(size=(9, 4)), np.array([0, 1, -5, 5.0])
    pairs = abs(samples[:, None] - samples).sum((0, 1)) / (9 * 8)
    np.testing.assert_allclose(crps(samples, truth), abs(samples - truth).mean(0) - pairs / 2)
    large, huge = (crps(np.vstack([samples, [size] * 4]), truth) for size in (10, 1e90))
    np.testing.assert_allclose(huge, large)
