"""Chains by NUTS, as ArviZ and a run folder get them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import pyro_gpode as pg
from pyro_gpode.forecasting.chains import Chains
from tests.examples import QUICK, spirals


def test_arviz_gets_each_draw_once_and_in_order(tmp_path):
    result = pg.fit(spirals(1, 5), model="ode", prior="linear", **QUICK)
    with pytest.warns(UserWarning, match="not mixed"):
        sampled = result.nuts(6, 4, max_tree_depth=2, progress=False, num_chains=3)
    sampled.save(tmp_path)
    drawn = sampled._posterior.chains.draws["inducing_linear"].unflatten(0, (3, 6))
    for exported in (sampled.to_arviz(), pg.load(tmp_path).to_arviz()):
        assert_array_equal(exported.posterior["inducing_linear"], drawn)
        assert exported.sample_stats["diverging"].shape == (3, 6)
        assert exported.posterior_predictive["obs"].shape[:2] == (3, 6)
    assert_array_equal(sampled.to_arviz(num_samples=4).posterior["inducing_linear"], drawn[:, :4])


@pytest.mark.parametrize("fault", [None, "apart", "sticky", "divergent"])
def test_only_sound_chains_pass(fault):
    draws, divergent = torch.randn(2, 300), torch.zeros(2, 300, dtype=torch.bool)
    if fault == "apart":
        draws[1] += 1
    if fault == "sticky":
        draws = torch.tensor(np.tile(np.sin(np.arange(300) * 4 * np.pi / 300), (2, 1)))
    divergent[0, 7] = fault == "divergent"
    assert (Chains({"x": draws.flatten()}, divergent).caution(()) is None) == (fault is None)
