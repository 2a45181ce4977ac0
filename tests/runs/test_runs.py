"""Nothing is lost, and a run folder can be trusted."""

import errno
import json
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.fitting.svi.objective import Objective
from pyro_gpode.fitting.svi.trainer import Trainer
from tests.examples import QUICK, spirals

OPTIONS = QUICK | {"steps": 12, "restarts": 2, "guide_start": "guess"}


def parameters(result):
    return result._posterior.fitted.state()


@pytest.fixture(scope="module")
def uninterrupted():
    return pg.fit(spirals(), **OPTIONS)


def on_call(function, number, action):
    """The function, with `action` run just before its call of that number."""
    calls = iter(range(1, 10**6))

    def wrapped(*args, **kwargs):
        if next(calls) == number:
            action()
        return function(*args, **kwargs)

    return wrapped


def fit_until_killed(folder, moment, number):
    torch.set_num_threads(1)
    owner = {"step": Trainer, "fsync": os, "replace": Path}[moment]
    kill = on_call(getattr(owner, moment), number, lambda: os.kill(os.getpid(), signal.SIGKILL))
    setattr(owner, moment, kill)
    pg.fit(spirals(), out=folder, **OPTIONS)


@pytest.mark.parametrize(
    ("moment", "number"), [("fsync", 2), ("step", 3), ("fsync", 9), ("replace", 14), ("step", 15)]
)
def test_a_killed_fit_resumes_to_the_same_parameters(uninterrupted, tmp_path, moment, number):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    child = context.Process(target=fit_until_killed, args=(tmp_path, moment, number))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    resumed = pg.fit(spirals(), out=tmp_path, resume=True, **OPTIONS)
    assert_close(parameters(resumed), parameters(uninterrupted), rtol=0, atol=0)


def test_ctrl_c_saves_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "data.npz", y=spirals().y)
    monkeypatch.setattr(Trainer, "step", on_call(Trainer.step, 2, lambda: signal.raise_signal(2)))
    assert (
        main(
            [
                str(tmp_path / "data.npz"),
                "--out",
                str(tmp_path / "run"),
                "--steps",
                "99",
                "--model",
                "ode",
            ]
        )
        == 130
    )
    assert "--resume" in capsys.readouterr().err
    stopped = pg.load(tmp_path / "run")
    assert stopped.history[:, 0].isfinite().sum() == 2 and "not finished" in str(stopped)
    for question in (stopped.predict, stopped.parameters, lambda: stopped.save(tmp_path / "copy")):
        with pytest.raises(pg.UsageError, match="--unfinished"):
            question()
    command = ["predict", str(tmp_path / "run"), "--out", str(tmp_path / "f.csv"), "--samples", "2"]
    assert (main(command), main([*command, "--unfinished"])) == (2, 0)


def test_a_full_disk_leaves_the_last_checkpoint_whole(uninterrupted, tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", on_call(os.fsync, 9, full))
    with pytest.raises(pg.UsageError, match="No space left"):
        pg.fit(spirals(), out=tmp_path, **OPTIONS)
    assert_close(parameters(pg.fit(out=tmp_path, resume=True)), parameters(uninterrupted))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "steps": 13}, "--steps is 12"),
        ({"resume": True, "data": spirals(seed=1)}, "different"),
    ],
)
def test_a_run_is_neither_overwritten_nor_resumed_differently(
    uninterrupted, tmp_path, change, said
):
    uninterrupted.save(tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(pg.UsageError, match=said):
        pg.fit(**OPTIONS | {"data": spirals(), "out": tmp_path} | change)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("bad", [range(3, 6), range(3, 10**6)])
def test_a_bad_gradient_never_reaches_the_parameters(tmp_path, bad):
    model, calls = (
        pg.build_model(spirals(), num_inducing=6, guide_start="guess"),
        iter(range(10**6)),
    )
    model.likelihood.log_noise.register_hook(lambda g: g * torch.nan if next(calls) in bad else g)
    options = {"model": model, "out": tmp_path, "steps": 60, "particles": 1, "progress": False}
    if len(bad) == 3:
        is_skipped = pg.fit(spirals(), **options).history[:, 0].isnan()
        assert is_skipped[bad].all() and not is_skipped[bad.stop] and not is_skipped[-1]
    else:
        with pytest.raises(pg.NumericalError, match="Lower --learning-rate"):
            pg.fit(spirals(), **options)
    saved = torch.load(tmp_path / "checkpoint.pt")["parameters"]
    assert all(value.isfinite().all() for value in saved.values())


def test_failing_steps_leave_a_laplace_fit_as_it_was(monkeypatch):
    def blow_up(*_):
        raise pg.NumericalError("The rollout blew up.")

    monkeypatch.setattr(Objective, "differentiable_loss", blow_up)
    result = pg.fit(spirals(), model="ode", steps=100, progress=False)
    assert result.history.isnan().all() and result.plan.from_laplace
    assert abs(result.predict(num_samples=8).mean - spirals().y).mean() < 0.2


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_strangers_run_runs_no_code(uninterrupted, tmp_path):
    run, marker = tmp_path / "run", tmp_path / "marker"
    uninterrupted.save(run)
    torch.save({"parameters": Payload(marker)}, run / "checkpoint.pt")
    with pytest.raises(pg.UsageError, match="more than tensors"):
        pg.load(run)
    uninterrupted.save(run, overwrite=True)
    about = json.loads((run / "settings.json").read_text())
    (run / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    about["settings"]["model"] = str(run / "own.py")
    (run / "settings.json").write_text(json.dumps(about))
    with pytest.raises(pg.UsageError, match="not built in"):
        pg.load(run)
    assert not marker.exists()


@pytest.mark.parametrize("name", ["settings.json", "run-data.npz", "checkpoint.pt"])
def test_a_truncated_file_is_named(uninterrupted, tmp_path, name):
    uninterrupted.save(tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    with pytest.raises(pg.UsageError, match=f"{name} is damaged"):
        pg.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "settings.json").write_text('{"library": "pyro_gpode", "format": 999}')
    with pytest.raises(pg.UsageError, match="Upgrade"):
        pg.load(tmp_path)


@pytest.mark.parametrize("kind", ["ode", "sde"])
def test_a_result_never_changes(kind, tmp_path):
    first = pg.fit(spirals(), model=kind, **QUICK)
    before, settings = first.predict(num_samples=3).samples, first.plan
    later = pg.fit(spirals(), model=first.model, steps=5, out=tmp_path, progress=False)
    pg.fit(spirals(), model=first.model, guide=first.guide, steps=2, progress=False)
    pg.fit(spirals(), model=lambda data: first.model, steps=2, progress=False)
    loaded = pg.load(tmp_path, model=first.model)
    np.testing.assert_array_equal(first.predict(num_samples=3).samples, before)
    assert first.plan == settings
    assert_close(parameters(loaded), parameters(later))
