"""Named states, doses and populations, against closed forms."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_gpode as pg
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.models.likelihoods import NegativeBinomial

pytestmark = pytest.mark.filterwarnings("ignore:From .* leaves the region")

BRIEF = {"steps": 12, "particles": 2, "progress": False}
TIMES = np.array([1.0, 2, 4, 7, 9, 12])


def levels(rate, dose, t=TIMES):
    return dose * (np.exp(-rate * t) + (t > 6) * np.exp(-rate * (t - 6))) / 10


def table(rates, dose=100.0, noise=0.05):
    rng, rows = np.random.default_rng(0), []
    for subject, rate in enumerate(rates):
        rows += [(subject, 0, dose, np.nan), (subject, 6, dose, np.nan)]
        seen = levels(rate, dose) + noise * rng.normal(size=len(TIMES))
        rows += [(subject, t, 0, value) for t, value in zip(TIMES, seen, strict=True)]
    frame = pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"])
    return frame.sort_values(["ID", "TIME"], ignore_index=True)


def drug(**changes):
    return pg.Physics(
        lambda state, inputs, rate: -rate[..., None] * state,
        {"rate": dist.LogNormal(-1.5, 1.0), "volume": dist.LogNormal(2.0, 1.0)},
        **{
            "states": {"amount": 0.0},
            "observe": lambda state, inputs, volume: state / volume[..., None],
            "doses": {"AMT": "amount"},
        }
        | changes,
    )


RATES = 0.2 * np.exp(0.3 * stats.norm.ppf(np.linspace(0.05, 0.95, 8)))


@pytest.fixture(scope="module")
def population():
    physics = drug(varying=["rate"])
    return pg.fit(table(RATES), physics=physics, prior="none", steps=40, progress=False)


def test_each_subject_gets_its_own_rate(population):
    draws = population.parameters()
    np.testing.assert_allclose(draws["rate_by_sequence"].mean(0), RATES, rtol=0.04)
    assert draws["volume"].mean() == pytest.approx(10, rel=0.02)
    assert np.median(draws["rate_spread"]) == pytest.approx(np.log(RATES).std(), rel=0.3)


def test_a_new_subject_starts_at_the_population_and_narrows(population):
    new = table([0.3])
    forecasts = [population.predict(new, context=k, num_samples=32) for k in (0, 1, 3)]
    spreads = [forecast.std[0, -1, 0] for forecast in forecasts]
    assert spreads[0] > 1.5 * spreads[1] > 2 * spreads[2]
    assert forecasts[2].mean[0, -1, 0] == pytest.approx(levels(0.3, 100)[-1], rel=0.05)
    assert {"DV_mean", "amount_q95"} <= set(forecasts[0].to_frame())


def test_a_forecast_obeys_a_new_regimen(population):
    empty = table([0.2]).assign(DV=np.nan)
    usual, doubled = (
        population.predict(empty.assign(AMT=k * empty.AMT), until=20, num_samples=8).latent
        for k in (1, 2)
    )
    np.testing.assert_allclose(doubled, 2 * usual, rtol=1e-4)
    assert usual[:, 0, 1].min() > 50


def test_a_population_is_saved_summarized_and_updated(population, tmp_path):
    population.save(tmp_path / "run")
    loaded = pg.load(tmp_path / "run", physics=population.plan.physics)
    first, second = (run.predict(num_samples=4).samples for run in (population, loaded))
    np.testing.assert_array_equal(first, second)
    assert "rate_spread" in str(loaded)
    more = loaded.update(table([0.4]).assign(ID=99))
    assert more.parameters()["rate_by_sequence"].mean(0)[-1] == pytest.approx(0.4, rel=0.05)


def hierarchy():
    """Levels that grow at a rate of each subject's own, which is a linear Gaussian model."""
    rng, t = np.random.default_rng(1), np.array([0.0, 1, 2])
    y = (1 + 0.5 * rng.normal(size=(10, 1))) * t + 0.5 * rng.normal(size=(10, 3))
    physics = pg.Physics(
        lambda state, inputs, speed: speed[..., None] + 0 * state,
        {"speed": dist.Normal(0.0, 2.0)},
        states={"y0": 0.0},
        varying=["speed"],
    )
    result = pg.fit(pg.Sequences(y[..., None], t), physics=physics, prior="none", progress=False)
    noise = result.model.likelihood.noise.item() * result.model.scaling.scale[0]
    speed, log_spread = np.meshgrid(np.linspace(-1, 3, 200), np.linspace(-4, 1.5, 200))
    error = np.sqrt(np.exp(2 * log_spread) + noise**2 / (t @ t))
    density = stats.norm(speed, error).logpdf((y @ t / (t @ t))[:, None, None]).sum(0)
    density += stats.norm(0, 2).logpdf(speed) + stats.norm(np.log(0.6), 1).logpdf(log_spread)
    weights = np.exp(density - density.max())
    return result, {"speed": speed, "speed_spread": log_spread}, weights / weights.sum()


@pytest.mark.parametrize("method", ["guide", pytest.param("nuts", marks=pytest.mark.slow)])
def test_a_linear_population_gets_its_exact_posterior(method):
    result, grids, weights = hierarchy()
    draws = (result.nuts(progress=False) if method == "nuts" else result).parameters(600)
    draws["speed_spread"] = np.log(draws["speed_spread"])
    for name, grid in grids.items():
        mean = (weights * grid).sum()
        spread = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert draws[name].mean() == pytest.approx(mean, abs=0.3 * spread)
        assert draws[name].std() == pytest.approx(spread, rel=0.25)


@pytest.mark.filterwarnings("ignore:The NUTS chains")
def test_nuts_runs_on_doses_and_subjects(population):
    sampled = population.nuts(4, 8, 2, progress=False, num_chains=1)
    volumes = sampled.parameters(32)["volume"]
    assert volumes.mean() == pytest.approx(10, rel=0.05) and len(np.unique(volumes)) > 1
    assert np.isfinite(sampled.predict(table([0.3]), context=1, num_samples=2).mean).all()


@pytest.mark.filterwarnings("ignore:The SDE's filter")
@pytest.mark.parametrize(
    "options",
    [
        {"physics": drug(), "prior": "none", "model": "sde"},
        {"physics": drug(positive=True), "log": True, "num_inducing": 4, "lengthscale": 1.0},
        {"physics": drug(positive=True), "prior": "none", "model": "sde"},
        {"physics": drug(), "prior": "none", "solver": "dopri5", "steps": 3},
        {"latent_dim": 1, "prior": "linear", "effects": 1},
        {"latent_dim": 1, "prior": "linear", "effects": 1, "model": "sde"},
        {"latent_dim": 1, "model": "sde", "num_inducing": 4, "lengthscale": 1.0},
    ],
)
def test_doses_act_in_every_kind_of_model(options):
    data = pd.concat([table([0.2], dose).assign(ID=dose) for dose in (60, 100, 140)])
    result = pg.fit(data, **BRIEF | options)
    forecast = result.predict(table([0.2], 120.0), context=1, num_samples=32)
    mean = forecast.mean[forecast.data.observed][:, 0]
    np.testing.assert_allclose(mean, levels(0.2, 120), rtol=0.15)


@pytest.mark.parametrize("model", ["ode", "sde"])
def test_both_back_ends_give_doses_the_same_path_and_gradient(model):
    data, answers = pg.read(table([0.2, 0.3])), []
    for backend in ("fused", "torch"):
        options = {"steps": 1, "num_inducing": 4, "lengthscale": 1.0, "prior": "matern52+linear"}
        built, guide = pg.build(data, model=model, backend=backend, **options)
        torch.manual_seed(0)
        loss = pyro.infer.Trace_ELBO().differentiable_loss(built, guide, built.batch(data))
        answers.append((loss, *torch.autograd.grad(loss, guide.field.loc)))
    torch.testing.assert_close(*answers, rtol=0.02, atol=0.05)


def test_positive_states_stop_at_zero_and_learn_limits_the_gp():
    t = np.linspace(0, 2, 12)
    physics = pg.Physics(
        lambda state, inputs, drain: torch.stack([-drain + 0 * state[..., 0], state[..., 0]], -1),
        {"drain": dist.LogNormal(0.0, 0.5)},
        states={"y0": 3.0, "total": 0.0},
        positive=True,
        learn=["y0"],
    )
    data = pg.Sequences((3 - t + 0.01 * np.sin(40 * t))[None, :, None], t)
    result = pg.fit(data, physics=physics, num_inducing=4, lengthscale=1.0, **BRIEF)
    latent = result.predict(until=6, num_samples=16).latent
    assert latent.min() > 0 and np.median(latent[:, 0, -1, 0]) < 1e-6
    assert np.median(latent[:, 0, -1, 1]) == pytest.approx(4.5, rel=0.05)
    shares = result.residual_shares()
    assert shares["total"] == 0 and 0 < shares["y0"] < 0.1


def test_an_edit_reaches_a_population():
    class Shifted(pg.models.GPODE):
        def emit(self, path, batch):
            shift = pyro.sample("shift", dist.Normal(0.0, 0.01))
            return super().emit(path + shift[..., None, None], batch)

    result = pg.fit(table(RATES[:3]), model=Shifted, physics=drug(), prior="none", **BRIEF)
    assert result.parameters(4)["shift"].shape == (4, 3)


def test_the_negative_binomial_is_scipys():
    counts = pg.Sequences(np.array([[[3.0], [40], [0]]]))
    likelihood = NegativeBinomial(Scaling.from_data(counts, False, True, False))
    location, y = likelihood.location_of(torch.tensor([[12.0]])), torch.arange(50.0)[:, None]
    size = likelihood.noise.item() ** -2
    expected = stats.nbinom(size, size / (size + 12)).logpmf(y)
    np.testing.assert_allclose(likelihood(location).log_prob(y).detach(), expected, atol=1e-3)


NONMEM = """ID,TIME,AMT,DV,WT,EVID,DVID
1,0,100,0,70,1,cp
1,0,.,0,70,0,cp
1,1,.,4.5,70,0,cp
1,1,.,80,70,0,pca
2,0,50,.,60,1,cp
2,2,.,3.5,60,0,cp
"""


def test_the_pharmacometric_table_is_read_with_its_flags(tmp_path):
    (path := tmp_path / "drug.csv").write_text(NONMEM)
    data = pg.read(path, inputs="WT")
    assert (data.labels.channels, data.labels.inputs) == (["cp", "pca"], ["WT", "AMT"])
    np.testing.assert_array_equal(data.y[0, :, 0], [np.nan, 0, 4.5, np.nan])
    np.testing.assert_array_equal(data.u[:, :2], [[[70, 100], [70, 0]], [[60, 50], [60, 0]]])
    assert pg.read(path, **data.labels.reading).fingerprint == data.fingerprint
    assert pg.read(pd.read_csv(path, na_values="."), inputs="WT").fingerprint == data.fingerprint


@pytest.mark.parametrize("column", ["SS", "ADDL", "CENS", "EVID"])
def test_a_column_that_cannot_be_honoured_is_refused_by_name(column):
    frame = table([0.2]).assign(**{column: 0})
    frame.loc[0, column] = 7
    with pytest.raises(pg.UsageError, match=f"Column {column} cannot be honoured"):
        pg.read(frame)


@pytest.mark.parametrize(
    ("changes", "options", "said"),
    [
        ({"observe": None}, {}, "takes the parameter 'volume'"),
        ({"doses": {}}, {}, "which state 'AMT' adds to"),
        ({"varying": ["speed"]}, {}, "varying names 'speed'"),
        ({"states": {"amount": dist.Normal(0.0, 1.0)}, "positive": True}, {}, "below 0"),
        ({}, {"latent_dim": 3}, "--latent-dim"),
    ],
)
def test_a_mechanism_that_cannot_work_is_refused(changes, options, said):
    with pytest.raises(pg.UsageError, match=said):
        pg.fit(table([0.2]), physics=drug(**changes), **options)


def test_loading_follows_the_names(population, tmp_path):
    population.save(tmp_path / "run")
    physics = population.plan.physics
    others = dict(reversed(physics.parameters.items()))
    loaded = pg.load(tmp_path / "run", physics=replace(physics, parameters=others))
    for name in others:
        np.testing.assert_allclose(loaded.parameters()[name], population.parameters()[name])
    with pytest.raises(pg.UsageError, match="do not fit"):
        pg.load(
            tmp_path / "run", physics=replace(physics, states={"gut": 0.0}, doses={"AMT": "gut"})
        )


def test_flags_are_matched_by_their_whole_names_and_for_any_dose_column():
    frame = table([0.2]).rename(columns={"AMT": "DOSE"}).fillna(0).assign(MASS=70)
    assert pg.read(frame, doses="DOSE").observed.sum() == len(TIMES)
    with pytest.raises(pg.UsageError, match="Column SS"):
        pg.read(frame.assign(SS=1), doses="DOSE", inputs="MASS")
    with pytest.raises(pg.UsageError, match="Column CMT"):
        pg.read(frame.assign(CMT=frame.index), doses="DOSE")
    outputs = pg.read(frame.assign(DVID=2 - frame.index // 4), doses="DOSE")
    assert outputs.labels.channels == ["DV1", "DV2"]


def test_an_update_keeps_held_out_rows_with_their_doses():
    frame = table([0.2, 0.2])
    old = pg.fit(frame[frame.TIME < 12], holdout="tail:3", physics=drug(), prior="none", **BRIEF)
    assert old.update(frame[frame.TIME == 12]).data.fingerprint == pg.read(frame).fingerprint
    assert pg.read(frame.assign(AMT=2 * frame.AMT)).fingerprint != pg.read(frame).fingerprint
    with pytest.raises(pg.UsageError, match="no steady input"):
        old.equilibria({"AMT": 100})


@pytest.mark.filterwarnings("ignore:The .* (forecast|intervals|model)")
def test_subjects_with_one_sample_or_none_are_fitted_and_scored():
    frame = table([0.2] * 4)
    frame = frame[(frame.AMT > 0) | (frame.TIME == 2**frame.ID)]
    with pytest.warns(UserWarning, match="have no sample"):
        result = pg.fit(frame, physics=drug(), prior="none", **BRIEF)
    assert result.evaluate(num_samples=32)["scaled_mse"] < 0.2
