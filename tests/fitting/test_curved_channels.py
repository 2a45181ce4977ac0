"""Many channels that depend on a few states through curves."""

import numpy as np
import pytest
import torch

import pyro_gpode as pg
from pyro_gpode.data.outliers import warn_of_wild_values
from pyro_gpode.fitting import last_layer
from pyro_gpode.fitting.choice.variants import curved_channels
from pyro_gpode.fitting.defaults.manifold import curved_factors_of
from pyro_gpode.models.decoders import MLP
from tests.fitting.test_programs import NOISE, TIMES, swings

ANGLES = swings(14, friction=0.1)[1][..., :1]
ANGLES = ANGLES[np.argsort(-abs(ANGLES).max((1, 2)))]  # so that later paths stay among the first
CLEAN = 2 * np.exp(-(((ANGLES - np.linspace(-2, 2, 24)) / 0.4) ** 2))
SENSORS = CLEAN + NOISE * np.random.default_rng(0).normal(size=CLEAN.shape)


def test_a_row_of_sensors_is_unrolled_to_the_place_of_what_passes_them():
    found = curved_factors_of(SENSORS - SENSORS.mean((0, 1)), None)
    assert found.count == 1
    assert abs(np.corrcoef(found.values.ravel(), ANGLES.ravel())[0, 1]) > 0.995


@pytest.mark.parametrize(("sequences", "states"), [(8, 2), (1, 6)])
def test_mixtures_of_states_are_not_taken_for_curves(sequences, states):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(sequences, 320 // sequences, states)).cumsum(1)
    y = walks @ rng.normal(size=(states, 30)) + 0.1 * rng.normal(size=(*walks.shape[:2], 30))
    assert curved_channels(pg.Sequences(y), {}) == {}


def test_a_record_that_never_comes_back_is_not_taken_for_a_curve():
    rises = 1 / (1 + np.exp(np.linspace(0, 200, 30) / 15 - np.arange(200)[:, None] / 15))
    y = rises + 0.01 * np.random.default_rng(0).normal(size=rises.shape)
    assert curved_channels(pg.Sequences(y[None]), {}) == {}


def test_the_options_that_the_user_gave_stay():
    data = pg.Sequences(SENSORS, TIMES)
    assert curved_channels(data, {}) == {"decoder": "mlp", "order": 2, "latent_dim": 2}
    assert curved_channels(data, {"latent_dim": 3}) == {"decoder": "mlp"}
    assert curved_channels(data, {"decoder": "linear"}) == {}
    assert curved_channels(data, {"likelihood": "student-t"}) == {}


@pytest.mark.parametrize("frequency", [1, 6])
def test_the_last_layer_finds_slow_and_fast_waves_under_noise(frequency):
    torch.manual_seed(0)
    decoder, x = MLP(1, (2,), 128), 4 * torch.rand(400, 1) - 2
    clean = torch.cat([(frequency * x).sin(), (frequency * x).cos()], 1)
    last_layer.start_at_examples(decoder, x, clean + 0.1 * torch.randn_like(clean))
    assert (decoder(x) - clean).std() < 0.05  # half of the noise


def test_the_doubt_about_the_last_layer_is_that_of_bayesian_regression():
    torch.manual_seed(0)
    decoder, x, noise = MLP(1, (400,), 16), torch.randn(30, 1), torch.full((400,), 0.3)
    hidden = decoder.hidden(x).detach().double()
    values = hidden @ (2 * torch.randn(16, 400).double()) + noise * torch.randn(30, 400)
    exact = torch.linalg.inv(hidden.T @ hidden / 0.3**2 + torch.eye(16) / 2**2)
    decoder.out.weight.data.copy_((exact @ hidden.T @ values / 0.3**2).T)
    root = 0.3 * last_layer.posterior_root(decoder, x, noise)
    assert (root @ root.T).numpy() == pytest.approx(exact.numpy(), abs=0.3)


def test_the_default_forecasts_new_paths_past_the_sensors_and_so_does_its_saved_run(tmp_path):
    y = SENSORS.copy()
    y[0, 3:9, :4] = np.nan
    result = pg.fit(pg.Sequences(y[:9], TIMES), progress=False, out=tmp_path / "run")
    assert (result.plan.decoder, result.plan.latent_dim) == ("mlp", 2)
    forecast, again = (
        one.predict(pg.Sequences(y[9:], TIMES), context=8, num_samples=64)
        for one in (result, pg.load(tmp_path / "run"))
    )
    assert np.array_equal(forecast.samples, again.samples)
    assert (forecast.mean - CLEAN[9:])[:, 8:].std() < 0.15 * CLEAN.std()
    low, high = np.quantile(forecast.samples, [0.05, 0.95], axis=0)
    assert 0.8 < np.mean(((low <= y[9:]) & (y[9:] <= high))[:, 8:]) < 0.97
    low, high = np.quantile(forecast.noise_free, [0.05, 0.95], axis=0)
    assert 0.8 < np.mean(((low <= CLEAN[9:]) & (high >= CLEAN[9:]))[:, 8:]) < 0.98


def test_zeros_a_start_from_channels_and_an_update_all_keep_to_the_curves():
    result = pg.fit(pg.Sequences(SENSORS[:9].clip(0), TIMES), progress=False)
    new = pg.Sequences(SENSORS[9:].clip(0), TIMES)
    samples = result.predict(new, context=8, num_samples=32).samples
    assert (samples == 0).mean() == pytest.approx((new.y == 0).mean(), abs=0.06)

    start = dict(zip(new.labels.channels, CLEAN[9, 0], strict=True))
    assert (result.simulate(start, TIMES[:2]).mean[0, 0] - CLEAN[9, 0]).std() < 0.2 * CLEAN.std()
    assert result.update(pg.Sequences(SENSORS.clip(0), TIMES)).plan.decoder == "mlp"


def test_sharp_sensors_are_not_called_wild_but_a_fault_among_them_is(recwarn):
    warn_of_wild_values(pg.Sequences(SENSORS, TIMES))
    assert not recwarn
    y = SENSORS.copy()
    y[3, 10, 12] += 9
    with pytest.warns(UserWarning, match=r"^1 value\(s\) lie far .* y12 ="):
        warn_of_wild_values(pg.Sequences(y, TIMES))
    y[3, 10] += 20
    with pytest.warns(UserWarning, match="^24 value"):
        warn_of_wild_values(pg.Sequences(y, TIMES))


def test_a_dense_decoder_can_be_fitted_again_sampled_by_nuts_and_replaced():
    first, second = (pg.Sequences(SENSORS[k : k + 2, :12, 9:16], TIMES[:12]) for k in (4, 6))
    model = pg.build_model(first, model="ode", decoder="mlp", latent_dim=2, order=2, prior="linear")
    result = pg.fit(second, model=model, steps=2, progress=False)
    assert result.plan.guide_start == "laplace"
    sampled = result.nuts(4, warmup=2, max_tree_depth=2, progress=False, num_chains=1)
    assert np.isfinite(sampled.predict(second, context=8, num_samples=4).samples).all()
    result.model.decoder = torch.nn.Sequential(result.model.decoder)
    assert np.isfinite(result.predict(second, context=8, num_samples=4).samples).all()
