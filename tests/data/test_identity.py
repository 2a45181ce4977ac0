"""Rows are known again after rounding, cutting and revision, and other rows are not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.data.identity import rows_seen
from pyro_gpode.data.merging import merged
from pyro_gpode.data.readers.new_data import read_like
from tests.examples import QUICK, images, spirals

T = np.arange(60) / 3
TABLE = pd.DataFrame({"t": T, "x": np.sin(T) + np.random.default_rng(0).normal(0, 0.1, 60)})
TRAINED = pg.read(TABLE[:40])
COPIES = {
    "whole": (TABLE, 40),
    "six decimals": (TABLE.round(6), 40),
    "two decimals": (TABLE.round(2), 40),
    "single precision": (TABLE.astype("float32"), 40),
    "its end": (TABLE[30:], 10),
    "its beginning": (TABLE[:25], 25),
    "every other row": (TABLE[::2], 20),
    "the last rows revised": (TABLE.assign(x=TABLE.x + TABLE.index.isin([38, 39])), 40),
    "later rows": (TABLE[40:], 0),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_known_and_joins_without_doubling_a_row(name):
    table, seen = COPIES[name]
    assert rows_seen(pg.read(table), TRAINED).tolist() == [seen]
    joined, expected = merged(TRAINED, pg.read(table)), table.combine_first(TABLE[:40])
    assert_allclose(joined.y[0, :, 0], expected.x)
    assert_allclose(joined.t[0], expected.t, atol=0.01)


@pytest.mark.parametrize("coarse", [lambda t: (t * 3.5).round() / 3.5, lambda t: t - 0.3])
def test_coarse_times_are_known_by_their_values(coarse):
    copy = pg.read(TABLE.assign(t=coarse(T)))
    assert rows_seen(copy, TRAINED).tolist() == [40] and merged(TRAINED, copy).t.shape == (1, 60)


def test_a_blank_erases_nothing():
    blanks = pg.read(TABLE.assign(x=TABLE.x.where(TABLE.index >= 40))[30:])
    assert_array_equal(merged(TRAINED, blanks).y[0, :, 0], TABLE.x)


def test_later_rows_without_times_do_not_replace_the_first():
    y = TABLE[["x"]].to_numpy()
    for later in (pg.read(y[50:]), pg.read(TABLE[50:].assign(t=T[:10] - 9))):
        with pytest.raises(pg.UsageError, match="give later rows their times"):
            merged(pg.read(y[:50]), later)


def test_a_name_is_known_as_a_number_and_as_a_file(tmp_path):
    old = pg.read(TABLE.assign(id=np.repeat(["001", "002"], 30)), sequence="id")
    new = read_like(TABLE.assign(id=np.repeat([1.0, 2.0], 30)), old)
    assert merged(old, new).labels.ids == ["001", "002"]
    files = [tmp_path / f"{name}.csv" for name in "abc"]
    for start, file in zip((0, 20, 40), files, strict=True):
        TABLE[start : start + 20].to_csv(file, index=False)
    old = pg.read(files[:2])
    assert [merged(old, read_like(f, old)).labels.ids for f in files[1:]] == [[*"ab"], [*"abc"]]


def test_other_sequences_at_the_same_times_are_new():
    counts = np.random.default_rng(0).poisson(0.2, (2, 3, 80, 1))
    for old, new in (
        (spirals(seed=0), spirals(seed=1)),
        (spirals(noise=0.1), spirals(noise=0.2)),
        map(pg.Sequences, counts),
        (images(6)[:3], images(6)[3:]),
    ):
        assert not rows_seen(new, old).any()
        assert_array_equal(rows_seen(old[::-1], old), old.observed.sum(1))


def test_a_large_revision_has_to_be_called_one():
    rebased, other = (pg.read(TABLE.assign(x=factor * TABLE.x)) for factor in (1.1, -1))
    assert_array_equal(merged(TRAINED, rebased).y, rebased.y)
    with pytest.raises(pg.UsageError, match="revised=True"):
        merged(TRAINED, other)
    assert_array_equal(merged(TRAINED, other, revised=True).y, other.y)


def test_a_new_row_soon_after_the_last_is_no_revision():
    soon = pg.read(pd.DataFrame({"t": [T[39] + 0.02], "x": [2.5]}), time="t", columns="x")
    assert merged(TRAINED, soon).t.shape == (1, 41)


@pytest.mark.filterwarnings("ignore:The .* (forecast|intervals|model)")
@pytest.mark.parametrize(("data", "holdout"), [(pg.read(TABLE), 20), (spirals(6), 2)])
def test_only_unseen_rows_are_scored(data, holdout):
    result = pg.fit(data, holdout=holdout, **QUICK)
    rounded = pg.Sequences(data.y.round(6), data.t.round(6))
    fair = result.evaluate(num_samples=8)["mse"]
    assert result.evaluate(rounded, num_samples=8)["mse"] == pytest.approx(fair, rel=1e-3)
    with pytest.warns(UserWarning, match="Training saw all"):
        result.evaluate(result.data, num_samples=2)
