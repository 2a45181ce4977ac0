"""Text in an input is a group: coded for the model, and asked for by name."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pyro_gpode as pg
from pyro_gpode.cli import main
from pyro_gpode.data.readers.new_data import read_like

RESTS = {"placebo": 10.0, "dose 10": 4.0, "dose 2": 7.0}
T = np.arange(12.0)


def trial():
    """Each patient's score relaxes to the level of the arm."""
    rng, rows = np.random.default_rng(0), []
    for patient, arm in enumerate([*RESTS] * 3):
        score = RESTS[arm] + (rng.uniform(2, 14) - RESTS[arm]) * np.exp(-0.4 * T)
        score = score + rng.normal(0, 0.05, len(T))
        rows.append(pd.DataFrame({"patient": patient, "t": T, "arm": arm, "score": score}))
    return pd.concat(rows, ignore_index=True)


def read(source):
    return pg.read(source, sequence="patient", inputs="arm")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    pg.fit(read(trial()), out=folder, steps=5, progress=False)
    return folder


@pytest.mark.filterwarnings("ignore:.*leaves the region")
@pytest.mark.parametrize("arm", RESTS)
def test_each_question_takes_an_arm_by_its_name(folder, arm, capsys):
    result, table = pg.load(folder), trial()
    expected = RESTS[arm] + (8 - RESTS[arm]) * np.exp(-0.4 * T)
    assert_allclose(result.simulate({"score": 8}, T, {"arm": arm}).mean.ravel(), expected, atol=0.2)
    assert_allclose(result.equilibria({"arm": arm}, 16).score_mean, RESTS[arm], atol=0.2)
    live = result.filter()
    live.update(0, {"score": 8}, {"arm": arm})
    assert_allclose(live.predict(T).mean.ravel(), expected, atol=0.2)
    alone = table[table.arm == arm]
    for source in (alone, read(alone)):
        assert result.predict(source, context=1).mean[0, -1, 0] == pytest.approx(
            RESTS[arm], abs=0.2
        )
    assert (
        main(["simulate", str(folder), "--start=score=8", "--until=11", f"--inputs=arm={arm}"]) == 0
    )
    assert float(capsys.readouterr().out.split()[-3]) == pytest.approx(expected[-1], abs=0.2)


def test_the_levels_are_kept_by_name_and_a_new_one_is_refused(folder):
    result = pg.load(folder)
    assert "arm is a group of dose 2, dose 10, placebo" in repr(result.data)
    with pytest.raises(pg.UsageError, match="knows no arm 'dose 5'"):
        result.predict(trial().assign(arm="dose 5"))
    with pytest.raises(pg.UsageError, match="knows no arm 'Placebo'"):
        result.simulate({"score": 8}, T, {"arm": "Placebo"})


@pytest.mark.parametrize("form", ["csv", "categories", "a file each", "written once"])
def test_a_study_reads_the_same_however_it_is_kept(form, tmp_path):
    table = trial().assign(age=lambda rows: 30 + rows.patient)
    options = {"sequence": "patient", "inputs": "age,arm"}
    table.to_csv(tmp_path / "all.csv", index=False)
    sources = {
        "csv": tmp_path / "all.csv",
        "categories": table.astype({"arm": "category"}),
        "a file each": [rows for _, rows in table.groupby("patient")],
        "written once": table.assign(arm=table.arm.where(table.t == 0)),
    }
    found, expected = pg.read(sources[form], **options), pg.read(table, **options)
    assert found.labels.inputs == ["arm_dose 10", "arm_placebo", "age"]
    assert_array_equal(found.u[:, 0], expected.u[:, 0])
    assert_array_equal(found.u[:3, 0], [[0, 1, 30], [1, 0, 31], [0, 0, 32]])


def test_a_level_that_looks_like_a_number_stays_a_level():
    table = trial().replace({"dose 10": "10", "dose 2": "low"})
    new = read_like(table[table.arm == "10"].assign(arm=10), read(table))
    assert new.labels.inputs == ["arm_low", "arm_placebo"] and not new.u.any()


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda rows: rows.replace({"dose 2": "Placebo"}), "Spell them alike"),
        (lambda rows: rows.assign(arm=[f"note {k}" for k in rows.index]), "at most 30 levels"),
        (lambda rows: rows.assign(arm_placebo=1), "Rename that column"),
        (lambda rows: rows.assign(arm=["1.5", "2.5", "3,,5"] * 36), "not a finite number"),
    ],
)
def test_text_that_is_no_group_is_refused(change, message):
    with pytest.raises(pg.UsageError, match=message):
        read(change(trial()))
