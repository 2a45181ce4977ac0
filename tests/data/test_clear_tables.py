"""A table that means one thing is read, with each column accounted for."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like
from tests.tables import (
    DAYS,
    JUMBLED,
    PLAIN,
    WAVE,
    K,
    dosing,
    saved,
)

pytestmark = pytest.mark.filterwarnings("ignore:No time column", "ignore:.*duplicate time")


@pytest.mark.parametrize("name", ["elapsed", "Zeit"])
def test_what_is_left_of_the_row_numbers_is_not_the_time(name, tmp_path):
    kept = pd.DataFrame({"v": WAVE, name: K / 4}).query("v > -0.9")[2:]
    kept.to_csv(tmp_path / "a.csv")
    for source in (kept, tmp_path / "a.csv"):
        with pytest.raises(pg.UsageError, match=f"--time {name}"):
            pg.read(source)
        data = pg.read(source, time=name)
        assert data.labels.channels == ["v"] and (data.t[0] == kept[name]).all()


@pytest.mark.parametrize(
    ("column", "values", "reason"),
    [
        ("v_err", abs(WAVE), "stated error of v"),
        ("sd v", abs(WAVE), "stated error of v"),
        ("RECORD", 1000 + 3 * K, "an index"),
        ("day", DAYS.day, "part of the date"),
        ("weekday", DAYS.day_name(), "not numbers"),
        ("note", np.where(K % 5, "", "checked"), "not numbers"),
        ("hours", JUMBLED, None),
        ("verr", abs(WAVE), "stated error of v"),
        ("vse", abs(WAVE), None),
        ("step", K // 6 % 2, None),
    ],
)
def test_a_column_is_a_channel_or_has_its_reason(column, values, reason, tmp_path):
    data = pg.read(saved(pd.DataFrame({"date": DAYS, "v": WAVE, column: values}), tmp_path))
    assert data.labels.time == "date" and len(data) == 1
    assert data.labels.channels == ["v", column][: 1 if reason else 2]
    assert reason is None or (reason in data.labels.left_out[column] and reason in str(data))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("t,v\n{rows}Total,{total}\n", {}),
        ("t,v\n{rows},{total}\n", {}),
        ("t,v\n{rows}Summe,{total}\n", {}),
        ("t,v,id\n{named}300,{total},Total\n", {"sequence": "id"}),
        ("logger 7,,,\nt,v\ns,deg C\n,Avg\n{rows}", {}),
        ("x-axis,v\nsecond,Volt\n{rows}", {}),
    ],
)
def test_totals_and_units_are_no_data(text, options, tmp_path):
    rows = PLAIN.assign(v=WAVE + 2).to_csv(index=False, header=False)
    parts = {"rows": rows, "named": rows.replace("\n", ",a\n"), "total": (WAVE + 2).sum()}
    (tmp_path / "a.csv").write_text(text.format(**parts))
    data = pg.read(tmp_path / "a.csv", **options)
    assert data.labels.channels == ["v"]
    assert_allclose([data.t[0], data.y[0, :, 0]], [K, WAVE + 2])


@pytest.mark.parametrize("times", [K[:8], DAYS[:8]])
def test_a_last_value_that_happens_to_be_the_sum_is_data(times):
    assert pg.read(pd.DataFrame({"time": times, "cases": [0, 1, 1, 0, 1, 1, 1, 5]})).y.size == 8


def test_a_part_of_the_date_that_comes_round_names_no_series():
    months = pd.date_range("2021", periods=96, freq="MS")
    table = pd.DataFrame({"date": months, "month": months.month, "v": np.sin(months.month)})
    assert pg.read(table).labels.channels == ["v"]


def test_a_clock_beside_text_does_not_hide_the_separator(tmp_path):
    table = PLAIN.assign(t=pd.date_range("2021", periods=24, freq="min"), status="OK")
    assert pg.read(saved(table, tmp_path)).fingerprint == pg.read(table).fingerprint


def test_a_run_settles_a_doubtful_decimal_mark_but_not_a_proven_one(tmp_path):
    def read(text, trained=None):
        (tmp_path / "a.csv").write_text("t;v\n" + text)
        return read_like(tmp_path / "a.csv", trained) if trained else pg.read(tmp_path / "a.csv")

    trained = read("0;1.200,5\n1;1.300,0\n")
    assert read("2;1.450\n3;1.457\n", trained).y.ravel().tolist() == [1450, 1457]
    assert read("2;1450.5\n3;1457\n", trained).y.ravel().tolist() == [1450.5, 1457]


def test_an_accent_names_one_sequence_however_it_is_stored():
    assert len(pg.read(PLAIN.assign(site=["\u00e9"] * 12 + ["e\u0301"] * 12), sequence="site")) == 1


def every(frequency):
    return pd.date_range("2020-12-21", periods=24, freq=frequency)


@pytest.mark.parametrize(
    ("times", "columns", "time"),
    [
        (every("D"), {"YEAR": "%Y", "MO": "%m", "DY": "%d"}, None),
        (every("D"), {"a": "%Y", "b": "%m", "c": "%d"}, "a,b,c"),
        (every("D"), {"YEAR": "%Y", "DOY": "%j"}, None),
        (every("7D"), {"year": "%G", "week": "%V"}, None),
        (every("MS"), {"Year": "%Y", "Month": "%b"}, None),
        (every("6h"), {"date": "%Y-%m-%d", "hr": "%H"}, None),
        (every("90min"), {"date": "%Y%m%d", "time": "%H%M"}, "date,time"),
    ],
)
def test_a_date_in_several_columns(times, columns, time, tmp_path):
    table = pd.DataFrame({name: times.strftime(form) for name, form in columns.items()})
    data = pg.read(saved(table.assign(v=WAVE), tmp_path), time=time)
    assert data.labels.channels == ["v"] and (data.labels.shown(data.t[0]) == times).all()


@pytest.mark.parametrize(
    ("columns", "gap"),
    [
        ({"day": K // 4, "hour": K % 4 * 6}, 0.25),
        ({"date": DAYS[K // 4], "hour": K % 4 * 6 + 6}, 6 * 3600),
        ({"year": 2000 + K // 4, "quarter": K % 4 + 1}, 91.25 * 86400),
    ],
)
def test_parts_of_a_time_add_up(columns, gap):
    assert_allclose(np.diff(pg.read(pd.DataFrame(columns).assign(v=WAVE)).t), gap, rtol=0.02)


@pytest.mark.parametrize(("start", "form"), [("11:00", "%I:%M:%S"), ("22:00", "%H:%M:%S")])
def test_clock_times_keep_the_files_order(start, form):
    clock = pd.date_range(f"2020-01-01 {start}", periods=24, freq="10min")
    data = pg.read(PLAIN.assign(t=clock.strftime(form)))
    assert (np.diff(data.t) == 600).all() and (data.y.ravel() == WAVE).all()


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Chicago", "Australia/Sydney"])
def test_offsets_that_change_go_on_changing(zone, tmp_path):
    months = pd.date_range("2021", periods=36, freq="MS", tz=zone)
    data = pg.read(saved(PLAIN.assign(t=months[:24]), tmp_path))
    later = data.extended(months[-1].timestamp(), data.spacing)
    assert list(map(str, data.labels.shown(later.t[0]))) == list(map(str, months))


@pytest.mark.parametrize(
    ("changed", "options"),
    [
        (dosing(EVID=[101, 0, 0, 0] * 2), {}),
        (dosing(EVID=[4, 0, 0, 0] * 2), {}),
        (dosing(), {"columns": "DV"}),
        (dosing(C=[0] * 4 + [1] * 4), {}),
        (dosing(BLQ="N", EXCLUDE=["", "No"] * 4), {}),
        (pd.concat([dosing(EVID=[1, 0, 0, 0] * 2), dosing(ID="Total", EVID=2, AMT=200)[:1]]), {}),
        (
            dosing(MDV=[1, 0, 0, 0] * 2).rename(columns={"DV": "CONC"}).replace({"CONC": {0: 7}}),
            {"doses": "AMT", "sequence": "ID"},
        ),
        (pd.concat([dosing(C="."), dosing(C="C", DV=55)[1:2]]), {}),
    ],
)
def test_a_dosing_table_reads_alike_however_it_is_flagged(changed, options, tmp_path):
    data, clean = pg.read(saved(changed, tmp_path), **options), pg.read(dosing())
    assert data.fingerprint == clean.fingerprint


def test_a_dosing_table_may_list_its_doses_first():
    table = dosing(TIME=[0, 1, 2, 4, 0, 1.5, 3, 4], AMT=[100, 0, 50, 0] * 2)
    doses_first = table.sort_values(["ID", "AMT"], ascending=[True, False])
    assert pg.read(doses_first).fingerprint == pg.read(table).fingerprint


def test_monolix_names_the_outputs_by_ytype():
    assert pg.read(dosing(YTYPE=[0, 1, 2, 1] * 2)).labels.channels == ["DV1", "DV2"]


DATE_FORMATS = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M"),
    *("%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%m/%d/%y %I:%M:%S %p", "%y-%m-%d %H:%M"),
    *("%Y%m%d%H%M", "%Y%m%d%H%M%S", "%d-%b-%Y %H:%M", "%d/%m/%Y %H:%M %z", "%b %d, %Y %H:%M"),
]
BOOKKEEPING = {
    "": lambda rng, count: np.cumsum(rng.integers(1, 3, count)),
    "id": lambda rng, count: rng.permutation(count) + 500,
    "frame": lambda rng, count: np.arange(count),
    "a_sd": lambda rng, count: rng.uniform(0.1, 0.2, count),
    "operator": lambda rng, count: ["J. Doe"] * count,
    "remark": lambda rng, count: rng.choice(["", "ok; seen", 'a "dip", twice'], count),
}


@pytest.mark.parametrize("seed", range(80))
def test_a_drawn_table_reads_back_or_names_the_option_that_makes_it(seed, tmp_path):
    rng, form = np.random.default_rng(seed), DATE_FORMATS[seed % len(DATE_FORMATS)]
    zone = (
        rng.choice(["UTC", "Europe/Berlin", "America/Denver", "+05:30"]) if "%z" in form else None
    )
    start = pd.Timestamp("1995") + pd.Timedelta(hours=int(rng.integers(200_000)))
    dates = pd.date_range(start, periods=40, freq=rng.choice(["30min", "7h", "D", "9D"]), tz=zone)
    values = rng.normal(size=(40, 2)).cumsum(0).round(4) * rng.choice([1, 1e4])
    values[rng.random(values.shape) < 0.05] = np.nan
    extras = {name: make(rng, 40) for name, make in BOOKKEEPING.items() if rng.random() < 0.4}
    leading = {"": extras.pop("")} if "" in extras else {}
    table = pd.DataFrame(
        leading | {"time": dates.strftime(form), "a": values[:, 0], "b": values[:, 1]} | extras
    )
    separator, decimal = [(",", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")][
        rng.integers(5)
    ]
    text = io.StringIO()
    table[:: rng.choice([1, -1])].to_csv(
        text,
        sep=separator,
        decimal=decimal,
        index=False,
        na_rep=rng.choice(["", "NA", "..", "#N/A"]),
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    (tmp_path / "a.csv").write_text(text.getvalue(), rng.choice(["utf-8", "utf-8-sig"]), newline="")
    try:
        data = pg.read(tmp_path / "a.csv")
    except pg.UsageError as error:
        assert "several ways" in str(error) and form in str(error)
        data = pg.read(tmp_path / "a.csv", date_format=form)
    assert_array_equal(data.t[0], [date.timestamp() for date in dates])
    assert_allclose(data.y[0], values)
    assert len(data.labels.left_out) == len(leading) + len(extras)


@pytest.mark.parametrize("first, step, jitter", [(0, 1, 0), (4100, 1, 0.1), (7, 16, 0)])
def test_a_counter_that_follows_the_time_is_no_channel(first, step, jitter):
    ticks = np.delete(np.arange(27), [4, 5, 19])
    t = (ticks + jitter * np.sin(ticks)) / 50
    table = pd.DataFrame(
        {"shot": first + step * ticks, "time": t, "v": WAVE, "total": (K + 1) ** 2}
    )
    labels = pg.read(table).labels
    assert labels.channels == ["v", "total"] and "counter" in labels.left_out["shot"]


@pytest.mark.parametrize("options", [{"columns": "v"}, {"ignore": "force"}])
def test_columns_that_are_left_out_may_share_a_name(options, tmp_path):
    table = pd.concat([PLAIN, *[pd.Series(JUMBLED, name="force")] * 2], axis=1)
    for source in (table, saved(table, tmp_path)):
        assert_array_equal(pg.read(source, **options).y.ravel(), WAVE)
        for needed in ({}, {"columns": "v,force"}, {"columns": "v", "inputs": "force"}):
            with pytest.raises(pg.UsageError, match="2 columns are called 'force'"):
                pg.read(source, **needed)


@pytest.mark.parametrize("name", ["id", "who"])
@pytest.mark.parametrize("ids", [["a", "NA", "001"], ["1", "2", "x9"]])
def test_ids_of_words_and_numbers_are_names(name, ids, tmp_path):
    path = saved(pd.concat([PLAIN.assign(**{name: one}) for one in ids]), tmp_path)
    with pytest.raises(pg.UsageError, match=f"--sequence {name}"):
        pg.read(path)
    assert pg.read(path, sequence=name).labels.ids == ids


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("shape", [(1, 141, 19), (1, 60, 40), (2, 80, 19)])
def test_a_wide_array_is_read_in_silence(shape):
    assert pg.read(np.random.default_rng(0).normal(size=shape).cumsum(1)).y.shape == shape


def test_the_advice_for_a_file_of_markers_works(tmp_path):
    rows = "".join(f"{k + 1}\t{k / 60}\t{v}\t{-v}\t{2 * v}\t\n" for k, v in enumerate(WAVE))
    top = "PathFileType\t4\nDataRate\tUnits\n60\tmm\nFrame#\tTime\tknee\t\t\n\t\tX1\tY1\tZ1\n\n"
    (path := tmp_path / "walk.trc").write_text(top + rows)
    with pytest.raises(pg.UsageError, match="DataFrame") as refusal:
        pg.read(path)
    advice = re.search(r"pandas\.read_csv\(.*\)", str(refusal.value))[0]
    assert_allclose(pg.read(eval(advice, {"pandas": pd, "path": path})).y[0, :, 2], 2 * WAVE)


@pytest.mark.parametrize(
    "name, tool", [("a.rda", "pyreadr"), ("a.RData", "pyreadr"), ("a.mat", "loadmat")]
)
def test_a_file_of_another_program_gets_that_programs_loader(name, tool, tmp_path):
    (tmp_path / name).write_bytes(b"\x1f\x8b\x00\xff")
    with pytest.raises(pg.UsageError, match=f"{tool}.*DataFrame"):
        pg.read(tmp_path / name)
