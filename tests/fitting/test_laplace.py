"""The Laplace fit's mathematics, against dense algebra, differences and enumeration."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import approx_fprime
from scipy.special import logsumexp, softmax

import pyro_gpode as pg
from pyro_gpode.fields.free_values import at, shared_sites
from pyro_gpode.fitting.assembly import build_candidate
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.fitting.laplace import subsets
from pyro_gpode.fitting.laplace.bases import Bumps, Monomials, covering
from pyro_gpode.fitting.laplace.newton import noise_equations
from pyro_gpode.fitting.laplace.noise import Noise, Sensors
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import Prior, TermPrior
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.fitting.linear.system import LinearSystem
from pyro_gpode.kernels.linear import linear_factors, polynomial_factors
from pyro_gpode.models.filtering import state_space
from pyro_gpode.models.plan import Draft
from pyro_gpode.solvers.schedule import Forcing
from tests.examples import spirals


def drawn_point(kernel=None, polynomial=False, order=1):
    """Two sequences with gaps, uneven and repeated times and an input, at random unknowns."""
    rng, size = np.random.default_rng(0), 2 * order
    t = np.cumsum(rng.choice([0, 0.1, 0.25, 0.4], (2, 7)), 1)
    y = np.where(rng.random((2, 7, 2)) < 0.8, rng.normal(size=(2, 7, 2)), np.nan)
    timeline = Timeline.from_series(
        Series(y, t, rng.normal(size=(2, 7, 1)), 0.2, Forcing(), "gaussian")
    )
    path = 0.7 * rng.normal(size=(len(timeline.steps), size))
    x = np.hstack([path, timeline.inputs])
    factors = (polynomial_factors if polynomial else linear_factors)(size + 1)
    bases, lengthscale = [Monomials(factors)], np.full(size + 1, 1.3)
    bases += (
        [Bumps(kernel, covering(x, kernel, lengthscale, (5, 5), 0), lengthscale)] if kernel else []
    )
    prior = Prior(tuple(TermPrior.along(basis, timeline, path, 2) for basis in bases))
    root = np.array([[0.5, 0], [0.2, 0.4]])
    noise = Noise.from_guesses(
        Sensors("gaussian", np.arange(2)), np.array([0.3, 0.5]), root, mixes=True
    )
    return Point.around_path(
        timeline, prior, 0.3 * rng.normal(size=len(prior.spreads)), noise, path
    )


def at_weights(point, weights):
    return Point.around_path(point.timeline, point.prior, weights, point.noise, point.steps.path)


def dense_moments(point):
    """The mean and covariance of all measurements, from each state in all sources of noise."""
    timeline, steps = point.timeline, point.steps
    count, size = steps.path.shape
    root = point.noise.process(size)[0]
    root = np.pad(root, [(0, 0), (0, size - root.shape[1])])
    means, loadings = np.zeros((count + 1, size)), np.zeros((count + 1, size, count, 3, size))
    for k, (h, early) in enumerate(zip(timeline.steps, timeline.early_shares, strict=True)):
        if timeline.is_first[k]:
            means[k], loadings[k] = 0, 0
            loadings[k, :, k, 0] = np.eye(size)
        means[k + 1] = steps.ends[k] + steps.slopes[k] @ (means[k] - steps.path[k])
        loadings[k + 1] = np.tensordot(steps.slopes[k], loadings[k], 1)
        loadings[k + 1, :, k, 1] = np.sqrt(h * early) * steps.slopes[k] @ root
        loadings[k + 1, :, k, 2] = np.sqrt(h * (1 - early)) * root
    seen = loadings[timeline.nodes, timeline.channels].reshape(len(timeline.values), -1)
    return means[timeline.nodes, timeline.channels], seen @ seen.T + np.diag(
        point.measured.variances
    )


@pytest.mark.parametrize("order", [1, 2])
def test_the_filter_integrates_the_path_out(order):
    point = drawn_point(pg.kernels.RBF(), True, order)
    mean, covariance = dense_moments(point)
    y = point.timeline.values
    assert point.log_likelihood == pytest.approx(
        stats.multivariate_normal(mean, covariance).logpdf(y)
    )
    precision = np.linalg.inv(covariance)
    assert_allclose(point.left_out()[0], precision @ (y - mean) / precision.diagonal())


@pytest.mark.parametrize("kernel", [pg.kernels.RBF(), pg.kernels.Matern52()])
@pytest.mark.parametrize("order", [1, 2])
def test_the_steps_slopes_and_the_information_are_those_of_differences(kernel, order):
    point = drawn_point(kernel, True, order)
    steps, nudge = point.steps, 1e-6 * np.eye(2 * order)
    for state, change in enumerate(nudge):
        moved = Point.around_path(
            point.timeline, point.prior, point.weights, point.noise, steps.path + change
        )
        assert_allclose((moved.steps.ends - steps.ends) / 1e-6, steps.slopes[..., state], atol=1e-4)

    def mean(weights):
        other = replace(steps, ends=at_weights(point, weights).steps.ends)
        return dense_moments(replace(point, steps=other))[0]

    slopes = approx_fprime(point.weights, mean, 1e-7)
    expected = slopes.T @ np.linalg.solve(dense_moments(point)[1], slopes)
    assert_allclose(point.information, expected, atol=1e-4)


def test_a_linear_fields_gradient_is_exact_along_its_own_path():
    point = drawn_point()
    for _ in range(2):
        point = point.on(point.timeline, point.steps.path)
    expected = approx_fprime(point.weights, lambda w: at_weights(point, w).log_likelihood, 1e-7)
    assert_allclose(replace(point, counts_volume=True).gradient, expected, atol=0.02)


def test_the_noise_follows_the_gradient_of_the_evidence():
    point = drawn_point(polynomial=True)
    point = replace(point, weights=0 * point.weights)  # so that the prior is centred on this field
    free = point.noise.free

    def evidence(step):
        other = replace(point, noise=point.noise.moved(step))
        root = other.prior.posterior(other.information, other.information_vector)[1]
        return other.log_likelihood + np.log(root.diagonal()).sum() + other.noise.log_prior

    root = (
        point.prior.spreads[:, None]
        * point.prior.posterior(point.information, point.information_vector)[1]
    )
    expected = approx_fprime(np.zeros(len(free)), evidence, 1e-6)
    assert_allclose(noise_equations(point, root)[0][free], expected[free], atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_over_subsets_agrees_with_enumeration(seed):
    rng = np.random.default_rng(seed)
    design = 3 * rng.normal(size=(30, 7)) @ (np.eye(7) + 0.5)
    y = design[:, :2] @ [1, 0.1] + rng.normal(size=30)
    scores, squares = [], []
    for mask in map(np.array, product([False, True], repeat=7)):
        some = design[:, mask]
        fit = stats.multivariate_normal(cov=some @ some.T + np.eye(30)).logpdf(y)
        scores.append(fit + stats.bernoulli(0.2).logpmf(mask).sum() - stats.norm.logpdf(y).sum())
        covariance = np.linalg.inv(some.T @ some + np.eye(mask.sum()))
        squares.append(np.zeros(7))
        squares[-1][mask] = (covariance @ some.T @ y) ** 2 + covariance.diagonal()
    odds = np.full(7, np.log(0.2 / 0.8))
    found = subsets.averaged(design.T @ design, y @ design, odds, np.zeros(7, bool))
    assert found.log_evidence == pytest.approx(logsumexp(scores), abs=0.02)
    assert_allclose(found.squares, softmax(scores) @ squares, rtol=0.05)


def test_a_chain_is_the_same_system_in_which_each_rate_brings_one_new_state():
    rng = np.random.default_rng(0)
    system = LinearSystem(rng.normal(size=(4, 4)), rng.normal(size=(4, 1)), np.eye(4), np.ones(1))
    chain = system.in_chain()
    assert_allclose(np.triu(chain.drift, 2), 0, atol=1e-12)
    for power in range(4):
        responses = (np.linalg.matrix_power(s.drift, power)[0] @ s.forcing for s in (system, chain))
        assert_allclose(*responses)


@pytest.mark.parametrize(
    "options",
    [
        {"start": "slopes"},
        {"start": "slopes", "prior": "linear+matern32", "same_units": True},
        {"start": "linear", "latent_dim": 3},
        {"start": "slopes", "likelihood": "student-t"},
    ],
)
def test_the_pyro_model_has_the_fits_likelihood_at_its_mode(options):
    clean = spirals(3, 40, noise=0)
    y = (clean.y + 3) * (1 + 0.02 * np.random.default_rng(0).normal(size=clean.y.shape))
    data, options = pg.Sequences(y, clean.t), options | {"model": "sde", "guide_start": "laplace"}
    model, settled = build_candidate(data, Draft(pg.Settings(**options), options), TrialSetup())
    sites = at(shared_sites(model.process), model.gaussian[0][None].float())
    batch = model.batch(data)
    with torch.no_grad():
        filtered = state_space(model, batch, sites).filter(batch).log_likelihood.sum()
    assert filtered == pytest.approx(settled.found.mode.point.log_likelihood, abs=0.03 * y.size)
