"""Seeded random data and options give finite results, or the refusal that names their fault."""

import numpy as np
import pytest
from scipy import signal

import pyro_gpode as pg
from benchmarks import systems
from pyro_gpode.data.holdout import split
from pyro_gpode.fitting.defaults.delay import estimate_delays
from tests.examples import PRIORS, QUICK, images, spirals

SQUARE = ("divergence-free", "curl-free", "hamiltonian", "rotation")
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


def faults(data, options):
    """Words from the refusal of each thing that is wrong, by the rules that the docs give."""
    prior, size, order = options.get("prior"), options.get("latent_dim"), options.get("order")
    positive = options.get("log") or options.get("likelihood") == "poisson"
    trained = split(data, options.get("holdout"))[0] if data.observed.any(1).all() else data
    rows = trained.y[trained.observed]
    times = [np.unique(t[seen]) for t, seen in zip(trained.t, trained.observed, strict=True)]
    empty = not data.is_images and np.isnan(rows).all(0).any()
    found = {
        "is empty": not data.observed.any(1).all(),
        "two different times": max(map(len, times)) < 2,
        "Channel .* holds no value": empty,
        "Every channel is constant": not data.is_images
        and not empty
        and (np.nanmax(rows, 0) == np.nanmin(rows, 0)).all(),
        "not images": data.is_images and positive,
        "another --guide": options.get("model") == "sde" and options.get("guide") == "shooting",
        "first order only": order == 2 and prior in SQUARE,
        "even --latent-dim": size == 1 and (order == 2 or prior == "hamiltonian"),
        "at least 2 states": size == 1 and prior in SQUARE and prior != "curl-free",
    }
    return [words for words, wrong in found.items() if wrong]


@pytest.mark.filterwarnings("ignore:The SDE's filter does not cover")
@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(s, marks=pytest.mark.slow) for s in range(40, 400))]
)
def test_awkward_data_is_forecast_or_refused_for_its_fault(seed):
    data, options = awkward(np.random.default_rng(seed))
    longest = data.observed.sum(1).max()
    if "holdout" in options and len(data) < 5 and longest < 3 and data.observed.any(1).all():
        causes = ["under two rows"]
    else:
        causes = faults(data, options)
    if causes:
        with pytest.raises(pg.UsageError, match="|".join(causes)):
            pg.fit(data, **QUICK | options)
        return
    result = pg.fit(data, **QUICK | options)
    samples = result.predict(data, num_samples=3).samples
    assert np.isfinite(samples[:, np.isfinite(data.t)]).all()
    scores = result.evaluate(result.data, context=1, num_samples=3)
    assert np.isfinite([value for value in scores.values() if not isinstance(value, dict)]).all()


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


@pytest.mark.parametrize("seed", range(4))
def test_a_delay_ends_where_a_gentle_response_begins(seed):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=30).repeat(10)
    two_lags = signal.cont2discrete(([1], np.polymul([8, 1], [3, 1])), 1)
    y = signal.lfilter(np.r_[0, 0, 0, two_lags[0][0]], two_lags[1], u) + rng.normal(0, 0.005, 300)
    assert estimate_delays(y[None, :, None], u[None, :, None]) == [3]


def test_a_delayed_input_is_found_and_followed():
    rng = np.random.default_rng(0)
    u, y = rng.normal(size=(2, 25)).repeat(6, 1), np.zeros((2, 150))
    for k in range(5, 150):
        y[:, k] = 0.8 * y[:, k - 1] + 0.2 * u[:, k - 5]
    data = pg.Sequences(y[..., None] + rng.normal(0, 0.02, (2, 150, 1)), u=u[..., None])
    result = pg.fit(data, holdout="sequences:1", **QUICK | {"steps": 300})
    assert result.model.scaling.delay == 4 and result.evaluate(num_samples=16)["scaled_mse"] < 0.05
