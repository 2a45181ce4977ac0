"""Other containers and encodings."""

import datetime

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_array_equal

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


def test_messages_name_the_cause(tmp_path):
    table = pd.DataFrame({"t": range(20), "x": VALUES[0, :, 0], "u": VALUES[0, :, 1]})
    trained = pg.read(table, inputs="u")
    with pytest.raises(pg.UsageError, match="needs the past rows"):
        read_like(table[["t", "u"]], trained)
    with pytest.raises(pg.UsageError, match="u is empty in the last 5 rows"):
        read_like(table.assign(x=table.x[:10], u=table.u[:15]), trained)
    (tmp_path / "a.mat").write_bytes(b"MATLAB\0")
    with pytest.raises(pg.UsageError, match="MATLAB"):
        pg.read(tmp_path / "a.mat")
