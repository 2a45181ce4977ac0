"""After a kill or a failed write at any moment, a folder holds the old run or the new one."""

import errno
import itertools
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import pyro_gpode as pg
from pyro_gpode.runs.folder import RunFolder
from tests.examples import QUICK, spirals

OPTIONS = QUICK | {"steps": 2, "prior": "linear"}
WRITES = [(os, "fsync"), (Path, "replace"), (Path, "unlink"), (Path, "rmdir")]


@pytest.fixture(scope="module")
def runs():
    return [pg.fit(spirals(2, 6, seed=seed), **OPTIONS) for seed in (0, 1)]


def forecast(result):
    return result.predict(context=2, num_samples=2).samples


def disturbed(patch, number, action):
    """Run `action` in place of the write of that number. Returns a list that says if it came."""
    calls, came = itertools.count(1), []
    for owner, name in WRITES:

        def write(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            if next(calls) == number:
                came.append(True)
                action()
            return original(*args, **kwargs)

        patch.setattr(owner, name, write)
    return came


def fail():
    raise OSError(errno.ENOSPC, "No space left on device")


def save_until_killed(result, folder, number):
    disturbed(pytest.MonkeyPatch(), number, lambda: os.kill(os.getpid(), signal.SIGKILL))
    result.save(folder, overwrite=True)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("kill", [False, True])
def test_an_overwrite_that_stops_at_each_write_leaves_one_whole_run(runs, tmp_path, kill):
    (old, new), outcomes = runs, []
    answers = [forecast(run).tolist() for run in runs]
    for number in itertools.count(1):
        old.save(tmp_path, overwrite=True)  # this also shows that no dead writer keeps the lock
        refused = False
        if kill:
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=save_until_killed, args=(new, tmp_path, number))
            child.start()
            child.join()
            came = child.exitcode == -signal.SIGKILL
        else:
            with pytest.MonkeyPatch.context() as patch:
                came = disturbed(patch, number, fail)
                try:
                    new.save(tmp_path, overwrite=True)
                except pg.UsageError:
                    refused = True
        outcomes.append(answers.index(forecast(pg.load(tmp_path)).tolist()))
        assert kill or outcomes[-1] == (0 if refused else 1)
        if not came:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_a_fit_that_fails_at_its_first_write_keeps_the_old_run(runs, tmp_path, monkeypatch):
    runs[0].save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(pg.UsageError, match="unchanged"):
        disturbed(patch, 1, fail)
        pg.fit(runs[1].data, out=tmp_path, overwrite=True, **OPTIONS)
    assert_array_equal(forecast(pg.load(tmp_path)), forecast(runs[0]))


def test_a_second_writer_is_refused(runs, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(pg.UsageError, match="Another fit"):
        pg.fit(runs[0].data, out=tmp_path, overwrite=True, **OPTIONS)


@pytest.mark.parametrize("name", ["checkpoint.pt", "run-data.npz"])
def test_a_file_of_another_run_is_noticed(runs, tmp_path, name):
    for run, folder in zip(runs, "ab", strict=True):
        run.save(tmp_path / folder)
    shutil.copy(tmp_path / "a" / name, tmp_path / "b")
    with pytest.raises(pg.UsageError, match=f"{name} belongs to another run"):
        pg.load(tmp_path / "b")


def test_files_keep_their_permissions(runs, tmp_path):
    def write():
        runs[0].save(tmp_path, overwrite=True)
        runs[0].predict(num_samples=2).save(tmp_path / "forecast.csv")
        return [tmp_path / "run-data.npz", tmp_path / "forecast.csv"]

    for path in write():
        path.chmod(0o600)
    assert [path.stat().st_mode & 0o777 for path in write()] == [0o600, 0o600]


def test_a_fit_goes_on_while_its_checkpoint_is_open_elsewhere(runs, tmp_path, monkeypatch):
    def in_use():
        raise PermissionError(errno.EACCES, "used by another process")

    replace, calls = Path.replace, itertools.count()

    def replace_unless_in_use(source, target):
        if source.suffix == ".partial" and not next(calls):
            in_use()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_in_use)
    with pytest.warns(UserWarning, match="tries again"):
        pg.fit(runs[0].data, out=tmp_path, **OPTIONS)
    assert_array_equal(forecast(pg.load(tmp_path)), forecast(runs[0]))
