"""Moments, the filter, the smoother and Euler-Maruyama, against exact results and torchsde."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torchsde
from scipy import stats
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter, solve
from pyro_gpode.solvers.moments import Measurement
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.smoother import sample_smoothed, smooth
from pyro_gpode.solvers.steppers import RK4
from pyro_gpode.solvers.system import Diffusion, System
from pyro_gpode.solvers.updates import UPDATES, Limits, under_limit
from tests.examples import prior_sites, process, rollout

METHODS = ["linearized", "cubature"]
EYE = torch.eye(2).double()
A, NOISE = torch.tensor([[-0.4, 1.0], [-1.2, -0.3]]).double(), torch.tensor([0.3, 0.6]).double()
T = torch.tensor([0, 0.3, 0.4, 1.5, 2.0]).double()


def exact_step(gap):
    """The linear SDE's transition and added covariance, by Van Loan's exponential."""
    block = torch.cat([torch.cat([-A, NOISE.square().diag()], 1), torch.cat([0 * A, A.T], 1)])
    both = torch.linalg.matrix_exp(gap * block)
    return both[2:, 2:].T, both[2:, 2:].T @ both[:2, 2:]


def joint_covariance():
    """Of the states at all times, from a standard normal at the first."""
    joint = torch.zeros(len(T), 2, len(T), 2).double()
    for i, t in enumerate(T):
        slope, added = exact_step(t)
        for j in range(i, len(T)):
            joint[j, :, i] = exact_step(T[j] - t)[0] @ (slope @ slope.T + added)
            joint[i, :, j] = joint[j, :, i].T.clone()
    return joint.reshape(2 * len(T), -1)


def measurement(y, mask, *parts, family="gaussian"):
    """The same matrix, bias and variance for every draw, row and time."""
    shared = (part[None, None, None].to(y) for part in parts)
    return Measurement(y, mask, mask.any(-1), *shared, family)


def system_of(built, sites, noise, time_scale=None, at_mean=False):
    gps, scale = built.at(sites), noise.new_tensor(0.3) if time_scale is None else time_scale
    root = noise.diag() if noise.dim() == 1 else noise
    return System(
        built.field(sites, gps), Diffusion(gps, [None] * len(gps), scale, root[None], at_mean)
    )


@pytest.mark.parametrize("method", METHODS)
def test_moments_of_a_linear_sde_are_exact(method):
    found = pg.sde.moments(lambda z: z @ A.T, lambda z: NOISE.diag(), EYE, T, method=method)
    slope, added = exact_step(T[-1])
    assert_close(found.mean[:, -1], slope.T, atol=1e-6, rtol=0)
    assert_close(found.covariance[0, -1], added, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("backend", "dtype"), [("torch", torch.float64), ("fused", torch.float32)])
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_filter_and_smoother_equal_gaussian_conditioning(method, backend, dtype):
    built = process("linear", 2, 0, features=0, dtype=dtype)
    sites = {"inducing_linear": (torch.cat([A.T, 0 * A[:1]])[None] / 0.6**0.5).to(dtype)}
    y, mask = torch.randn(1, len(T), 3).double(), torch.rand(1, len(T), 3) < 0.7
    mask[0, 2] = False
    matrix, bias, variance = torch.randn(3, 2).double(), torch.randn(3), 0.1 + torch.rand(3)
    seen = measurement(y.to(dtype), mask, matrix, bias, variance)
    sde, stepper = (
        system_of(built, sites, NOISE.to(dtype)),
        MomentMatching(0.02, backend, method=method),
    )
    start = Belief(torch.zeros(1, 1, 2, dtype=dtype), EYE[None, None].to(dtype))
    found = run_filter(
        sde, start, Schedule(T[None], torch.zeros(1, len(T), 0, dtype=dtype)), seen, stepper
    )

    prior, rows = joint_covariance(), torch.block_diag(*[matrix] * len(T))[mask.flatten()]
    marginal = rows @ prior @ rows.T + variance.expand_as(y)[mask].diag()
    gain, residual = prior @ rows.T @ marginal.inverse(), (y - bias)[mask]
    posterior = prior - gain @ rows @ prior
    evidence = MultivariateNormal(0 * residual, marginal).log_prob(residual)
    close = {"atol": 1e-5 if backend == "torch" else 2e-3, "rtol": 0, "check_dtype": False}
    mean, covariance = smooth(found)
    assert_close(found.log_likelihood.squeeze(), evidence, **close)
    assert_close(mean.flatten(), gain @ residual, **close)
    assert_close(covariance[0, 0, 1], posterior[2:4, 2:4], **close)
    paths = sample_smoothed(found, 20_000).flatten(1)
    assert_close(paths.T.cov(), posterior, **close | {"atol": 0.02})


@pytest.mark.parametrize(
    ("family", "y", "density", "slack"),
    [
        ("student-t", 0.9, lambda y, f: stats.t.pdf(y, 4, f, 0.2), 0.003),
        ("student-t", 40.0, lambda y, f: stats.t.pdf(y, 4, f, 0.2), 0.003),
        ("poisson", 0.0, lambda y, f: stats.poisson.pmf(y, np.exp(f)), 0.02),
        ("poisson", 30.0, lambda y, f: stats.poisson.pmf(y, np.exp(f)), 0.02),
    ],
)
def test_an_approximate_update_has_the_moments_of_the_true_one(family, y, density, slack):
    mean, variance, f = 0.3, 0.25, np.linspace(-6, 7, 20_001)
    joint = stats.norm.pdf(f, mean, variance**0.5) * density(y, f) * (f[1] - f[0])
    centre = joint @ f / joint.sum()
    expected = np.log(joint.sum()), centre, joint @ (f - centre) ** 2 / joint.sum()
    score, gradient, curvature = UPDATES[family](*torch.tensor([y, mean, variance, 0.04]).double())
    found = score, mean + variance * gradient, variance - variance**2 * curvature
    assert [part.item() for part in found] == pytest.approx(expected, abs=slack)


@pytest.mark.parametrize("limit", [0.5, -1.5])
@pytest.mark.parametrize(("family", "noise"), [("gaussian", stats.norm), ("student-t", stats.t(4))])
def test_a_value_under_a_limit_gives_the_moments_of_the_true_update(family, noise, limit):
    mean, variance, f = 0.3, 0.25, np.linspace(-6, 7, 20_001)
    joint = stats.norm.pdf(f, mean, variance**0.5) * noise.cdf((limit - f) / 0.2) * (f[1] - f[0])
    centre = joint @ f / joint.sum()
    expected = np.log(joint.sum()), centre, joint @ (f - centre) ** 2 / joint.sum()
    score, gradient, curvature = under_limit(
        family, *torch.tensor([limit, mean, variance, 0.04]).double()
    )
    found = score, mean + variance * gradient, variance - variance**2 * curvature
    assert [part.item() for part in found] == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    ("method", "order", "family"),
    [
        *((method, order, "gaussian") for method in METHODS for order in (1, 2)),
        ("cubature", 1, "student-t"),
        ("cubature", 1, "poisson"),
        ("cubature", 1, "growing"),
        ("cubature", 1, "censored gaussian"),
        ("cubature", 1, "censored student-t"),
    ],
)
def test_the_fused_filter_has_the_torch_filters_gradients(method, order, family):
    curved = {"gaussian": "rbf", "student-t": "matern52", "poisson": "matern32"}.get(family, "rbf")
    built = process(f"{curved}+linear", 4, 1, order, features=0, dtype=torch.float32)
    sites = {site: (0.5 * value).requires_grad_() for site, value in prior_sites(built, 2).items()}
    own = [torch.randn(3, 4), torch.randn(3), 0.2 + torch.rand(3), 0.3 * torch.randn(4 // order, 5)]
    matrix, bias, variance, noise, scale = (x.requires_grad_() for x in [*own, torch.tensor(0.3)])
    mask, u = torch.rand(2, 5, 3) < 0.8, torch.randn(2, 5, 1)
    y = torch.randint(4, (2, 5, 3)).float()
    seen = measurement(y, mask, matrix, bias, variance, family=family)
    growth = (0.1 * torch.rand(1, 1, 1, 3)).requires_grad_()
    if family == "growing":
        seen = replace(seen, family="gaussian", growing=(growth, torch.randn(1, 1, 1, 3)))
    if family.startswith("censored"):
        limits = Limits(*torch.tensor([[0, torch.nan, 0], [0.4, torch.nan, 0.1]]).double())
        seen = replace(seen, family=family.split()[1], limits=limits)
    leaves, found = [*own, scale, growth, *sites.values(), *built.parameters()], []
    for backend in ("torch", "fused"):
        sde = system_of(built, sites, noise, scale, at_mean=family == "student-t")
        start = Belief(torch.zeros(2, 2, 4), torch.eye(4).repeat(2, 2, 1, 1))
        schedule, stepper = (
            Schedule(torch.stack([T, T / 2]), u),
            MomentMatching(0.3, backend, method=method),
        )
        score = run_filter(sde, start, schedule, seen, stepper).log_likelihood
        found.append([score, *torch.autograd.grad(score.sum(), leaves, materialize_grads=True)])
    for reference, fused in zip(*found, strict=True):
        assert (reference - fused).norm() <= 2e-3 * reference.norm()


@pytest.mark.parametrize(
    ("method", "expected"), [("linearized", (2.05778, 3.56702)), ("cubature", (1.01936, 6.28665))]
)
def test_the_benes_values(method, expected):
    start = torch.tensor([0.5]).double()
    found = pg.sde.moments(torch.tanh, lambda z: EYE[:1, :1], start, [0, 2], method=method)
    assert [part[-1].item() for part in found] == pytest.approx(expected, rel=1e-4)


def test_euler_maruyama_agrees_with_torchsde():
    class Oracle:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, _, z):
            return z @ A.T - z**3

        def g(self, _, z):
            return 0.5 + 0.3 * z.sin()

    sde, start = Oracle(), torch.ones(8000, 2).double()
    ours = pg.sde.euler_maruyama(
        lambda z: sde.f(0, z), lambda z: sde.g(0, z).diag_embed(), start, [0, 1], 0.02
    )[:, -1]
    motion = torchsde.BrownianInterval(0, 1, start.shape, start.dtype, entropy=0)
    theirs = torchsde.sdeint(sde, start, [0.0, 1.0], motion, method="euler", dt=0.02)[-1]
    assert_close(ours.mean(0), theirs.mean(0), atol=0.02, rtol=0)
    assert_close(ours.T.cov(), theirs.T.cov(), atol=0.01, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_ode_comes_back_as_the_diffusion_vanishes(method):
    built = process("divergence-free+linear", 2, 0, features=0)
    sde = system_of(built, prior_sites(built, 1), 1e-7 * NOISE, NOISE[0] * 0)
    start, u = torch.ones(1, 1, 2).double(), torch.zeros(1, len(T), 0).double()
    found = solve(
        sde, Belief(start), Schedule(T[None], u), MomentMatching(0.1, "torch", method=method)
    )
    assert_close(found.states, rollout(RK4(0.01), sde.field, start, T[None], u), atol=1e-3, rtol=0)
    assert found.covariance.abs().max() < 1e-8


@pytest.mark.parametrize("method", METHODS)
def test_covariances_stay_definite_and_differentiable_from_zero_over_long_gaps(method):
    start = torch.randn(5, 2, requires_grad=True)
    found = pg.sde.moments(
        lambda z: z @ A.T.float() - z.tanh(),
        lambda z: torch.tensor([[0.0], [1.0]]),
        start,
        [0, 1e-6, 1, 60],
        method=method,
        max_step=0.5,
    )
    assert torch.linalg.eigvalsh(found.covariance).min() > -1e-7
    assert torch.autograd.grad(found.covariance.sum(), start)[0].isfinite().all()
