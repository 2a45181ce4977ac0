"""New data is matched to what the run was trained on, or the difference is named."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like
from tests.examples import QUICK, spirals

FRAME = pd.DataFrame(np.random.default_rng(0).random((6, 4)), columns=list("abuv")).assign(
    t=range(6)
)
TRAINED = pg.read(FRAME, inputs="u,v")


def test_columns_are_matched_by_name():
    found = read_like(pg.read(FRAME, columns="b,a", inputs="v,u"), TRAINED)
    assert found.fingerprint == TRAINED.fingerprint and found.labels.channels == ["a", "b"]
    with pytest.raises(pg.UsageError, match="has the columns a, b"):
        read_like(FRAME.assign(c=1.5), TRAINED, columns="b,c")


def test_an_array_without_times_gets_the_training_spacing():
    assert_allclose(read_like(spirals().y, spirals()).t, spirals().t)


def test_an_input_that_runs_out_is_refused_until_its_last_row_is_written():
    frame = FRAME.copy()
    frame.loc[3:, ["a", "b", "v"]] = np.nan
    with pytest.raises(pg.UsageError, match="Input v is empty"):
        read_like(frame, TRAINED)
    frame.loc[5, "v"] = frame.v[2]
    assert read_like(frame, TRAINED).u[0, 5, 1] == frame.v[2]


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/Los_Angeles", "+05:30"])
def test_dates_without_a_zone_are_on_the_runs_clock(zone, tmp_path):
    instants = pd.date_range("2030-11-03 07:00", periods=6, freq="h", tz="UTC").tz_convert(zone)
    zoned, naive = FRAME.assign(t=instants), FRAME.assign(t=instants.tz_localize(None))
    naive.to_csv(tmp_path / "naive.csv", index=False)
    trained = pg.read(zoned)
    for source in (naive, tmp_path / "naive.csv", pg.Sequences(trained.y, naive.t)):
        assert_array_equal(read_like(source, trained).t, trained.t)


def test_dates_with_a_zone_need_the_zone_of_a_run_that_has_none():
    clock = pd.date_range("2030", periods=6, freq="h")
    trained = pg.read(FRAME.assign(t=clock))
    later = FRAME.assign(t=clock.tz_localize("Asia/Tokyo").tz_convert("UTC"))
    with pytest.raises(pg.UsageError, match="--timezone"):
        read_like(later, trained)
    assert_array_equal(read_like(later, trained, timezone="Asia/Tokyo").t, trained.t)


def test_inputs_between_measurements_are_part_of_the_data():
    gappy = FRAME.assign(a=FRAME.a.mask(FRAME.t == 2), b=FRAME.b.mask(FRAME.t == 2))
    other = gappy.assign(u=gappy.u.mask(gappy.t == 2, 0.5))
    assert pg.read(gappy, inputs="u,v").fingerprint != pg.read(other, inputs="u,v").fingerprint


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "YE", "7D"])
def test_dates_go_on_by_the_calendar(frequency):
    dates = pd.date_range("2030", periods=40, freq=frequency)
    data = pg.read(FRAME.assign(t=dates[:6]))
    longer = data.extended(dates[-1].timestamp(), data.spacing)
    assert_array_equal(data.labels.shown(longer.t[0]), dates)


def test_scoring_training_rows_of_a_held_out_tail_is_named():
    result = pg.fit(spirals(), holdout=0.2, **QUICK)
    with pytest.warns(UserWarning, match="training saw"):
        result.evaluate(context=3, num_samples=2)
