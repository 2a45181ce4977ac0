"""Files as users save them give the clean file's result, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg

CLEAN = "time,hare,lynx\n0.5,1.25,7\n1.5,2.5,\n3,4.75,9.5\n4.5,3.5,8.25\n"
LINES = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def reading(text, **options):
        (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return pg.read(tmp_path / "data.csv", **options)

    return reading


def assert_clean(data):
    assert data.labels.channels == ["hare", "lynx"]
    assert_array_equal(data.t, [[0.5, 1.5, 3, 4.5]])
    assert_array_equal(data.y, [[[1.25, 7], [2.5, np.nan], [4.75, 9.5], [3.5, 8.25]]])


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "comments": '# from "the field, 1999\n# b\n' + CLEAN + "# end\n",
    "title": "Pelts by year\n\n" + CLEAN,
    "padded title": "Pelts by year,,\n,,\n" + CLEAN,
    "padded": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "dashes": CLEAN.replace("\n3,", "\n-,-,-\n3,"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",\n", ",NaN\n").replace(",", "   "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "units": "\n".join([LINES[0], "(s),(kg),(kg)", *LINES[1:]]),
    "unsorted": "\n".join([LINES[0], *LINES[:0:-1]]),
    "index": "\n".join(f"{i - 1 if i else ''},{line}" for i, line in enumerate(LINES)),
    "numpy header": "# " + CLEAN,
    "missing marks": CLEAN.replace(",\n", ",#N/A\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_saved_reads_like_the_clean_one(read, name):
    assert_clean(read(SAVED[name]))


def test_workbooks_and_frames_read_like_the_text(read, tmp_path):
    read(CLEAN)
    frame = pd.read_csv(tmp_path / "data.csv")
    frame.to_excel(tmp_path / "data.xlsx")
    for source in (frame, frame.set_index("time"), tmp_path / "data.xlsx"):
        assert_clean(pg.read(source))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "no data"),
        (CLEAN.replace("4.75", "4.7x"), "Line 4, column hare"),
        (CLEAN.replace("4.75", "inf"), "not a finite number"),
        (CLEAN.replace("lynx", "hare"), "2 columns are called"),
        (CLEAN.replace("\n3,", "\n,"), "Line 4 has no time"),
        (CLEAN.replace("9.5", "9.5,3"), "Line 4 has 4 cells"),
        ('t,a\n1,"1,234"\n2,"2,345"\n3,12\n', "--decimal"),
        ("date,a\n01/02/2020,1\n01/03/2020,5\n01/04/2020,2\n", "--date-format"),
        (
            "id,t,a\n" + "".join(f"{i},{t},{i * t}.5\n" for i in "12" for t in range(4)),
            "--sequence id",
        ),
    ],
)
def test_an_ambiguous_or_broken_table_names_the_cause(read, text, cause):
    with pytest.raises(pg.UsageError, match=cause):
        read(text)


def test_long_format_keeps_each_sequences_times_and_says_what_it_left_out(read):
    rows = ["row,who,t,x,dose,note", "1,007,0,1.5,2,a", "2,b,5,3,4,b", "3,007,1,2.5,2,c"]
    data = read("\n".join([*rows, "4,b,7,1,4,d", "5,b,8,2,4,e"]), sequence="who", inputs="dose")
    assert data.labels.ids == ["007", "b"] and list(data.labels.left_out) == ["note", "row"]
    assert_array_equal(data.t, [[0, 1, np.nan], [5, 7, 8]])
    assert "2 sequence(s) of 2 to 3 rows" in data.describe()


def test_duplicate_times_are_named(read):
    with pytest.warns(UserWarning, match="duplicate time, first in line 6"):
        assert read(CLEAN + "4.5,3.25,8\n").t.shape == (1, 5)


def test_dates_keep_their_spacing_across_a_change_of_clocks(read):
    data = read("date,a\n2021-03-28T01:30+01:00,1\n2021-03-28T03:30+02:00,5\n")
    assert data.labels.dates and np.diff(data.t) == 3600


def test_several_files_are_several_sequences(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "b.csv").write_text("lynx,time,hare\n1,0,2\n3,1,5\n")
    data = pg.read([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert data.labels.ids == ["a", "b"] and data.y[1, 0].tolist() == [2, 1]


def test_either_byte_order_reads_the_same_and_pickles_are_refused(tmp_path):
    y = np.arange(12.0).reshape(1, 6, 2)
    np.savez(tmp_path / "big.npz", y=y.astype(">f4"), t=np.arange(6).astype(">i8"))
    assert_array_equal(pg.read(tmp_path / "big.npz").y, y)
    np.savez(tmp_path / "objects.npz", y=np.array([{}, []], object))
    with pytest.raises(pg.UsageError, match="Python objects"):
        pg.read(tmp_path / "objects.npz")


def test_the_digits_turn_clockwise_and_the_splits_share_none():
    train, test = (pg.rotating_digits(split, upright=True).y for split in ("train", "test"))
    assert train.shape == (360, 16, 28, 28) and len(test) == 40
    assert_allclose(test[:, 4], np.rot90(test[:, 0], -1, (1, 2)), atol=0.01)
    assert not {y[0].tobytes() for y in train} & {y[0].tobytes() for y in test}


def test_masked_values_are_missing():
    values = np.ma.masked_equal([1, -999, 2], -999)
    for data in (pg.read(values), pg.Sequences(values[None, :, None])):
        assert_array_equal(data.y.ravel(), [1, np.nan, 2])


def test_compact_months_are_dates(read):
    assert_array_equal(
        np.diff(read("date,a\n201811,1\n201812,5\n201901,2\n").t) / 86400, [[30, 31]]
    )
