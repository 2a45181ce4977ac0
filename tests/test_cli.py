"""The command line, as a user goes through it."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pyro_gpode as pg
from pyro_gpode.cli import main
from tests.examples import ROOT, images, spirals

QUICK = ["--steps", "4", "--num-inducing", "6", "--width", "16", "--samples", "4", "--quiet"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_from_a_table_to_a_dated_forecast_under_the_users_names(capsys, tmp_path):
    frame = pd.DataFrame(spirals(1).y[0] + 100, columns=["=1+1", "$x_"]).assign(level=3.0)
    frame.insert(0, "day", pd.date_range("2030-01-01", periods=24))
    frame.to_csv("data.csv")
    assert main(["fit", "data.csv", "--holdout", "0.25", *QUICK]) == 0
    out, err = capsys.readouterr()
    assert "left out: column1 (an index" in err and "last value" in out and "runs/001" in out
    assert len(list(tmp_path.glob("runs/001/figures/*.png"))) == 6

    asked = ["predict", "runs/001", "data.csv", "--until", "2030-01-31", "--out", "forecast.csv"]
    assert main([*asked, "--plot", "forecast.svg"]) == 0
    forecast = pd.read_csv("forecast.csv")
    assert forecast["day"].iloc[-1] == "2030-01-31" and (forecast["level_q95"] == 3).all()
    assert (forecast["'=1+1_q05"] < forecast["'=1+1_q95"]).all()
    assert forecast["$x__mean"].between(90, 110).all()

    assert main(["evaluate", "runs/001"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert {"mse", "mse_per_sample", "nll", "crps", "coverage90"} <= scores["trivial"][
        "mean"
    ].keys()
    assert main(["compare", "runs/001"]) == 0
    assert f"{scores['mse']:.5g}" in capsys.readouterr().out


def test_from_images_to_arrays_and_an_animation(capsys, tmp_path):
    np.savez("data.npz", y=(255 * images().y).astype(np.uint8))
    assert main(["data.npz", "--out", "run", *QUICK]) == 0
    assert (tmp_path / "run/figures/forecast.gif").exists()
    asked = ["predict", "run", "--context", "1", "--until", "9", "--samples", "3"]
    assert main([*asked, "--out", "forecast.npz"]) == 0
    found = np.load("forecast.npz")
    assert found["samples"].shape == (3, 4, 10, 10, 12) and found["t"].shape == (4, 10)
    assert 0 <= found["samples"].min() < found["samples"].max() <= 1
    assert json.loads((tmp_path / "run/metrics.json").read_text())["coverage90"] > 0.8


def test_runs_with_their_own_files_are_compared(capsys, tmp_path):
    np.savez("data.npz", y=spirals().y)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/beside.py").write_text("STATES = 3")
    (tmp_path / "mine/model.py").write_text(
        "import beside, pyro_gpode as pg\n"
        "def build_model(data): return pg.build_model(data, latent_dim=beside.STATES)"
    )
    files = [["--model", "mine/model.py"], ["--model", str(ROOT / "models/known_physics.py")]]
    for run, file in zip("ab", files, strict=True):
        pg.fit("data.npz", model=file[1], out=run, steps=2, progress=False)
    assert main(["compare", "a", "b", *files[0], *files[1], "--samples", "2"]) == 0
    assert {
        row[0]: row[5] for row in map(str.split, capsys.readouterr().out.splitlines()[1:3])
    } == {"a": "3", "b": "2"}


def test_it_says_when_it_does_no_better_than_a_trivial_forecast(capsys):
    np.savez("noise.npz", y=np.random.default_rng(0).normal(size=(1, 60, 1)))
    assert main(["noise.npz", "--holdout", "0.3", *QUICK, "--samples", "200"]) == 0
    assert "no better than" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["fit", "absent.csv"], "no file or folder"),
        (["--prior", "divergence-free", "--order", "2"], "--order 1"),
        (["--steps", "0"], "--steps is 0"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--resume"], "--out"),
        (["--resume", "--out", "typo"], "no run to resume"),
        (["--moments", "linearized", "--model", "ode"], "--model sde"),
        (["evaluate", "run", "--time", "t"], "none is given"),
        (["predict", "absent", "--out", "f.npz"], "not a run folder"),
    ],
)
def test_a_mistake_gets_status_2_and_one_line(argv, said, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", ROOT / "run.py", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--guide" in done.stdout and "torch" not in done.stderr and "numpy" not in done.stderr


def test_importing_changes_no_global_setting():
    script = """
import matplotlib, pyro, torch
def state():
    return (dict(matplotlib.rcParams.copy()), pyro.settings.get(), torch.get_default_dtype(),
            torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled())
before = state()
from pyro_gpode import *
import pyro_gpode.cli.commands
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
