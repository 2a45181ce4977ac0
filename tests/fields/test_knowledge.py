"""Statements hold exactly in every draw, under each model and scale, and after loading."""

import dataclasses

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from pyro_gpode.analysis.sums import constant_sums
from pyro_gpode.cli import main
from pyro_gpode.fitting.starts.signs import conditioned
from pyro_gpode.statements import EXAMPLES, in_one_form

QUICK = {"steps": 2, "progress": False}
ODD, TOTAL = {"x": -1, "v": -1}, {"S": 1, "I": 1, "R": 1}
SCALES = [{}, {"scale": "sqrt"}, {"scale": "log"}, {"log": True}]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(rate, start, span, names, noise=0.02, rows=30):
    t = np.linspace(0, span, rows)
    clean = solve_ivp(lambda _, z: rate(*z), (0, span), start, t_eval=t, rtol=1e-8).y.T
    y = clean + noise * clean.std(0) * np.random.default_rng(0).normal(size=clean.shape)
    return pd.DataFrame(y, columns=list(names)).assign(time=t)


EPIDEMIC = table(
    lambda s, i, r: [-0.012 * s * i, 0.012 * s * i - 0.3 * i, 0.3 * i], [90, 5, 5], 10, "SIR"
)
SWING = table(lambda x, v: [v, -np.sin(x) - 0.2 * v], [1.5, 0], 10, "xv")
WELL = table(lambda x, v: [v, x - x**3 - 0.25 * v], [1.4, 0], 12, "xv", rows=40)
STATES = np.random.default_rng(1).uniform(0.1, 1, (7, 3))


def fitted(data, **options):
    """With the channels as the state, so that no time goes into choosing among hidden states."""
    return pg.fit(data, **QUICK, start="slopes", **options)


def reloaded(result, folder, **parts):
    result.save(folder / "run")
    return pg.load(folder / "run", **parts)


@pytest.mark.parametrize("model", ["ode", "sde"])
@pytest.mark.parametrize("scale", SCALES[::2] + SCALES[3:], ids=str)
def test_a_sum_is_conserved_and_an_absent_group_stays_absent(model, scale, tmp_path):
    stated = {"conserved": TOTAL, "per_capita": ["S", "I"]}
    result = reloaded(fitted(EPIDEMIC, model=model, latent_dim=3, **stated, **scale), tmp_path)
    assert result.plan.conserved == [TOTAL]
    t, start = np.linspace(0, 6, 7), {"S": 70, "I": 20, "R": 30}
    paths = result.simulate(start, t, num_samples=8).latent
    paths = np.exp(paths) if "log" in scale else paths
    assert np.ptp(paths[..., 0]) > 30
    np.testing.assert_allclose(paths.sum(-1), 120, rtol=2e-3 if scale else 1e-5)
    if "log" in scale:  # its states are logarithms, and never 0
        return
    rates = result.field(60 * STATES, num_samples=8)
    assert (
        abs(rates.sum(-1)).max() < (2e-2 if scale and model == "sde" else 1e-4) * abs(rates).max()
    )
    absent = result.simulate(start | {"I": 0}, (2 if scale else 20) * t, num_samples=8).latent
    assert abs(absent[..., 1]).max() < 1e-4


@pytest.mark.parametrize("model", ["ode", "sde"])
@pytest.mark.parametrize("scale", SCALES[:2], ids=str)
def test_a_derivative_a_symmetry_and_equilibria_hold_together(model, scale, tmp_path):
    stated = {"derivative": {"x": "v"}, "symmetry": ODD, "equilibrium": {"x": 1, "v": 0}}
    result = reloaded(fitted(WELL, model=model, latent_dim=2, **stated, **scale), tmp_path)
    states = 2 * STATES[:, :2] - 0.7
    rates, mirrored = (result.field(sign * states, num_samples=8) for sign in (1, -1))
    assert rates[..., 1].std(0).min() > 0
    np.testing.assert_allclose(rates[..., 0], np.tile(states[:, 1], (8, 1)), atol=1e-4)
    np.testing.assert_allclose(mirrored, -rates, rtol=1e-3, atol=1e-4)
    if model == "ode":
        np.testing.assert_allclose(result.field([[1, 0], [-1, 0]], num_samples=8), 0, atol=1e-4)
    else:
        assert not result.diffusion(states)[:, 0].any()
    if model == "ode" and not scale:
        t = np.linspace(0, 2, 41)
        paths = [result.simulate([s * 1.2, 0], t, num_samples=4).latent[:, 0] for s in (1, -1)]
        np.testing.assert_allclose(paths[0], -paths[1], atol=1e-4)
        slopes = np.gradient(paths[0][..., 0], t, axis=1)
        np.testing.assert_allclose(slopes[:, 1:-1], paths[0][:, 1:-1, 1], atol=5e-3)


def test_a_sum_is_conserved_also_where_a_part_is_kept_from_turning_negative():
    chain = table(lambda a, b, c: [-a, a - b / 2, b / 2], [10, 0.5, 0.5], 3, "SIR", noise=0.05)
    result = fitted(chain, model="sde", latent_dim=3, conserved=TOTAL)
    found = result.predict(until=12, only_future=True)
    assert found.latent.min() < -0.01 and min(found.noise_free.min(), found.samples.min()) >= 0
    assert np.ptp(found.noise_free.sum(-1), axis=-1).max() < 1e-3


def test_a_well_seen_on_one_side_gets_its_twin():
    assert WELL.x.min() > 0
    table = pg.fit(WELL, **QUICK, symmetry=ODD).equilibria(num_samples=16)
    stable = np.sort(table[table.stable > 0.5].x_mean)
    np.testing.assert_allclose(stable, [-1, 1], atol=0.05)


@pytest.mark.parametrize(
    "options",
    [
        {"prior": "matern32"},
        {"prior": "hamiltonian"},
        {"prior": "dissipative", "derivative": {"x": "v"}},
        {"guide": "per-sequence", "inducing_guide": "full"},
        {"solver": "auto"},
        {"latent_dim": 3},
        {"guide_start": "guess"},
        {"model": type("Empty", (pg.models.GPODE,), {})},
        {"physics": pg.Physics(lambda z, u: torch.stack([z[..., 1], -z[..., 0]], -1))},
    ],
    ids=lambda options: "-".join(options),
)
def test_statements_go_with_other_options(options):
    rests = [{"x": 0, "v": 0}, {"x": 0, "v": 0} if "physics" in options else {"x": np.pi, "v": 0}]
    result = fitted(
        SWING, symmetry=ODD, equilibrium=rests, **{"model": "ode", "latent_dim": 2} | options
    )
    field = result.model.field(result._posterior.sites(4))
    z = torch.randn(4, 5, result.plan.latent_dim)
    torch.testing.assert_close(field(-z), -field(z), atol=1e-4, rtol=1e-3)
    points = result.model.process.knowledge.equilibria.points.float().expand(4, -1, -1)
    assert field(points).abs().max() < 1e-3 * field(z).abs().max()
    if "guide_start" not in options and options.get("prior") != "hamiltonian":
        assert result.evaluate(num_samples=16)["scaled_mse"] < 0.05


def test_a_velocity_that_is_hidden_changes_sign_with_its_position():
    result = pg.fit(
        SWING[["time", "x"]], **QUICK, order=2, symmetry={"x": -1}, equilibrium={"x": 0}
    )
    field, z = result.model.field(result._posterior.sites(4)), torch.randn(4, 5, 2)
    torch.testing.assert_close(field(-z), -field(z))
    assert field(0 * z).abs().max() < 1e-5


def test_statements_bind_the_gp_beside_named_states():
    def recovery(state, inputs, rate):
        flow = rate * state[..., 1]
        return torch.stack([0 * flow, -flow, flow], -1)

    states = {"S": dist.Normal(90.0, 2.0), "I": 5, "R": 5}
    physics = pg.Physics(recovery, {"rate": dist.LogNormal(-1.2, 0.2)}, states)
    result = pg.fit(EPIDEMIC, **QUICK, physics=physics, conserved=TOTAL, num_inducing=6)
    paths = result.predict(num_samples=8).latent
    assert np.ptp(paths.sum(-1), axis=-1).max() < 0.1 < 50 < np.ptp(paths[..., 0])
    assert result.choice.log_bayes_factor > 0


@pytest.mark.parametrize(
    "stated", [{"per_capita": "S,I", "conserved": TOTAL}, {"symmetry": {"I": -1}}]
)
def test_the_compiled_filter_and_its_gradient_match_torch(stated):
    data = pg.read(EPIDEMIC[:12])
    model = pg.build_model(
        data, model="sde", start="slopes", guide_start="guess", **stated
    ).double()
    model.log_time_scale.data.fill_(-2)
    draws = {term.site: 0.3 * torch.randn(term.shape).double() for term in model.process.terms}
    found = []
    for backend in ("fused", "torch"):
        sites = {name: value.clone().requires_grad_() for name, value in draws.items()}
        twin = model.with_plan(model.plan.because("", backend=backend))
        twin.dynamics = lambda values, twin=twin: _at_mean(type(twin).dynamics(twin, values))
        trace = pyro.poutine.trace(pyro.condition(twin, sites))
        score = trace.get_trace(model.batch(data)).log_prob_sum()
        parts = torch.autograd.grad(score, [*sites.values(), model.process_log_noise])
        found.append(torch.cat([score[None], *(part.flatten() for part in parts)]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def _at_mean(sde):
    diffusion = dataclasses.replace(sde.system.diffusion, at_mean=True)
    return dataclasses.replace(sde, system=dataclasses.replace(sde.system, diffusion=diffusion))


def test_per_capita_noise_is_geometric_brownian_motion():
    rng, t = np.random.default_rng(0), np.arange(300) / 4
    logs = np.zeros(len(t))
    for k in range(1, len(t)):
        logs[k] = logs[k - 1] + (1 - np.exp(logs[k - 1]) - 0.08) / 4 + 0.2 * rng.normal()
    result = pg.fit(pd.DataFrame({"time": t, "n": 50 * np.exp(logs)}), **QUICK, per_capita=["n"])
    np.testing.assert_allclose(
        np.sqrt(result.diffusion([[25.0], [50.0]])[:, 0, 0]), [0.4 * 25, 0.4 * 50], rtol=0.2
    )
    assert result.simulate({"n": 1}, t[:80], num_samples=200).latent.min() > 0


def test_no_drawn_energy_rises_under_the_dissipative_prior():
    result = pg.fit(SWING, **QUICK, prior="dissipative")
    sites = result._posterior.sites(16)
    z, field = 2 * torch.randn(16, 50, 2), result.model.field(sites)
    turn = torch.tensor([[0.0, 1], [-1, 0]])
    undone = torch.linalg.inv(turn - sites["damping"].diag_embed())[:, None]
    gradient, hessian = (undone @ field(z)[..., None])[..., 0], undone @ field.jacobian(z)
    torch.testing.assert_close(hessian, hessian.mT, atol=2e-3, rtol=1e-2)  # so it is a gradient
    assert (gradient * field(z)).sum(-1).max() <= 0
    assert result.evaluate(num_samples=16)["scaled_mse"] < 0.03


def test_expectation_propagation_matches_a_truncated_normal():
    slopes = 1e3 * np.array([[1.0, 0], [0, -1]])
    found = conditioned(1e3 * np.array([-1.0, 0.5]), slopes)
    first, second = stats.truncnorm(1, np.inf), stats.truncnorm(-np.inf, 0.5)
    np.testing.assert_allclose(found.mean, [first.mean(), second.mean()], rtol=1e-3)
    np.testing.assert_allclose(found.covariance.diagonal(), [first.var(), second.var()], rtol=1e-3)
    assert found.log_probability == pytest.approx(stats.norm.logcdf([-1, 0.5]).sum(), rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"scale": "sqrt"}, {"latent_dim": 2}], ids=str)
def test_signs_hold_where_the_data_alone_leaves_them_open(options, tmp_path):
    rng, level = np.random.default_rng(3), [5.0]
    u = rng.normal(size=(12, 2)).repeat(5, 0)
    for power, _ in u[:-1]:
        level.append(level[-1] + 0.3 * (5 - level[-1] + power) + 0.1 * rng.normal())
    rows = pd.DataFrame({"time": range(60), "T": level, "power": u[:, 0], "sun": u[:, 1]})
    data, options = pg.read(rows, inputs=["power", "sun"]), {"start": "linear-only"} | options
    free = pg.fit(data, progress=False, **options).linearize().gain[:, 0, 1]
    sign = 1 if np.median(free) < 0 else -1
    result = pg.fit(data, progress=False, signs={"T": {"sun": sign, "T": -1}}, **options)
    gains = reloaded(result, tmp_path).linearize().gain[:, 0, 1]
    assert np.mean(sign * free > 0) < 0.6 and np.mean(sign * gains > 0) > 0.95


def warming(state, inputs, loss, sun):
    return (sun * inputs[..., 0] - loss * state[..., 0])[..., None]


@pytest.mark.parametrize("prior", ["none", "rbf"])
def test_signs_hold_beside_named_states(prior, tmp_path):
    rng, t = np.random.default_rng(0), np.arange(30.0)
    level = 4 * np.exp(-0.1 * t) + 0.1 * rng.normal(size=30)
    data = pg.read(pd.DataFrame({"time": t, "T": level, "u": rng.normal(size=30)}), inputs="u")
    priors = {"loss": dist.LogNormal(-2.0, 1.0), "sun": dist.Normal(0.0, 1.0)}
    physics = pg.Physics(warming, priors, states={"T": dist.Normal(4.0, 1.0)})
    options = {"physics": physics, "prior": prior, "steps": 40, "progress": False}

    def slopes(result):
        rates = [result.field([[2.0]], inputs=[[u]], num_samples=200) for u in (-1.0, 1.0)]
        return rates[1] - rates[0]

    free = slopes(pg.fit(data, **options))
    sign = 1 if np.median(free) < 0 else -1
    result = reloaded(pg.fit(data, signs={"T": {"u": sign}}, **options), tmp_path, physics=physics)
    assert np.mean(sign * free > 0) < 0.6 and np.mean(sign * slopes(result) > 0) > 0.9
    assert -4 < result.choice.log_bayes_factor < 2


@pytest.mark.parametrize("model", ["ode", "sde"])
def test_zeros_say_only_that_a_value_lay_under_the_limit(model):
    """Taken for measurements, the zeros of this wave would flatten its troughs."""
    rng, t = np.random.default_rng(0), 0.3 * np.arange(90)
    clean = np.column_stack([np.sin(t) + 0.3, np.cos(t)])
    y = clean + 0.05 * rng.normal(size=clean.shape)
    y[:, 0] = y[:, 0].clip(0)
    data = pg.Sequences(y[None], t)
    result = pg.fit(data, model=model, prior="linear", latent_dim=2, **QUICK, scale=None)
    found = result.predict(data, context=70)
    np.testing.assert_allclose(found.latent.mean(0)[0], clean, atol=0.08)
    np.testing.assert_allclose(result.parameters()["noise"].mean(0), 0.05, atol=0.015)
    is_deep = clean[:, 0] < -0.3
    assert (found.samples[:, 0, is_deep, 0] == 0).all()
    assert np.exp(found.log_density[0, is_deep, 0]) == pytest.approx(1, abs=0.01)
    if model == "sde":
        live, last = result.filter(), np.flatnonzero(is_deep)[-1]
        for row in range(last + 1):
            expected = live.update(t[row], {"y0": y[row, 0], "y1": y[row, 1]})
        assert expected.z["y0"] == 0 and expected.mean["y0"] == pytest.approx(0, abs=0.01)
        ahead = live.predict(t[last] + 0.3 * np.arange(1, 7))
        truth = np.sin(ahead.t[0]) + 0.3
        np.testing.assert_allclose(ahead.mean[0, :, 0], truth.clip(0), atol=0.1)


def test_the_evidence_for_per_capita_rates_does_not_depend_on_the_unit():
    rng, t = np.random.default_rng(0), 0.3 * np.arange(40)
    y = np.round(3 * np.exp(-0.6 * t) * (1 + 0.03 * rng.normal(size=40)), 2)[None, :, None]
    options = QUICK | {"per_capita": ["y0"], "order": 1, "latent_dim": 1, "start": "slopes"}
    small, large = (pg.fit(pg.Sequences(unit * y, t), **options) for unit in (1, 1024))
    assert small.choice.log_bayes_factor == pytest.approx(large.choice.log_bayes_factor, abs=0.5)


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ({"derivative": {"x": "v"}}, {"derivative": {"v": "x"}}),
        ({"signs": {"x": {"v": 1}}}, {"signs": {"x": {"v": -1}}}),
    ],
)
def test_the_summary_gives_the_evidence_and_says_when_it_is_against(true, false, tmp_path):
    right = pg.fit(SWING, **QUICK, latent_dim=2, **true)
    with pytest.warns(UserWarning, match="contradicts what was stated"):
        wrong = pg.fit(SWING, **QUICK, latent_dim=2, **false)
    assert right.choice.log_bayes_factor > 0 and "contradicts" not in str(right)
    assert f"log Bayes factor {right.choice.log_bayes_factor:.1f}" in str(right)
    assert "The data contradicts what was stated" in str(reloaded(wrong, tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_capita": ["y"]}, "names 'y', but it can take only: x, v"),
        ({"derivative": {"x": "speed"}}, "give --order 2"),
        ({"derivative": {"x": "v"}, "per_capita": ["x"]}, "no multiple of its own level"),
        ({"derivative": {"x": "v"}, "symmetry": {"x": -1}}, "both or neither"),
        ({"derivative": {"x": "v"}, "equilibrium": {"x": 0, "v": 1}}, "has to be 0"),
        ({"derivative": {"x": "v"}, "conserved": {"x": 1}}, "which so would change"),
        ({"derivative": {"x": "v"}, "signs": {"x": {"v": -1}}}, "does not have these"),
        ({"derivative": {"x": "v"}, "order": 2}, "acceleration"),
        ({"conserved": [{"x": 1}, {"v": 1}]}, "nothing that could change"),
        ({"conserved": {"x": 1, "v": 1}, "symmetry": {"x": -1}}, "mirror image"),
        ({"symmetry": {"x": -1}, "signs": {"x": {"v": 1}}}, "turns this slope"),
        ({"symmetry": {"x": 2}}, "neither 1 nor -1"),
        ({"equilibrium": {"x": 0}}, "a value for v too"),
        ({"equilibrium": {"x": 0, "v": 0}, "period": 3}, "changes with time"),
        ({"equilibrium": [{"x": k, "v": 0} for k in range(5)]}, "more than four on a line"),
        ({"conserved": "x+v"}, "Write it like S=1,I=1,R=1"),
        ({"symmetry": ODD, "physics": pg.Physics(lambda z, u: z**2)}, "physics does not obey"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_hold_is_refused_with_its_reason(options, message):
    with pytest.raises(pg.UsageError, match=message):
        pg.fit(SWING, **QUICK, **options)


def test_each_flag_says_what_its_python_form_does(tmp_path):
    in_python = {
        "per_capita": ("prey", "predators"),
        "conserved": TOTAL,
        "derivative": {"x": "v"},
        "equilibrium": [{"x": 0, "v": 0}],
        "symmetry": pd.Series(ODD),
        "signs": {"T": {"power": 1, "T": -1}},
    }
    for name, text in EXAMPLES.items():
        assert in_one_form(name, text) == in_one_form(name, in_python[name])
    SWING.to_csv(path := tmp_path / "swing.csv", index=False)
    flags = ["--derivative=x=v", "--symmetry=x=-1,v=-1", "--steps=2", "--samples=4", "--quiet"]
    assert not main([str(path), *flags, "--out", str(tmp_path / "run")])
    assert pg.load(tmp_path / "run").plan.statements == {
        "derivative": {"x": "v"},
        "symmetry": [ODD],
    }


def test_a_constant_sum_is_found_and_named():
    weighted = EPIDEMIC.assign(I=EPIDEMIC.I / 2, other=np.sin(EPIDEMIC.time))
    assert constant_sums(pg.read(weighted)) == [{"S": 1, "I": 2, "R": 1}]
    assert constant_sums(pg.read(SWING)) == constant_sums(pg.read(WELL)) == []
    assert "Conserved: S + I + R: constant" in str(pg.fit(EPIDEMIC, **QUICK))


def test_zeros_that_stay_zero_bring_a_per_capita_field():
    def rate(a, b):
        return [a * (1 - a - 0.8 * b), 0.7 * b * (1 - b - 0.5 * a)]

    starts = [0.05, 0], [0, 0.05], [0.05, 0.05]
    cultures = [
        table(rate, start, 9, "ab", rows=14).assign(jar=k) for k, start in enumerate(starts)
    ]
    result = pg.fit(pg.read(pd.concat(cultures), sequence="jar"), **QUICK)
    assert result.plan.per_capita == ["a", "b"]
    for one in (result, pg.fit(result.data, **QUICK, per_capita="a,b", model="ode")):
        absent = one.members[0][1].predict(result.data[1], context=4, until=30).latent[:, 0, 4:, 0]
        assert abs(absent).max() < 1e-6
    assert result.simulate({"a": 0, "b": 0.1}, np.arange(10.0)).quantile(0.95)[..., 0].max() < 0.05


@pytest.mark.parametrize("reaches_zero", [False, True])
def test_what_has_never_been_negative_is_not_forecast_so(reaches_zero, tmp_path):
    rng, t = np.random.default_rng(0), np.arange(40.0)
    sizes = (41 - 3 * reaches_zero - t + 0.3 * rng.normal(size=40)).clip(0)
    rows = pd.DataFrame({"time": t, "size": sizes, "wind": rng.normal(size=40)})
    result = reloaded(pg.fit(rows, **QUICK, start="linear-only", scale=None), tmp_path)
    forecast = result.predict(until=70, only_future=True)
    samples = forecast.samples[..., 0]
    assert min(samples.min(), forecast.mean[..., 0].min()) >= 0 > forecast.samples[..., 1].min()
    assert (samples == 0).any() == reaches_zero
    assert result.predict(rows.assign(size=sizes - 9), until=45).mean[0, -1, 0] < -5
    plain = pg.fit(rows, **QUICK, start="linear-only", scale="plain")
    assert plain.predict(until=70).samples[..., 0].min() < 0
