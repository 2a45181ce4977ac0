"""What every guide, prior and model file has to do."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from torch.testing import assert_close

import pyro_gpode as pg
from tests.examples import PRIORS, QUICK, ROOT, SMALL, images, spirals


def auto(family, **options):
    return lambda model, data: pg.guides.autoguide(family, model, data, **options)


GUIDES = {name: name for name in ("amortized", "per-sequence", "map", "shooting")}
GUIDES |= {"auto-field": auto(autoguide.AutoLowRankMultivariateNormal, states="amortized", rank=2)}
GUIDES |= {"auto-normal": auto(autoguide.AutoNormal, init_scale=0.01)}
GUIDES |= {"auto-full": auto(autoguide.AutoMultivariateNormal, init_scale=0.01)}


def keeps_the_contract(data, folder, own=(), **options):
    """It trains, forecasts old and new sequences with spread, and comes back from a folder."""
    result = pg.fit(data[:-1], **options)
    # A step is skipped if its draw of a polynomial field runs away, as on so few rows it may.
    assert result.history.isfinite().float().mean() >= 0.5
    result.save(folder)
    loaded = pg.load(folder, **{name: options[name] for name in own})
    assert np.isfinite(result.predict(num_samples=2).samples).all()
    found, again = (r.predict(data[-1], context=4, num_samples=3) for r in (result, loaded))
    assert found.samples.shape == (3, *data[-1].y.shape) and found.latent[:, 0, -1].std(0).min() > 0
    np.testing.assert_array_equal(found.samples, again.samples)
    return result


@pytest.mark.parametrize("prior", [*PRIORS, "divergence-free+curl-free"])
@pytest.mark.parametrize("guide", ["amortized", "per-sequence", "map", "shooting"])
def test_every_guide_with_every_prior(guide, prior, tmp_path):
    keeps_the_contract(spirals(rows=8), tmp_path, guide=guide, prior=prior, **QUICK | {"steps": 2})


@pytest.mark.parametrize("prior", PRIORS)
def test_the_sde_with_every_prior(prior, tmp_path):
    keeps_the_contract(spirals(rows=6), tmp_path, model="sde", prior=prior, **QUICK | {"steps": 2})


@pytest.mark.parametrize("kind", ["ode", "sde"])
@pytest.mark.parametrize("name", list(GUIDES)[4:])
def test_guides_from_pyro(name, kind, tmp_path):
    options = QUICK | {"guide": GUIDES[name], "model": kind, "particles": 2}
    keeps_the_contract(spirals(rows=10), tmp_path, ["guide"], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"inducing_guide": "diagonal", "solver": "dopri5"},
        {"inducing_guide": "full", "order": 2, "restarts": 2},
        {"likelihood": "student-t", "decoder": "mlp", "time_input": True},
        {"model": "sde", "diffusion": "marginal", "period": 3, "moments": "linearized"},
        {"model": "sde", "likelihood": "student-t", "guide": "map"},
    ],
)
def test_other_options(options, tmp_path):
    keeps_the_contract(spirals(rows=8), tmp_path, **QUICK | options)


@pytest.mark.parametrize("options", [{"model": "sde"}, {"order": 2}, {"guide": "per-sequence"}])
def test_images(options, tmp_path):
    keeps_the_contract(images(), tmp_path, encoder="conv", **QUICK | options)


def files_in(folder):
    paths = sorted((ROOT / folder).glob("*.py"))
    return [pytest.param(path, id=path.stem) for path in paths]


def data_for(model):
    return images(3, 6) if model.stem.startswith("digits") else spirals(rows=6)


BRIEF = {"steps": 2, "batch_size": 2, "particles": 1, "progress": False}


@pytest.mark.parametrize("guide", files_in("guides"))
@pytest.mark.parametrize("model", [m for m in files_in("models") if m.id != "neural_ode"])
def test_every_model_file_with_every_guide_file(model, guide, tmp_path):
    parts = {"model": model, "guide": guide}
    keeps_the_contract(data_for(model), tmp_path, parts, **parts | BRIEF)


@pytest.mark.slow
@pytest.mark.parametrize("model", files_in("benchmarks/presets"))
def test_the_benchmarks_presets(model, tmp_path):
    keeps_the_contract(data_for(model), tmp_path, ["model"], model=model, **BRIEF)


def test_the_seed_reaches_a_model_file():
    path, data = ROOT / "models" / "digits_gp_ode.py", images()
    first, second = (pg.build_model(data, model=path, seed=s).decoder.out.weight for s in (0, 1))
    assert not torch.equal(first, second)


def test_priors_on_the_state_and_the_hyperparameters(tmp_path):
    prior = pg.kernels.RBF(lengthscale=dist.LogNormal(0.0, 0.3), variance=dist.Gamma(2.0, 2.0))
    options = {"prior": prior, "state_prior": dist.StudentT(4.0, 0.0, 1.0)}
    result = keeps_the_contract(spirals(), tmp_path, options, **options | QUICK | {"particles": 2})
    assert result.parameters(8)["lengthscale_rbf"].std(0).min() > 0


def test_known_physics_is_found_in_the_users_units():
    def turn(state, inputs, rate):
        x, y = state.unbind(-1)
        return torch.stack([-rate * y, rate * x], -1) - 0.005 * state

    data = spirals(4, 8, 0.02)
    physics = pg.Physics(turn, {"rate": dist.LogNormal(np.log(0.07), 0.5)})
    options = QUICK | {"physics": physics, "prior": "rbf", "variance": 1e-6, "steps": 100}
    result = pg.fit(pg.Sequences(50 * data.y, 10 * data.t), **options)
    assert result.parameters()["rate"].mean() == pytest.approx(0.1, rel=0.05)


class Drift(pg.kernels.WeightKernel):
    """A constant field, under which the whole model is linear and Gaussian."""

    def weight_shape(self, inputs, outputs):
        return 1, outputs

    def affine(self, weights, inputs):
        return torch.nn.functional.pad(weights, (0, 0, inputs, 0))


def test_a_guide_and_nuts_recover_an_exact_posterior():
    data = pg.Sequences(np.array([0.1, 0.9, 0.7, 1.6, 1.5])[None, :, None])
    model = pg.build_model(data, prior=Drift(), latent_dim=1, guide_start="guess", **SMALL)
    model.requires_grad_(False)
    model.likelihood.log_noise.fill_(np.log(0.5))
    guide = auto(autoguide.AutoMultivariateNormal, init_scale=0.2)
    result = pg.fit(data, model=model, guide=guide, steps=400, particles=32, progress=False)

    batch, noise = model.batch(data), model.likelihood.noise.item()
    design = torch.stack([batch.t[0].float(), torch.ones(5)], 1)
    covariance = (design.T @ design / noise**2 + torch.eye(2)).inverse()
    mean = covariance @ design.T @ batch.y[0, :, 0] / noise**2
    sampled = result.nuts(80, 30, progress=False)
    for fit, slack in ((result, 0.15), (sampled, 0.35)):
        path = model.process.units.state.to_model(torch.tensor(fit.predict(num_samples=600).latent))
        path, spread = path[:, 0, :, 0].float(), (design @ covariance @ design.T).diag().sqrt()
        assert ((path.mean(0) - design @ mean).abs() < slack * spread).all()
        assert_close(path.std(0), spread, rtol=slack, atol=0)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"prior": "divergence-free", "order": 2}, "Use --order 1"),
        ({"prior": "hamiltonian", "latent_dim": 3}, "even --latent-dim"),
        ({"prior": "rbff"}, "Choose from"),
        ({"model": "sde", "guide": "shooting"}, "another --guide"),
        ({"likelihood": "poisson"}, "poisson"),
        ({"log": True}, "--log"),
        ({"solver": "dopri5", "backend": "fused"}, "--backend auto"),
        ({"time": "t"}, "pg.read"),
        ({"physics": pg.Physics(print), "latent_dim": 1}, "physics acts on them"),
        ({"stepz": 3}, "Did you mean 'steps'"),
    ],
)
def test_impossible_combinations_are_refused_before_anything_is_written(options, remedy, tmp_path):
    with pytest.raises(pg.UsageError, match=remedy):
        pg.fit(spirals(), out=tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()
