"""Programs and run folders from release 1 keep working.

`released-1.json` and the folders in `format-1/` were written by that release. Never write them
again.
"""

import inspect
import json
import shutil
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_gpode as pg
import pyro_gpode.models
from pyro_gpode.building import assembly
from pyro_gpode.cli.options import parse
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.models import GPODE, GPSDE, Likelihood
from tests.examples import QUICK, SMALL, spirals
from tests.format_1 import CONTEXT, FOLDERS, TRAINED

RELEASED = json.loads((Path(__file__).parent / "released-1.json").read_text())
SAMPLES = 600


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_takes_its_released_arguments(name):
    path = name.split(".")
    found = reduce(getattr, path, pyro_gpode)
    released = (RELEASED["names"][name] or "").split()
    if not released:
        return
    signature = inspect.signature(found)
    named = [argument.rstrip("=") for argument in released if not argument.startswith("*")]
    assert list(signature.parameters)[: len(named)] == named
    if not released[0].startswith("*"):
        required = [argument for argument in released if argument.isidentifier()]
        signature.bind(**dict.fromkeys(required))
        signature.bind(**dict.fromkeys(named))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_takes_its_released_values(command):
    for flag, shown in RELEASED["flags"][command].items():
        values = shown.split("|") if "|" in shown else ["2"]
        for value in values:
            words = [flag, value] if shown else [flag]
            options = parse([command, "run", *words])
            assert options != parse([command, "run"])
            for table in (pg.Settings, pg.settings.Reading):
                known = {k: v for k, v in options.items() if k in table.__dataclass_fields__}
                if command == "fit":
                    assert vars(table(**known)).items() >= known.items()


def rebuilt(kind, data, **options):
    """Release 1's way to a subclass: build a model, and hand its parts on."""
    built = pg.build_model(data, **SMALL, **options)
    parts = built.process, built.solver, built.decoder, built.likelihood
    model = kind(built.settings, built.scaling, *parts, built.features)
    model.start = built.start
    return model


def spying(base, hooks, called):
    def spy(name):
        def hook(self, *args, **kwargs):
            called.add(name)
            return getattr(base, name)(self, *args, **kwargs)

        return hook

    return type("Spy", (base,), {name: spy(name) for name in hooks})


SHARED_HOOKS = ["forward", "batch", "sample_field", "sample_state", "decode", "use_posterior"]


@pytest.mark.parametrize(
    ("base", "kind", "hooks"),
    [
        (GPODE, "ode", [*SHARED_HOOKS, "emit", "field"]),
        (GPODE, "ode", ["paths", "prior_paths", "prior_states"]),
        (GPSDE, "sde", [*SHARED_HOOKS, "dynamics", "sweep", "smoothed"]),
        (GPSDE, "sde", ["paths", "prior_paths", "prior_states"]),
    ],
)
def test_a_models_released_hooks_are_called(base, kind, hooks):
    data, called = spirals(rows=10), set()
    model = rebuilt(spying(base, hooks, called), data, model=kind)
    result = pg.fit(data, model=model, steps=2, progress=False)
    for prior in (False, True):
        assert np.isfinite(result.predict(context=4, num_samples=2, prior=prior).samples).all()
    if kind == "sde":
        result.moments()
    assert called == set(hooks)


def test_an_edit_to_paths_reaches_the_forecast_once():
    class Shifted(GPODE):
        def paths(self, sites, batch, state, moments=None):
            return super().paths(sites, batch, state, moments) + 0.5

    plain = pg.fit(spirals(rows=10), model="ode", **QUICK)
    before = plain.predict(context=4, num_samples=4).mean
    plain.model.__class__ = Shifted
    after = plain.predict(context=4, num_samples=4).mean
    assert_allclose(after, before + 0.5 * plain.model.scaling.scale, atol=1e-3)


def test_a_likelihoods_released_hooks_are_called():
    class Laplace(Likelihood):
        def forward(self, decoded):
            return dist.Laplace(decoded, 0.2)

    hooks = {"information", "start_at", "targets", "standardized", "mean", "draw", "log_jacobian"}
    called = set()
    result = pg.fit(spirals(), likelihood=spying(Laplace, hooks, called), **QUICK)
    assert np.isfinite(result.evaluate(num_samples=4)["nll"]) and called == hooks


@pytest.mark.parametrize("name", ["ode", "sde", "images"])
def test_runs_of_format_1_open_forecast_and_resume(name, tmp_path):
    run = shutil.copytree(FOLDERS / name, tmp_path / name)
    result = pg.fit(out=run, resume=True, progress=False)
    found = result.predict(context=4, num_samples=200).mean
    assert result.history.isfinite().all()
    assert_allclose(found, np.load(run / "expected-mean.npy"), atol=0.1)


def disagreement(result, name):
    """The largest gap to what release 1 answered, in standard deviations of that answer.

    Sampling alone makes about 0.15 of it.
    """
    expected = np.load(FOLDERS / f"trained-{name}/expected.npz")
    found = result.predict(context=CONTEXT, num_samples=SAMPLES)
    rates = result.field(expected["states"], num_samples=SAMPLES)
    spread = expected["std"].clip(0.1 * expected["std"].mean())
    return max(
        np.max(abs(found.mean - expected["mean"]) / spread),
        np.mean(abs(found.std - expected["std"]) / spread),
        np.max(abs(rates.mean(0) - expected["rates"]) / expected["rate_std"]),
    )


@pytest.fixture
def _other_defaults(monkeypatch):
    """As a later release might: other sizes, another step and another scaling."""
    settle, standardize = assembly.settle, Scaling.of

    def settled(data, draft):
        draft.default("changed on purpose", latent_dim=4, num_features=20, max_step=50.0)
        return settle(data, draft)

    def scaled(*args):
        scaling = standardize(*args)
        return replace(scaling, scale=2 * scaling.scale, unit=3 * scaling.unit)

    monkeypatch.setattr(assembly, "settle", settled)
    monkeypatch.setattr(Scaling, "of", scaled)


@pytest.mark.usefixtures("_other_defaults")
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_run_answers_as_it_did_whatever_the_defaults_are(name, tmp_path):
    pg.load(FOLDERS / f"trained-{name}", **TRAINED[name]).save(tmp_path)
    assert disagreement(pg.load(tmp_path, **TRAINED[name]), name) < 0.25


def test_a_model_object_gets_its_runs_scaling(monkeypatch):
    data = pg.load(FOLDERS / "trained-ode").data
    standardize = Scaling.of
    monkeypatch.setattr(Scaling, "of", lambda *a: replace(standardize(*a), offset=np.zeros(2)))
    model = pg.build_model(data, num_inducing=8, latent_dim=2)
    result = pg.load(FOLDERS / "trained-model-file", model=model)
    assert disagreement(result, "model-file") < 0.25


@pytest.mark.parametrize("fault", ["scale", "unit", "parameter"])
def test_the_tolerance_notices_a_wrong_scale_or_a_lost_parameter(fault, tmp_path):
    run = shutil.copytree(FOLDERS / "trained-ode", tmp_path / "run")
    about, saved = (
        json.loads((run / "settings.json").read_text()),
        torch.load(run / "checkpoint.pt"),
    )
    if fault == "parameter":
        saved["parameters"]["model.likelihood.log_noise"].fill_(np.log(0.2))
    else:
        about["scaling"][fault] = (1.05 * np.array(about["scaling"][fault])).tolist()
    (run / "settings.json").write_text(json.dumps(about))
    torch.save(saved, run / "checkpoint.pt")
    assert disagreement(pg.load(run), "ode") > 0.25
