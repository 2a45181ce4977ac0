"""A table that could mean two things is refused, and the option in the message settles it."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pyro_gpode as pg
from tests.tables import (
    AUTUMN,
    DAYS,
    HOURLY,
    JUMBLED,
    PLAIN,
    TWICE,
    WAVE,
    K,
    dosing,
    saved,
    two_series,
    with_code,
)

pytestmark = pytest.mark.filterwarnings("ignore:No time column", "ignore:.*duplicate time")

# The table; words of the refusal; the remedy; and then its sequences, rows, channels and values.
REFUSED = {
    "sensors in turn": (two_series("sensor", "ab", 0.4, 0), {"sequence": "sensor"}, (2, 24, 1, 48)),
    "coded sensors": (two_series("sensor", [1, 2], 0.4, 9), {"sequence": "sensor"}, (2, 24, 1, 48)),
    "any label in turn": (two_series("Ort", "ab", 0.4, 0), {"sequence": "Ort"}, (2, 24, 1, 48)),
    "one after another": (two_series("Ort", "ab", 99, 50), {"sequence": "Ort"}, (2, 24, 1, 48)),
    "one series after all": (two_series("batch", "ab", 24, 0), {"ignore": "batch"}, (1, 48, 1, 48)),
    "a second label": (
        pd.concat([two_series("what", "ab", 0, 5).assign(id=s) for s in (1, 2)]),
        {"sequence": "id,what"},
        (4, 24, 1, 96),
        {"sequence": "id"},
    ),
    "crossed labels": (
        PLAIN.assign(t=K // 6, strain=K % 2, flask=np.array([*"abc"])[K // 2 % 3]),
        {"sequence": "strain,flask"},
        (6, 4, 1, 24),
    ),
    "places": (
        PLAIN.assign(t=K // 4, lat=50 + K % 2 / 4, lon=8 + K // 2 % 2 / 4),
        {"sequence": "lat,lon"},
        (4, 6, 1, 24),
    ),
    "nodes in turn": (
        PLAIN.assign(v=WAVE + 9 * (K % 3), node=K % 3),
        {"sequence": "node"},
        (3, 8, 1, 24),
    ),
    "a measured clock": (
        PLAIN.assign(t=DAYS, sunrise=[f"07:{59 - k}" for k in K]),
        {"time": "t"},
        (1, 24, 1, 24),
    ),
    "a code among zeros": (PLAIN.assign(v=-999 * (K > 20)), {"missing": "-999"}, (1, 24, 1, 21)),
    "the only negative value": (
        PLAIN.assign(v=np.where(K > 20, -99, 40 * K)),
        {"missing": "-99"},
        (1, 24, 1, 21),
    ),
    "a code for no dose": (dosing(AMT=[100, -99, -99, -99] * 2), {"missing": "-99"}, (2, 4, 1, 6)),
    "two runs": (TWICE, {"repeats": "split"}, (2, 24, 1, 48)),
    "measured twice": (TWICE, {"repeats": "pool"}, (1, 48, 1, 48)),
    "two runs at other times": (
        TWICE.assign(t=TWICE.t + 0.3 * (TWICE.index > 23)),
        {"repeats": "split"},
        (2, 24, 1, 48),
    ),
    "clocks put back": (
        PLAIN.assign(t=AUTUMN.tz_localize(None)),
        {"timezone": "Europe/Berlin"},
        (1, 24, 1, 24),
    ),
    "an hour shown twice": (
        PLAIN.assign(t=HOURLY.tz_localize(None)),
        {"timezone": "America/Chicago"},
        (1, 24, 1, 24),
    ),
    "steps within epochs": (
        pd.DataFrame({"epoch": K // 4, "step": 10 * K, "v": JUMBLED}),
        {"time": "step"},
        (1, 24, 1, 24),
    ),
    "seconds cut off": (
        pd.DataFrame({"t": np.arange(60) // 6, "v": np.sin(np.arange(60) / 20).round(3)}),
        {"repeats": "pool"},
        (1, 60, 1, 60),
    ),
    "mornings": (
        PLAIN.assign(t=[f"{9 + k % 12 // 6:02}:{k % 6}0:00" for k in K]),
        {"repeats": "split"},
        (2, 12, 1, 24),
    ),
    "measured minutes": (pd.DataFrame({"minutes": JUMBLED, "v": WAVE}), {"dt": 1}, (1, 24, 2, 48)),
    "measured time": (pd.DataFrame({"v": WAVE, "time": JUMBLED}), {"dt": 1}, (1, 24, 2, 48)),
    "frame numbers": (
        pd.DataFrame({"v": WAVE, "w": -WAVE, "frame": K + K // 5}),
        {"time": "frame"},
        (1, 24, 2, 48),
    ),
    "dt beside times": (PLAIN, {"ignore": "t"}, (1, 24, 1, 24), {"dt": 2}),
    "nines": (with_code(-999), {"missing": "-999"}, (1, 24, 1, 21)),
    "a maker's code": (with_code(-127), {"missing": "-127"}, (1, 24, 1, 21)),
    "a buoy's code": (with_code(99.0), {"missing": "99"}, (1, 24, 1, 21)),
    "a fill value": (with_code(9.96921e36), {"missing": "9.96921e36"}, (1, 24, 1, 21)),
    "a true 99": (with_code(99.0), {"missing": "none"}, (1, 24, 1, 24)),
    "mostly below a limit": (with_code("<0.1", slice(20)), {"missing": "<0.1"}, (1, 24, 1, 4)),
    "mostly not detected": (with_code("ND", slice(20)), {"missing": "ND"}, (1, 24, 1, 4)),
    "a bare error": (PLAIN.assign(sigma=abs(WAVE)), {"ignore": "sigma"}, (1, 24, 1, 24)),
    "months or days": (
        PLAIN[:10].assign(t=pd.date_range("2015", periods=10, freq="MS").strftime("%b-%y")),
        {"date_format": "%b-%y"},
        (1, 10, 1, 10),
    ),
    "the year first": (
        PLAIN.assign(t=DAYS.strftime("%y-%m-%d")),
        {"date_format": "%y-%m-%d"},
        (1, 24, 1, 24),
    ),
    "far years": (
        PLAIN.assign(t=pd.date_range("2066", periods=24).strftime("%d %b %y")),
        {"date_format": "%d %b %y"},
        (1, 24, 1, 24),
    ),
    "occasions": (pd.concat([dosing(ID=1)]), {"repeats": "split"}, (2, 4, 1, 6)),
    "a reset": (
        dosing(ID=1, TIME=range(8), EVID=[4, 0, 0, 0] * 2),
        {"repeats": "split"},
        (2, 4, 1, 6),
    ),
    "censored": (dosing(BQL=[0, 0, 0, 1] * 2), {"ignore": "BQL"}, (2, 4, 1, 6)),
    "doses with no column": (
        dosing(EVID=[1, 0, 0, 0] * 2).rename(columns={"AMT": "DOSE"}),
        {"doses": "DOSE"},
        (2, 4, 1, 6),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_named_option_settles_a_refusal(name, tmp_path):
    frame, remedy, expected, *given = REFUSED[name]
    given, (option,) = given[0] if given else {}, remedy
    for source in (saved(frame, tmp_path), frame.reset_index(drop=True)):
        with pytest.raises(pg.UsageError, match="--" + option.replace("_", "-")):
            pg.read(source, **given)
        data = pg.read(source, **given | remedy)
        assert (*data.y.shape, np.isfinite(data.y).sum()) == expected
        assert pg.read(source, **data.labels.reading).fingerprint == data.fingerprint


def test_joined_tables_with_no_time_are_not_taken_for_one_series(tmp_path):
    parts = [pd.DataFrame({"v": WAVE, "w": JUMBLED}), pd.DataFrame({"v": -WAVE, "w": JUMBLED})]
    pd.concat(parts).to_csv(tmp_path / "a.csv")
    for source in (pd.concat(parts), tmp_path / "a.csv"):
        with pytest.raises(pg.UsageError, match="row numbers start again"):
            pg.read(source, dt=1)
    assert pg.read(parts).y.shape == (2, 24, 2)
    assert pg.read(pd.concat(parts, ignore_index=True)).y.shape == (1, 48, 2)


def test_replicates_are_repeated_measurements():
    t = np.repeat(np.arange(40), 3)
    values = np.sin(t / 5) + 0.1 * np.random.default_rng(0).normal(size=len(t))
    assert pg.read(pd.DataFrame({"t": t, "v": values})).y.shape == (1, 120, 1)


def test_doses_by_two_routes_need_a_column_each():
    table = dosing(ADM=[1, 0, 0, 0, 2, 0, 0, 0])
    with pytest.raises(pg.UsageError, match=r"ADM.*own column in --doses"):
        pg.read(table)
    apart = table.assign(ORAL=table.AMT * (table.ADM == 1), IV=table.AMT * (table.ADM == 2))
    assert pg.read(apart, doses="ORAL,IV").u[:, 0].tolist() == [[100, 0], [0, 100]]


def test_names_that_differ_in_case_are_two_sequences_only_if_they_share_times():
    with pytest.raises(pg.UsageError, match="'North' and 'NORTH'"):
        pg.read(PLAIN.assign(site=["North"] * 12 + ["NORTH"] * 12), sequence="site")
    assert len(pg.read(two_series("site", "aA", 0, 0), sequence="site")) == 2


def test_of_several_sheets_the_one_with_numbers_is_read(tmp_path):
    def write(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False)
        return tmp_path / "a.xlsx"

    notes = pd.DataFrame({"About": ["A wave", "by hand"]})
    assert_array_equal(pg.read(write(notes=notes, data=PLAIN)).y.ravel(), WAVE)
    with pytest.raises(pg.UsageError, match="--sheet"):
        pg.read(both := write(old=TWICE, new=PLAIN))
    assert_array_equal(pg.read(both, sheet="new").y.ravel(), WAVE)
