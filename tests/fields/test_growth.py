"""A linear field loses its growing modes, and nothing else."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from pyro_gpode.fields.drawn import Affine, DrawnField
from pyro_gpode.fields.growth import without_growth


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


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("growths", [(0.05, -0.1, 0.02), (-0.01, -0.1, -0.3)])
def test_growing_modes_become_steady_and_the_others_stay(order, growths):
    before = oscillators(order, growths)
    after = DrawnField({"linear": (without_growth(*before.parts, 6),)}, 1, order)
    rest, inputs = torch.zeros(1, 1, 6).double(), torch.ones(1, 1).double()
    values = np.linalg.eigvals(after.jacobian(rest, inputs)[0, 0].numpy())
    values = values[values.imag.argsort()][3:]
    assert_allclose(values.real, np.minimum(growths, 0), atol=2e-3)
    assert_allclose(values.imag, [1, 2, 3], atol=5e-3)
    assert_allclose(after(rest, inputs), before(rest, inputs))
