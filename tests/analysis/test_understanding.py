"""Equilibria, equations, simulations and updates, on systems whose answers are known."""

import re

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from pyro_gpode.analysis.closure import Closure
from pyro_gpode.cli import main
from pyro_gpode.data.merging import merged
from tests.examples import QUICK, spirals


def known(rates, starts, span, **options):
    """A fit whose field is these rates, times a parameter that the data puts at 1."""
    t = np.linspace(0, span, 15)
    paths = [solve_ivp(lambda _, z: rates(*z), (0, span), z, t_eval=t, rtol=1e-8) for z in starts]
    y = np.array([path.y.T for path in paths])
    physics = pg.Physics(
        lambda z, u, pace: pace[..., None] * torch.stack(rates(*z.unbind(-1)), -1),
        {"pace": dist.LogNormal(0.0, 0.1)},
        dict.fromkeys(["y0", "y1"], dist.Normal(0.0, 2.0)),
    )
    data = pg.Sequences(y + 0.02 * np.random.default_rng(0).normal(size=y.shape), t)
    return pg.fit(data, physics=physics, prior="none", steps=8, progress=False, **options)


def test_a_bistable_system_has_two_wells_and_a_saddle():
    result = known(lambda x, y: (y, x - x**3 - 0.4 * y), [[1.7, 0], [-1.5, 0], [0.1, 0]], 5)
    table = result.equilibria(num_samples=8)
    np.testing.assert_allclose(table.y0_mean, [-1, 0, 1], atol=1e-3)
    np.testing.assert_allclose(table.period, [2 * np.pi / 1.4, np.nan, 2 * np.pi / 1.4], rtol=0.02)
    assert table.stable.tolist() == [1, 0, 1] and table.supported.all() and (table.found == 1).all()
    assert table.cycle_period.isna().all()
    terms = result.equations(num_samples=16)
    assert terms.term.tolist() == ["y1", "y0", "y1", "y0^3"]
    np.testing.assert_allclose(terms["mean"], [1, 1, -0.4, -1], rtol=0.02)


def test_a_limit_cycle_is_found_around_a_point_that_no_data_supports():
    result = known(lambda x, y: (y, (1 - x * x) * y - x), [[2, 0]], 7)
    (row,) = result.equilibria(num_samples=4).itertuples()
    assert (row.stable, row.supported) == (0, False)
    assert (row.cycle_period, row.cycle_y0_amplitude) == pytest.approx((6.663, 2.009), rel=0.02)
    with pytest.warns(UserWarning, match="No short equation fits the rate of y1"):
        assert set(result.equations(1, 16).state) == {"y0"}


def test_a_learned_spiral_has_its_focus_and_its_terms(fitted):
    table = fitted.equilibria(num_samples=32)
    assert table.period[0] == pytest.approx(2 * np.pi, rel=0.1)
    assert np.hypot(table.y0_mean[0], table.y1_mean[0]) < 0.3
    terms = fitted.equations().set_index(["state", "term"])["mean"]
    assert (terms["y0", "y1"], terms["y1", "y0"]) == pytest.approx((-1, 1), abs=0.08)


def test_white_noise_gets_no_claims():
    result = pg.fit(np.random.default_rng(0).normal(size=(100, 2)), **QUICK)
    for question in (result.equilibria, result.equations):
        with pytest.warns(UserWarning, match="white noise"):
            assert question().empty


@pytest.mark.parametrize("name", ["fitted", "fitted_sde"])
def test_a_simulation_starts_where_it_is_told_and_scenarios_share_their_draws(name, request):
    result, t = request.getfixturevalue(name), np.linspace(0, 3, 7)
    first, second = (result.simulate({"y0": x, "y1": 0}, t, num_samples=40) for x in (1.5, 1.52))
    np.testing.assert_allclose(first.latent[:, 0, 0, :2], [[1.5, 0]] * 40, atol=1e-5)
    np.testing.assert_allclose(first.mean[0, :, 0], 1.5 * (np.exp((1j - 0.05) * t)).real, atol=0.3)
    assert (second.samples - first.samples).std(0).max() < 0.2 * first.std.min()
    partial = result.simulate({"y0": 1.0}, t, num_samples=40).latent[:, 0, 0]
    assert partial[:, 0] == pytest.approx(1, abs=1e-5) and partial[:, 1].std() > 0.3


def test_leaving_the_data_is_said_with_its_time(fitted):
    with pytest.warns(UserWarning, match=r"From t 2\.0, the forecast leaves"):
        assert fitted.simulate([5, 0], [2, 3], num_samples=4).leaves_data == 2
    assert np.isnan(fitted.predict(context=5, num_samples=4).leaves_data).all()


def test_under_a_logarithm_answers_are_in_natural_units():
    data = spirals(4)
    result = pg.fit(pg.Sequences(100 * np.exp(data.y), data.t), log=True, prior="linear", **QUICK)
    assert result.equilibria(num_samples=4).y0_mean[0] == pytest.approx(100, rel=0.2)
    start = result.simulate({"y0": 200, "y1": 90}, [0, 1], num_samples=4).latent[0, 0, 0]
    np.testing.assert_allclose(np.exp(start), [200, 90], rtol=1e-4)
    with pytest.raises(pg.UsageError, match="above 0"):
        result.simulate({"y0": -1}, [0, 1])


@pytest.mark.parametrize("options", [{}, {"model": "sde"}, {"guide": "shooting"}])
def test_an_update_takes_new_rows_or_all_and_leaves_the_old_result_alone(options, tmp_path):
    data = spirals(2, 30)
    old = pg.fit(pg.Sequences(data.y[:, :24], data.t[:, :24]), **QUICK | options)
    before = old.predict(num_samples=2).samples
    whole, tail = old.update(data), old.update(pg.Sequences(data.y[:, 24:], data.t[:, 24:]))
    assert whole.data.fingerprint == tail.data.fingerprint == data.fingerprint
    np.testing.assert_array_equal(old.predict(num_samples=2).samples, before)
    np.testing.assert_allclose(whole.field([1, 0]).mean(0), old.field([1, 0]).mean(0), atol=0.1)
    assert len(whole.history) and not np.allclose(whole.field([1, 0]), old.field([1, 0]), atol=1e-4)
    tail.save(tmp_path / "run")
    loaded = pg.load(tmp_path / "run").predict(num_samples=2).samples
    np.testing.assert_array_equal(loaded, whole.predict(num_samples=2).samples)


def test_new_rows_never_overwrite_other_values_unasked():
    with pytest.raises(pg.UsageError, match="other values at times that training saw"):
        merged(spirals(seed=0), spirals(seed=1))
    with pytest.raises(pg.UsageError, match="revised=True"):
        merged(spirals(), pg.Sequences(spirals(seed=1).y, spirals().t + 0.1))


def test_a_short_clean_decay_is_not_white_noise():
    result = pg.fit(10 * np.exp(-np.arange(12) / 4)[:, None], latent_dim=1, **QUICK)
    assert result._space.shows_dynamics


def test_explain_writes_one_page_in_which_names_stay_text(tmp_path, capsys):
    data, name = spirals(1, 40), "<script>a&b"
    frame = pd.DataFrame({"t": data.t[0], name: data.y[0, :, 0], "$y": data.y[0, :, 1]})
    pg.fit(frame, out=tmp_path / "run", prior="linear", **QUICK)
    assert main(["explain", str(tmp_path / "run")]) == 0
    said, page = capsys.readouterr().out, (tmp_path / "run/figures/explain.html").read_text()
    assert float(re.search(r"period of (\d+\.\d+)", said)[1]) == pytest.approx(6.28, rel=0.15)
    assert f"d {name}/dt" in said and "autoregression" in said
    assert "<script" not in page and "&lt;script&gt;a&amp;b" in page
    assert re.findall(r'src="(\w+):', page) == ["data"] * 3
    options = [
        "--start",
        "$y=1",
        "--until",
        "2",
        "--every",
        "0.5",
        "--out",
        str(tmp_path / "s.csv"),
    ]
    assert main(["simulate", str(tmp_path / "run"), *options]) == 0
    assert pd.read_csv(tmp_path / "s.csv")["$y_mean"][0] == pytest.approx(1, abs=1e-4)


def test_hidden_coordinates_are_closed_off_only_where_the_channels_suffice():
    data, options = spirals(4, noise=0.02), QUICK | {"prior": "linear"}
    spare = pg.fit(data, latent_dim=3, **options)
    needed = pg.fit(pg.Sequences(data.y[..., :1], data.t), latent_dim=2, **options)
    assert (
        Closure.from_space(spare._space) is not None and Closure.from_space(needed._space) is None
    )
    assert spare.equilibria(num_samples=4).period[0] == pytest.approx(2 * np.pi, rel=0.1)


def test_equations_do_not_depend_on_where_zero_lies():
    data = spirals(2, 40, noise=0.03)
    table = pg.fit(pg.Sequences(data.y + 20, data.t), start="slopes", progress=False).equations()
    assert set(table.term) == {"1", "y0", "y1"}
    slopes = table.set_index(["state", "term"])["mean"]
    assert [slopes["y0", "y1"], slopes["y1", "y0"]] == pytest.approx([-1, 1], abs=0.03)
