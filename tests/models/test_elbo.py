"""The models as Pyro programs."""

from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from torch.distributions import MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.fitting.svi.objective import Objective
from pyro_gpode.forecasting.contexts.windows import TrainingRows
from tests.examples import SMALL, images, rollout, spirals


def draws(guide, batch, particles):
    with pyro.plate("particles", particles, dim=-2):
        trace = poutine.trace(guide).get_trace(batch)
    return {
        name: trace.nodes[name]["value"] for name in trace.stochastic_nodes if name != "sequences"
    }


def log_likelihood(model, values, batch):
    trace = poutine.trace(poutine.condition(model, values)).get_trace(batch)
    trace.compute_log_prob()
    return trace.nodes["obs"]["log_prob"]


@torch.no_grad()
def test_the_elbo_equals_the_papers_three_terms():
    data, particles = spirals(rows=6), 4000
    model, guide = pg.build(data, prior="rbf", order=2, guide_start="guess", **SMALL)
    batch, inducing = model.batch(data), guide.field.inducing["inducing_rbf"]
    inducing.lower.normal_(0, 0.3)
    objective = Objective(particles, [])
    loss = objective.loss(model, guide, batch)

    loc, scale = guide.states(batch)
    q = MultivariateNormal(inducing.loc.flatten(), inducing.spread() @ inducing.spread().T)
    sites = {
        "inducing_rbf": q.sample((particles,)).reshape(particles, 6, 2),
        "draw_rbf": torch.randn(particles, *model.process.noise_shapes["draw_rbf"]),
    }
    states = Normal(loc, scale).sample((particles,))
    path = rollout(model.stepper, model.process.field(sites), states, batch.t, batch.u)
    fit = Normal(path[..., :2], model.likelihood.noise).log_prob(batch.y).sum((1, 2, 3))
    expected = [
        fit.mean(),
        kl_divergence(Normal(loc, scale), Normal(0.0, 1.0)).sum(),
        kl_divergence(q, MultivariateNormal(torch.zeros(12), torch.eye(12))),
    ]
    error = 6 * fit.std().item() / particles**0.5
    assert objective.terms[0] == pytest.approx(expected[0].item(), abs=error)
    assert objective.terms[1:] == pytest.approx([x.item() for x in expected[1:]], abs=0.25)
    assert loss == pytest.approx(sum(objective.terms[1:]) - objective.terms[0], rel=1e-4)


@pytest.mark.parametrize("options", [{"guide": "map"}, {"model": "sde"}])
@torch.no_grad()
def test_minibatches_are_unbiased(options):
    data = spirals(4)
    model, guide = pg.build(data, **SMALL, **options)

    def loss(indices):
        torch.manual_seed(1)
        return Trace_ELBO().loss(model, guide, model.batch(data, indices=indices))

    assert np.mean([loss([0, 3]), loss([2, 1])]) == pytest.approx(loss(None), rel=1e-5)


@pytest.mark.parametrize("stride", [1, 3])
def test_windows_count_each_row_once(stride):
    data = spirals(2, 15)
    data = data.packed(data.context_rows(np.array([15, 9])))
    everything = pg.build_model(data, **SMALL).batch(data)
    batch = TrainingRows(everything).windows(6, 20_000, stride)
    rows = (batch.t / everything.t[0, 1]).round().long() + 15 * batch.indices[:, None]
    counts = torch.bincount(rows[batch.observed]) * batch.weight * batch.size / len(batch)
    assert_close(counts, torch.ones(24), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (spirals, {"order": 2, "inducing_guide": "full"}),
        (spirals, {"guide": "shooting"}),
        (spirals, {"model": "sde"}),
        (images, {"encoder": "conv", "decoder": "conv"}),
    ],
)
@torch.no_grad()
def test_vectorized_particles_equal_looped_ones(make, options):
    data = make(3)
    model, guide = pg.build(data, **SMALL, **options)
    batch = model.batch(data)
    values = draws(guide, batch, len(data))  # equal sizes hide a wrong squeeze
    with pyro.plate("particles", len(data), dim=-2):
        together = log_likelihood(model, values, batch)
    apart = [log_likelihood(model, {k: v[i] for k, v in values.items()}, batch) for i in range(3)]
    assert_close(together, torch.stack(apart), rtol=1e-4, atol=1e-3)


def test_two_models_train_apart_in_one_process():
    data = spirals()
    pairs = [pg.build(data, guide_start="guess", **SMALL) for _ in range(2)]
    for (model, guide), (other, _) in (pairs, pairs[::-1]):
        before = [[p.clone() for p in m.parameters()] for m in (model, other)]
        SVI(model, guide, Adam({"lr": 0.01}), Trace_ELBO()).step(model.batch(data))
        assert not any(map(torch.equal, before[0], model.parameters()))
        assert all(map(torch.equal, before[1], other.parameters()))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("kind", ["ode", "sde"])
def test_predictive_samples_new_observations(kind, parallel):
    data = spirals()
    model, guide = pg.build(data, model=kind, **SMALL)
    batch = model.batch(data).unobserved()
    obs = Predictive(model, guide=guide, num_samples=5, parallel=parallel)(batch)["obs"]
    assert obs.shape == (5, 3, 24, 2) and obs.std(0).min() > 0
    model = pg.build_model(data, model=kind, guide_start="guess", **SMALL)
    assert Predictive(model, num_samples=2)(batch)["obs"].isfinite().all()


@pytest.mark.parametrize("kind", ["ode", "sde"])
def test_prior_paths_that_run_away_do_not_stop_predictive(kind):
    data = spirals()
    model = pg.build_model(data, model=kind, guide_start="guess", prior="linear", variance=100.0)
    obs = Predictive(model, num_samples=10)(model.batch(data, context=1).unobserved())["obs"]
    assert obs.isfinite().all() and obs.abs().max() > 1e8


def test_missing_values_add_nothing_to_the_loss_or_its_gradient():
    data = spirals()
    data.y[0, 0] = data.y[1, 5:9, 1] = np.nan
    model, guide = pg.build(data, **SMALL)
    batch, losses = model.batch(data), []
    for filler in (0.0, 7.0):
        torch.manual_seed(0)
        filled = replace(batch, y=batch.y.masked_fill(~batch.mask, filler))
        losses.append(Trace_ELBO().differentiable_loss(model, guide, filled))
    assert losses[0] == losses[1]
    assert all(g.isfinite().all() for g in torch.autograd.grad(losses[1], list(guide.parameters())))
