"""Users' equations: what they may name, dosing regimens, and the checks after a fit."""

import json

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from pyro_gpode.fitting.svi.trainer import Trainer
from tests.examples import QUICK, spirals
from tests.models.test_subjects import drug

pytestmark = pytest.mark.filterwarnings("ignore:From .* leaves the region")

ALONE = {"prior": "none", "progress": False}
RATE = dist.LogNormal(0.0, 1.0)


def noisy(values, noise=0.01):
    return values + noise * np.random.default_rng(0).normal(size=np.shape(values))


def median(result, name):
    return np.median(result.parameters()[name])


def test_functions_get_fixed_numbers_the_time_and_inputs_and_may_give_a_start():
    t = np.linspace(3, 8, 30)
    level = 2 * 1.5 * np.exp(-0.1 * 0.5 * (t**2 - 9))
    frame = pd.DataFrame({"time": t, "y": noisy(level + t), "weight": 1.5})
    physics = pg.Physics(
        lambda x, u, t, k, half: -(2 * half * k * t)[..., None] * x,
        {"k": RATE, "first": RATE, "half": 0.5},
        states={"x": lambda first, weight: first * weight},
        observe=lambda x, u, t: x[..., 0] + t,
    )
    result = pg.fit(pg.read(frame, inputs="weight"), physics=physics, model="ode", **ALONE)
    assert result.plan.solver == "auto" and result.diagnostics.solver_error < 0.01
    assert [median(result, "k"), median(result, "first")] == pytest.approx([0.1, 2], rel=0.01)


def test_a_parameter_may_be_called_t_and_an_unknown_name_is_refused():
    t = np.linspace(0, 4, 20)
    data = pg.Sequences(noisy(np.exp(-t / 2))[None, :, None], t)
    physics = pg.Physics(lambda x, u, t: -x / t[..., None], {"t": RATE}, {"y0": 1.0})
    assert median(pg.fit(data, physics=physics, **ALONE), "t") == pytest.approx(2, rel=0.02)
    with pytest.raises(pg.UsageError, match="takes 'dose', which is none of"):
        pg.fit(data, physics=pg.Physics(lambda x, u, k, dose: -x, {"k": RATE}), **ALONE)


@pytest.mark.parametrize("order", [1, 2])
def test_unnamed_physics_gets_natural_units_under_log_but_not_in_an_old_run(order, tmp_path):
    t = np.linspace(0, 4, 20)
    data = pg.Sequences(50 * np.exp(noisy(-t / 2))[None, :, None], t)
    parts = {"physics": pg.Physics(lambda x, u: -x[..., :1] / 2 + 0.1 * x[..., -1:])}
    options = {"log": True, "order": order, "latent_dim": order, "out": tmp_path}
    result = pg.fit(data, **parts | options | QUICK)
    x, speed = np.log(20), -0.3
    state = [x, speed][:order]
    expected = -0.4 if order == 1 else -0.5 + 0.1 * speed - speed**2
    assert result.field([state], term="physics")[0, 0, -1] == pytest.approx(expected, rel=1e-4)
    about = json.loads((path := tmp_path / "settings.json").read_text())
    del about["scaling"]["natural_physics"]
    path.write_text(json.dumps(about))
    saved = torch.load(tmp_path / "checkpoint.pt")
    torch.save(saved | {"signature": None}, tmp_path / "checkpoint.pt")
    before = pg.load(tmp_path, **parts).field([state], term="physics")[0, 0, -1]
    assert before == pytest.approx(-x / 2 + 0.1 * state[-1], rel=1e-4)


def test_unnamed_physics_keeps_its_parameter_beside_a_gp_that_learns_the_friction():
    t = np.linspace(0, 8, 40)
    path = solve_ivp(
        lambda _, x: [x[1], -2 * np.sin(x[0]) - 0.2 * x[1]], (0, 8), [2.5, 0], t_eval=t, rtol=1e-8
    )
    physics = pg.Physics(
        lambda x, u, g: torch.stack([x[..., 1], -g * x[..., 0].sin()], -1), {"g": RATE}
    )
    result = pg.fit(
        pg.Sequences(noisy(path.y.T, 0.03)[None], t),
        physics=physics,
        num_inducing=8,
        progress=False,
    )
    low, high = np.percentile(result.parameters()["g"], [1, 99])
    assert 1.7 < low < 2 < high < 2.3
    assert result.field([[0, 1.0]], term="rbf")[:, 0, 1].mean() == pytest.approx(-0.2, abs=0.06)


def regimen(samples, **dose):
    first = pd.DataFrame([{"ID": 1, "TIME": 0.0, "AMT": 100.0} | dose])
    return pd.concat(
        [first, pd.DataFrame({"ID": 1, "TIME": samples, "DV": 1.0 + np.arange(len(samples))})],
        ignore_index=True,
    )


def test_further_doses_are_as_if_written_out_after_the_samples_at_their_time():
    short = regimen([0.1, 0.3, 0.7], ADDL=3, II=0.1)
    doses = pd.DataFrame({"ID": 1, "TIME": [0.1, 0.2, 0.3], "AMT": 100.0})
    whole = pd.concat([short.drop(columns=["ADDL", "II"]), doses], ignore_index=True)
    assert pg.read(short).fingerprint == pg.read(whole).fingerprint


@pytest.mark.parametrize("infusion", [{"RATE": 25}, {"DUR": 4}, {"RATE": 25, "DUR": 4}])
def test_infusions_that_overlap_add_up(infusion):
    data = pg.read(regimen([1, 5, 9], ADDL=1, II=3, **infusion))
    assert data.labels.inputs == ["AMT rate", "AMT"] and not data.u[..., 1].any()
    rates = dict(zip(data.t[0], data.u[0, :, 0], strict=True))
    assert rates == {0: 25, 1: 25, 3: 50, 4: 25, 5: 25, 7: 0, 9: 0}


@pytest.mark.parametrize(
    ("dose", "said"),
    [
        ({"RATE": -2}, "RATE .* below 0"),
        ({"RATE": 25, "DUR": 9}, "RATE .* disagrees"),
        ({"RATE": 25, "AMT": 0}, "RATE .* no amount"),
        ({"ADDL": 1.5, "II": 2}, "ADDL .* whole number"),
        ({"ADDL": 1e12, "II": 2}, "further doses"),
        ({"ADDL": 2, "II": "daily"}, "II .* no number"),
    ],
)
def test_a_regimen_in_doubt_is_refused(dose, said):
    with pytest.raises(pg.UsageError, match=said):
        pg.read(regimen([1, 2], **dose))


def test_a_fit_to_an_infusion_forecasts_a_bolus():
    t = np.array([1.0, 2, 3, 5, 7, 10, 14])
    table = regimen(t, DUR=4)
    amounts = 25 / 0.2 * (np.exp(-0.2 * (t - 4).clip(0)) - np.exp(-0.2 * t))
    table.loc[1:, "DV"] = noisy(amounts / 10)
    result = pg.fit(table, physics=drug(), **ALONE)
    bolus = result.predict(regimen(t), context=0, until=20).mean[0, 1:8, 0]
    np.testing.assert_allclose(bolus, 10 * np.exp(-0.2 * t), rtol=0.02)
    assert not result.simulate(None, [0, 1, 2]).latent.any()


def oral(state, inputs, ka, ke):
    return torch.stack([-ka * state[..., 0], ka * state[..., 0] - ke * state[..., 1]], -1)


def oral_problem(prior, absorption=2.0):
    t = np.array([0, 0.3, 0.6, 1, 2, 3, 5, 8, 12])
    level = absorption / (absorption - 0.3) * (np.exp(-0.3 * t) - np.exp(-absorption * t))
    physics = pg.Physics(
        oral,
        {"ka": prior, "ke": prior, "volume": prior},
        {"depot": 1.0, "central": 0.0},
        observe=lambda state, inputs, volume: state[..., 1] / volume,
    )
    return pg.Sequences(noisy(level)[None, :, None], t), physics


def test_modes_that_fit_equally_well_are_named(tmp_path):
    data, physics = oral_problem(dist.LogNormal(-1.0, 3.0))
    with pytest.warns(UserWarning, match="Several modes .* ka = .* ke = "):
        pg.fit(data, physics=physics, out=tmp_path, **ALONE)
    assert "Several modes" in str(pg.load(tmp_path, physics=physics))


def test_steps_that_are_too_long_are_shortened_or_else_warned_of(tmp_path):
    t = np.arange(12.0)
    data = pg.Sequences(noisy(np.stack([np.sin(1.5 * t), np.cos(1.5 * t)], -1), 0.003)[None], t)
    turning = pg.Physics(
        lambda x, u, speed: speed[..., None] * torch.stack([x[..., 1], -x[..., 0]], -1),
        {"speed": dist.LogNormal(0.4, 0.1)},
        {"y0": 0.0, "y1": 1.0},
    )
    options = {"physics": turning, "solver": "rk4", "prior": "none", "guide_start": "laplace"}
    with pytest.warns(UserWarning, match="solver is off .* --solver auto"):
        coarse = pg.fit(data, model="ode", max_step=1.0, progress=False, **options)
    assert coarse.diagnostics.solver_error > 0.5

    def build_model(data):
        model = pg.build_model(data, model="ode", **options)
        return model.with_plan(model.plan.because("a guess", max_step=1.0))

    result = pg.fit(data, model=build_model, out=tmp_path, progress=False)
    assert result.diagnostics.solver_error < 0.2
    assert median(result, "speed") == pytest.approx(1.5, abs=1e-3)
    assert pg.load(tmp_path, model=build_model).plan.max_step == result.plan.max_step < 1


def test_training_that_collapses_goes_back_to_its_last_good_state(monkeypatch):
    step = Trainer.step

    def spoilt(trainer, keep=False):
        if trainer.done == 20:
            trainer.fitted.model.likelihood.log_noise.data.fill_(-20)
        return step(trainer, keep)

    monkeypatch.setattr(Trainer, "step", spoilt)
    result = pg.fit(spirals(), **QUICK | {"model": "ode", "guide_start": "guess", "steps": 45})
    assert result.history[20:30].isnan().all() and result.history[30:].isfinite().all()
    assert result.model.likelihood.noise.min() > 0.01


@pytest.mark.parametrize("saturates", [True, False])
def test_the_gp_earns_its_place_only_where_the_equations_miss_something(saturates):
    t, starts = np.linspace(0, 6, 10), np.array([[1.0], [4], [9]])
    levels = (starts**0.5 - 0.15 * t) ** 2 if saturates else starts * np.exp(-0.2 * t)
    data = pg.Sequences(noisy(levels, 0.03)[..., None], t)
    physics = pg.Physics(
        lambda x, u, k: -k[..., None] * x, {"k": RATE}, {"y0": dist.LogNormal(1.0, 1.0)}
    )
    alone, helped = (
        pg.fit(data, physics=physics, **ALONE),
        pg.fit(data, physics=physics, progress=False),
    )
    assert (helped.log_evidence() > alone.log_evidence()) == saturates
    _, known, added = pg.plots.missing_terms(helped).axes[0].lines
    true = -0.3 * known.get_xdata().clip(0) ** 0.5 if saturates else -0.2 * known.get_xdata()
    assert np.median(abs(known.get_ydata() + added.get_ydata() - true)) < 0.02


def test_parameters_that_trade_off_along_a_bent_ridge_get_their_exact_intervals():
    """The data gives only the sum of two rates, so their priors decide how it is shared."""
    t = np.linspace(0, 3, 30)
    y = np.exp(-t) + np.random.default_rng(0).normal(0, 0.005, 30)
    two_exits = pg.Physics(
        lambda state, inputs, a, b: -(a + b)[..., None] * state,
        {"a": RATE, "b": RATE},
        states={"y0": 1.0},
    )
    result = pg.fit(pg.Sequences(y[None, :, None], t), physics=two_exits, **ALONE)
    a = torch.linspace(1e-4, 1 - 1e-4, 5000)
    shares = (RATE.log_prob(a) + RATE.log_prob(1 - a)).softmax(0).cumsum(0)
    exact = a[torch.searchsorted(shares, torch.tensor([0.05, 0.5, 0.95]))]
    found = np.percentile(result.parameters(2000)["a"], [5, 50, 95])
    assert found == pytest.approx(exact.numpy(), abs=0.03)
    assert result.diagnostics.pareto_k < 0.7


@pytest.mark.parametrize("likelihood", ["negative-binomial", "gaussian"])
def test_whole_numbers_are_counts_only_if_their_noise_grows_with_them(likelihood):
    rng, t = np.random.default_rng(0), np.linspace(0, 4, 40)
    level = 1000 * np.exp(-t)
    y = rng.normal(level, 3).round() if likelihood == "gaussian" else rng.poisson(level)
    decay = pg.Physics(
        lambda state, inputs, k: -k[..., None] * state, {"k": RATE}, states={"y0": 1000.0}
    )
    result = pg.fit(pg.Sequences(y[None, :, None], t), physics=decay, **ALONE)
    assert result.plan.likelihood == likelihood
    assert result.parameters()["k"].mean() == pytest.approx(1, abs=0.03)
