"""Workers never change the numbers, and a time limit ends a fit with an answer."""

import os
import signal
import warnings

import joblib
import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.runtime import parallel, progress

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def noisy_swing(rows=100):
    rng, z = np.random.default_rng(0), [np.zeros(2)]
    for _ in range(rows - 1):
        z.append(np.array([[0.8, 0.5], [-0.5, 0.8]]) @ z[-1] + 0.3 * rng.normal(size=2))
    return pd.DataFrame({"time": range(rows), "x": np.array(z)[:, 0] + 0.1 * rng.normal(size=rows)})


@pytest.fixture(autouse=True)
def bar_at_once(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)


def where(item):
    warnings.warn(f"task {item}", stacklevel=1)
    return item, os.getpid(), torch.get_num_threads()


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, **local) as cluster:
        yield cluster


def test_tasks_run_elsewhere_on_one_thread_and_bring_their_warnings_back():
    threads = torch.get_num_threads()
    with pytest.warns(UserWarning, match="task 2"):
        items, processes, counts = zip(*parallel.side_by_side(where, [0, 1, 2], 2), strict=True)
    assert items == (0, 1, 2) and os.getpid() not in processes and set(counts) == {1}
    assert parallel.side_by_side(where, [5], 2) == [(5, os.getpid(), 1)]
    assert torch.get_num_threads() == threads


def test_workers_end_whatever_the_caller_does_on_a_signal():
    before = signal.signal(signal.SIGTERM, own := lambda *_: None)
    try:
        assert len(parallel.side_by_side(abs, [-1, 2], 4)) == 2
        assert signal.getsignal(signal.SIGTERM) is own
    finally:
        signal.signal(signal.SIGTERM, before)


def test_little_work_and_the_users_own_objects_start_no_worker():
    with parallel.using(4):
        assert parallel.workers(0.01) == parallel.workers(100, is_portable=False) == 1


def test_a_pool_is_the_same_at_any_number_of_jobs(monkeypatch):
    alone = pg.fit(noisy_swing(), jobs=1, progress=False)
    monkeypatch.setattr(parallel, "workers", lambda *_: 3)
    shared = pg.fit(noisy_swing(), progress=False)
    assert len(alone.members) > 2 and alone.choice == shared.choice
    found = (one.predict(until=110, num_samples=20).samples for one in (alone, shared))
    np.testing.assert_array_equal(*found)


def test_a_cluster_gives_the_fit_and_the_table_that_one_machine_does(cluster, tmp_path, capsys):
    noisy_swing(40).to_csv(path := tmp_path / "swing.csv", index=False)
    grid = ["grid", str(path), "--priors=linear,rbf", "--seeds=1", "--steps=2", "--samples=8"]
    tables = []
    for name, more in (("here", "--jobs=1"), ("there", f"--cluster={cluster.scheduler_address}")):
        assert not main([*grid, "--order=2", more, "--out", str(tmp_path / name)])
        lines = capsys.readouterr().out.splitlines()
        tables.append([line.split()[:-1] for line in lines])  # the last column is the seconds
    assert tables[0] == tables[1] and {tables[0][1][0], tables[0][2][0]} == {"linear", "rbf"}
    with cluster.get_client(), joblib.parallel_config(backend="dask"):
        processes = [found[1] for found in parallel.side_by_side(where, [0, 1], 2)]
        remote = pg.fit(path, steps=2, progress=False, jobs=2)
    assert os.getpid() not in processes
    assert remote.choice == pg.fit(path, steps=2, progress=False).choice


@pytest.mark.parametrize("options", [{}, {"guide_start": "guess", "model": "ode"}], ids=str)
def test_at_the_time_limit_the_best_so_far_forecasts_and_is_stored(options, tmp_path, capsys):
    result = pg.fit(noisy_swing(), time_limit=1e-3, out=tmp_path, **options)
    assert len(result.choice.scores) <= 2 and len(result.history) == 1
    assert "at the time limit" in capsys.readouterr().err
    again = pg.load(tmp_path)
    assert "The time limit of 0.001 s ended the fit early" in str(again)
    assert np.isfinite(again.predict(until=110, num_samples=8).samples).all()


def test_a_limit_that_is_not_reached_changes_nothing():
    fits = [
        pg.fit(noisy_swing(40), order=2, progress=False, time_limit=limit) for limit in (None, 1e4)
    ]
    assert fits[0].choice == fits[1].choice and fits[1].choice.time_limit is None


def test_one_bar_covers_nested_steps_and_says_why_it_ends(capsys):
    with progress.tracking(True), progress.step(0.5, 1), progress.step(0, 0.5):
        progress.reach(0.5)
        assert progress._bar.get().n == 0.625
    pg.fit(noisy_swing(40), order=2)
    said = capsys.readouterr().err
    assert "100%" in said.splitlines()[-1] and "since that has settled" in said.splitlines()[-1]


def test_a_mechanism_is_the_same_at_any_number_of_jobs(monkeypatch):
    t = np.linspace(0, 4, 12)
    y = 3 * np.exp(-0.7 * t) + 0.05 * np.random.default_rng(0).normal(size=12)
    data = pg.Sequences(y[None, :, None], t)
    prior, shared_out = pyro.distributions.LogNormal(0.0, 1.0), []
    decay = pg.Physics(lambda x, u, k: -k[..., None] * x, {"k": prior}, states={"y0": prior})
    options = {"physics": decay, "prior": "none", "steps": 2, "progress": False}
    alone = pg.fit(data, jobs=1, **options)
    monkeypatch.setattr(parallel, "workers", lambda *_: shared_out.append(True) or 2)
    shared = pg.fit(data, **options)
    assert shared_out
    np.testing.assert_array_equal(*(one.parameters()["k"] for one in (alone, shared)))


def test_a_model_of_images_is_the_same_at_any_number_of_jobs(monkeypatch):
    data, options = pg.datasets.pendulum(5, frames=10), {"steps": 2, "progress": False}
    options |= {"follow": "features", "effects": 0}
    alone = pg.fit(data, jobs=1, **options)
    monkeypatch.setattr(parallel, "workers", lambda *_: 2)
    shared = pg.fit(data, **options)
    assert len(alone.choice.scores) > 2 and alone.choice == shared.choice
