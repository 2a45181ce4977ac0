"""A new likelihood, dynamics or inference method is a class and one line in a table."""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
import pytest

import pyro_gpode as pg
from pyro_gpode import tables
from pyro_gpode.inference.base import Pieces
from pyro_gpode.inference.laplace import Laplace
from pyro_gpode.models.dynamics import ODE
from pyro_gpode.models.likelihoods import Gaussian
from tests.examples import QUICK, spirals


class Wide(Gaussian):
    def forward(self, decoded):
        return dist.Laplace(decoded, 20.0)


@dataclass(frozen=True)
class Still(ODE):
    def integrate(self, state, batch):
        return state[:, :, None].expand(-1, -1, batch.t.shape[1], -1)


class StillModel(pg.models.LatentModel):
    def dynamics(self, sites):
        return Still(self.field(sites), self.solver)


class FromOrigin(Laplace):
    def condition(self, sites, batch, key, refit_rows):
        zero = batch.y.new_zeros(1, len(batch), self.model.plan.latent_dim)
        return [Pieces.whole(batch, (zero, zero), key)]


def forecast_with(monkeypatch, folder, table, option, member):
    monkeypatch.setitem(table, "new", f"{__name__}:{member.__name__}")
    pg.fit(spirals(rows=8), out=folder, **QUICK | {option: "new"})
    return pg.load(folder).predict(context=2, num_samples=8)


def test_a_likelihood(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.LIKELIHOODS, "likelihood", Wide)
    assert forecast.samples.std() == pytest.approx(20 * 2**0.5 * forecast.data.y.std(), rel=0.15)


def test_a_dynamics(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.MODELS, "model", StillModel)
    assert not np.ptp(forecast.latent, axis=2).any()


def test_an_inference_method(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.INFERENCE, "inference", FromOrigin)
    assert not np.ptp(forecast.latent[:, :, 0], axis=(0, 1)).any()
