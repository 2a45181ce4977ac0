"""Seeded random data and options give finite results or a clear refusal."""

import numpy as np
import pytest

import pyro_gpode as pg
from benchmarks import systems
from tests.examples import PRIORS, QUICK, images, spirals

CHOICES = {
    "model": ["sde"],
    "guide": ["per-sequence", "map", "shooting"],
    "inducing_guide": ["diagonal", "full"],
    "prior": PRIORS,
    "order": [2],
    "likelihood": ["student-t", "poisson", "gaussian"],
    "decoder": ["linear", "mlp"],
    "latent_dim": [1, 2, 4],
    "log": [True],
    "time_input": [True],
    "particles": [3],
    "holdout": [0.3],
}


def awkward(rng):
    """Data and options, with odd shapes, scales, gaps and constants."""
    options = {k: v[rng.integers(len(v))] for k, v in CHOICES.items() if rng.random() < 0.25}
    shape = rng.choice([1, 2, 6]), rng.choice([2, 3, 7, 15]), rng.choice([1, 2, 3, 9])
    y = rng.normal(size=shape).cumsum(1)
    if rng.random() < 0.15:
        y = rng.random((*shape, rng.integers(1, 12)))
    elif options.get("log") or options.get("likelihood") == "poisson":
        y = np.ceil(np.exp(y.clip(max=9)))
    else:
        y = (y + rng.choice([0, 1e5])) * 10.0 ** rng.integers(-9, 10, shape[2])
    if rng.random() < 0.2:
        y[:, :, 0] = 1
    y[rng.random(y.shape) < rng.choice([0, 0.3])] = np.nan
    y[rng.random(shape[:2]) < rng.choice([0, 0.2])] = np.nan
    t = rng.choice([0, 0.5, 1, 1, 4], shape[:2]).cumsum(1) + rng.choice([0, 1.7e9])
    t[1:, rng.integers(2, shape[1] + 1) :] = np.nan
    u = rng.normal(size=(*shape[:2], rng.choice([0, 0, 2])))
    return pg.Sequences(y, t * 10.0 ** rng.integers(-6, 7), u), options


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(s, marks=pytest.mark.slow) for s in range(40, 400))]
)
def test_awkward_data_is_forecast_or_refused(seed):
    data, options = awkward(np.random.default_rng(seed))
    try:
        result = pg.fit(data, **QUICK | options)
        found, scores = result.predict(data, num_samples=3), result.evaluate(num_samples=3)
    except (pg.UsageError, pg.DivergenceError) as refusal:
        assert len(str(refusal).split()) > 6
    else:
        assert np.isfinite(found.samples[:, np.isfinite(data.t)]).all()
        assert np.isfinite([value for key, value in scores.items() if key != "trivial"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ode", "sde"])
@pytest.mark.parametrize(
    "data", [images(20), systems.van_der_pol(0, even=False)[0], systems.double_well(0, 200)[0]]
)
def test_twenty_short_runs_all_forecast(kind, data):
    for seed in range(20):
        result = pg.fit(data, model=kind, steps=15, seed=seed, progress=False)
        assert np.isfinite(result.predict(context=4, num_samples=8).samples).all()


def test_counts_and_positive_quantities_stay_so():
    counts = np.random.default_rng(0).poisson(np.exp(1 + spirals().y))
    drawn = pg.fit(counts, likelihood="poisson", **QUICK).predict(num_samples=8).samples
    assert (drawn % 1 == 0).all() and drawn.mean() == pytest.approx(counts.mean(), rel=0.3)
    assert pg.fit(counts + 0.01, log=True, **QUICK).predict(num_samples=8).samples.min() > 0


def test_a_delayed_input_is_found_and_followed():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(2, 25)).repeat(6, 1), np.zeros((2, 150))
    for k in range(5, 150):
        y[:, k] = 0.8 * y[:, k - 1] + 0.2 * u[:, k - 5]
    data = pg.Sequences(y[..., None] + rng.normal(0, 0.02, (2, 150, 1)), u=u[..., None])
    result = pg.fit(data, holdout="sequences:1", **QUICK | {"steps": 300})
    assert result.model.scaling.delay == 4 and result.evaluate(num_samples=16)["scaled_mse"] < 0.05
