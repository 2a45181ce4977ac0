"""Answers in the forms that ArviZ, python-control, Pyro and the SDE paper use."""

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from pyro.infer.autoguide import AutoLaplaceApproximation

import pyro_gpode as pg
from pyro_gpode.forecasting.verdict import losses_to_baselines
from tests.examples import QUICK, spirals

T = np.linspace(0, 10, 30)
DECAY = (1 + 9 * np.exp(-0.5 * T) + np.random.default_rng(0).normal(0, 0.05, 30))[None, :, None]


@pytest.fixture(scope="module")
def held():
    y = DECAY.copy()
    y[0, 4] = np.nan
    return pg.fit(pg.Sequences(y, T), holdout=6, start="slopes", order=1, progress=False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_loo_scores_the_training_rows_and_takes_gaps(held):
    inference = held.to_arviz()
    assert arviz.loo(inference).n_data_points == 23
    assert 0.3 < arviz.loo_pit(inference, y="measurements").mean() < 0.7


def test_a_system_with_no_input_goes_to_python_control(held):
    assert held.linearize().to_control().poles().real == pytest.approx(-0.5, abs=0.12)


@pytest.mark.parametrize("base", [pg.models.GPODE, pg.models.GPSDE])
def test_deterministic_sites_reach_arviz(base):
    class Edited(base):
        def forward(self, batch):
            rate = pyro.sample("rate", dist.LogNormal(-3.0, 1.0))
            pyro.deterministic("half_life", 0.693 / rate, event_dim=0)
            return super().forward(batch)

        def emit(self, path, batch):
            pyro.deterministic("energy", path.square().sum(-1), event_dim=1)
            pyro.deterministic("first", path[..., 0, :], event_dim=1)
            return super().emit(path, batch)

    result = pg.fit(spirals(), model=Edited, latent_dim=2, **QUICK)
    draws = {k: v.values[0] for k, v in result.to_arviz(num_samples=40).posterior.items()}
    assert_allclose(draws["half_life"], 0.693 / draws["rate"], rtol=1e-5)
    path = result.model.process.units.state.to_model(draws["path"])
    assert_allclose(draws["energy"], np.square(path).sum(-1), rtol=1e-4)
    assert draws["first"].shape == (40, 3, 2)


def test_the_laplace_autoguide_has_the_posteriors_spread_also_when_reopened(tmp_path):
    class WithMean(pg.models.GPODE):
        def forward(self, batch):
            mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
            pyro.sample("reading", dist.Normal(mean, 0.5), obs=torch.tensor(0.0))
            return super().forward(batch)

    parts = {
        "model": WithMean,
        "guide": lambda m, d: pg.guides.autoguide(AutoLaplaceApproximation, m, d),
    }
    result = pg.fit(spirals(1, 8), prior="linear", out=tmp_path, **parts, progress=False)
    for run in (result, pg.load(tmp_path, **parts)):
        assert run.parameters(300)["mean"].std() == pytest.approx(5**-0.5, rel=0.15)


@pytest.mark.parametrize("method", ["cubature", "linearized"])
@pytest.mark.parametrize("times", [[[1.0, 2.5]], [[1.0, 2.5], [0.0, 3.0]]])
def test_the_sde_solvers_take_the_time_and_a_spectral_density(method, times):
    """`dz = cos(t) dt + t dB` with `Q = 3` has the mean `sin t` and the variance `t^3`."""
    t, start = torch.tensor(times).double(), torch.zeros(len(times), 1).double()
    parts = (
        lambda z, t: (t.cos() + 0 * z[..., 0])[..., None],
        lambda z, t: (t + 0 * z[..., 0])[..., None, None],
    )
    mean, covariance = pg.sde.moments(*parts, start, t, method=method, Q=[[3.0]])
    assert_allclose(mean[:, -1, 0], t.sin().diff()[:, 0], atol=1e-4)
    assert_allclose(covariance[:, -1, 0, 0], (t**3).diff()[:, 0], rtol=0.01)
    paths = pg.sde.euler_maruyama(*parts, start.expand(4000, -1, -1), t, Q=3.0)
    assert_allclose(paths[:, :, -1, 0].var(0), (t**3).diff()[:, 0], rtol=0.1)


def test_a_verdict_follows_the_crps():
    def scores(crps, mse):
        trivial = {"crps": 12.3, "mse": 200.0, "scaled_mse": 1.0}
        own = {"crps": crps, "mse": mse, "scaled_mse": mse / 200}
        return own | {"trivial": dict.fromkeys(("mean", "last"), trivial)}

    assert not losses_to_baselines(scores(7.4, 900), 200)
    assert "no better" in losses_to_baselines(scores(13, 100), 200)[0]


def test_rows_that_were_fitted_give_no_verdict_on_the_intervals(fitted):
    noisy = spirals(8, noise=1, seed=3)
    with pytest.warns(UserWarning, match="too narrow"):
        fitted.evaluate(noisy)
    assert not any("intervals" in line for line in fitted._scores(noisy).shortcomings(True))
    spoiled = pg.fit(noisy, model="ode", **QUICK)
    spoiled._backtest[0].summary["coverage90"] = 1.0
    assert "intervals" not in str(spoiled)


def test_a_figure_says_what_it_leaves_out_and_takes_a_choice():
    data = pg.Sequences(spirals(1).y @ np.random.default_rng(0).normal(size=(2, 19)))
    found = pg.fit(data, guide_start="guess", **QUICK).predict(num_samples=4)
    assert "6 of 19 channels" in pg.plots.forecast(found).get_supxlabel()
    assert [axis.get_ylabel() for axis in pg.plots.forecast(found, channels="y18,y2").axes] == [
        "y18",
        "y2",
    ]
    with pytest.raises(pg.UsageError, match="no channel 'y19'"):
        pg.plots.forecast(found, channels=["y19"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("rate, most_apart", [(0.03, np.inf), (200.0, 2.0)])
def test_compare_puts_a_density_on_the_scale_of_the_counts_probabilities(rate, most_apart):
    data = pg.Sequences(np.random.default_rng(0).poisson(rate, (10, 30, 1)).astype(float))
    options = {"holdout": 5, "start": "linear-only", "latent_dim": 1, "steps": 5, "progress": False}
    table = pg.compare({k: pg.fit(data, likelihood=k, **options) for k in ("poisson", "gaussian")})
    truth = torch.distributions.Poisson(rate).log_prob(torch.tensor(data.y[5:])).sum() / 5
    assert table.log_likelihood.max() < truth + 0.5 and table.behind.max() < most_apart
