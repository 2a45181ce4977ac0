"""Images that are read as codes: from a default fit to samples that can be believed."""

import numpy as np
import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.data.digits import threes, turning
from tests.examples import ROOT, images, spirals
from tests.models.test_scenes import rod_angles

QUIET = {"steps": 10, "progress": False}


def relative_error(forecast, trained):
    later = ~forecast.given
    errors = (
        np.square(m - forecast.data.y)[later].mean()
        for m in (forecast.mean, trained.y.mean((0, 1)))
    )
    return np.divide(*errors)


@pytest.fixture(scope="module")
def swinging():
    return pg.fit(pg.datasets.pendulum(40, frames=25), model="sde", **QUIET)


@pytest.fixture(scope="module")
def spinning():
    return pg.fit(turning(threes()[:100]), **QUIET)


def test_a_pendulum_is_forecast_at_uneven_times_from_frames_with_gaps(swinging):
    test = pg.datasets.pendulum(8, seed=1, frames=25, uneven=True)
    given = test.y.copy()
    given[:, [0, 3]], given[:, 7:] = np.nan, np.nan
    found = swinging.predict(pg.Sequences(given, test.t))
    assert swinging.plan.order == 2
    assert np.square(found.mean - test.y).mean() < 0.03 * test.y.var((0, 1)).mean()


def test_one_frame_gives_sharp_swings_both_ways(swinging):
    test = pg.datasets.pendulum(3, seed=1, frames=3, max_angle=1.0)
    samples = swinging.predict(test, context=1, num_samples=40).samples
    forward = np.diff(rod_angles(samples[:, :, :2]))[..., 0] > 0
    assert (forward.any(0) & ~forward.all(0)).all()
    assert (np.square(samples).sum((3, 4)) > 0.85 * np.square(test.y).sum((2, 3))).all()


@pytest.mark.parametrize("rows, value", [(slice(14), np.nan), (slice(14), 0), (slice(None), 0)])
@pytest.mark.parametrize("frame", [0, 3, 7])
def test_a_spoilt_frame_does_not_decide_the_forecast(spinning, frame, rows, value):
    test = turning(threes()[400:404])
    given = test.first(8).y
    given[:, frame, rows] = value
    error = np.square(spinning.predict(pg.Sequences(given)).mean - test.y)[:, 8:].mean()
    assert error < 0.2 * test.y.var((0, 1)).mean()


@pytest.mark.parametrize("name", ["swinging", "spinning"])
def test_a_blank_frame_is_a_surprise_and_widens_only_its_own_forecast(name, request):
    result = request.getfixturevalue(name)
    test = (
        pg.datasets.pendulum(4, 1, frames=8) if name == "swinging" else turning(threes()[400:404])
    )
    given = test.first(4).y
    given[0, :4] = 0
    found = result.predict(pg.Sequences(given, test.t))
    spreads = found.samples.var(0).mean((1, 2, 3))
    assert found.surprise[0] > 4 > abs(found.surprise[1:]).max()
    assert spreads[0] > 10 * spreads[1:].max()


def test_pixel_bands_include_the_decoders_error(spinning):
    test = turning(threes()[400:420])
    found = spinning.predict(test, context=2, only_future=True)
    truth, (low, high) = found.data.y, found.quantile([0.05, 0.95])
    assert 0.75 < ((low <= truth) & (truth <= high))[truth > 0.1].mean() < 0.97
    assert 0.5 < np.square(found.std).mean() / np.square(found.mean - truth).mean() < 2
    scores = spinning.evaluate(test, context=2)
    assert 0.75 < scores["coverage90"] < 0.97
    assert scores["crps"] < scores["trivial"]["mean"]["crps"] / 3


def test_it_is_one_pyro_model_with_a_bernoulli_likelihood(spinning):
    model, guide = spinning.model, spinning.guide
    batch = model.batch(turning(threes()[400:403]), context=2)
    sites = pyro.poutine.trace(model).get_trace(batch).nodes
    assert {"position", "content", "obs"} <= sites.keys()
    assert isinstance(sites["obs"]["infer"]["emission"].distribution, torch.distributions.Bernoulli)
    assert np.isfinite(Trace_ELBO().loss(model, guide, batch))
    drawn = Predictive(model, guide=guide, num_samples=20)(batch.unobserved())["obs"]
    assert (drawn.mean(0) - batch.y).square().mean() < 0.25 * batch.y.var()


def test_moments_and_simulations_agree_with_the_samples(swinging):
    test = pg.datasets.pendulum(2, seed=1, frames=10)
    states = swinging.predict(test, context=4, num_samples=50).latent
    mean, covariance = swinging.moments(test, context=4)
    np.testing.assert_allclose(mean[..., :2], states.mean(0)[..., :2], atol=0.05)
    assert (np.einsum("stii->sti", covariance) < 2 * states.var(0)).all()
    start = dict(zip(swinging.state_names, mean[0, 3], strict=True))
    simulated = swinging.simulate(start, test.t[0, 3:], num_samples=4)
    assert np.square(simulated.mean[0] - test.y[0, 3:]).mean() < 0.03 * test.y.var()


def test_a_stored_run_gives_the_same_samples_and_a_track(swinging, tmp_path):
    swinging.save(tmp_path)
    test = pg.datasets.pendulum(2, seed=1, frames=10)
    np.testing.assert_array_equal(
        pg.load(tmp_path).predict(test, context=4).samples,
        swinging.predict(test, context=4).samples,
    )
    track = swinging.track(test, context=4, num_samples=20)
    angles = np.arctan2(track.x_mean - 15.5, track.y_mean - 15.5)
    np.testing.assert_allclose(angles, rod_angles(test.y).ravel(), atol=0.03)


@pytest.mark.slow
def test_an_effect_stands_for_a_length_that_does_not_show():
    world = {"frames": 25, "lengths": (0.5, 2), "max_angle": 2}
    trained, test = pg.datasets.pendulum(50, **world), pg.datasets.pendulum(12, seed=1, **world)
    result = pg.fit(trained, effects=1, order=2, follow="objects", model="sde", **QUIET)
    assert "effect 1" in result.state_names
    assert relative_error(result.predict(test, context=5), trained) < 0.15


@pytest.mark.slow
def test_like_objects_share_one_field_and_collide():
    trained, test = (
        pg.datasets.balls(n, seed, frames=12, number=2) for n, seed in ((60, 0), (6, 1))
    )
    result = pg.fit(trained, prior="pairwise", model="ode", follow="objects", **QUIET)
    assert result.model.process.objects == 2 and result.model.process.contacts.reach > 0
    assert relative_error(result.predict(test, context=4, num_samples=8), trained) < 0.3


def test_the_neural_control_shares_the_codes():
    trained, file = turning(threes()[:40]), ROOT / "models/neural_ode.py"
    result = pg.fit(trained, model=file, **QUIET)
    assert relative_error(result.predict(turning(threes()[400:404]), context=2), trained) < 0.5


@pytest.mark.parametrize("option", [{"prior": "pairwise"}, {"content": 4}])
def test_options_of_codes_are_refused_where_there_are_none(option):
    with pytest.raises(pg.UsageError, match="does not go with a table"):
        pg.fit(spirals(), **option)
    with pytest.raises(pg.UsageError, match="does not go with --width"):
        pg.fit(images(), width=8, **option)


def test_a_dataset_is_not_given_beside_data(capsys):
    assert main(["rows.csv", "--dataset", "pendulum"]) == 2
    assert "takes the place of DATA" in capsys.readouterr().err
