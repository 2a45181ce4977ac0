"""The model that a user edits is the model that runs."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro.infer import Trace_ELBO

import pyro_gpode as pg
from tests.examples import QUICK, ROOT, SMALL, images, spirals

BASES = [pg.models.GPODE, pg.models.GPSDE]
SHIFT = 0.5


def shifted_in_emit(base):
    class Shifted(base):
        def emit(self, path, batch):
            return super().emit(path + SHIFT, batch)

    return Shifted


def shifted_in_forward(base):
    class Shifted(base):
        def forward(self, batch):
            dynamics = self.dynamics(self.sample_field())
            with batch.plate():
                path = dynamics.solve(self.sample_state(), batch)
                values = dist.Normal(self.decode(path) + SHIFT, self.likelihood.noise)
                observed = batch.y if batch.scored else None
                return pyro.sample("obs", values.mask(batch.mask).to_event(2), obs=observed)

    return Shifted


@pytest.mark.parametrize("edit", [shifted_in_emit, shifted_in_forward])
@pytest.mark.parametrize("base", BASES)
def test_an_edit_reaches_training_forecasts_scores_and_prior_draws(base, edit):
    """The edited model is to shifted data exactly what the plain one is to the data."""
    data = spirals(rows=12)
    result = pg.fit(data, model=base, prior="linear", **QUICK)
    model, shift = result.model, SHIFT * result.model.scaling.scale

    def answers(data):
        torch.manual_seed(0)
        loss = Trace_ELBO().loss(model, result.guide, model.batch(data))
        forecast = result.predict(data, context=9, num_samples=8).mean[:, 9:]
        prior = result.predict(data, prior=True, num_samples=8).mean
        return loss, forecast, prior, result.evaluate(data, context=9, num_samples=8)["mse"]

    before = answers(data)
    model.__class__ = edit(base)
    after = answers(pg.Sequences(data.y + shift, data.t))
    assert_allclose(after[1], before[1] + shift, atol=0.03)  # the refit starts elsewhere
    assert_allclose(after[2], before[2] + shift, atol=1e-4)
    assert after[3] == pytest.approx(before[3], abs=np.mean(shift**2) / 50)
    if base is pg.models.GPSDE:  # the ODE's encoder does not know of the shift
        assert after[0] == pytest.approx(before[0], rel=1e-4)


@pytest.mark.parametrize("base", BASES)
def test_a_term_added_in_forward_reaches_the_field(base):
    class Damped(base):
        def forward(self, batch):
            dynamics = self.dynamics(self.sample_field()).plus("damping", lambda x: -0.25 * x)
            with batch.plate():
                return self.emit(dynamics.solve(self.sample_state(), batch), batch)

    result = pg.fit(spirals(rows=6), model=Damped, **QUICK | {"steps": 2})
    scaling, state = result.model.scaling, np.array([1.0, -2.0])
    expected = -0.25 * (state - scaling.offset) / scaling.unit
    assert_allclose(result.field(state, term="damping", num_samples=2)[0], expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The NUTS chains")
def test_own_sites_parameters_and_frozen_values_in_any_hook_are_honoured():
    class Own(pg.models.GPODE):
        def __init__(self, *parts):
            super().__init__(*parts)
            self.likelihood.log_noise.requires_grad_(False).fill_(-1)

        def dynamics(self, sites):
            rate = pyro.sample("rate", dist.Normal(0.0, 1.0))
            mixing = pyro.param("mixing", torch.eye(2))
            return super().dynamics(sites).plus("own", lambda x: rate[..., None] * x @ mixing)

    result = pg.fit(spirals(1, 4), model=Own, latent_dim=2, **QUICK | {"steps": 1})
    scaling = result.model.scaling
    drawn = result.field(scaling.offset + scaling.scale, term="own", num_samples=5)[:, 0]
    assert_allclose(
        drawn * scaling.unit / scaling.scale[0], result.parameters(5)["rate"], rtol=0.02
    )
    assert (result.model.likelihood.log_noise == -1).all()
    assert result.nuts(1, 0, 1, progress=False).parameters(2)["rate"].shape == (2,)


READINGS = torch.tensor([4.1, 5.3, 3.8, 4.9])


def with_level(base):
    class WithLevel(base):
        def forward(self, batch):
            level = pyro.sample("level", dist.Normal(1.0, 2.0))
            with pyro.plate("readings", len(READINGS)):
                pyro.sample("reading", dist.Normal(level, 1.0), obs=READINGS)
                pyro.sample("rate", dist.Gamma(50.0, 10.0))
            return super().forward(batch)

    return WithLevel


@pytest.mark.parametrize("base", BASES)
def test_a_conjugate_site_gets_its_exact_posterior_and_is_saved(base, tmp_path):
    family, variance = with_level(base), 1 / (1 / 4 + len(READINGS))
    options = QUICK | {"steps": 200, "particles": 32, "learning_rate": 0.06, "prior": "linear"}
    result = pg.fit(spirals(1, 6), model=family, out=tmp_path, **options)
    draws = result.parameters(600)
    assert draws["level"].mean() == pytest.approx(
        variance * (1 / 4 + sum(READINGS.tolist())), abs=0.08
    )
    assert draws["level"].std() == pytest.approx(variance**0.5, rel=0.1)
    assert_allclose(draws["rate"].mean(0), np.full(4, 5.0), rtol=0.04)
    assert_array_equal(pg.load(tmp_path, model=family).parameters(600)["level"], draws["level"])
    with pytest.raises(pg.UsageError, match="user's own model"):
        pg.load(tmp_path)


def with_offsets(base):
    class Offsets(base):
        """The path plays no part, so each offset's posterior is that of a normal mean."""

        def emit(self, path, batch):
            offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
            values = dist.Normal(0 * path[..., :1] + offset[..., None, None], 0.5)
            observed = batch.y if batch.scored else None
            return pyro.sample("obs", values.mask(batch.mask).to_event(2), obs=observed)

    return Offsets


@pytest.mark.parametrize("base", BASES)
def test_a_site_per_sequence_is_exact_in_training_for_new_sequences_and_in_nuts(base):
    rng = np.random.default_rng(0)
    data, new = (
        pg.Sequences(rng.normal(size=(3, 1, 1)) + rng.normal(size=(3, 6, 1))) for _ in "ab"
    )
    options = QUICK | {"steps": 150, "particles": 32, "learning_rate": 0.06, "prior": "linear"}
    result = pg.fit(data, model=with_offsets(base), latent_dim=1, variance=1e-4, **options)
    scaling = result.model.scaling

    def exact(data, rows):
        variance = 1 / (1 + rows / 0.25)
        return variance * scaling.values(data)[:, :rows, 0].sum(1) / 0.25, variance**0.5

    mean, spread = exact(data, 6)
    for fit, slack in ((result, 0.2), (result.nuts(50, 25, 3, progress=False), 0.45)):
        draws = fit.parameters(400)["offset"]
        assert_allclose(draws.mean(0), mean, atol=slack * spread)
        assert_allclose(draws.std(0), spread, rtol=slack)
    mean, spread = exact(new, 2)
    forecast = result.predict(new, context=2, num_samples=384)
    assert_allclose((forecast.mean[:, -1, 0] - scaling.offset) / scaling.scale, mean, atol=0.1)
    assert forecast.std.mean() / scaling.scale == pytest.approx(np.hypot(spread, 0.5), rel=0.07)


@pytest.mark.parametrize("base", BASES)
def test_an_edit_that_does_not_broadcast_runs_one_draw_at_a_time(base):
    class Naive(base):
        def emit(self, path, batch):
            return super().emit(path + self.shift, batch)

        def sample_field(self, batch=None):
            self.shift = pyro.sample("shift", dist.Normal(2.0, 1e-3))
            return super().sample_field(batch)

    with pytest.warns(UserWarning, match="one at a time"):
        result = pg.fit(spirals(rows=4), model=Naive, **QUICK | {"particles": 4})
    start = result.predict(prior=True, num_samples=30).mean[:, 0].mean(0)
    assert_allclose((start - result.model.scaling.offset) / result.model.scaling.scale, 2, atol=0.4)
    assert np.isfinite(result.predict(context=2, num_samples=2).samples).all()


def edited(base, emit=None, state=None):
    class Edited(base):
        def emit(self, path, batch):
            return super().emit(*(emit(path, batch) if emit else (path, batch)))

        def sample_state(self):
            return state(super().sample_state()) if state else super().sample_state()

    return Edited


def sampling(name, prior):
    def emit(path, batch):
        pyro.sample(name, prior(path))
        return path, batch

    return emit


def penalizing(path, batch):
    pyro.factor("penalty", -path.square().sum((-1, -2)))
    return path, batch


@pytest.mark.parametrize(
    ("family", "said"),
    [
        (edited(BASES[0], sampling("coin", lambda _: dist.Bernoulli(0.5))), "'coin' is discrete"),
        (
            edited(BASES[0], sampling("jitter", lambda path: dist.Normal(path, 1).to_event(2))),
            "'jitter' changes with the rows",
        ),
        (edited(BASES[0], lambda path, batch: (path, replace(batch, y=batch.y + 1))), "batch.y"),
        (edited(BASES[1], lambda path, batch: (path.tanh(), batch)), "linear in the state"),
        (edited(BASES[1], lambda path, batch: (path.cumsum(-2), batch)), "of the same row"),
        (edited(BASES[1], state=lambda state: 2 * state), "initial state"),
        (edited(BASES[1], penalizing), "'penalty' depends on the path"),
    ],
)
def test_an_edit_that_cannot_be_honoured_is_refused_by_name(family, said, tmp_path):
    with pytest.raises(pg.UsageError, match=said):
        inference = "filter" if issubclass(family, BASES[1]) else None
        pg.fit(spirals(), model=family, inference=inference, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_a_curved_emission_is_honoured_without_the_filter():
    family = edited(BASES[1], lambda path, batch: (path.tanh(), batch))
    with pytest.warns(UserWarning, match="process noise is not learned"):
        result = pg.fit(spirals(rows=6), model=family, **QUICK)
    scaling = result.model.scaling
    emitted = (result.predict(num_samples=2).mean - scaling.offset) / scaling.scale
    assert abs(emitted).max() <= 1 + 1e-9  # far out, tanh rounds to 1


def test_a_guide_that_leaves_a_site_out_is_refused():
    def build_guide(model, data):
        return pg.guides.Guide(model, data).__call__

    with pytest.raises(pg.UsageError, match="does not sample the site 'level'"):
        pg.fit(spirals(), model=with_level(BASES[0]), guide=build_guide, **QUICK)


@pytest.mark.parametrize(
    ("file", "make", "kind", "order"),
    [
        ("digits_gp_ode", images, "ode", 1),
        ("gp_ode", spirals, "ode", 1),
        ("gp_ode_second_order", spirals, "ode", 2),
        ("gp_sde", spirals, "sde", 1),
    ],
)
def test_the_written_out_models_are_the_built_in_ones(file, make, kind, order):
    written, built_in = (
        pg.fit(make(), model=model, steps=3, learning_rate=0.02, progress=False, **options)
        for model, options in (
            (ROOT / f"models/{file}.py", {"guide_start": "guess"}),
            (kind, {"start": "slopes", "guide_start": "guess", "order": order}),
        )
    )
    assert_allclose(written.history, built_in.history, rtol=1e-3)
    means = [result.predict(context=3, num_samples=2).mean for result in (written, built_in)]
    assert_allclose(*means, atol=0.02)


def test_the_plan_gives_a_reason_for_every_option():
    plan = pg.fit(spirals(), model=BASES[0], **QUICK).plan
    assert plan.reasons.keys() == vars(pg.Settings()).keys() and all(plan.reasons.values())
    assert plan.was_asked("width") and "noise" in plan.reasons["max_step"]
    assert pg.build_model(spirals(), **SMALL).plan.width == 16


def test_at_order_2_an_added_term_is_an_acceleration():
    model = pg.build_model(spirals(), model="ode", order=2, guide_start="guess")
    dynamics, z = model.dynamics(model.sample_field()), torch.randn(1, 3, 4)
    drag = torch.tensor([0, 0, -0.5, -0.5])
    for rate in (lambda x: drag * x, lambda x: -0.5 * x[..., 2:]):
        found = dynamics.plus("drag", rate).field(z) - dynamics.field(z)
        assert torch.allclose(found, drag * z, atol=1e-5)
    with pytest.raises(pg.UsageError, match="accelerations alone"):
        dynamics.plus("drag", lambda x: -x).field(z)
