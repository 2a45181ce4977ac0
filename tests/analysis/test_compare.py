"""`pg.compare` and the grid: likelihoods against closed forms, and their standard errors."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal, stats

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.comparison import _standard_error
from pyro_gpode.forecasting.chains import Chains
from tests.examples import QUICK, images, spirals


def at_one_draw(result):
    one = Chains(result._posterior.sites(1), None)
    return replace(result, _posterior=replace(result._posterior, chains=one))


def noisy_decay(count, seed):
    rng = np.random.default_rng(seed)
    z = signal.lfilter([1], [1, -0.85], rng.normal(size=(count, 40)))
    return 50 + 7 * (z + 0.5 * rng.normal(size=z.shape))[..., None]


@pytest.fixture(scope="module")
def linear():
    data = pg.Sequences(noisy_decay(4, 0))
    return pg.fit(data, start="linear-only", latent_dim=1, scale="plain", steps=3, progress=False)


def gaussian_of(result, rows):
    """Of a whole sequence under an Ornstein-Uhlenbeck process with noise."""
    point, scaling, t = result.linearize(num_samples=1), result.model.scaling, np.arange(rows)
    a, rest, shocks = point.A.item(), point.outputs["y0"], result.diffusion([[50.0]]).item()
    variances = np.exp(2 * a * t) * scaling.scale**2 + shocks * np.expm1(2 * a * t) / (2 * a)
    covariance = variances[np.minimum.outer(t, t)] * np.exp(a * abs(t - t[:, None]))
    covariance += np.eye(rows) * result.parameters(1)["noise"].item() ** 2
    return stats.multivariate_normal(rest + np.exp(a * t) * (scaling.offset - rest), covariance)


def test_a_linear_models_likelihood_is_the_gaussians_in_the_users_units(linear):
    one, new = at_one_draw(linear), noisy_decay(6, 1)
    exact = gaussian_of(one, 40).logpdf(new[..., 0])
    row = pg.compare({"one": one}, pg.Sequences(new)).loc["one"]
    assert_allclose([row.log_likelihood, row.elbo], exact.mean(), atol=0.05)
    assert row.log_likelihood_se == pytest.approx(stats.sem(exact), rel=0.01)
    assert row.mse == pytest.approx(one.evaluate(pg.Sequences(new))["mse"]) and row.seconds > 0


def test_rows_that_training_saw_are_given_and_not_scored(linear):
    one, y = at_one_draw(linear), np.hstack([noisy_decay(4, 0), noisy_decay(4, 1)[:, :9]])
    exact = gaussian_of(one, 49).logpdf(y[..., 0]) - gaussian_of(one, 40).logpdf(y[:, :40, 0])
    found = pg.compare({"one": one}, pg.Sequences(y)).log_likelihood.item()
    assert found == pytest.approx(exact.mean(), abs=0.05)


@pytest.mark.parametrize("guide", ["amortized", "per-sequence", "shooting"])
def test_every_guide_of_a_linear_ode_gets_the_gaussians_likelihood(guide):
    options = QUICK | {"model": "ode", "guide": guide, "prior": "linear", "latent_dim": 2}
    one, new = at_one_draw(pg.fit(spirals(4, 10), **options)), spirals(3, 10, seed=1)
    point, scaling = one.linearize(state=[0, 0], num_samples=1), one.model.scaling
    joint = np.pad(
        np.column_stack([point.A, one.field([[0, 0]], num_samples=1)[0, 0]]), [(0, 1), (0, 0)]
    )
    flows = np.vstack([linalg.expm(joint * t)[:2] for t in new.t[0]])
    covariance = flows[:, :2] * scaling.scale**2 @ flows[:, :2].T
    covariance += np.diag(np.tile(one.parameters(1)["noise"][0] ** 2, 10))
    exact = stats.multivariate_normal(flows @ [*scaling.offset, 1], covariance).logpdf(
        new.y.reshape(3, -1)
    )
    found = pg.compare({"one": one}, new, num_samples=4).log_likelihood.item()
    assert found == pytest.approx(exact.mean(), abs=0.1)


def test_the_better_fit_comes_first_and_folders_serve_too(fitted, tmp_path):
    pg.fit(spirals(8), out=tmp_path, guide="map", guide_start="guess", **QUICK)
    table = pg.compare(
        {"brief": tmp_path, "long": [fitted, fitted]}, spirals(5, seed=1), num_samples=8
    )
    assert list(table.index) == ["long", "brief"] and (table.elbo < table.log_likelihood).all()
    assert table.behind["brief"] > 0 == table.behind["long"] and (table.seconds > 0).all()


def test_images_are_scored_by_whole_sequences(fitted_images):
    new = pg.Sequences(images(6).y[4:])
    row = pg.compare({"conv": fitted_images}, new, num_samples=2).iloc[0]
    by_coins = -np.log(2) * new.y[0].size
    assert by_coins < row.elbo < row.log_likelihood < by_coins / 10


def test_fits_with_other_held_out_data_are_refused(fitted):
    other = pg.fit(spirals(6, seed=2), holdout=2, **QUICK)
    with pytest.raises(pg.UsageError, match="different data"), pytest.warns(UserWarning):
        pg.compare({"a": fitted, "b": other})


def test_a_standard_error_adds_seeds_to_sequences_and_a_difference_is_paired():
    values = np.array([[0.0, 10, 20], [2, 12, 22]])
    assert _standard_error(values) == pytest.approx(np.sqrt(100 / 3 + 1))
    assert _standard_error(values, values[:1] + 5) == pytest.approx(1)
    assert np.isnan(_standard_error(values[:1, :1]))


def test_a_grid_runs_side_by_side_and_keeps_what_has_finished(tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", y=spirals(6, 12).y)
    grid = [
        "grid",
        str(data),
        "--out",
        str(out := tmp_path / "grid"),
        "--seeds",
        "2",
        "--steps",
        "2",
    ]
    grid += ["--guide-start", "guess", "--model", "ode", "--samples", "4"]
    assert main([*grid, "--priors", "linear", "--jobs", "2"]) == 0
    written = (out / "linear/seed-1/checkpoint.pt").stat().st_mtime_ns
    assert main([*grid, "--priors", "linear,rbf", "--jobs", "1"]) == 0
    assert (out / "linear/seed-1/checkpoint.pt").stat().st_mtime_ns == written
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert (out / "compare.png").exists() and {"linear", "rbf"} < rows.keys()
    assert main(["compare", str(out / "rbf"), "--samples", "4", "--out", str(out / "one.png")]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[6] == rows["rbf"][6]
