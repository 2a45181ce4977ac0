"""The equations that run are the user's: against SciPy with small steps, and closed forms."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.equations import Equations
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter, solve
from pyro_gpode.solvers.grid import Clock
from pyro_gpode.solvers.moments import Measurement
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.steppers import RK4, Adaptive, Dopri5
from pyro_gpode.solvers.system import Diffusion, System

ORIGIN, UNIT, SPAN = 100.0, 2.5, 20.0
TIMES = ORIGIN + np.array([0.0, 4, 9, 20])
PRIOR = dist.LogNormal(0.0, 1.0)


def system_of(function, dtype=torch.float64, **parameters):
    """One state, in units that are not the user's. Each parameter has a value for each draw."""
    none, physics = torch.zeros(0), pg.Physics(function, dict.fromkeys(parameters, PRIOR))
    state, inputs = Units(torch.zeros(1), torch.ones(1)), Units(none, none)
    units = FieldUnits(state, inputs, UNIT, origin=ORIGIN, span=SPAN)
    part = Equations(physics, units, dtype).part(parameters)
    return System(DrawnField({"physics": (part,)}, len(part.parameters)))


def schedule_of(times, dtype=torch.float64):
    t = torch.tensor((times - ORIGIN) / UNIT)[None]
    return Schedule(t, torch.zeros(1, len(times), 0, dtype=dtype), clock=Clock(SPAN / UNIT))


def path_of(stepper, system, start=1.0, times=TIMES, dtype=torch.float64):
    """`(draw, time)`."""
    belief = Belief(torch.full((1, 1, 1), start, dtype=dtype))
    return solve(system, belief, schedule_of(times, dtype), stepper).states[:, 0, :, 0]


def drawn_forcing(kind, rng):
    """A function of the time, the times near which SciPy has to look, and the values it reads."""
    at, width = ORIGIN + rng.uniform(1, 18), 10 ** rng.uniform(-3, 0)
    read = {"at": at, "height": 1 / width}
    if "numpy" in kind:  # it is seen at a hundredth of a gap between rows
        width = rng.uniform(0.1, 1)
    knots, period = at + width * np.array([0, 0.5, 1]), rng.uniform(2, 5)
    repeats = np.arange(ORIGIN // period, (ORIGIN + SPAN) // period + 1) * period
    half = math.acos(0.999) / (2 * math.pi) * period

    def is_on(t):
        return (t > read["at"]) & (t < read["at"] + width)

    def looked_up(t):
        edges = torch.tensor(knots) + read["at"] - at
        return t.new_tensor([0, 1, -0.5, 0])[torch.bucketize(t.contiguous(), edges)]

    def in_numpy(t):
        return torch.as_tensor(
            np.sin(t.detach().numpy()) / read["height"] + is_on(t.detach().numpy())
        )

    shapes = {
        "step": lambda t: torch.where(t >= read["at"], width, 0.0),
        "pulse": lambda t: torch.where(is_on(t), 1.0, 0.0),
        "window": lambda t: ((t - read["at"] - width / 2).abs() < width / 2).to(t),
        "bell": lambda t: torch.exp(-(((t - read["at"] - width / 2) / (width / 8)) ** 2)),
        "triangle": lambda t: (1 - (2 * (t - read["at"]) / width - 1).abs()).clamp(min=0),
        "table": looked_up,
        "daily": lambda t: torch.where(t % period < width, 1.0, 0.0),
        "crests": lambda t: (torch.cos(2 * math.pi * t / period) > 0.999) * width,
        "numpy table": lambda t: np.interp(t, knots + read["at"] - at, [0, 1, 0]),
        "numpy pulse": in_numpy,
    }

    def edges():
        periodic = [repeats, repeats + width, repeats - half, repeats + half]
        return np.concatenate([knots + read["at"] - at, *periodic])

    return lambda t: read["height"] * shapes[kind](t), edges, read


def by_scipy(rate, edges, start=1.0):
    cuts = np.union1d(TIMES, edges[(edges > TIMES[0]) & (edges < TIMES[-1])])
    values = [start]
    for begin, end in pairwise(cuts):
        inside = begin + 1e-11, end - 1e-11
        found = solve_ivp(
            lambda t, x, inside=inside: rate(torch.tensor([np.clip(t, *inside)]), x[0]),
            (begin, end),
            values[-1:],
            max_step=(end - begin) / 4,
            rtol=1e-8,
            atol=1e-10,
        )
        values.append(found.y[0, -1])
    return np.array(values)[np.isin(cuts, TIMES)]


COMPILED = ["step", "pulse", "window", "bell", "triangle", "daily", "crests"]
IN_TORCH = ["table", "numpy table", "numpy pulse"]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(1, 6))]
)
@pytest.mark.parametrize("kind", COMPILED + IN_TORCH)
def test_drawn_physics_follows_scipy_also_after_what_it_reads_has_changed(kind, seed):
    rng = np.random.default_rng([seed, *kind.encode()])
    (forcing, edges, read), k = drawn_forcing(kind, rng), rng.uniform(0.05, 0.3)
    system = system_of(
        lambda x, u, k, t: (forcing(t) - k * x[..., 0])[..., None], k=torch.tensor([k]).double()
    )
    stepper = Adaptive(SPAN, "fused" if kind in COMPILED else "auto", tolerance=1e-7)
    for change in ({}, {"at": read["at"] - 0.7, "height": -0.5 * read["height"]}):
        read |= change
        expected = by_scipy(lambda t, x: np.asarray(forcing(t), float) - k * x, edges())
        assert_allclose(path_of(stepper, system)[0], expected, atol=2e-5)
    if kind in IN_TORCH:
        with pytest.raises(pg.UsageError, match="cannot be traced"):
            path_of(Adaptive(SPAN, "fused"), system)


FEEDS = {
    "torch": lambda x, u, lag, k, t: (torch.where(t > lag, 1.0, 0.0) - k * x[..., 0])[..., None],
    "numpy": lambda x, u, lag, k, t: np.stack([np.where(t > lag, 1, 0) - k * x[..., 0]], -1),
    "hidden in numpy": lambda x, u, lag, k, t: (
        torch.as_tensor(1.0 * (t.detach().numpy() > lag.detach().numpy())) - k * x[..., 0]
    )[..., None],
}
STEPPERS = {"compiled": Adaptive(SPAN), "torch": Dopri5(SPAN, tolerance=1e-7), "fixed": RK4(0.2)}


def fed(lag, k):
    """From 0, at the `TIMES`."""
    return (1 - torch.exp(-k[:, None] * (torch.tensor(TIMES) - lag[:, None]).clamp(min=0))) / k[
        :, None
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "stepper, form",
    [*((name, "torch") for name in STEPPERS), *(("compiled", k) for k in FEEDS)][1:],
)
def test_each_draws_switching_time_gets_its_gradient(stepper, form, dtype):
    lag = torch.tensor([101.3, 106.0, 117.5], dtype=dtype, requires_grad=True)
    k = torch.tensor([0.2, 0.3, 0.1], dtype=dtype, requires_grad=True)
    found = path_of(STEPPERS[stepper], system_of(FEEDS[form], dtype, lag=lag, k=k), 0, TIMES, dtype)
    results = [
        [path.double(), *torch.autograd.grad(path.square().sum(), [lag, k])]
        for path in (found, fed(lag, k))
    ]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_path_crosses_a_pulse_backward_too():
    system = system_of(lambda x, u, t: 100 * ((t > 105) & (t < 105.01))[..., None] + 0 * x)
    last = Belief(torch.ones(1, 1, 1).double(), time=torch.tensor([SPAN / UNIT]).double())
    for stepper in STEPPERS.values():
        path = solve(system, last, schedule_of(TIMES), stepper).states.flatten()
        assert_allclose(path, [0, 0, 1, 1], atol=1e-6)


@pytest.mark.parametrize("method", ["cubature", "linearized"])
@pytest.mark.parametrize("form", ["torch", "numpy"])
def test_the_sdes_filter_stops_at_a_switch_and_keeps_its_noise(method, form):
    lag, k = torch.tensor([106.1]).double(), torch.tensor([0.3]).double()
    noise = Diffusion([], [], torch.ones(()), torch.full((1, 1, 1), 0.5).double())
    system, zeros = System(system_of(FEEDS[form], lag=lag, k=k).field, noise), torch.zeros(1, 4, 1)
    like = torch.ones(1, 1, 1, 1).double()
    unseen = Measurement(zeros, zeros.bool(), zeros[..., 0].bool(), like[None], like, like)
    stepper = MomentMatching(0.2, method=method)
    sweep = run_filter(system, Belief(0 * like[0]), schedule_of(TIMES), unseen, stepper)
    assert_allclose(sweep.mean.flatten(), fed(lag, k)[0], atol=1e-4)
    variance = 0.25 / UNIT / 0.6 * (1 - np.exp(-0.6 * (TIMES - ORIGIN)))
    assert_allclose(sweep.covariance.flatten(), variance, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, u, k: -k[..., None] * np.sqrt(x),
        lambda x, u, k: -k[..., None] * torch.from_numpy(np.sqrt(x.detach().numpy())),
    ],
)
def test_numpy_on_the_state_keeps_its_gradient(function):
    k = torch.tensor([0.05], dtype=torch.float64, requires_grad=True)
    end = path_of(Adaptive(SPAN), system_of(function, k=k), start=4.0)[0, -1]
    assert end.item() == pytest.approx((2 - 0.05 * SPAN / 2) ** 2)
    assert torch.autograd.grad(end, k)[0].item() == pytest.approx(-SPAN * 1.5, rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, u, k, t: -k[..., None] * x if t > 3 else 0 * x,
        lambda x, u, k, t: -k[..., None] * max(x, 0.1),
        lambda x, u, k, t: math.sin(t) - k[..., None] * x,
    ],
)
def test_python_that_takes_one_number_gets_its_torch_form(function):
    table = pd.DataFrame({"t": np.arange(8.0), "x": np.exp(-0.3 * np.arange(8))})
    physics = pg.Physics(function, {"k": PRIOR}, states={"x": 1.0})
    with pytest.raises(pg.UsageError, match=r"failed at `lambda.*torch\.where.*torch\.sin"):
        pg.fit(table, physics=physics, prior="none", progress=False)


def test_a_fit_finds_when_a_short_feed_came():
    t, rng = np.arange(0, 30.0, 2), np.random.default_rng(0)
    level = 5 * np.exp(-0.1 * t) + 4 * np.exp(-0.1 * (t - 13.05)) * (t > 13)
    physics = pg.Physics(
        lambda x, u, k, at, t: (40 * ((t > at) & (t < at + 0.1)) - k * x[..., 0])[..., None],
        {"k": dist.LogNormal(-2.0, 1.0), "at": dist.Uniform(12.1, 13.8)},
        states={"x": 5.0},
    )
    table = pd.DataFrame({"t": t, "x": level + rng.normal(0, 0.01, len(t))})
    draws = pg.fit(table, physics=physics, prior="none", steps=20, progress=False).parameters()
    assert np.median(draws["at"]) == pytest.approx(13, abs=0.05) and draws["at"].std() < 0.05
