import pyro
import pytest
import torch

import pyro_gpode as pg
from tests.examples import QUICK, images, spirals

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    pyro.clear_param_store()


@pytest.fixture(scope="session")
def fitted():
    """A well-trained ODE on noisy spirals."""
    return pg.fit(spirals(8), **QUICK | {"steps": 250})


@pytest.fixture(scope="session")
def fitted_sde():
    return pg.fit(spirals(8), model="sde", **QUICK | {"steps": 120})


@pytest.fixture(scope="session")
def fitted_images():
    return pg.fit(images(), encoder="conv", **QUICK)
