"""The map between the model's units and the user's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.units import Logarithm, Units, signed_power_for

SEEN = np.array([[0.0], [2], [50]])
CURVES = [
    None,
    Logarithm(torch.tensor([9.0])),
    *(signed_power_for(s, SEEN) for s in ("sqrt", "log")),
]


@pytest.mark.parametrize("curve", CURVES)
def test_units_have_an_inverse_and_the_slope_that_autograd_finds(curve):
    units = Units(torch.tensor([0.5, -1.0]), torch.tensor([2.0, 0.3]), curve)
    y = np.array([[-7.0, 1], [0.3, -2], [900, 5]])
    assert_allclose(units.to_user(units.to_model(y)), y)
    values = torch.tensor(units.to_model(y), requires_grad=True)
    (slope,) = torch.autograd.grad(units.to_user(values).sum(), values)
    assert_close(units.log_slope(values).exp(), slope)


def test_a_delayed_input_is_its_mean_over_each_earlier_interval():
    t, u = np.array([0, 1, 1, 2.5, 3, 6]), np.array([2.0, 5, -1, 4, 0, 7])
    data = pg.Sequences(np.sin(t)[None, :, None], t, u[None, :, None])
    scaling = replace(Scaling.from_data(data, False, False, False), delay=np.array([1.25]))
    found = scaling.input_units.to_user(scaling.inputs(data))[0, :, 0]
    for row in (0, 2, 3, 4):
        moments = np.linspace(t[row], t[row + 1], 20_000) - 1.25
        held = u[(np.searchsorted(t, moments, "right") - 1).clip(0)]
        assert found[row] == pytest.approx(held.mean(), abs=1e-3)


@pytest.mark.parametrize("curve", CURVES)
def test_the_moments_of_a_gaussian_through_the_curve_are_those_of_its_samples(curve):
    units = Units(torch.tensor([2.5, -1.0]), torch.tensor([0.6, 0.3]), curve)
    mean, covariance = torch.tensor([0.5, 1.0]), torch.tensor([[1.0, -0.7], [-0.7, 2.0]])
    samples = units.to_user(
        torch.distributions.MultivariateNormal(mean, covariance).sample((400_000,))
    )
    found = units.moments(mean.double(), covariance.double())
    assert_close(found, (samples.mean(0).double(), samples.T.cov().double()), rtol=0.02, atol=1e-3)


def test_two_log_normals_have_their_closed_form():
    units = Units(torch.zeros(2), torch.ones(2), Logarithm(torch.zeros(2)))
    mean, covariance = (
        torch.tensor([0.5, -1.0]).double(),
        torch.tensor([[2, 1.2], [1.2, 1]]).double(),
    )
    centre = (mean + covariance.diag() / 2).exp()
    assert_close(
        units.moments(mean, covariance), (centre, centre.outer(centre) * covariance.expm1())
    )
