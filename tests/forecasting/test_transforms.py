"""A scale or an angle reaches every answer, and only the evidence makes a channel an angle."""

import arviz
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import pyro_gpode as pg
from pyro_gpode.data.angles import angles_in
from pyro_gpode.forecasting.metrics import crps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS, AHEAD, SAMPLES = 240, 12, 2000
K = np.arange(112)


def noise(spread, seed, count=112):
    return np.random.default_rng(seed).normal(0, spread, count)


def lasting(spread, seed):
    return signal.lfilter([1], [1, -0.9], noise(spread, seed))


NO_ANGLES = {
    "closed on Sundays": lambda s: np.where(K % 7 == 6, 0, 300 + noise(18, s)).round(),
    "quiet on Sundays": lambda s: np.where(K % 7 == 6, 12 + noise(3, s), 300 + noise(18, s)),
    "closed now and then": lambda s: np.where(noise(1, s + 9) > 1.2, 0, 310 + noise(15, s)),
    "on and off": lambda s: np.where(K // 14 % 2, 345 + noise(3, s), abs(noise(3, s))),
    "a pump of 6 litres": lambda s: np.where(K // 9 % 2, 5.8 + noise(0.1, s), 0),
    "a relay of both signs": lambda s: np.where(K // 9 % 2, 3, -3) + noise(0.03, s),
    "a level that jumps": lambda s: np.repeat([20.0, 300, 30, 290], 28) + lasting(1, s),
    "white noise": lambda s: np.random.default_rng(s).uniform(0, 360, len(K)),
}
ANGLES = {
    "one wrap": lambda s: (250 + 2 * K + noise(0.5, s)) % 360,
    "whole degrees": lambda s: (10 * K + noise(1, s)).round() % 360,
    "a fast wheel": lambda s: (-1.9 * K + noise(0.05, s)) % (2 * np.pi),
    "wind from the north": lambda s: lasting(10, s) % 360,
    "a swing through pi": lambda s: (0.8 * np.sin(K / 3) + noise(0.02, s)) % (2 * np.pi) - np.pi,
    "a longitude": lambda s: (100 + 3 * K + lasting(1, s) + 180) % 360 - 180,
}


@pytest.mark.parametrize("name", NO_ANGLES | ANGLES)
def test_the_evidence_tells_an_angle_from_a_level_that_switches(name):
    for seed in range(5):
        values = (NO_ANGLES | ANGLES)[name](seed)
        found = angles_in(pg.Sequences(values[None, :, None]), True)
        assert len(found) == (name in ANGLES), seed


SHOWN = {
    "plain": lambda x: 5 + 2 * x,
    "sqrt": lambda x: (4 + x) ** 2,
    "log": lambda x: 10 * np.exp(0.7 * x),
    "angle": lambda x: (355 + 25 * x) % 360,
}


def record(kind, seed=0, rows=ROWS + AHEAD):
    """An Ornstein-Uhlenbeck process with a small input, seen through the transform."""
    rng = np.random.default_rng(seed)
    u = rng.uniform(-1, 1, rows // 4).repeat(4)
    x = signal.lfilter([0, 1], [1, -0.85], 0.3 * rng.normal(size=rows) + 0.15 * u)
    return pd.DataFrame({"t": range(rows), "y": SHOWN[kind](x + rng.normal(0, 0.25, rows)), "u": u})


@pytest.fixture(scope="module", params=SHOWN)
def run(request):
    kind = request.param
    options = {"start": "linear-only", "latent_dim": 1, "likelihood": "gaussian", "delay": 0}
    options |= {"between_rows": "hold", "steps": 5} | ({} if kind == "angle" else {"scale": kind})
    if kind == "angle":
        options["same_units"] = True  # which leaves the scale plain, without saying so
    return kind, pg.fit(pg.read(record(kind)[:ROWS], inputs="u"), progress=False, **options)


def apart(kind, values, others):
    return (values - others + 180) % 360 - 180 if kind == "angle" else values - others


@pytest.mark.parametrize("seed", [1, 5], ids=["one record", "another"])
def test_every_answer_agrees_with_the_samples(run, seed, tmp_path):
    kind, result = run
    result.save(tmp_path)
    result, table, given = pg.load(tmp_path), record(kind, seed, 40 + AHEAD), 40
    found = result.predict(table, context=given, num_samples=SAMPLES, only_future=True)
    samples, truth = found.samples[:, 0, :, 0], table.y[given:].to_numpy()
    mean, spread = samples.mean(0), samples.std(0)

    def assert_near(values, others=mean, share=0.15):
        assert (abs(apart(kind, np.ravel(values), others)) < share * spread).all()

    assert ("is an angle" in str(result)) == (kind == "angle")
    assert_near(found.mean)
    assert_allclose(found.std.ravel(), spread)
    assert_allclose(found.to_frame().y_q25, np.quantile(samples, 0.25, 0))
    assert (abs(apart(kind, truth, mean)) < 5 * spread).all()

    centres, covariances = result.moments(table, context=given)
    assert_near(centres[0, given:], found.latent.mean(0).ravel())
    assert_allclose(covariances[0, given:].ravel() ** 0.5, found.latent.std(0).ravel(), rtol=0.15)
    assert_near(found.latent.mean(0))

    live, future = result.filter(table[:given]), table[given:]
    later = live.predict(future.t, {"u": future.u}, SAMPLES)
    assert_near(later.mean, share=0.25)
    seen = live.update(given, {"y": truth[0]})
    assert abs(apart(kind, seen.mean["y"], mean[0])) < 0.15 * spread[0]
    assert seen.z["y"] == pytest.approx(stats.norm.ppf((samples[:, 0] < truth[0]).mean()), abs=0.3)
    assert result.residuals(table).y_z[given] == pytest.approx(seen.z["y"], abs=0.01)

    onward = table[given - 1 :]
    simulated = result.simulate({"y": onward.y.iloc[0]}, onward.t, {"u": onward.u}, SAMPLES)
    assert_near(simulated.mean[0, 1:], share=0.25)
    assert kind != "angle" or (abs(simulated.quantile(0.5) - 180) <= 180).all()

    scores = result.evaluate(table, context=given, num_samples=SAMPLES)
    assert scores["mse"] == pytest.approx(np.square(apart(kind, mean, truth)).mean(), rel=0.15)
    assert scores["crps"] == pytest.approx(crps(samples, truth).mean(), rel=0.1)
    densities = [stats.gaussian_kde(row, 0.15)(y) for row, y in zip(samples.T, truth, strict=True)]
    assert scores["nll"] == pytest.approx(-np.log(densities).mean(), abs=0.15)
    last = np.square(apart(kind, table.y[given - 1], truth)).mean()
    assert scores["trivial"]["last"]["mse"] == pytest.approx(last)

    paths = simulated.noise_free[:, 0, :, 0]
    level = np.quantile(paths[:, -1], 0.8)
    shown = paths % 360 if kind == "angle" else paths
    level = level % 360 if kind == "angle" else level
    crossed = simulated.first_crossing("y", above=level).probability(onward.t.iloc[-1])
    is_short = kind == "angle" and level > 350  # a path can go past so short an arc between rows
    assert crossed >= (shown > level).any(1).mean() - 1e-3
    assert is_short or crossed <= (shown > level).any(1).mean() + 0.05


def test_the_field_and_the_diffusion_are_the_moments_of_a_short_step(run):
    kind, result = run
    start, step = SHOWN[kind](0.8), 0.1
    ends = result.simulate({"y": start}, [0, step], {"u": 0}, 40_000).latent[:, 0, 1, 0]
    moves, diffusion = apart(kind, ends, start), result.diffusion([[start]], [[0]]).item()
    assert diffusion * step == pytest.approx(moves.var(), rel=0.1)
    drift, error = result.field([[start]], [[0]], num_samples=400).mean(), moves.std() / 200
    assert drift * step == pytest.approx(moves.mean(), abs=3 * error + 0.02 * abs(moves.mean()))


def test_the_evidence_and_the_pointwise_scores_are_densities_of_the_users_values(run):
    kind, result = run
    table = record(kind)[:ROWS]
    seen = [result.filter(table[:k]).update(k, {"y": table.y[k]}) for k in range(100, 104)]
    data = result.to_arviz(num_samples=100)
    misses = apart(
        kind, data.posterior_predictive["obs"].values[0], data.observed_data["obs"].values
    )
    assert np.isfinite(arviz.loo(data).elpd_loo) and abs(misses).mean() < seen[0].std["y"]
    hidden = record("plain")[:ROWS]
    lags = abs(np.subtract.outer(np.arange(ROWS), np.arange(ROWS)))
    covariance = 0.3**2 / (1 - 0.85**2) * 0.85**lags + 0.25**2 * np.eye(ROWS)
    driven = signal.lfilter([0, 1], [1, -0.85], 0.15 * hidden.u)
    exact = stats.multivariate_normal(driven, covariance).logpdf((hidden.y - 5) / 2)
    slopes = {"plain": 2, "sqrt": 2 * table.y**0.5, "log": 0.7 * table.y, "angle": 25}[kind]
    exact -= np.log(slopes * np.ones(ROWS)).sum()
    assert exact - 25 < result.log_evidence() < exact  # it pays for not knowing the parameters


def test_a_plan_rests_where_the_linear_model_and_the_equilibrium_say(run):
    kind, result = run
    rest = result.linearize({"u": 0.5}, num_samples=32).outputs["y"]
    assert abs(apart(kind, result.equilibria({"u": 0.5}, 32).y_mean[0], rest)) < 0.05 * rest
    far = result.simulate({"y": rest}, np.arange(30), {"u": 0.5}, SAMPLES)
    assert abs(apart(kind, far.quantile(0.5)[0, -1, 0], rest)) < 0.15 * far.std[0, -1, 0]
    target = far.mean[0, -1, 0] % 360
    live = result.filter(record(kind, 1, 40))
    best = live.optimize_inputs(39 + np.arange(20), {"y": target}, {"u": (-9, 9)})
    assert abs(apart(kind, best.forecast.mean[0, -1, 0], target)) < 0.2 * far.std[0, -1, 0]
    assert best.inputs.u.iloc[15] == pytest.approx(0.5, abs=0.25)


@pytest.mark.parametrize(
    "level, expected", [({"above": 358}, 71.5), ({"below": 10}, 71.7), ({"above": 400}, 75.7)]
)
def test_a_heading_crosses_between_rows_on_either_side_of_its_wrap(level, expected, heading):
    crossing = heading.first_crossing("heading", **level)
    assert crossing.never == 0 and crossing.quantile(0.5) == pytest.approx(expected, abs=0.2)


@pytest.fixture(scope="module")
def heading():
    t = np.arange(69.0)
    table = pd.DataFrame({"t": t, "heading": (10 * t + 3 + noise(0.5, 0, 69)) % 360})
    return pg.fit(table, steps=5, progress=False).predict(until=80)
