"""A linear field loses its growing modes, and nothing else."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_gpode.fields.drawn import Affine, DrawnField
from pyro_gpode.fields.growth import whitener_of, without_growth

INPUT = torch.ones(1, 1).double()


def oscillators(order, growths):
    """Mixed modes with the frequencies 1, 2 and 3, and one input."""
    frequencies, rng = np.arange(1.0, 4), np.random.default_rng(0)
    if order == 1:
        turning = np.kron(np.diag(frequencies), [[0, 1], [-1, 0]])
        mixing = rng.normal(size=(6, 6))
        slopes = mixing @ (turning + np.diag(np.repeat(growths, 2))) @ np.linalg.inv(mixing)
    else:
        mixing = rng.normal(size=(3, 3))
        parts = -(frequencies**2 + np.square(growths)), 2 * np.array(growths)
        slopes = np.hstack([mixing @ np.diag(part) @ np.linalg.inv(mixing) for part in parts])
    matrix = torch.tensor(np.vstack([slopes.T, rng.normal(size=(2, len(slopes)))]))
    return DrawnField({"linear": (Affine(matrix[None]),)}, 1, order)


def eigenvalues(field):
    """By frequency, without their conjugates."""
    jacobian = field.jacobian(torch.zeros(1, 1, 6).double(), INPUT)[0, 0]
    values = np.linalg.eigvals(jacobian.numpy())
    return values[values.imag.argsort()][3:]


def steadied(field, states):
    linear = without_growth(*field.parts, whitener_of(states))
    return DrawnField({"linear": (linear,)}, 1, field.order)


@pytest.mark.parametrize("order", [1, 2])
def test_a_field_that_does_not_grow_stays_as_it_is(order):
    field = oscillators(order, (-0.01, -0.1, -0.3))
    assert_allclose(steadied(field, torch.randn(50, 6)).parts[0].matrix, field.parts[0].matrix)


@pytest.mark.parametrize("order", [1, 2])
def test_a_mode_that_the_data_hardly_shows_is_damped_and_the_datas_rates_stay(order):
    before = oscillators(order, (0.0, -0.1, 0.05))
    values, modes = torch.linalg.eig(before.jacobian(torch.zeros(1, 1, 6).double(), INPUT)[0, 0])
    sizes = torch.where(values.real > 0.01, 1e-3, 10.0)
    states = ((sizes * torch.randn(500, 6, dtype=modes.dtype)) @ modes.T).real
    after = steadied(before, states)
    assert_allclose(eigenvalues(after)[:2], [1j, 2j - 0.1], atol=1e-3)
    assert abs(eigenvalues(after)[2].real) < 1e-3
    assert_allclose(after(states[None], INPUT), before(states[None], INPUT), atol=1e-2)
