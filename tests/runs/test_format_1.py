"""Run folders of release 1 open whole, and forecast as they did.

The folders in `format-1/` were written by that release. Never write them again.
"""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_gpode as pg
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.fitting import assembly
from tests.format_1 import CONTEXT, FOLDERS, TRAINED

SAMPLES = 600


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
        np.mean(abs(found.samples.std(0) - expected["std"]) / spread),
        np.max(abs(rates.mean(0) - expected["rates"]) / expected["rate_std"]),
    )


@pytest.fixture
def _other_defaults(monkeypatch):
    """As a later release might: other sizes, another step and another scaling."""
    settle, standardize = assembly.settle, Scaling.from_data

    def settled(data, draft, setup):
        draft.default("changed on purpose", latent_dim=4, num_features=20, max_step=50.0)
        return settle(data, draft, setup)

    def scaled(*args):
        scaling = standardize(*args)
        return replace(scaling, scale=2 * scaling.scale, unit=3 * scaling.unit)

    monkeypatch.setattr(assembly, "settle", settled)
    monkeypatch.setattr(Scaling, "from_data", scaled)


@pytest.mark.usefixtures("_other_defaults")
@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_run_answers_as_it_did_whatever_the_defaults_are(name, tmp_path):
    pg.load(FOLDERS / f"trained-{name}", **TRAINED[name]).save(tmp_path)
    assert disagreement(pg.load(tmp_path, **TRAINED[name]), name) < 0.25


def test_a_model_object_gets_its_runs_scaling(monkeypatch):
    data = pg.load(FOLDERS / "trained-ode").data
    standardize = Scaling.from_data
    monkeypatch.setattr(
        Scaling, "from_data", lambda *a: replace(standardize(*a), offset=np.zeros(2))
    )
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
