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


def test_empty_future_inputs_are_named():
    frame = FRAME.copy()
    frame.loc[3:, ["a", "b", "v"]] = np.nan
    with pytest.warns(UserWarning, match="Input v is empty"):
        read_like(frame, TRAINED)


def test_a_missing_time_zone_is_named():
    frame = FRAME.assign(t=pd.date_range("2030", periods=6, freq="h"))
    with pytest.warns(UserWarning, match="time zone"):
        read_like(frame, pg.read(frame.assign(t=frame.t.dt.tz_localize("+09:00"))))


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
