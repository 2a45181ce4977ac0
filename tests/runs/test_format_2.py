"""Run folders of release 2 open whole, and forecast as they did.

The folders in `format-2/` and their expected forecasts were written by that release. Never write
them again.
"""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pyro_gpode as pg
from tests.format_2 import FOLDERS, RUNS, seeded_forecast

TOLERANCE = 0.25
"""In standard deviations of the stored forecast. Sampling alone makes about 0.15."""

LEAST_PIXEL_SPREAD = 0.01
"""Pixels are stored in half precision, and most of them hardly vary."""


def disagreement(forecast, folder):
    expected = np.load(folder / "expected.npz")
    mean, std = (expected[key].astype(float) for key in ("mean", "std"))
    spread = std.clip(LEAST_PIXEL_SPREAD if forecast.data.is_images else 0.1 * np.nanmean(std))
    gaps = abs(forecast.mean - mean) / spread
    # Among so many pixels, a few are rare enough to be far off by chance.
    worst = np.nanquantile(gaps, 0.99) if forecast.data.is_images else np.nanmax(gaps)
    return max(worst, np.nanmean(abs(forecast.samples.std(0) - std) / spread))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_forecasts_as_it_did_also_after_saving_it_again(name, tmp_path):
    parts = RUNS[name][0]
    pg.load(FOLDERS / name, **parts).save(tmp_path)
    result = pg.load(tmp_path, **parts)
    count = 300 if result.data.is_images else 800
    assert disagreement(seeded_forecast(result, name, count), FOLDERS / name) < TOLERANCE


def test_a_followed_film_keeps_its_track():
    track = pg.load(FOLDERS / "film").track(context=30, num_samples=800)
    expected = np.load(FOLDERS / "film/expected.npz")["track"]
    assert_allclose(track[["x_mean", "x_q05", "x_q95", "y_mean"]], expected, atol=0.1)


def test_a_run_keeps_its_choice_its_calendar_and_its_held_out_rows():
    chosen, seasonal = pg.load(FOLDERS / "calibrated"), pg.load(FOLDERS / "season")
    assert chosen.holdout.context.tolist() == [85] and "autoregression" in chosen.choice.scores
    dates = seasonal.predict(until="2020-01-17", num_samples=2).to_frame()["date"]
    assert str(dates.iloc[-1]) == "2020-01-17 00:00:00+01:00"


def test_an_unfinished_run_goes_on_as_it_would_have(tmp_path):
    run = shutil.copytree(FOLDERS / "unfinished", tmp_path / "run")
    result = pg.fit(out=run, resume=True, progress=False)
    assert_allclose(result.history, np.load(run / "expected.npz")["history"], rtol=0.01)
    assert disagreement(result.predict(context=6, num_samples=800), run) < TOLERANCE


def test_a_film_that_is_modelled_as_a_table_refuses_the_live_filter():
    with pytest.raises(pg.UsageError, match="track as a table"):
        pg.load(FOLDERS / "film").filter()
