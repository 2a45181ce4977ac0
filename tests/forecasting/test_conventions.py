"""Users' networks, and Pyro's and ArviZ's tools, meet the conventions that they expect."""

import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer.inspect import get_model_relations
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn
from torch.distributions.constraints import positive

import pyro_gpode as pg
from pyro_gpode.guides import tensors
from tests.examples import QUICK, SMALL, images, spirals

OPTIONS = QUICK | {"model": "ode", "latent_dim": 3}


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.Dropout(0.5)])
def test_networks_train_in_training_mode_and_forecast_in_evaluation_mode(layer):
    decoder = nn.Sequential(nn.Linear(3, 8), layer, nn.Linear(8, 2))
    result = pg.fit(spirals(rows=8), decoder=decoder, **OPTIONS)
    before = [buffer.clone() for buffer in result.model.buffers()]
    forecast = result.predict(num_samples=3)
    assert all(map(torch.equal, before, result.model.buffers()))
    state = torch.tensor(forecast.latent[0, 0]).float()
    assert_allclose(*(result.model.decode(state[:rows])[0].detach() for rows in (2, 8)), atol=1e-6)
    assert getattr(result.model.decoder[1], "num_batches_tracked", 1) > 0


def test_a_frozen_network_keeps_its_statistics():
    decoder = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).requires_grad_(False)
    result = pg.fit(spirals(rows=8), decoder=decoder, **OPTIONS)
    assert not result.model.decoder[1].running_mean.any()


class Scaled(PyroModule[nn.Linear]):
    def __init__(self, inputs, outputs, gain):
        super().__init__(inputs, outputs)
        self.gain = PyroParam(torch.tensor(gain), positive)

    def forward(self, position):
        return self.gain * super().forward(position)


class ScaledEncoder(Scaled):
    def forward(self, values, mask, times, inputs):
        return super().forward(values[:, 0]), self.gain.expand(len(values), 3)


class LogVariance(nn.Linear):
    def forward(self, values, mask, times, inputs):
        return super().forward(values[:, 0]), torch.full((len(values), 3), -4.0)


def test_pyro_modules_keep_their_classes_and_their_own_parameters():
    parts = {"decoder": Scaled(3, 2, 1.0), "encoder": ScaledEncoder(2, 3, 0.01)}
    result = pg.fit(spirals(rows=8), **parts | OPTIONS)
    assert type(result.model.decoder) is Scaled
    assert 0.5 < result.model.decoder.gain.item() != 1
    assert result.guide.states.encoder.gain.item() < 0.02


def test_networks_that_would_be_misunderstood_are_refused():
    bayesian = PyroModule[nn.Linear](3, 2)
    bayesian.bias = PyroSample(dist.Normal(torch.zeros(2), 1).to_event(1))
    squashed = nn.Sequential(nn.Linear(3, 120), nn.Unflatten(1, (10, 12)), nn.Sigmoid())
    for data, part, remedy in (
        (spirals(rows=8), {"decoder": bayesian}, "PyroSample"),
        (spirals(rows=8), {"encoder": LogVariance(2, 3)}, "standard deviation"),
        (images(), {"decoder": squashed}, "sigmoid"),
    ):
        with pytest.raises(pg.UsageError, match=remedy):
            pg.fit(data, **part | OPTIONS)
    assert pg.fit(images(), decoder=squashed[:-1], **OPTIONS).history.isfinite().all()


@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_pyros_graph_leads_from_the_field_and_the_state_to_the_observations(backend):
    data = spirals(rows=6)
    model = pg.build_model(data, prior="rbf", backend=backend, guide_start="guess")
    parents = get_model_relations(model, (model.batch(data),))["sample_sample"]
    assert {"position", "inducing_rbf"} <= {*parents["obs"], *parents["path"]}


def test_draws_from_the_prior_go_into_arvizs_prior_groups(fitted):
    groups = fitted.to_arviz(num_samples=3, prior=True).groups
    names = {name.strip("/") for name in (groups() if callable(groups) else groups)}
    assert {"prior", "prior_predictive"} <= names and "posterior" not in names


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (spirals(), {"inducing_guide": "full", "prior": "rbf+linear", "decoder": "mlp"}),
        (spirals(), {"model": "sde", "start": "linear", "decoder": "linear"}),
        (spirals(), {"guide": "per-sequence"}),
        (spirals(), {"effects": 1}),
        (images(), {"encoder": "conv", "decoder": "conv"}),
    ],
)
def test_a_renamed_attribute_cannot_change_a_checkpoint_unnoticed(data, options):
    """A tensor that is missing from the table would take its attribute's name as its key."""
    for part in pg.build(data, **SMALL | options):
        for module in part.modules():
            if type(module).__module__.startswith("pyro_gpode."):
                holders = {name.split(".")[0] for name in module.state_dict()}
                # Terms and a population's sites are registered under names that are spelled out.
                holders = {k for k in holders if k.isidentifier() and not k.startswith("term_")}
                assert holders <= tensors.entries_of(module).keys(), type(module)


def test_keys_and_rates_follow_the_table_and_not_the_attribute(monkeypatch):
    module = nn.Module()
    module.renamed = nn.Parameter(torch.zeros(2))
    entry = tensors.Entry("log_noise", tensors.LOGARITHM)
    monkeypatch.setitem(tensors.ENTRIES, nn.Module, {"renamed": entry})
    ((key, _, role),) = tensors.stored_tensors(module, "model")
    assert (key, role) == ("model.log_noise", tensors.LOGARITHM)
