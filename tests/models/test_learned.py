"""Images whose codes networks learn, and the SVI that trains all three parts."""

import runpy
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import pyro_gpode as pg
from pyro_gpode.fitting.assembly import build_guide
from pyro_gpode.fitting.choice.images import recipes
from pyro_gpode.fitting.choice.images.contest import ImageContest
from pyro_gpode.fitting.images import first_codes
from pyro_gpode.fitting.images.first_networks import _Windows
from pyro_gpode.models.images.networks import FrameDecoder
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.solvers.smoother import smooth
from tests.examples import ROOT

QUICK = {"follow": "learned", "steps": 8, "latent_dim": 2, "prior": "linear", "progress": False}
ON_A_SCENE = {"follow": "objects", "steps": 2, "progress": False}


def blobs(count=10, seed=0, rows=12):
    """One swings from side to side, in frames of 13 by 17 pixels."""
    rng, t = np.random.default_rng(seed), 0.5 * np.arange(rows)
    x = rng.uniform(2, 5, (count, 1)) * np.sin(t + rng.uniform(0, 7, (count, 1)))
    down, right = np.indices((13, 17))
    return pg.Sequences(np.exp(-((right - 8 - x[..., None, None]) ** 2 + (down - 6) ** 2) / 8), t)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    return pg.fit(blobs(24), out=folder, **QUICK | {"steps": 150}), folder


def test_new_sequences_are_forecast_far_better_than_by_a_still_picture(learned):
    test = blobs(6, seed=1)
    found = learned[0].predict(test, context=4, only_future=True)
    truth = test.y[:, 4:]
    assert np.square(found.mean - truth).mean() < 0.15 * truth.var((0, 1)).mean()


def test_svi_trains_the_encoder_the_decoder_and_the_inducing_guide(learned):
    result = learned[0]
    first = build_guide(result.model, result.data)
    pairs = [
        (first.states.reader, result.guide.states.reader),
        (result.model.coding.scene.networks()[1], result.model.decoder.network),
        (first.field.inducing, result.guide.field.inducing),
    ]
    for before, after in pairs:
        vectors = (nn.utils.parameters_to_vector(part.parameters()) for part in (before, after))
        assert not torch.allclose(*vectors, atol=1e-4)


def test_a_run_reopens_with_its_networks(learned):
    result, folder = learned
    found = (
        one.predict(blobs(2, 1), context=3, num_samples=3) for one in (result, pg.load(folder))
    )
    assert_array_equal(*(one.samples for one in found))


def test_the_first_states_gradients_are_those_of_the_smoother(learned):
    result = learned[0]
    guide, rows = result.guide.states, result.model.batch(blobs(2, 1)).head(4)
    field = guide.field(result._posterior.sites(1), rows)
    with torch.no_grad():
        read = guide.reader(rows)
    codes, variance = (
        read.codes.requires_grad_(),
        torch.full_like(read.codes, 0.01).requires_grad_(),
    )
    read = read._replace(codes=codes, variance=variance)
    found = guide._first_state(field, rows, read)
    stepper, guide.stepper = guide.stepper, replace(guide.stepper, backend="torch")
    start, guide._first_belief = guide._first_belief, lambda c, *rest: start(c.detach(), *rest)
    try:
        means, covariances = smooth(guide.filtered(field, rows, read))
    finally:
        guide.stepper = stepper
        del guide._first_belief
    expected = means[:, :, 0], covariances[:, :, 0].diagonal(dim1=-2, dim2=-1)
    for ours, theirs in zip(found, expected, strict=True):
        slopes = (
            torch.autograd.grad(
                x.sum(), [codes, variance], retain_graph=True, materialize_grads=True
            )
            for x in (ours, theirs)
        )
        for one, other in zip(*slopes, strict=True):
            assert_allclose(one, other, rtol=0.02, atol=0.01)


def test_a_spoiled_frame_counts_for_little(learned):
    clean = blobs(4, seed=1)
    y = clean.y.copy()
    y[:, 4] = np.random.default_rng(0).random(y[:, 4].shape)
    found = learned[0].predict(pg.Sequences(y, clean.t), context=5, only_future=True)
    assert np.square(found.mean - clean.y[:, 5:]).mean() < 0.3 * clean.y.var((0, 1)).mean()


def test_a_path_that_has_blown_up_spoils_the_gradient_but_does_not_end_the_process():
    picture, codes = torch.rand(4, 1, 32, 32), torch.full((4, 2), torch.nan, requires_grad=True)
    drawn = FrameDecoder(picture.mean(0), 2)(codes, picture, torch.zeros(4, 2))
    drawn.sum().backward()
    assert drawn.isnan().all() and codes.grad.isnan().all()  # so the trainer skips the step


def test_a_linear_law_takes_over_if_the_polynomials_draws_run_away(monkeypatch):
    scored = ImageContest.scored

    def running_away(contest, trial):
        has_polynomial = trial.fitted.mode.point.prior.named("polynomial")
        return replace(trial, score=np.inf) if has_polynomial else scored(contest, trial)

    monkeypatch.setattr(ImageContest, "scored", running_away)
    result = pg.fit(blobs(), follow="learned", latent_dim=2, steps=8, progress=False)
    assert result.plan.prior.startswith("linear") and "a linear law" in result.plan.reasons["model"]


def test_networks_that_forecast_poorly_are_trained_for_longer(monkeypatch):
    monkeypatch.setattr(first_codes, "STEPS", 2)
    monkeypatch.setattr(recipes, "STEPS", 2)
    scores = pg.fit(blobs(), **QUICK | {"steps": 100}).choice.scores
    long = min(score for name, score in scores.items() if "trained long" in name)
    short = min(score for name, score in scores.items() if "trained long" not in name)
    assert long < 0.6 * short


def test_few_steps_rule_out_the_long_training(learned):
    assert not any("trained long" in name for name in learned[0].choice.scores)


@pytest.mark.parametrize(("per_radian", "rows"), [(2, 400), (16, 400), (16, 30)])
def test_codes_learn_to_forecast_over_a_share_of_the_motion_at_any_frame_rate(per_radian, rows):
    down, right = np.indices((13, 17))
    x = np.sin(np.arange(rows) / per_radian)[None, :, None, None]
    film = pg.Sequences(np.exp(-((right - 8 - x) ** 2 + (down - 6) ** 2) / 8))
    stride = _Windows(film, torch.zeros(1, 13, 17)).offsets[1]
    assert stride == pytest.approx(min(per_radian / 2, rows // 12), abs=1)


def test_colour_inputs_uneven_times_and_missing_frames():
    rng, grey = np.random.default_rng(0), blobs()
    y = grey.y[:, :, None] * np.array([1, 0.5, 0.2])[:, None, None]
    y[:, 5] = y[0, 2, :, :4] = np.nan
    data = pg.Sequences(y, grey.t + rng.uniform(0, 0.1, grey.t.shape), rng.normal(size=(10, 12, 1)))
    result = pg.fit(data, **QUICK)
    assert np.isfinite(result.predict(context=7, num_samples=2).mean).all()
    assert np.isfinite(result.predict(prior=True, num_samples=2).mean).all()
    assert np.isfinite(result.history).all()


class Empty(pg.models.GPSDE):
    pass


class Rewritten(pg.models.GPODE):
    added = 0.0

    def forward(self, batch):
        sites = self.sample_field()
        dynamics = self.dynamics(sites).plus("added", lambda x: self.added * x)
        with batch.plate():
            state, batch = self.sample_subject(sites, batch)
            return self.emit(dynamics.solve(state, batch), batch)


class Damped(pg.models.GPODE):
    def forward(self, batch):
        sites = self.sample_field()
        friction = pyro.sample("friction", dist.Normal(0.3, 0.01))[..., None]
        dynamics = self.dynamics(sites).plus("friction", lambda x: -friction * x[..., 1:])
        with batch.plate():
            return self.emit(dynamics.solve(self.sample_state(), batch), batch)


WrittenOut = runpy.run_path(ROOT / "models/digits_gp_ode.py")["ImageODE"]


class Dimmed(pg.models.GPSDE):
    def decode(self, path):
        return super().decode(path) - 0.1


class EachItsOwn(pg.models.GPODE):
    def forward(self, batch):
        dynamics = self.dynamics(self.sample_field())
        with batch.plate():
            shift = pyro.sample("shift", dist.Normal(0.0, 0.1))[..., None]
            return self.emit(dynamics.solve(self.sample_state() + shift, batch), batch)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(13 * 17, 2))

    def forward(self, frames):
        loc, log_scale = self.layers(frames).chunk(2, -1)
        return loc, log_scale.exp()


@pytest.mark.parametrize(
    "swap",
    [
        {"model": "ode"},
        {"prior": "rbf"},
        {"prior": "hamiltonian"},
        {"prior": "matern32+rbf"},
        {"model": Damped},
        {"inducing_guide": "diagonal"},
        {"guide": "per-sequence"},
        {"guide": "map"},
        {"guide": ROOT / "guides/flow.py"},
        {"guide": ROOT / "guides/low_rank.py"},
        {"guide": "shooting", "segment": 3},
        {"guide": ROOT / "guides/encoder.py"},
        {"prior": pg.kernels.RBF(variance=0.5, lengthscale=2.0)},
        {"prior": pg.kernels.RBF(lengthscale=dist.LogNormal(0.5, 0.5))},
        {"model": Rewritten},
        {"model": WrittenOut, "order": 1, "latent_dim": 1},
        {"model": Dimmed},
        {"encoder": "conv"},
        {"encoder": Reader()},
        {"decoder": nn.Sequential(nn.Linear(1, 13 * 17), nn.Unflatten(1, (13, 17))), "order": 2},
    ],
    ids=lambda swap: next(iter(swap)),
)
def test_a_swap_leaves_the_other_parts_as_they_are(swap, tmp_path):
    result = pg.fit(blobs(), out=tmp_path, **QUICK | swap)
    assert result.plan.reasons["follow"] == "1 learned code(s)" and result.plan.from_laplace
    own = {name: swap[name] for name in result._record.own}
    found = (one.predict(context=3, num_samples=2) for one in (result, pg.load(tmp_path, **own)))
    assert_array_equal(*(one.samples for one in found))


def test_the_summary_has_the_share_missed_and_a_forecast_by_components(learned):
    test = blobs(4, seed=1)
    scores = learned[0].evaluate(test, context=6, num_samples=4)["trivial"]
    assert scores["autoregression"]["mse"] < 0.5 * scores["mean"]["mse"]
    redrawn = learned[0].predict(test).mean
    share = np.square(redrawn - test.y).mean() / test.y.var((0, 1)).mean()
    said = float(str(learned[0]).split("frames miss ")[1].split("%")[0]) / 100
    assert share / 3 < said < 3 * share


def test_a_model_file_gets_the_model_that_fit_would(tmp_path):
    options = {name: value for name, value in QUICK.items() if name != "progress"}

    def build(data):
        return pg.build_model(data, model=Rewritten, encoder=reader, **options)

    reader = Reader()
    direct = pg.fit(blobs(), model=Rewritten, encoder=reader, **QUICK)
    from_file = pg.fit(blobs(), model=build, out=tmp_path, progress=False)
    expected = direct.predict(context=3, num_samples=2).samples
    for one in (from_file, pg.load(tmp_path, model=build)):
        assert_array_equal(one.predict(context=3, num_samples=2).samples, expected)


def test_shooting_ties_its_segments_and_forecasts_as_well():
    data, test = blobs(), blobs(6, seed=1)
    result = pg.fit(data, guide="shooting", segment=3, **ON_A_SCENE)
    drawn = pyro.poutine.trace(result.guide).get_trace(result.model.batch(data)).nodes
    assert drawn["segments"]["value"].shape == (10, 3, result.plan.latent_dim)
    found = result.predict(test, context=4, only_future=True)
    assert np.square(found.mean - test.y[:, 4:]).mean() < 0.15 * test.y.var((0, 1)).mean()


def test_an_own_guide_of_states_guesses_them_and_forecasts_as_well():
    data, test = blobs(), blobs(6, seed=1)
    result = pg.fit(data, guide=ROOT / "guides/encoder.py", **ON_A_SCENE)
    guessed = result.guide.states.own(result.model.batch(data))[0][:, 0].detach()
    codes = result.model.coding.read(data).codes[:, 0, 0]
    assert np.abs(guessed.numpy() - codes).mean() < 0.3
    found = result.predict(test, context=4, only_future=True)
    assert np.square(found.mean - test.y[:, 4:]).mean() < 0.15 * test.y.var((0, 1)).mean()


def test_a_film_gets_a_pool_whose_summaries_are_those_of_its_samples(tmp_path):
    clean = blobs(1, rows=48)
    noise = np.random.default_rng(0).normal(0, 0.02, clean.y.shape)
    film = pg.Sequences((clean.y + noise).clip(0, 1), clean.t)
    result = pg.fit(film, out=tmp_path, steps=2, encoder="codes", progress=False)
    assert len(result.members) > 1
    found = result._forecast(film, 36, 200, 0, None)
    assert_allclose(found.mean, found.samples.mean(0), atol=0.02)
    assert_allclose(found.std, found.samples.std(0), atol=0.02)
    with pytest.warns(UserWarning, match="saw"):
        errors = [one.evaluate(film, context=36)["mse"] for one in (result, pg.load(tmp_path))]
    assert errors[0] == errors[1] < 0.3 * film.y.var((0, 1)).mean()
    scenes = [member.plan.reasons["follow"] for _, member in result.update(film).members]
    assert len(set(scenes)) == len(scenes) > 1


def test_a_run_is_refused_with_a_model_that_draws_other_frames(tmp_path):
    class Negative(pg.models.GPSDE):
        def decode(self, path):
            return -super().decode(path)

    pg.fit(blobs(), out=tmp_path, model=Dimmed, **QUICK)
    with pytest.raises(pg.UsageError, match="observations' means"):
        pg.load(tmp_path, model=Negative)


def test_an_encoder_with_too_few_codes_is_refused():
    with pytest.raises(pg.UsageError, match="asks for 20 codes"):
        pg.fit(blobs(), **QUICK | {"encoder": Reader(), "latent_dim": 40})


def test_a_narrow_prior_on_the_lengthscale_is_followed():
    prior = pg.kernels.RBF(lengthscale=dist.LogNormal(2.0, 0.05))
    drawn = pg.fit(blobs(), **QUICK | {"prior": prior}).parameters()["lengthscale_rbf"]
    assert np.log(drawn).mean() == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    "swap", [{"model": EachItsOwn, "order": 1}, {"guide": pg.guides.PerSequence}]
)
def test_what_cannot_work_on_codes_gets_the_papers_model(swap):
    options = {name: value for name, value in QUICK.items() if name != "follow"}
    assert pg.fit(blobs(), **options | swap).model.coding is None
    with pytest.raises(pg.UsageError, match="--follow learned"):
        pg.fit(blobs(), **QUICK | swap)


def test_an_encoder_of_single_frames_is_refused_where_there_are_no_codes():
    with pytest.raises(pg.UsageError, match="an encoder of single frames"):
        pg.fit(blobs(1, rows=6), encoder=Reader(), progress=False)


def test_an_empty_subclass_is_its_base():
    fits = (pg.fit(blobs(), model=model, **QUICK) for model in ("sde", Empty))
    assert_array_equal(*(one.predict(context=3, num_samples=2).samples for one in fits))


def test_noisy_codes_do_not_make_a_subclass_run_its_draws_one_by_one():
    model = pg.fit(blobs(), model=Empty, **QUICK).model
    model.decoder.coding = replace(model.coding, jitter=1.0)
    inspect_edits(model, blobs())
    assert model.takes_draws_together


def test_a_term_of_the_users_own_is_allowed_for_in_the_fit():
    """The swing never fades, so the learned terms have to make up for the stated friction."""
    result, test = pg.fit(blobs(24), model=Damped, **QUICK | {"steps": 150}), blobs(6, seed=1)
    found = result.predict(test, context=4, only_future=True)
    assert np.square(found.mean - test.y[:, 4:]).mean() < 0.15 * test.y.var((0, 1)).mean()
    assert result.parameters()["friction"].mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize("prior", ["hamiltonian", "divergence-free+rotation"])
def test_a_structured_prior_on_codes_has_hidden_momenta_and_keeps_volume(prior):
    result, test = pg.fit(blobs(), prior=prior, **ON_A_SCENE), blobs(6, seed=1)
    found = result.predict(test, context=4, only_future=True)
    assert np.square(found.mean - test.y[:, 4:]).mean() < 0.15 * test.y.var((0, 1)).mean()
    field = result.model.field(result._posterior.sites(3))
    jacobian = field.jacobian(torch.randn(3, 5, result.plan.latent_dim))
    assert jacobian.diagonal(dim1=-2, dim2=-1).sum(-1).abs().max() < 0.02 * jacobian.abs().max()


def test_no_draw_of_a_swings_linear_field_grows_also_after_loading(learned):
    model = (result := pg.load(learned[1])).model
    jacobians = model.field(result._posterior.sites(32)).jacobian(torch.zeros(32, 1, 2))
    assert model.coding.motion.never_grows and torch.linalg.eigvals(jacobians).real.max() < 2e-4
