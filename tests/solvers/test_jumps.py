"""Heavy-tailed process noise: the filter, the samples and the fit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter, solve
from pyro_gpode.solvers.jumps import Jumps
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.sde_steppers import EulerMaruyama, GaussianSteps, MomentMatching
from tests.examples import prior_sites, process
from tests.solvers.test_sde_solvers import measurement, system_of

RATE, SIZE, NOISE = 0.2, 3.0, 0.5


def jumping(system, root):
    return replace(system, diffusion=replace(system.diffusion, jumps=Jumps(RATE, root)))


def level():
    """No drift: only steady noise and jumps move it."""
    built = process("linear", 1, 0, features=0, dtype=torch.float32)
    sites = {site: 0 * value for site, value in prior_sites(built, 1).items()}
    return jumping(system_of(built, sites, torch.tensor([NOISE])), torch.tensor([[SIZE]]))


def rows(*times):
    return Schedule(torch.tensor([times]).double(), torch.zeros(1, len(times), 0))


@pytest.mark.parametrize("backend", ["torch", "fused"])
@pytest.mark.parametrize("value", [0.3, 2.0, 8.0])
def test_an_update_has_the_moments_of_the_exact_posterior(backend, value):
    chance, z = 1 - np.exp(-RATE), np.linspace(-25, 25, 20_001)
    prior = (1 - chance) * stats.norm.pdf(z, 0, NOISE)
    prior += chance * stats.norm.pdf(z, 0, np.sqrt(NOISE**2 + SIZE**2 * RATE / chance))
    joint = prior * stats.norm.pdf(value, z, 0.4) * (z[1] - z[0])
    mean = joint @ z / joint.sum()
    y, mask = torch.tensor([[[0.0], [value]]]), torch.tensor([[[False], [True]]])
    seen = measurement(y, mask, torch.eye(1), torch.zeros(1), torch.tensor([0.4**2]))
    start = Belief(torch.zeros(1, 1, 1))
    found = run_filter(level(), start, rows(0, 1), seen, MomentMatching(1.0, backend))
    assert found.log_likelihood.item() == pytest.approx(np.log(joint.sum()), abs=1e-4)
    assert found.mean[0, 0, 1].item() == pytest.approx(mean, abs=1e-4)
    variance = joint @ (z - mean) ** 2 / joint.sum()
    assert found.covariance[0, 0, 1].item() == pytest.approx(variance, rel=1e-3)


def test_both_filters_have_the_same_moments_and_gradients():
    built = process("rbf+linear", 3, 1, features=0, dtype=torch.float32)
    sites = {site: (0.5 * value).requires_grad_() for site, value in prior_sites(built, 2).items()}
    own = [torch.randn(2, 3), torch.randn(2), 0.2 + torch.rand(2), 0.3 * torch.rand(3)]
    *parts, noise = (x.requires_grad_() for x in own)
    seen = measurement(2 * torch.randn(2, 5, 2), torch.rand(2, 5, 2) < 0.8, *parts)
    seen = replace(seen, used=seen.used & (torch.arange(5) < 3))
    schedule = Schedule(torch.rand(2, 5).double().cumsum(1), torch.randn(2, 5, 1))
    start, root, found = Belief(torch.zeros(2, 2, 3)), torch.randn(3, 2), []
    for backend in ("torch", "fused"):
        system = jumping(system_of(built, sites, noise), root)
        sweep = run_filter(system, start, schedule, seen, MomentMatching(0.3, backend))
        gradients = torch.autograd.grad(sweep.log_likelihood.sum(), [*own, *sites.values()])
        found.append([*sweep[:5], sweep.jumped, *gradients])
    for reference, fused in zip(*found, strict=True):
        assert (reference - fused).norm() <= 2e-3 * reference.norm()


@pytest.mark.parametrize("sampler", [GaussianSteps(0.5, in_pairs=True), EulerMaruyama(4.0)])
def test_samples_have_the_cumulants_of_a_compound_poisson_process(sampler):
    start, t = Belief(torch.zeros(40_000, 1, 1)), np.array([1.0, 3.0])
    paths = solve(level(), start, rows(0, *t), sampler).states[:, 0, 1:, 0].detach().double()
    variance = torch.tensor((NOISE**2 + RATE * SIZE**2) * t)
    assert_close(paths.var(0), variance, rtol=0.06, atol=0)
    assert stats.kstat(paths, 4, axis=0) == pytest.approx(3 * RATE * SIZE**4 * t, rel=0.25)
    moments = solve(level(), Belief(torch.zeros(1, 1, 1)), rows(0, *t), MomentMatching(0.5))
    assert_close(moments.covariance[0, 0, 1:, 0, 0].double(), variance, rtol=1e-3, atol=0)


def steps(seed, sizes):
    y = np.repeat(np.cumsum([0, *sizes]), 50) - 20.0
    return y + np.random.default_rng(seed).normal(size=len(y))


def test_a_level_that_jumps_is_followed_at_once_and_its_run_reopens(tmp_path):
    result = pg.fit(steps(0, [8, -6, 7]), start="linear-only", out=tmp_path, progress=False)
    assert result.model.jumps.rate / result.model.scaling.unit == pytest.approx(3 / 200, rel=0.5)
    later = steps(1, [25])[:53]
    found = result.predict(later, until=62, only_future=True)
    # One path in seven jumps again by then, which only the quartiles are clear of.
    low, middle, high = found.quantile([0.25, 0.5, 0.75])[:, 0, -1, 0]
    assert abs(middle - 5) < 2 and high - low < 3.5
    again = pg.load(tmp_path).predict(later, until=62, only_future=True)
    assert np.array_equal(again.samples, found.samples)


def test_gaussian_shocks_get_no_jumps():
    walk = np.random.default_rng(0).normal(size=200).cumsum()
    result = pg.fit(walk, start="linear-only", progress=False)
    assert all(member.model.jumps is None for _, member in result.members)
