"""A run holds all that its posterior means, and takes no other parts than it was fitted with."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_gpode as pg
from tests.examples import QUICK, spirals
from tests.format_3 import FOLDERS, SPRING

T = np.arange(10.0)
TABLE = pd.DataFrame({"t": T, "x": 5 * np.exp(-0.3 * T) + 0.05 * (-1) ** T})


@pytest.fixture
def in_float64():
    def switch():
        torch.set_default_dtype(torch.float64)

    yield switch
    torch.set_default_dtype(torch.float32)


def decay(feed_from=20.0, sign=-1, start=5.0, gain=1.0, prior=None):
    return pg.Physics(
        lambda x, u, k, t: (sign * k * x[..., 0] + ((t > feed_from) & (t < feed_from + 0.1)))[
            ..., None
        ],
        {"k": prior or dist.Gamma(2.0, 4.0)},
        states={"x": start},
        observe=lambda x, u: gain * x,
    )


def damped(width=1.0, strength=1.0):
    class Damped(pg.models.GPODE):
        def dynamics(self, sites):
            return super().dynamics(sites).plus("damping", lambda x: -0.1 * strength * x)

        def forward(self, batch):
            pyro.sample("unused", dist.HalfCauchy(width))
            return super().forward(batch)

    return Damped


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    pg.fit(TABLE, physics=decay(), prior="none", steps=5, out=folder / "physics", progress=False)
    pg.fit(spirals(), model=damped(), out=folder / "model", **QUICK)
    return folder


@pytest.mark.parametrize("name, part", [("physics", decay), ("model", damped)])
def test_a_run_is_the_same_under_any_default_dtype(runs, name, part, in_float64):
    def answers():
        result = pg.load(runs / name, **{name: part()})
        return [*result.parameters(8).values(), result.predict(num_samples=8).samples]

    expected = answers()
    in_float64()
    for found, before in zip(answers(), expected, strict=True):
        assert_allclose(found, before, rtol=1e-4, atol=1e-4)


def test_a_run_of_release_3_is_too(in_float64):
    in_float64()
    physics = replace(SPRING, parameters={"k": dist.HalfNormal(1.0)})
    draws = pg.load(FOLDERS / "unnamed-physics", physics=physics).parameters(1000)["k"]
    expected = np.load(FOLDERS / "unnamed-physics/expected.npz")["parameters"][0]
    assert_allclose(np.quantile(draws, [0.05, 0.5, 0.95]), expected, rtol=0.01)


def test_a_run_that_was_fitted_in_float64_keeps_that(tmp_path, in_float64):
    in_float64()
    expected = pg.fit(spirals(), model=damped(), out=tmp_path, **QUICK).parameters(8)["unused"]
    torch.set_default_dtype(torch.float32)
    assert_allclose(pg.load(tmp_path, model=damped()).parameters(8)["unused"], expected, rtol=1e-9)


def test_a_run_does_not_depend_on_the_random_numbers_that_described_its_priors(runs, monkeypatch):
    expected = pg.load(runs / "model", model=damped()).parameters(8)["unused"]
    monkeypatch.setattr("pyro_gpode.fields.free_values.PRIOR_DRAWS", 11)
    assert_allclose(pg.load(runs / "model", model=damped()).parameters(8)["unused"], expected)


@pytest.mark.parametrize(
    "name, part, cause",
    [
        ("physics", decay(prior=dist.Gamma(2.0, 5.0)), "the prior of 'k'"),
        ("physics", decay(sign=1), "the rate of state 1"),
        ("physics", decay(feed_from=4.3), "the times at which the equations switch"),
        ("physics", decay(start=6.0), "the initial states"),
        ("physics", decay(gain=1.1), "the observations"),
        ("model", damped(width=2.0), "the prior of 'unused'"),
        ("model", damped(strength=2.0), "the rate of state"),
    ],
)
def test_other_parts_are_refused(runs, name, part, cause):
    with pytest.raises(pg.UsageError, match=f"differ in {cause}"):
        pg.load(runs / name, **{name: part})


@pytest.mark.filterwarnings("ignore:.*leaves the region")
def test_what_differs_only_after_the_training_rows_is_a_scenario(runs):
    ends = [
        pg.load(runs / "physics", physics=decay(feed_from=day)).predict(until=15).noise_free
        for day in (20, 13.95)
    ]
    ends = [paths[:, 0, -1, 0].mean() for paths in ends]
    assert ends[1] - ends[0] == pytest.approx(0.1 * np.exp(-0.3), rel=0.05)
