"""Run folders of release 3 open whole, and forecast as they did.

The folders in `format-3/` and their expected forecasts were written by that release. Never write
them again.
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pyro_gpode as pg
from tests.format_3 import FOLDERS, RUNS, SCENES, seeded_forecast
from tests.runs.test_format_2 import TOLERANCE, disagreement


@pytest.mark.parametrize("name", RUNS)
def test_a_run_forecasts_as_it_did_also_after_saving_it_again(name, tmp_path):
    parts = RUNS[name][0]
    pg.load(FOLDERS / name, **parts).save(tmp_path)
    result = pg.load(tmp_path, **parts)
    if name in SCENES:
        assert type(result.model.coding.scene).__name__ == SCENES[name]
    count = 300 if result.data.is_images else 800
    assert disagreement(seeded_forecast(result, name, count), FOLDERS / name) < TOLERANCE


@pytest.mark.parametrize("name", ["unnamed-physics", "population"])
def test_a_mechanism_keeps_its_parameters(name):
    physics = RUNS[name][0]["physics"]
    draws = pg.load(FOLDERS / name, physics=physics).parameters(1000)
    found = [np.quantile(draws[key], [0.05, 0.5, 0.95]) for key in sorted(physics.priors)]
    assert_allclose(found, np.load(FOLDERS / name / "expected.npz")["parameters"], rtol=0.02)


def test_a_run_keeps_its_walls_and_its_seasons():
    assert len(pg.load(FOLDERS / "walls").model.process.contacts.edges) == 4
    plan = pg.load(FOLDERS / "wandering").plan
    assert plan.wander and list(plan.seasons) == [7 * 24 * 3600]
