"""One fit for every program: by default, swapped priors, guides and edits lose nothing."""

import runpy
from dataclasses import replace
from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal
from scipy import stats
from scipy.integrate import odeint

import pyro_gpode as pg
from pyro_gpode.fields.drawn import Function
from pyro_gpode.models import GPODE, GPSDE
from tests.examples import ROOT

TIMES, NOISE = np.arange(24) / 3, 0.05


def swings(count, seed=0, friction=0.0):
    """The noisy rows of a pendulum, and the clean ones."""
    rng = np.random.default_rng(seed)

    def rate(z, _):
        return [z[1], -np.sin(z[0]) - friction * z[1]]

    clean = np.array([odeint(rate, start, TIMES) for start in rng.uniform(-1.2, 1.2, (count, 2))])
    return clean + NOISE * rng.normal(size=clean.shape), clean


DATA = pg.Sequences(swings(5)[0], TIMES)


def fit(data=DATA, **options):
    return pg.fit(data, progress=False, **options)


@cache
def built_in(model, order=None):
    return fit(model=model, order=order)


def error_and_coverage(result, y=None, clean=None):
    if y is None:
        y, clean = swings(6, seed=1)
    paths = result.predict(pg.Sequences(y, TIMES), context=8, num_samples=96).noise_free[:, :, 8:]
    low, high = np.quantile(paths, [0.05, 0.95], axis=0)
    truth = clean[:, 8:]
    return np.sqrt(np.mean((paths.mean(0) - truth) ** 2)), np.mean((low <= truth) & (truth <= high))


def assert_as_good(result, *rows, factor=1.5):
    error, coverage = error_and_coverage(result, *rows)
    assert result.plan.guide_start == "laplace"
    assert error < factor * error_and_coverage(built_in("ode"))[0] and coverage > 0.7


class EmptyODE(GPODE):
    pass


class EmptySDE(GPSDE):
    pass


class AddsZero(GPODE):
    def dynamics(self, sites):
        return super().dynamics(sites).plus("nothing", lambda x: 0 * x)


@pytest.mark.parametrize(
    ("model", "base"),
    [
        (EmptyODE, ("ode",)),
        (AddsZero, ("ode",)),
        (EmptySDE, ("sde",)),
        (ROOT / "models" / "gp_ode.py", ("ode",)),
        (ROOT / "models" / "gp_sde.py", ("sde",)),
        (ROOT / "models" / "gp_ode_second_order.py", ("ode", 2)),
    ],
)
def test_a_program_that_changes_nothing_has_the_built_in_posterior(model, base):
    result, usual = fit(model=model), built_in(*base)
    assert result.log_evidence() == pytest.approx(usual.log_evidence(), abs=1e-3)
    ours, theirs = (one.predict(context=6, num_samples=32).noise_free for one in (result, usual))
    assert_allclose(ours, theirs, atol=NOISE / 10)


def test_a_written_out_model_censors_zeros_as_the_built_in_one_does():
    data, scores = pg.Sequences(DATA.y.clip(0), TIMES), []
    for kind in ("ode", runpy.run_path(str(ROOT / "models/gp_ode.py"))["FirstOrder"]):
        model = pg.build_model(data, model=kind, order=1, latent_dim=2, guide_start="guess")
        torch.manual_seed(0)
        trace = pyro.poutine.trace(model.unchecked()).get_trace(model.batch(data))
        scores.append(trace.nodes["obs"]["fn"].log_prob(trace.nodes["obs"]["value"]).sum())
    torch.testing.assert_close(*scores)


@pytest.mark.parametrize("model", ["ode", "sde"])
def test_pyros_predictive_agrees_with_predict(model):
    result, new = built_in(model), pg.Sequences(swings(3, seed=1)[0], TIMES)
    batch = result.model.batch(new, context=8).unobserved()
    drawn = Predictive(result.model, guide=result.guide, num_samples=200, parallel=True)(batch)
    theirs = result.model.scaling.restore(drawn["obs"].reshape(200, *new.y.shape).numpy())
    ours = result.predict(new, context=8, num_samples=200).samples
    assert np.sqrt(np.mean(((ours.mean(0) - theirs.mean(0)) / ours.std(0)) ** 2)) < 0.15
    assert np.mean(theirs.std(0) / ours.std(0)) == pytest.approx(1, abs=0.08)


def auto(family):
    return lambda model, data: pg.guides.autoguide(family, model, data)


GUIDES = {
    **{name: {"guide": name} for name in ("per-sequence", "map", "shooting")},
    **{name: {"inducing_guide": name} for name in ("mean-field", "diagonal", "full")},
    **{name: {"guide": ROOT / "guides" / f"{name}.py"} for name in ("encoder", "flow", "low_rank")},
    "auto-normal": {"guide": auto(AutoNormal)},
    "auto-low-rank": {"guide": auto(AutoLowRankMultivariateNormal)},
}


def elbo(model, guide, data):
    torch.manual_seed(0)
    objective = Trace_ELBO(64, max_plate_nesting=1, vectorize_particles=True)
    with torch.no_grad():
        return -objective.loss(model, guide, model.batch(data))


@pytest.mark.parametrize("name", GUIDES)
def test_each_guide_starts_at_the_optimum_and_finds_its_way_back(name):
    data = pg.Sequences(swings(2)[0][:, :12] / 4, TIMES[:12])
    model, guide = pg.build(data, model="ode", prior="linear", **GUIDES[name])
    best = elbo(model, guide, data)
    assert name in ("map", "shooting") or best > model.fitted_to.log_evidence - 5
    with torch.no_grad():
        for key, value in guide.field.named_parameters():
            value += 1.5 * ("loc" in key)
    assert elbo(model, guide, data) < best - 4
    result = fit(data, model=model, guide=guide, steps=70, learning_rate=0.08)
    assert elbo(result.model, result.guide, data) > best - 1.5


def test_svi_teaches_the_encoder():
    model, guide = pg.build(DATA, model="ode")
    Trace_ELBO().differentiable_loss(model, guide, model.batch(DATA)).backward()
    assert guide.states.encoder.out.weight.grad.abs().sum() > 0


@pytest.mark.slow
def test_a_flow_comes_nearer_to_a_skewed_posterior_than_a_gaussian():
    t = np.linspace(0, 3, 7)
    y = np.exp(-2 * t) + 0.12 * np.random.default_rng(0).normal(size=(2, 7))
    data, options = pg.Sequences(y[..., None], t), {"model": "ode", "prior": "linear", "order": 1}
    options |= {"steps": 600, "particles": 32}
    # Both take the same guide of the states, so that they differ in the flow alone.
    gaussian = fit(data, guide="amortized", inducing_guide="full", **options)
    flow = fit(data, guide=ROOT / "guides" / "flow.py", **options)
    exact, *others = (
        one.parameters(2000)["inducing_linear"][:, 0, 0]
        for one in (gaussian.nuts(num_samples=500, warmup=300), gaussian, flow)
    )
    assert abs(stats.skew(exact)) > 0.4
    assert stats.wasserstein_distance(exact, others[1]) < stats.wasserstein_distance(
        exact, others[0]
    )


class Cauchy(pg.kernels.ScalarKernel):
    name, extra_noise = "cauchy", 2

    def correlation(self, squared_distance):
        return 1 / (1 + squared_distance / 2)

    def frequencies(self, normal, extra):
        return normal * extra.square().mean(-1, keepdim=True).sqrt()


@pytest.mark.parametrize(
    "prior", ["rbf", "hamiltonian", "divergence-free+curl-free", "rotation+rbf", Cauchy()]
)
def test_any_prior_gets_the_full_fit(prior):
    assert_as_good(fit(prior=prior), factor=1.8)


def test_the_true_prior_has_more_evidence():
    assert fit(prior="hamiltonian").log_evidence() > fit(prior="rbf").log_evidence() + 3


def test_hyperparameters_with_priors_stay_in_doubt_and_cost_nothing():
    vague = dist.LogNormal(1.0, 1.0)
    result = fit(prior=pg.kernels.RBF(lengthscale=vague, variance=vague), model="ode")
    spread = np.log(result.parameters(400)["lengthscale_rbf"]).std(0)
    assert ((spread > 0.08) & (spread < 1)).all()
    assert_as_good(result, factor=1.8)


class Rubbing(GPODE):
    def dynamics(self, sites):
        friction = pyro.sample("friction", dist.LogNormal(-2.0, 1.0))
        rate = friction[..., None] * self.scaling.unit * torch.tensor([0.0, -1.0])
        return super().dynamics(sites).plus("friction", lambda x: rate * x)


def test_a_site_in_the_field_is_fitted_with_the_weights():
    data = pg.Sequences(swings(5, friction=0.3)[0], TIMES)
    friction = fit(data, model=Rubbing, prior="hamiltonian").parameters(400)["friction"]
    assert abs(friction.mean() - 0.3) < 3 * friction.std() < 0.06


def test_a_site_that_the_gp_can_stand_in_for_keeps_its_doubt():
    result = fit(pg.Sequences(swings(5, friction=0.15)[0], TIMES), model=Rubbing)
    assert np.log(result.parameters(400)["friction"]).std() > 0.5
    assert_as_good(result, *swings(6, seed=1, friction=0.15))


class OwnNoise(GPODE):
    def emit(self, path, batch):
        values = dist.StudentT(5.0, self.decode(path), self.spread[..., None, None])
        return pyro.sample(
            "obs", values.mask(batch.mask).to_event(2), obs=batch.y if batch.scored else None
        )

    def dynamics(self, sites):
        self.spread = pyro.sample("spread", dist.HalfNormal(1.0))
        return super().dynamics(sites)


def test_a_written_likelihood_with_its_own_noise_passes_over_wild_values():
    y = swings(5)[0]
    y[1, 7, 0] += 2
    result = fit(pg.Sequences(y, TIMES), model=OwnNoise)
    spread = result.parameters(400)["spread"] * y.std()
    assert 0.7 * NOISE < spread.mean() < 1.1 * NOISE and spread.std() < 0.1 * NOISE
    assert_as_good(result)


def test_each_sequences_own_sites_and_their_spread_are_found():
    y = swings(8)[0]
    offsets = 0.2 * np.random.default_rng(3).normal(size=(8, 1, 2))
    data = pg.Sequences(y + offsets, TIMES)
    drawn = fit(data, model=ROOT / "models" / "sensor_offsets.py").parameters(100)
    found = drawn["offset"].mean(0) * data.y.std((0, 1))
    assert_allclose(found - found.mean(0), offsets[:, 0] - offsets.mean(0), atol=0.06)
    assert 0.12 < np.median(drawn["offset_spread"]) * data.y.std() < 0.3


class Network(GPODE):
    def __init__(self, *parts):
        super().__init__(*parts)
        layers = torch.nn.Linear(2, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)
        self.network = torch.nn.Sequential(*layers)

    def field(self, sites):
        return replace(super().field(sites), terms={"network": (Function(self.network),)})


class Stored(GPODE):
    def dynamics(self, sites):
        friction = pyro.param("friction", torch.tensor(0.01))
        rate = friction * self.scaling.unit * torch.tensor([0.0, -1.0])
        return super().dynamics(sites).plus("friction", lambda x: rate * x)


class Slowed(GPODE):
    def dynamics(self, sites):
        usual = super().dynamics(sites)
        return usual.plus("slower", lambda x: -0.2 * torch.sigmoid(x) * usual.field(x))


@pytest.mark.parametrize("model", [Network, Slowed])
def test_a_field_that_is_no_sum_of_the_terms_is_fitted_too(model):
    result = fit(model=model)
    assert result.plan.guide_start == "laplace"
    assert error_and_coverage(result)[0] < 2 * error_and_coverage(built_in("ode"))[0]


def test_a_pyro_param_is_fitted_and_stored(tmp_path):
    data, new = pg.Sequences(swings(5, friction=0.3)[0], TIMES), swings(6, 1, friction=0.3)
    result = fit(data, model=Stored, prior="hamiltonian", out=tmp_path / "run")
    assert_as_good(result, *new)
    again = pg.load(tmp_path / "run", model=Stored)
    assert error_and_coverage(again, *new) == error_and_coverage(result, *new)


@pytest.mark.parametrize("decoder", [None, "mlp"])
def test_many_channels_show_their_few_states(decoder):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2, 12)) / 2
    clean = np.concatenate([swings(5)[1], swings(6, seed=1)[1]]) @ mixing
    y = clean + NOISE * rng.normal(size=clean.shape)
    y[0, 3:9, :4] = np.nan
    result = fit(pg.Sequences(y[:5], TIMES), decoder=decoder)
    assert result.plan.latent_dim == 2
    assert_as_good(result, y[5:], clean[5:], factor=1)


@pytest.mark.parametrize("model", ["ode", "sde"])
def test_a_state_prior_loses_nothing(model):
    assert_as_good(fit(model=model, state_prior=dist.StudentT(4.0, 0.0, 1.5)))


def shaken():
    rng, state, rows = np.random.default_rng(0), 0.0, []
    for _ in range(120):
        state = 0.8 * state + rng.normal()
        rows.append(state + 0.1 * rng.normal())
    return pg.Sequences(np.array(rows)[None, :, None], np.arange(120.0))


@pytest.mark.parametrize("swap", [{"guide": "per-sequence"}, {"prior": "matern52"}])
def test_an_option_does_not_force_the_ode(swap):
    plan = fit(shaken(), latent_dim=1, **swap).plan
    assert plan.model == "sde" and all(getattr(plan, k) == value for k, value in swap.items())


@pytest.mark.parametrize("prior", ["polynomial", "linear", "polynomial+rbf"])
def test_a_prior_that_is_given_stays(prior):
    result = fit(shaken(), prior=prior, latent_dim=1)
    assert "+".join(term.name for term in result.model.process.terms) == prior == result.plan.prior


def test_a_model_that_saw_the_held_out_rows_is_fitted_again_without_them():
    y = swings(6)[0]
    y[-1] *= 3
    data = pg.Sequences(y, TIMES)
    result = fit(data, model=pg.build_model(data, model="ode", order=1), holdout="sequences:1")
    assert result.model.fitted_to.data == result.data.fingerprint
    assert_allclose(result.parameters()["noise"].mean(0), NOISE, rtol=0.3)


class Averaging(GPODE):
    def emit(self, path, batch):
        return super().emit((path + path.roll(1, -2)) / 2, batch)


def test_the_plan_and_the_summary_say_why_there_was_no_laplace_fit():
    result = fit(model=Averaging, steps=2)
    assert result.plan.guide_start == "guess"
    assert "other rows" in result.plan.reasons["guide_start"] and "rough guess" in str(result)


def test_compare_shows_the_parts_that_differ():
    new = pg.Sequences(swings(2, seed=1)[0], TIMES)
    table = pg.compare({kind: built_in(kind) for kind in ("ode", "sde")}, new, num_samples=16)
    assert table["model"].to_dict() == {"ode": "ode", "sde": "sde"} and "order" not in table
