"""Other containers, encodings and damaged films; and layouts that are probably a mistake."""

import datetime
import subprocess

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_array_equal
from PIL import Image

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like

VALUES = np.random.default_rng(0).normal(size=(3, 20, 2))


def test_xarray_is_read_by_its_named_dimensions():
    array = xr.DataArray(
        VALUES, {"subject": [4, 5, 6], "time": 0.5 * np.arange(20), "kind": ["a", "b"]}
    )
    for source in (array.transpose("kind", "time", "subject"), array.to_dataset("kind")):
        data = pg.read(source)
        assert_array_equal(data.y, VALUES)
        assert data.labels.channels == ["a", "b"] and data.t[0, 1] == 0.5
    film = xr.DataArray(np.zeros((4, 6, 5), np.uint8), dims=["x", "y", "time"])
    assert pg.read(film).y.shape == (1, 5, 6, 4)


def test_lists_and_tensors():
    assert_array_equal(pg.read(torch.tensor(VALUES, requires_grad=True)).y, VALUES)
    assert_array_equal(pg.read([1.0, None, 3]).y.ravel(), [1, np.nan, 3])
    short = np.ma.masked_greater(VALUES[1, :12], 1)
    for t in (None, [np.arange(20), np.arange(12)]):
        data = pg.Sequences([VALUES[0], short], t)
        assert np.isfinite(data.t).sum(1).tolist() == [20, 12]
        assert_array_equal(data.y[1, :12], short.filled(np.nan))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_named_and_never_guessed(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("t;heat °C\n0;1,5\n1;2,5\n", encoding)
    with pytest.raises(pg.UsageError, match="--encoding"):
        pg.read(path)
    assert pg.read(path, encoding=encoding).labels.channels == ["heat °C"]


def test_percents_long_durations_and_offices_lock_file(tmp_path):
    (tmp_path / "a.csv").write_text("t,share\n0,5%\n1,7.5 %\n2,3%\n")
    assert pg.read(tmp_path / "a.csv").y.ravel().tolist() == [5, 7.5, 3]
    (folder := tmp_path / "books").mkdir()
    with pd.ExcelWriter(folder / "a.xlsx") as writer:
        sheet = writer.book.create_sheet()
        for row in [("time", "v"), *((datetime.timedelta(hours=h), h / 7) for h in (1, 20, 50))]:
            sheet.append(row)
    (folder / "~$a.xlsx").write_bytes(b"lock")
    assert pg.read(folder).t.tolist() == [[3600, 72_000, 180_000]]


def test_numbered_columns_are_subjects_under_dates_and_years_without(tmp_path):
    frame = pd.DataFrame(VALUES[:, :, 0].T, pd.date_range("2020", periods=20), [2001, 2002, 2003])
    frame.to_csv(tmp_path / "a.csv")
    assert pg.read(tmp_path / "a.csv").labels.channels == ["2001", "2002", "2003"]
    frame.set_axis(list("abcdefghijklmnopqrst")).rename_axis("country").to_csv(tmp_path / "b.csv")
    with pytest.raises(pg.UsageError, match="header holds times"):
        pg.read(tmp_path / "b.csv")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (VALUES[0].T, "transpose"),
        (np.zeros((30, 16, 28), np.uint8), r"video\[None\]"),
        (np.array([20.5, -9999, 21, 19]), "-9999 in 1 row"),
    ],
)
def test_a_probable_mistake_is_named(array, cause):
    with pytest.warns(UserWarning, match=cause):
        pg.read(array)


def test_messages_name_the_cause(tmp_path):
    table = pd.DataFrame({"t": range(20), "x": VALUES[0, :, 0], "u": VALUES[0, :, 1]})
    trained = pg.read(table, inputs="u")
    with pytest.raises(pg.UsageError, match="needs the past rows"):
        read_like(table[["t", "u"]], trained)
    with pytest.warns(UserWarning, match="u is empty in the last 5 rows"):
        read_like(table.assign(x=table.x[:10], u=table.u[:15]), trained)
    (tmp_path / "a.mat").write_bytes(b"MATLAB\0")
    with pytest.raises(pg.UsageError, match="MATLAB"):
        pg.read(tmp_path / "a.mat")


def noise_film(count):
    return np.random.default_rng(0).integers(0, 255, (count, 32, 32, 3), np.uint8)


def ffmpeg(*arguments):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *arguments], check=True)


def test_a_video_keeps_its_frames_own_times(tmp_path):
    iio.imwrite(tmp_path / "even.mp4", noise_film(30), fps=30)
    thinning = "select='lt(n,20)+not(mod(n,2))'"
    ffmpeg(
        "-i", tmp_path / "even.mp4", "-vf", thinning, "-fps_mode", "passthrough", tmp_path / "a.mp4"
    )
    assert pg.read(tmp_path / "a.mp4").t.tolist() == [[*range(20), *range(20, 30, 2)]]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "gif", "tif"])
def test_half_a_film_is_named_as_such(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix in ("gif", "tif"):
        first, *rest = map(Image.fromarray, noise_film(40))
        first.save(path, save_all=True, append_images=rest)
    else:
        iio.imwrite(tmp_path / "source.mp4", noise_film(40), quality=10)
        ffmpeg("-i", tmp_path / "source.mp4", "-c", "copy", "-movflags", "faststart", path)
    assert pg.read(path).t.tolist() == [list(range(40))]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    told = pytest.raises if suffix in ("gif", "tif") else pytest.warns
    with told(pg.UsageError if told is pytest.raises else UserWarning, match="cut short"):
        pg.read(path)


def test_frames_named_by_decimals_and_stacks_of_channels(tmp_path):
    frames = [Image.new("L", (4, 4), 40 * k) for k in range(6)]
    for k, frame in enumerate(frames):
        frame.save(tmp_path / f"t_{k / 4:g}.png")
    assert (np.diff(pg.read(tmp_path).y[0, :, 0, 0]) > 0).all()
    about = "ImageJ=1.53\nimages=6\nchannels=2\nframes=3"
    first, *rest = (frame.copy() for frame in frames)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest, description=about)
    with pytest.raises(pg.UsageError, match="ImageJ stack"):
        pg.read(tmp_path / "a.tif")
