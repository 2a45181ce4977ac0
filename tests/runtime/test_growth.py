"""Cost follows the number of rows, whatever the gaps and the lengths of the sequences."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.data.uneven import Cuts
from tests.examples import QUICK

SHORT = ["--steps", "2", "--samples", "3", "--model", "ode"]


def unequal_table():
    lengths = [5000] + [6] * 300
    t = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame({"id": np.arange(301).repeat(lengths), "t": t, "y": np.sin(t / 3)})


def test_an_unequal_table_is_fitted_saved_and_reported_without_padding(tmp_path, monkeypatch):
    unequal_table().sample(frac=1, random_state=0).to_csv(tmp_path / "table.csv", index=False)
    monkeypatch.delattr("pyro_gpode.data.uneven.Uneven.__getattr__")
    run = str(tmp_path / "run")
    assert main([str(tmp_path / "table.csv"), "--sequence", "id", "--out", run, *SHORT]) == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["rows"] <= 4000
    result = pg.load(run)
    longest = result.data[result.data.labels.ids.index("0")]
    assert result.predict(longest, context=5, num_samples=2).mean.shape == (1, 5000, 1)


def test_unequal_sequences_still_answer_as_padded_arrays():
    data = pg.read(unequal_table(), sequence="id")
    padded = pg.Sequences(data.y, data.t, labels=data.labels)
    assert_array_equal(data.t[1, :8], [0, 1, 2, 3, 4, 5, np.nan, np.nan])
    assert (data.fingerprint, data.spacing) == (padded.fingerprint, padded.spacing)


@pytest.mark.parametrize(("run", "pieces"), [(30, 2), (3, 1)])
def test_a_long_gap_is_cut_unless_the_rows_beside_it_are_few(run, pieces):
    t = np.concatenate([np.arange(run), 1000 + np.arange(run)])
    u = np.where(t == 0, 7.0, np.nan)
    data = pg.Sequences(np.sin(t / 3)[None, :, None], t, u[None, :, None])
    cut = Cuts.from_data(data).applied(data)
    assert len(cut) == pieces and cut.u[-1, 0] == 7
    assert_array_equal(cut.flat.y, data.flat.y)


def test_a_forecast_still_crosses_the_gap_and_the_fit_names_its_back_end(capsys):
    t = np.concatenate([np.arange(30), 300 + np.arange(30)])
    data = pg.Sequences(np.sin(t / 3)[None, :, None], t)
    result = pg.fit(data, prior="rbf", backend="torch", **QUICK | {"progress": True, "steps": 1})
    assert "runs in torch" in capsys.readouterr().err
    assert np.isfinite(result.predict(context=20, num_samples=2).mean).all()
