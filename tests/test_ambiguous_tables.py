"""A table that could mean two things is refused, and the option that the message names settles it.

Tables that mean one thing are read, with each column accounted for.
"""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like

pytestmark = pytest.mark.filterwarnings("ignore:No time column", "ignore:.*duplicate time")

K = np.arange(24)
WAVE = (np.sin(K / 2) + 0.05 * np.random.default_rng(0).normal(size=24)).round(3)
PLAIN = pd.DataFrame({"t": K, "v": WAVE})
DAYS = pd.date_range("2021-03-01", periods=24)
JUMBLED = np.random.default_rng(1).uniform(20, 90, 24).round(1)
TWICE = pd.concat([PLAIN, PLAIN.assign(v=-WAVE)], ignore_index=True)
AUTUMN = pd.date_range("2021-10-31", periods=24, freq="10min", tz="Europe/Berlin")
HOURLY = pd.date_range("2021-11-06 18:00", periods=24, freq="h", tz="America/Chicago")


def two_series(key, names, shift, level):
    first, second = PLAIN.assign(**{key: names[0]}), PLAIN.assign(**{key: names[1]})
    both = pd.concat([first, second.assign(t=K + shift, v=level - WAVE)])
    return both.sort_values("t", ignore_index=True)


def dosing(**flags):
    rows = [(s, t, 100 * (t == 0), 9.5 / t if t else 0) for s in (1, 2) for t in (0, 1, 2, 4)]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"]).assign(**flags)


def with_code(code, rows=slice(5, 8)):
    values = WAVE.astype(object)
    values[rows] = code
    return PLAIN.assign(v=values)


def saved(frame, folder):
    frame.to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"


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


@pytest.mark.parametrize("name", ["elapsed", "Zeit"])
def test_what_is_left_of_the_row_numbers_is_not_the_time(name, tmp_path):
    kept = pd.DataFrame({"v": WAVE, name: K / 4}).query("v > -0.9")[2:]
    kept.to_csv(tmp_path / "a.csv")
    for source in (kept, tmp_path / "a.csv"):
        with pytest.raises(pg.UsageError, match=f"--time {name}"):
            pg.read(source, dt=1)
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
