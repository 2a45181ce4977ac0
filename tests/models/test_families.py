"""A new likelihood, stepper, dynamics or estimator is a class and one line in a table."""

import numpy as np
import pyro.distributions as dist
import pytest

import pyro_gpode as pg
from pyro_gpode import tables
from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.contexts.refit import Refit
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.steppers import Path, Stepper
from tests.examples import QUICK, spirals


class Wide(Gaussian):
    def forward(self, decoded):
        return dist.Laplace(decoded, 20.0)


class Frozen(Stepper):
    def advance(self, system, start, schedule):
        return Path(start.state[:, :, None].expand(-1, -1, schedule.t.shape[1], -1))


class Still(Dynamics):
    def integrate(self, start, batch):
        return start.state[:, :, None].expand(-1, -1, batch.t.shape[1], -1)


class StillModel(pg.models.LatentModel):
    def dynamics(self, sites):
        return Still(self.system(self.field(sites)), self.forcing, self.stepper)


class FromOrigin(Refit):
    def initial_states(self, sites, batch, key):
        zero = batch.y.new_zeros(1, len(batch), self.model.plan.latent_dim)
        return [Pieces.whole(batch, Belief(zero), key)]


def forecast_with(monkeypatch, folder, table, option, member):
    monkeypatch.setitem(table, "new", f"{__name__}:{member.__name__}")
    pg.fit(spirals(rows=8), out=folder, **QUICK | {"model": "ode", option: "new"})
    return pg.load(folder).predict(context=2, num_samples=8)


def test_a_likelihood(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.LIKELIHOODS, "likelihood", Wide)
    assert forecast.samples.std() == pytest.approx(20 * 2**0.5 * forecast.data.y.std(), rel=0.15)


class Peaked(Gaussian):
    def forward(self, decoded):
        return dist.Laplace(decoded, self.noise)


def test_a_likelihood_with_a_kink_gets_the_full_fit(monkeypatch):
    monkeypatch.setitem(tables.LIKELIHOODS, "new", f"{__name__}:Peaked")
    t = np.linspace(0, 15, 60)
    clean = np.stack([np.sin(t), np.cos(t)], -1)[None]
    y = clean + np.random.default_rng(0).laplace(0, 0.05, clean.shape)
    result = pg.fit(pg.Sequences(y, t), likelihood="new", steps=2, progress=False)
    assert result.plan.guide_start == "laplace"
    assert result.parameters()["noise"].mean() == pytest.approx(abs(y - clean).mean(), rel=0.25)
    assert abs(result.predict().mean - clean).mean() < 0.025


def test_a_stepper(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.SOLVERS, "solver", Frozen)
    assert not np.ptp(forecast.latent, axis=2).any()


def test_a_dynamics(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.MODELS, "model", StillModel)
    assert not np.ptp(forecast.latent, axis=2).any()


def test_an_inference_method(monkeypatch, tmp_path):
    forecast = forecast_with(monkeypatch, tmp_path, tables.INFERENCE, "inference", FromOrigin)
    assert not np.ptp(forecast.latent[:, :, 0], axis=(0, 1)).any()
