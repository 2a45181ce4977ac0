"""Random calendars, zones and containers read back as they were written, and go on alike."""

import datetime
import warnings

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.forecasting.forecast import Forecast

FREQUENCIES = ["15min", "h", "bh", "D", "B", "3D", "W-WED", "SMS", "SME", "MS", "ME", "BME", "BMS"]
FREQUENCIES += ["WOM-3FRI", "QS", "QE", "YS", "YE-JUN"]
ZONES = [
    *(None, None, "Europe/Berlin", "Australia/Sydney"),
    dateutil.tz.gettz("America/New_York"),
    dateutil.tz.tzutc(),
    datetime.timezone(datetime.timedelta(hours=2), "CEST"),
]
ROWS, AHEAD = 40, 14


def saved(write, name):
    def container(frame, folder):
        write(frame, folder / name)
        return folder / name

    return container


CONTAINERS = {
    "column": lambda frame, _: frame,
    "index": lambda frame, _: frame.set_index("date").rename_axis(None),
    "both": lambda frame, _: frame.set_index("date", drop=False),
    "xarray": lambda frame, _: xr.Dataset.from_dataframe(frame.set_index("date")),
    "csv": saved(lambda frame, path: frame.to_csv(path, index=False), "a.csv.gz"),
    "arrow": lambda frame, _: pa.Table.from_pandas(frame),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "parquet": saved(pd.DataFrame.to_parquet, "a.parquet"),
}


def table_of(data):
    """What a forecast at the data's times would write."""
    zeros = np.zeros(data.y.shape)
    return Forecast(data, data.observed, zeros, zeros, zeros[None], zeros[None], zeros).to_frame()


def extended(data, until):
    return data.extended(data.labels.instant(until, "until"), data.spacing)


@pytest.mark.parametrize("seed", range(120))
def test_a_calendar_reads_back_and_goes_on(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frequency, zone = FREQUENCIES[seed % len(FREQUENCIES)], ZONES[rng.integers(len(ZONES))]
    kind = rng.choice(list(CONTAINERS)[: None if isinstance(zone, str | None) else 5])
    start = pd.Timestamp("1975") + pd.Timedelta(days=int(rng.integers(9000)))
    rows = 3 * ROWS if frequency == "bh" else ROWS
    try:
        dates = pd.date_range(start, periods=rows + AHEAD, freq=frequency, tz=zone)
    except AttributeError:
        pytest.skip("pandas 2 cannot use the zones of dateutil 4")
    frame = pd.DataFrame({"date": dates[:rows], "v": rng.normal(size=rows)})
    data = pg.read(CONTAINERS[kind](frame, tmp_path))
    assert_array_equal(data.t[0], [date.timestamp() for date in dates[:rows]])
    assert_allclose(data.y[0, :, 0], frame.v)
    if kind != "csv" or len({date.utcoffset() for date in dates}) == 1:  # text has no zone's rules
        assert list(table_of(extended(data, dates[-1])).iloc[:, 0]) == list(dates)


@pytest.fixture
def read(tmp_path):
    def reading(columns, /, **options):
        rows = len(next(iter(columns.values())))
        pd.DataFrame(columns | {"v": np.sin(np.arange(rows))}).to_csv(
            tmp_path / "a.csv", index=False
        )
        return pg.read(tmp_path / "a.csv", **options)

    return reading


WEEKS = pd.date_range("2020-10-05", periods=30, freq="7D")
QUARTERS = pd.date_range("1998", periods=30, freq="QS")
YEARS = pd.date_range("1955-12-31", periods=60, freq="YE")
HOURS = pd.date_range("2022-03-01 20:00", periods=30, freq="h")


@pytest.mark.parametrize(
    ("columns", "dates"),
    [
        ({"when": WEEKS.strftime("%G-W%V")}, WEEKS),
        ({"week": WEEKS.strftime("%G%V")}, WEEKS),
        ({"when": WEEKS.to_period("W").astype(str)}, WEEKS),
        ({"when": QUARTERS.to_period("Q").astype(str)}, QUARTERS),
        ({"when": QUARTERS.to_period("Q").strftime("Q%q %Y")}, QUARTERS),
        ({"Year": QUARTERS.year, "Month": QUARTERS.month}, QUARTERS),
        ({"date": YEARS.strftime("%d.%m.%y")}, YEARS),
        ({"Date": HOURS.strftime("%Y-%m-%d"), "Time": HOURS.strftime("%H:%M")}, HOURS),
    ],
)
def test_dates_as_people_write_them(read, columns, dates):
    data = read(columns)
    assert list(data.labels.shown(data.t[0])) == list(dates)
    assert read(columns, **data.labels.reading).fingerprint == data.fingerprint


def test_clock_times_go_on_past_midnight(read):
    assert (np.diff(read({"time": HOURS.strftime("%H:%M:%S")}).t) == 3600).all()


def test_a_short_offset_is_shown_as_local_time(read):
    data = read({"time": HOURS.strftime("%Y-%m-%d %H:%M:%S+02")})
    assert str(data.labels.shown(data.t[0])[0]) == "2022-03-01 20:00:00+02:00"


def test_until_is_read_as_the_files_dates_were(read):
    days = pd.date_range("2023", periods=40)
    day_first, iso = (read({"date": days.strftime(form)}) for form in ("%d/%m/%Y", "%Y-%m-%d"))
    for text in ("03/04/2023", "3.4.2023", "2023-04-03"):
        assert day_first.labels.instant(text, "until") == pd.Timestamp("2023-04-03").timestamp()
    with pytest.raises(pg.UsageError, match="day or the month"):
        iso.labels.instant("03/04/2023", "until")
    with pytest.raises(pg.UsageError, match="expected a number"):
        pg.read([1.0, 2]).labels.instant(pd.Period("2021-06"), "until")
    assert iso.labels.duration("P1M", "--period") == pytest.approx(30.44 * 86400, rel=1e-3)


@pytest.mark.parametrize(
    "times",
    [
        np.arange(1990, 2010),
        np.arange(20).round() / 10,
        0.1 * np.arange(20),
        pd.period_range("2001", periods=20, freq="Q-NOV"),
        pd.date_range("2020", periods=20).date,
        pd.timedelta_range("1h", periods=20, freq="5h"),
        [pd.Timestamp("2018-01-30") + pd.DateOffset(months=k) for k in range(20)],
    ],
)
def test_a_forecasts_table_merges_back_on_ids_and_times(times):
    keys = pd.MultiIndex.from_product([[7, 3], ["a", "b"], times], names=["store", "item", "time"])
    whole = keys.to_frame(index=False).assign(v=np.sin(np.arange(80)))
    data = pg.read(whole[whole.time <= times[11]], sequence=["store", "item"])
    table = table_of(extended(data, times[-1]))
    assert len(data) == 4 and len(whole.merge(table)) == len(table) == 80
    assert [kind.kind for kind in table.dtypes[:3]] == [kind.kind for kind in whole.dtypes[:3]]


def test_an_index_of_years_is_the_time_unless_a_column_is():
    frame = pd.DataFrame({"v": np.sin(np.arange(9))}, np.arange(1950, 1959))
    assert pg.read(frame).t[0, 0] == 1950
    with warnings.catch_warnings(action="error"):
        data = pg.read(frame.assign(t=0.5 * np.arange(9)))
    assert data.t[0, -1] == 4 and data.labels.channels == ["v"]
