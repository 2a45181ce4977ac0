"""The map between the model's units and the user's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.units import Logarithm, Units, signed_power_for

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
    scaling = replace(Scaling.of(data, False, False, False), delay=np.array([1.25]))
    found = scaling.input_units.to_user(scaling.inputs(data))[0, :, 0]
    for row in (0, 2, 3, 4):
        moments = np.linspace(t[row], t[row + 1], 20_000) - 1.25
        held = u[(np.searchsorted(t, moments, "right") - 1).clip(0)]
        assert found[row] == pytest.approx(held.mean(), abs=1e-3)
