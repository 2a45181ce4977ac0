"""No command destroys data, opens private data to others, or resumes the wrong fit."""

import errno
import io
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numba.core.caching import IndexDataCacheFile
from PIL import Image

import pyro_gpode as pg
from pyro_gpode import fitter
from pyro_gpode.cli import main
from pyro_gpode.runs.folder import RunFolder
from pyro_gpode.solvers.fused.runtime import entry
from tests.examples import QUICK, images, spirals

TABLE = pd.DataFrame(spirals(1).y[0], columns=["x", "\u03b8"]).assign(t=range(24))
BRIEF = "--model ode --steps 2 --num-inducing 4 --samples 2 --quiet"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_output_replaces_an_earlier_one_but_never_data():
    TABLE.to_csv("trained.csv", index=False)
    result = pg.fit(pd.read_csv("trained.csv"), out="run", **QUICK)
    TABLE[:9].to_csv("test.csv", sep=";", encoding="utf-16")
    Path("link.csv").symlink_to("trained.csv")
    np.savez("arrays.npz", y=spirals().y)
    before = contents()
    for target in ("trained.csv", "test.csv", "link.csv", "arrays.npz", "run/run-data.npz"):
        assert main(["predict", "run", "--out", target]) == 2
        assert main(["simulate", "run", "--start", "x=1", "--until", "3", "--out", target]) == 2
        with pytest.raises(pg.UsageError, match="holds data"):
            result.predict(num_samples=2).save(target)
    assert contents() == before
    for target in 2 * ["forecast.csv", "forecast.npz"]:
        assert main(["predict", "run", "--samples", "2", "--out", target]) == 0


def test_a_figure_never_replaces_the_film_or_one_of_its_frames():
    pages = [Image.fromarray((255 * frame).astype(np.uint8)) for frame in images(1).y[0]]
    pages[0].save("film.gif", save_all=True, append_images=pages[1:])
    pages[0].save("frame.png")
    pg.fit("film.gif", encoder="conv", out="run", **QUICK)
    before = contents()
    assert main(["predict", "run", "--plot", "film.gif"]) == 2
    assert main(["backtest", "run", "--samples", "2", "--out", "frame.png"]) == 2
    assert contents() == before
    for target in 2 * ["forecast.gif"]:
        assert main(["predict", "run", "--samples", "2", "--plot", target]) == 0


def test_a_run_replaces_neither_its_own_input_nor_a_file_with_one_of_its_names():
    pg.fit(TABLE, out="run", **QUICK)
    Path("mine").mkdir()
    np.savez("mine/run-data.npz", y=spirals().y)
    before = contents()
    assert main(f"fit run/run-data.npz --out run --overwrite {BRIEF}".split()) == 2
    with pytest.raises(pg.UsageError, match="other files"):
        pg.fit(TABLE, out="mine", overwrite=True, **QUICK)
    assert contents().items() >= before.items()


def open_to_others(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("[!.]*") if path.is_file()]
    assert files
    return [str(path) for path in files if path.stat().st_mode & 0o077]


@pytest.mark.parametrize(("closed", "mode"), [("study/a/visit.csv", 0o640), ("study", 0o700)])
def test_all_that_is_made_of_private_data_is_private(closed, mode):
    sources = [Path("study", name, "visit.csv").resolve() for name in "ab"]
    for path in sources:
        path.parent.mkdir(parents=True)
        TABLE.to_csv(path, index=False)
    Path(closed).chmod(mode)
    assert main(["fit", *map(str, sources), "--out", "run", *BRIEF.split()]) == 0
    assert main(["predict", "run", "--out", "out/f.csv", "--plot", "out/f.png"]) == 0
    pg.load("run").save("copy")
    assert open_to_others("run", "out", "copy") == []
    assert set(pd.read_csv("out/f.csv").sequence) == {"a/visit", "b/visit"}
    assert "study" not in Path("run/settings.json").read_text()


def test_open_data_stays_open_until_private_rows_join_it():
    TABLE[:20].to_csv("open.csv", index=False)
    TABLE[20:].to_csv("closed.csv", index=False)
    Path("closed.csv").chmod(0o600)
    result = pg.fit("open.csv", out="open", **QUICK)
    result.update("closed.csv").save("later")
    assert len(open_to_others("open")) == 3 and open_to_others("later") == []


@pytest.mark.parametrize("earlier_run", [False, True])
def test_after_a_stop_during_the_choice_there_is_nothing_to_resume(earlier_run, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    if earlier_run:
        pg.fit(spirals(), out="run", **QUICK)
    else:
        Path("run").mkdir()  # as a kill leaves it
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitter, "pool_for", stop)
        pg.fit(TABLE, out="run", overwrite=earlier_run)
    with pytest.raises(pg.UsageError, match="no run to resume"):
        pg.fit(out="run", resume=True)
    assert not earlier_run or len(pg.load("run").data) == 3


def hold_the_folder_and_die():
    with RunFolder(Path("run")).locked():
        os._exit(0)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_drive_without_locks_takes_one_writer_at_a_time(code, monkeypatch):
    def no_locks(*_):
        raise OSError(code, os.strerror(code))

    result = pg.fit(TABLE, out="run", **QUICK)  # which leaves a lock's file, as a copy would have
    monkeypatch.setattr("fcntl.flock", no_locks)
    with RunFolder(Path("run")).locked(), pytest.raises(pg.UsageError, match="Another fit"):
        result.save("run", overwrite=True)
    writer = multiprocessing.get_context("fork").Process(target=hold_the_folder_and_die)
    writer.start()
    writer.join()
    result.save("run", overwrite=True)
    assert pg.load("run").data.labels.channels == ["x", "\u03b8"]


def test_a_loop_runs_when_its_cache_cannot_be_written(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", full)
    assert entry(lambda x: x + 1)(1) == 2


def test_output_in_cp1252_survives_a_greek_name(monkeypatch):
    pg.fit(TABLE, out="run", **QUICK)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["simulate", "run", "--start", "\u03b8=1", "--until", "2", "--samples", "2"]) == 0
    assert rb"\u03b8_mean" in sys.stdout.buffer.getvalue()
