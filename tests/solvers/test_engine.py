"""A model is run by one differentiable `solve`, and rows are assimilated into a belief."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.forecasting.contexts import filter as filtering
from pyro_gpode.forecasting.questions import from_state, sample_paths
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter
from pyro_gpode.solvers.moments import Measurement
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.system import Diffusion, System
from tests.examples import QUICK, prior_sites, process, spirals
from tests.models.test_subjects import BRIEF, drug, table

pytestmark = pytest.mark.filterwarnings("ignore:From .* leaves the region")


def driven(rows=20):
    data = spirals(2, rows)
    u = np.random.default_rng(0).normal(3, 2, (2, rows, 1))
    return pg.Sequences(np.exp(data.y), data.t, u)


@pytest.mark.parametrize(
    "options", [{"backend": "fused"}, {"backend": "torch", "log": True, "delay": 0.4, "period": 2}]
)
def test_a_forecasts_gradient_in_its_start_and_inputs_matches_finite_differences(options):
    data = driven()
    posterior = pg.fit(data, model="ode", latent_dim=2, **QUICK | options)._posterior
    rows, units = data[:1].packed(data.t[:1] < 2.2), posterior.model.likelihood.location_units

    def forecast(start, inputs):
        question = from_state(posterior, rows, units.to_model(start)[None, None], inputs[None])
        return sample_paths(posterior, question, 3, seed=0).values[:, 0, -1].mean(0).double()

    given = torch.tensor([1.5, 0.7]).double(), torch.tensor(rows.u[0])
    for place, gradient in enumerate(torch.autograd.functional.jacobian(forecast, given)):
        direction = torch.randn_like(given[place])
        ends = [
            [x + h * direction if k == place else x for k, x in enumerate(given)]
            for h in (1e-3, -1e-3)
        ]
        expected = (forecast(*ends[0]) - forecast(*ends[1])) / 2e-3
        assert expected.norm() > 0.005
        assert_close((gradient * direction).flatten(1).sum(1), expected, rtol=0.02, atol=1e-3)


def assimilated(result, data, cuts):
    """The last belief and the summed log-likelihood, with the rows taken in parts."""
    posterior, batch = result._posterior, result.model.batch(data)
    sites, belief, total = next(posterior.site_chunks(3, 0))[1], Belief(), 0
    bounds = [0 * batch.lengths, *(0 * batch.lengths + cut for cut in cuts), batch.lengths]
    with torch.no_grad(), posterior.fitted.scope():
        for start, stop in pairwise(bounds):
            rows = batch.between(start, stop)
            belief, log_likelihood = posterior.estimator.assimilate(sites, belief, rows, (0,))
            total = total + log_likelihood
    return belief, total


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (driven(), QUICK | {"backend": "fused", "between_rows": "linear", "period": 2}),
        (driven(), QUICK | {"backend": "torch", "likelihood": "student-t"}),
        (pg.read(table([0.2, 0.3])), BRIEF | {"physics": drug(), "prior": "none"}),
    ],
)
def test_a_record_filtered_in_parts_gives_what_one_pass_gives(data, options):
    result = pg.fit(data, model="sde", **options)
    whole, expected = assimilated(result, data, [])
    for cuts in ([4], [1, 5]):  # in the dosing table, rows 0 and 4 are doses
        belief, total = assimilated(result, data, cuts)
        assert_close(total, expected, rtol=1e-4, atol=1e-3)
        assert_close(
            (belief.mean, belief.covariance), (whole.mean, whole.covariance), atol=1e-4, rtol=1e-3
        )


def test_a_subject_carries_its_own_parameters_into_later_rows():
    data = pg.read(table([0.1, 0.2, 0.4], noise=0.02))
    result = pg.fit(data, physics=drug(varying=["rate"]), prior="none", **BRIEF)
    (belief, _), (whole, _) = (assimilated(result, data, cuts) for cuts in ([5], []))
    assert belief.parameters["rate_deviation"].mean(0).diff().min() > 0.5
    assert_close(belief.mean.mean(0), whole.mean.mean(0), rtol=0.1, atol=0.01)


def test_a_refit_weighs_new_rows_by_the_earlier_belief_and_then_follows_them(fitted):
    data = spirals(1, 24, seed=5)
    turned = pg.Sequences(np.concatenate([data.y[:, :12], -data.y[:, 12:]], 1), data.t)
    (belief, likely), (other, unlikely) = (assimilated(fitted, d, [12]) for d in (data, turned))
    assert (likely > unlikely + 100).all()
    to_user = fitted.model.process.units.state.to_user
    assert_close(to_user(belief.mean.mean(0)), -to_user(other.mean.mean(0)), atol=0.2, rtol=0)


@pytest.mark.parametrize("name", ["fitted", "fitted_sde", "fitted_images"])
def test_the_future_alone_is_the_end_of_the_whole_forecast(name, request, monkeypatch):
    monkeypatch.setattr(filtering, "RECENT_ROWS", 8)
    result = request.getfixturevalue(name)
    data, context = result.data[:2], result.data.t.shape[1] - np.array([4, 6])
    whole, future = (
        result.predict(data, context=context, num_samples=300, only_future=only)
        for only in (False, True)
    )
    later, real = ~whole.given, np.isfinite(future.t)
    assert_array_equal(future.t[real], whole.t[later])
    assert abs(future.mean[real] - whole.mean[later]).max() < 0.35 * whole.std[later].max()
    assert future.std[real].mean() == pytest.approx(whole.std[later].mean(), rel=0.1)
    with pytest.raises(pg.UsageError, match="--until"):
        result.predict(data, only_future=True)


def test_a_known_subject_starts_where_it_did_in_training():
    frame = table([0.1, 0.2, 0.4], noise=0.02)
    result = pg.fit(frame, physics=drug(varying=["rate"]), prior="none", **BRIEF)
    late = frame[frame.TIME > 6]
    forecast = result.predict(late, context=1, num_samples=50)
    assert_array_equal(forecast.t, pg.read(late).t)
    assert_allclose(forecast.mean.ravel(), late.DV, atol=0.3)
    future = result.predict(frame, context=0, num_samples=2, only_future=True)
    assert future.t.shape == result.data.t.shape


def test_later_rows_with_no_name_may_be_another_sequence_and_are_refused():
    t = np.arange(8.0)
    y = 10 * np.exp(-0.2 * t)[None, :, None]
    physics = pg.Physics(
        lambda z, u, k: -k[..., None] * z, {"k": dist.LogNormal(-1.0, 1.0)}, states={"y0": 10.0}
    )
    result = pg.fit(pg.Sequences(y[:, :5], t[:5]), physics=physics, prior="none", **BRIEF)
    with pytest.raises(pg.UsageError, match="give the earlier rows too"):
        result.predict(pg.Sequences(y[:, 5:], t[5:]))
    for rows, expected in (
        (pg.Sequences(y, t), y),
        (pg.Sequences(y[:, :3], t[:3]), y[:, :3]),
        (pg.Sequences(np.nan * y[:, 5:], t[5:]), y[:, 5:]),
    ):
        assert_allclose(result.predict(rows, num_samples=50).mean, expected, rtol=0.15)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_effects_under_the_sde_act_as_inputs_that_never_change(backend):
    built = process("rbf+linear", states=2, inputs=1, features=0)
    sites, effects = prior_sites(built, 3), torch.randn(1, 4, 1).double()
    field, noise = built.field(sites), 0.3 * torch.eye(2).double()[None]
    diffusion = Diffusion(built.at(sites), [None, None], noise.new_tensor(0.2), noise, at_mean=True)
    t, y = torch.linspace(0, 1, 6).double().expand(4, -1), torch.randn(4, 6, 1).double()
    seen, one = torch.ones(4, 6, 1, dtype=torch.bool), y.new_ones(1, 1, 1, 1)
    measurement = Measurement(
        y, seen, seen[..., 0], torch.eye(1, 2).double()[None, None, None], 0 * one, one
    )
    start = Belief(y.new_zeros(1, 4, 2), torch.eye(2).double().expand(1, 4, 2, 2))
    stepper = MomentMatching(0.1, backend, method="linearized")
    as_inputs = Schedule(t, effects[0, :, None].expand(-1, 6, -1))
    expected = run_filter(System(field, diffusion), start, as_inputs, measurement, stepper)
    own = System(replace(field, effects=effects), diffusion)
    found = run_filter(own, start, Schedule(t, y[..., :0]), measurement, stepper)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
