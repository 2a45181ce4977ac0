"""What a user gets from the Laplace fit: intervals that hold, the noise, and self-checks."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro.infer import Predictive
from scipy import stats
from scipy.integrate import solve_ivp
from scipy.special import logsumexp

import pyro_gpode as pg
from pyro_gpode.guides.skew import heights_for, skewed
from pyro_gpode.models.noise_sites import PRIOR_SPREAD
from tests.examples import spirals

T = np.linspace(0, 12, 100)


def solved(rate, start, t=T):
    return solve_ivp(lambda _, z: rate(*z), t[[0, -1]], start, t_eval=t, rtol=1e-9).y.T


def van_der_pol(x, v):
    return [v, (1 - x * x) * v - x]


@pytest.fixture(scope="module")
def oscillator():
    y = solved(van_der_pol, [0.5, 0]) + [0.05, 0.15] * np.random.default_rng(0).normal(
        size=(100, 2)
    )
    return pg.fit(pg.Sequences(y[None], T), progress=False)


def test_a_polynomial_law_is_found_and_goes_on_beyond_the_data(oscillator):
    assert len(oscillator.members) == 1 and "polynomial" in oscillator.plan.prior
    with pytest.warns(UserWarning, match="leaves the region"):
        paths = oscillator.simulate({"y0": 3.2, "y1": 3.2}, T).latent[:, 0]
    assert abs(np.median(paths, 0) - solved(van_der_pol, [3.2, 3.2])).mean() < 0.25


def test_the_noise_has_the_doubt_that_its_number_of_rows_leaves(oscillator):
    noise = oscillator.parameters(1000)["noise"]
    assert_allclose(noise.mean(0), [0.05, 0.15], rtol=0.2)
    assert_allclose(noise.std(0) / noise.mean(0), (2 * 100) ** -0.5, rtol=0.25)


def test_training_stops_by_itself_and_the_run_opens_as_it_was(oscillator, tmp_path):
    assert len(oscillator.history) < oscillator.plan.steps and oscillator.diagnostics.converged
    assert oscillator.diagnostics["solver_error"] < 0.2
    oscillator.save(tmp_path)
    again = pg.load(tmp_path)
    assert again.log_evidence() == oscillator.log_evidence()
    assert_array_equal(*(r.predict(until=15, num_samples=4).samples for r in (again, oscillator)))


def test_a_wild_learning_rate_leaves_the_guide_as_it_began():
    options = {"start": "slopes", "progress": False}
    calm, wild = (pg.fit(spirals(), steps=10, learning_rate=rate, **options) for rate in (1e-9, 3))
    assert_allclose(*(r.field([[1.0, 0]], num_samples=5) for r in (calm, wild)), atol=1e-4)


def test_loo_gets_a_likelihood_for_each_measurement(oscillator):
    arviz = pytest.importorskip("arviz")
    inference = oscillator.to_arviz()
    path, noise = (inference.posterior[name].values[0] for name in ("path", "noise"))
    expected = stats.norm(path[:, 0], noise[:, None]).logpdf(oscillator.data.y[0])
    assert_allclose(inference.log_likelihood["obs"][0, :, 0], expected, atol=1e-3)
    assert 3 < arviz.loo(inference).p_loo < 20


@pytest.mark.parametrize("options", [{}, {"model": "ode"}, {"inducing_guide": "diagonal"}])
def test_a_linear_fields_doubt_is_that_of_least_squares(options):
    t = np.linspace(0, 3, 60)
    y = 2 * np.exp(-t) + 0.05 * (-1) ** np.arange(60)  # with no sign of process noise
    result = pg.fit(
        pg.Sequences(y[None, :, None], t), prior="linear", latent_dim=1, progress=False, **options
    )
    # The path's slopes in its start, and in the rates at 0 and at 1.
    slopes = np.exp(-t)[:, None] * np.column_stack([t**0, np.expm1(t) - 2 * t, 2 * t]) / 0.05
    expected = np.sqrt(np.linalg.inv(slopes.T @ slopes).diagonal()[1:])
    drawn = result.field([[0.0], [1.0]], num_samples=600)[..., 0]
    assert_allclose(drawn.std(0), expected, rtol=0.25)
    assert (abs(drawn.mean(0) - [0, -1]) < 3 * expected).all()


def test_noise_that_grows_with_the_level_is_found_in_its_channel_alone():
    rng, clean = (
        np.random.default_rng(0),
        solved(lambda x, y: [-0.3 * x, 0.3 * x - 0.2 * y], [9, 1]),
    )
    y = clean + np.column_stack([0.1 * clean[:, 0], np.full(100, 0.2)]) * rng.normal(size=(100, 2))
    result = pg.fit(pg.Sequences(y[None], T), start="slopes", progress=False)
    spread = result.predict(num_samples=400).std[0]
    assert_allclose(spread[[10, 70]], [[0.1 * clean[k, 0], 0.2] for k in (10, 70)], rtol=0.3)
    assert "of the level" in result.summary()


def test_process_noise_is_kept_where_there_is_some():
    rng, x = np.random.default_rng(0), [0.0]
    for _ in range(399):
        x.append(0.8 * x[-1] + 0.6 * rng.normal())
    result = pg.fit(x + 0.1 * rng.normal(size=400), start="slopes", progress=False)
    assert result.diffusion([[0.0]]).item() == pytest.approx(-2 * np.log(0.8), rel=0.3)


def test_evidence_compares_scales_and_units():
    t = np.linspace(0, 4, 60)
    y = np.exp(t + 0.1 * np.random.default_rng(0).normal(size=60))

    def evidence(values, **options):
        data = pg.Sequences(values[None, :, None], t)
        return pg.fit(data, start="slopes", progress=False, **options).log_evidence()

    assert evidence(10 * y) == pytest.approx(evidence(y) - 60 * np.log(10), abs=0.5)
    assert evidence(y, log=True) > evidence(y, same_units=True) + 10


def test_a_mechanisms_posterior_and_evidence_are_those_of_a_grid():
    t = np.arange(6.0)
    y = np.exp(-0.5 * t) + 0.15 * np.random.default_rng(1).normal(size=6)
    physics = pg.Physics(
        lambda state, inputs, rate: -rate[..., None] * state,
        {"rate": dist.LogNormal(-1.0, 0.7)},
        states={"y0": 1.0},
    )
    result = pg.fit(
        pg.Sequences(y[None, :, None], t), physics=physics, prior="none", progress=False
    )
    a, b = np.meshgrid(*[np.linspace(-5, 5, 401)] * 2)
    rate, noise = np.exp(-1 + 0.7 * a), 0.05 * y.std() * np.exp(2 * b)
    scores = stats.norm(np.exp(-rate[..., None] * t), noise[..., None]).logpdf(y).sum(-1)
    scores += stats.norm.logpdf(a) + stats.norm.logpdf(b) + 2 * np.log(10 / 400)
    assert result.log_evidence() == pytest.approx(logsumexp(scores), abs=0.15)
    assert result.diagnostics.pareto_k < 0.7
    drawn, weights = result.parameters(2000), np.exp(scores - logsumexp(scores))
    for found, grid in ((drawn["rate"], rate), (drawn["noise"], noise)):
        mean = (weights * np.log(grid)).sum()
        spread = np.sqrt((weights * (np.log(grid) - mean) ** 2).sum())
        assert np.log(found).mean() == pytest.approx(mean, abs=0.1 * spread)
        assert np.log(found).std() == pytest.approx(spread, rel=0.1)


def test_nuts_agrees_with_the_laplace_fit():
    t = np.linspace(0, 3, 30)
    y = 2 * np.exp(-t) + 0.05 * (-1) ** np.arange(30)
    result = pg.fit(
        pg.Sequences(y[None, :, None], t), start="slopes", prior="linear", progress=False
    )
    with pytest.warns(UserWarning, match="have not mixed"):
        sampled = result.nuts(60, 20, max_tree_depth=3, num_chains=1, progress=False)
    guided, exact = (r.field([[1.0]], num_samples=60) for r in (result, sampled))
    assert abs(guided.mean() - exact.mean()) < guided.std()
    assert 0.5 < exact.std() / guided.std() < 2


def test_many_subjects_with_few_rows_do_not_bias_what_they_share():
    rng, t = np.random.default_rng(0), np.arange(5.0)
    speeds = 0.28 * np.exp(0.3 * rng.normal(size=(800, 1)))
    misses = 0.14 * rng.normal(size=(800, 5))
    physics = pg.Physics(
        lambda state, inputs, speed, level: speed[..., None] * (level[..., None] - state),
        {"speed": dist.LogNormal(-1.0, 0.3), "level": dist.LogNormal(1.0, 0.3)},
        states={"y0": 0.0},
        varying=["speed"],
    )
    data = pg.Sequences((3 * (1 - np.exp(-speeds * t)) + misses)[..., None], t)
    drawn = pg.fit(data, physics=physics, prior="none", progress=False).parameters()
    for name, truth in {"level": 3, "speed": 0.28, "noise": misses.std()}.items():
        assert abs(drawn[name].mean() - truth) < 2.5 * drawn[name].std()


@pytest.mark.parametrize("moments", ["cubature", "linearized"])
def test_subjects_differ_under_the_sde(moments):
    rng, t, rates = np.random.default_rng(0), np.arange(6.0), np.array([0.15, 0.3, 0.6, 0.4])
    y = np.exp(-rates[:, None] * t)[..., None] + 0.01 * rng.normal(size=(4, 6, 1))
    physics = pg.Physics(
        lambda state, inputs, rate: -rate[..., None] * state,
        {"rate": dist.LogNormal(-1.0, 0.7)},
        states={"y0": 1.0},
        varying=["rate"],
    )
    options = {"model": "sde", "moments": moments, "prior": "none", "steps": 10, "progress": False}
    result = pg.fit(pg.Sequences(y[:3], t), physics=physics, **options)
    assert_allclose(result.parameters()["rate_by_sequence"].mean(0), rates[:3], rtol=0.15)
    new = result.predict(pg.Sequences(y[3:], t), context=3, num_samples=32)
    assert_allclose(new.mean[0, 3:], y[3, 3:], atol=0.06)


def test_an_ode_that_new_rows_rule_out_learns_their_misfit_as_noise():
    rng, data = np.random.default_rng(0), spirals(1, 60, noise=0.02)
    result = pg.fit(data, model="ode", steps=60, progress=False)
    kicked = pg.Sequences(rng.normal(0, 0.3, (1, 60, 2)).cumsum(1), data.t + 18)
    updated = result.update(kicked)
    assert (updated.plan.model, updated.plan.guide_start) == ("ode", "laplace")
    assert updated.parameters()["noise"].min() > 3 * result.parameters()["noise"].max()


def test_the_amortized_guides_states_follow_the_drawn_field():
    data = spirals(1, rows=30)
    result = pg.fit(data, model="ode", progress=False)
    batch = result.model.batch(data)
    elbo = pyro.infer.Trace_ELBO(200, max_plate_nesting=1, vectorize_particles=True)

    def misfit(follows):
        torch.manual_seed(0)
        if not follows:
            drawn = Predictive(result.guide, num_samples=200, parallel=True)(batch)["position"]
            apart = dist.Normal(drawn.mean(0).flatten(), drawn.std(0).flatten()).to_event(1)

        def guide(batch):
            if follows:
                return result.guide(batch)
            result.guide.sample_field(batch)
            with batch.plate():
                return pyro.sample("position", apart)

        return elbo.loss(result.model, guide, batch)

    assert misfit(follows=True) < misfit(follows=False) - 1


def test_the_skew_of_a_noise_level_is_gaussian_in_its_variance_where_data_pins_it_down():
    spreads = torch.tensor([0.02, 0.4, 1.0]).double()
    heights, z = heights_for(spreads), torch.linspace(-2, 2, 5).double()[:, None]
    changes = (z * spreads).requires_grad_()
    after, volume = skewed(changes, spreads, heights)
    slopes = torch.autograd.grad(after.sum(), changes)[0]
    assert_allclose(volume.detach(), slopes.log().sum(1), atol=1e-9)
    assert_allclose(slopes[2], 1)
    variances = (2 * PRIOR_SPREAD * after[:, 0]).exp().detach()
    assert_allclose(variances, 1 + 2 * PRIOR_SPREAD * 0.02 * z[:, 0], rtol=1e-3)
    assert after[0, 1] < -0.8 and after[-1, 1] < 0.5
    assert_allclose(after[:, 2].detach(), z[:, 0], atol=1e-9)  # the prior itself has no skew
