"""Kernels and drawn fields, against closed forms, Monte Carlo and autograd."""

import numpy as np
import pytest
import torch
from scipy.special import gamma, kv
from torch.autograd.functional import hessian
from torch.testing import assert_close

from pyro_gpode.fields.drawn import row_jacobian
from tests.examples import PRIORS, STATIONARY, prior_sites, process


def gram(gp, a, b):
    """The kernel between two sets of points, as one matrix over (point, output)."""
    d = (a[:, None] - b) / gp.lengthscale
    blocks = gp.variance * gp.kernel.matrix(d[None], gp.lengthscale, gp.outputs)[0]
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)


@pytest.mark.parametrize("prior", STATIONARY)
@torch.no_grad()
def test_features_reproduce_the_kernel(prior):
    built, x = process(prior, features=16), 0.7 * torch.randn(3, 5).double()
    sites = prior_sites(built, 20_000)
    values = built.field(sites).parts[0](x[None]).flatten(1)
    assert_close(values.T.cov(), gram(built.at(sites)[0], x, x), atol=0.05, rtol=0)


@pytest.mark.parametrize("prior", STATIONARY)
@torch.no_grad()
def test_drawn_fields_have_the_sparse_mean_and_covariance(prior):
    built, x = process(prior, features=16), 0.7 * torch.randn(3, 5).double()
    sites, site = prior_sites(built, 20_000), built.terms[0].site
    centre = torch.randn(5, 4).double()
    sites[site] = centre + 0.5 * sites[site]
    gp = built.at(sites)[0]
    basis = (
        gram(gp, x, gp.points) @ torch.linalg.cholesky(gram(gp, gp.points, gp.points)).inverse().T
    )
    expected = gram(gp, x, x) - 0.75 * basis @ basis.T
    values = built.field(sites)(x[None]).flatten(1)
    assert_close(values.mean(0), basis @ centre.flatten(), atol=0.03, rtol=0)
    assert_close(values.T.cov(), expected, atol=0.04, rtol=0)
    marginal = gp.covariance(x[None], 0.5 * torch.eye(20).double())
    assert_close(marginal[0, 0], expected[:4, :4], atol=1e-4, rtol=0)


@pytest.mark.parametrize("prior", ["linear", "rotation"])
@torch.no_grad()
def test_weight_kernels_have_their_closed_form(prior):
    built, (a, b) = process(prior, inputs=0), 0.6 * torch.randn(2, 4).double()
    values = built.field(prior_sites(built, 40_000))(torch.stack([a, b])[None])
    eye = torch.eye(4).double()
    expected = (a @ b + 1) * eye if prior == "linear" else 2 * (a @ b * eye - b.outer(a))
    assert_close(values[:, 0].T @ values[:, 1] / len(values), 0.6 * expected, atol=0.06, rtol=0)


@pytest.mark.parametrize(("prior", "nu"), [("matern32", 1.5), ("matern52", 2.5)])
def test_matern_kernels_equal_the_bessel_form(prior, nu):
    distance = np.linspace(0.1, 3, 7)
    r = np.sqrt(2 * nu) * distance
    found = process(prior).terms[0].kernel.correlation(torch.tensor(distance**2))
    np.testing.assert_allclose(found, 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r))


def test_the_curl_free_kernel_is_the_hessian_of_an_rbf():
    built, x = process("curl-free", inputs=0), torch.randn(4).double()
    gp = built.at({})[0]
    expected = -hessian(lambda r: torch.exp(-0.5 * (r / gp.lengthscale).square().sum()), x)
    expected = expected * gp.variance / gp.lengthscale.pow(-2).mean()
    assert_close(gram(gp, x[None], torch.zeros(1, 4)), expected)


def jacobians(prior):
    built = process(prior)
    field, x = built.field(prior_sites(built, 3)), torch.randn(3, 6, 5).double()
    found = row_jacobian(field, x)[..., :4]
    assert found.abs().mean() > 0.05
    return found


@pytest.mark.parametrize("prior", ["divergence-free", "divergence-free+rotation", "hamiltonian"])
def test_drawn_fields_have_no_divergence(prior):
    assert jacobians(prior).diagonal(dim1=-2, dim2=-1).sum(-1).abs().max() < 1e-9


def test_curl_free_fields_have_no_curl():
    found = jacobians("curl-free")
    assert_close(found, found.mT)


def test_hamiltonian_fields_are_the_symplectic_gradient_of_an_energy():
    by_position, by_momentum = jacobians("hamiltonian").chunk(2, -2)
    curvature = torch.cat([-by_momentum, by_position], -2)
    assert_close(curvature, curvature.mT)


@pytest.mark.parametrize(("prior", "order"), [*((p, 1) for p in PRIORS), ("rbf+linear", 2)])
def test_the_analytic_jacobian_equals_autograd(prior, order):
    built = process(prior, order=order)
    field = built.field(prior_sites(built, 2))
    z, u = torch.randn(2, 3, 4).double(), torch.randn(3, 1).double()
    assert_close(field.jacobian(z, u), row_jacobian(lambda state: field(state, u), z))


def test_coinciding_inducing_points_still_give_finite_gradients():
    built = process("matern32+divergence-free", dtype=torch.float32)
    for term in built.terms:
        term.points.data.zero_()
    built.field(prior_sites(built, 2))(torch.zeros(2, 1, 5)).sum().backward()
    assert all(p.grad.isfinite().all() for p in built.parameters())
