"""The solver with error control, against SciPy's Radau, and the tracing of users' functions."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch.nn import functional

import pyro_gpode as pg
from pyro_gpode.fields.drawn import DrawnField, Known
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import solve
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.steppers import RK4, Adaptive, Dopri5
from pyro_gpode.solvers.system import DOSE_GAINS, System
from tests.examples import prior_sites, process


def robertson(x, p):
    first, third = (
        p[..., 2] * x[..., 1] * x[..., 2] - p[..., 0] * x[..., 0],
        p[..., 1] * x[..., 1] ** 2,
    )
    return torch.stack([first, -first - third, third], -1)


def van_der_pol(x, p):
    return torch.stack([x[..., 1], p[..., 0] * (1 - x[..., 0] ** 2) * x[..., 1] - x[..., 0]], -1)


def infused(x, p):
    """The third argument is the rate of an infusion. The elimination saturates."""
    absorbed = p[..., 0] * x[..., 0]
    return torch.stack(
        [-absorbed, absorbed + x[..., 2] - p[..., 1] * x[..., 1] / (1 + x[..., 1])], -1
    )


DOSING = {"inputs": [0, 2, 2, 0, 1, 0], "doses": [5, 0, 0, 3, 0, 0]}
PROBLEMS = {
    "stiff": (robertson, [0.04, 3e7, 1e4], [1, 0, 0], [0, 1e-3, 0.1, 10, 1e3], {}),
    "oscillating": (van_der_pol, [1.0], [2, 0], [0, 1, 5, 12], {}),
    "relaxing": (van_der_pol, [300.0], [2, 0], [0, 1, 50, 150], {}),
    "dosed": (infused, [1.5, 2.0], [0, 0], [0, 0.5, 2, 4, 4.5, 9], DOSING),
    "dosed and stiff": (infused, [3e4, 2.0], [0, 0], [0, 0.5, 2, 4, 4.5, 9], DOSING),
}


def tensor(values):
    return torch.as_tensor(np.array(values, float))


def solved(stepper, rate, parameters, start, t, inputs=None, doses=None, positive=False):
    """`parameters` is `(draw, parameter)`, and the result `(draw, time, state)`."""
    field = DrawnField(
        {"known": (Known(rate, parameters[:, None]),)}, len(parameters), positive=positive
    )
    u = torch.zeros(1, len(t), 0).double() if inputs is None else tensor(inputs)[None, :, None]
    schedule = Schedule(tensor([t]), u, None if doses is None else tensor(doses)[None, :, None])
    own = {DOSE_GAINS: torch.eye(len(start))[None, None, :1].double()}
    belief = Belief(torch.as_tensor(start).double()[None, None], parameters=own)
    return solve(System(field), belief, schedule, stepper).states[:, 0]


def radau(rate, parameters, start, t, inputs=None, doses=None):
    path, parameters = [np.array(start, float)], tensor(parameters)
    for k in range(len(t) - 1):
        first, held = path[-1].copy(), [] if inputs is None else [inputs[k]]
        first[0] += 0 if doses is None else doses[k]
        found = solve_ivp(
            lambda _, x, held=held: rate(tensor([*x, *held]), parameters).numpy(),
            t[k : k + 2],
            first,
            "Radau",
            rtol=1e-8,
            atol=1e-13,
        )
        path.append(found.y[:, -1])
    return np.array(path)


@pytest.mark.parametrize("name", PROBLEMS)
def test_values_and_sensitivities_match_radau(name):
    rate, parameters, start, t, given = PROBLEMS[name]
    expected, logs = radau(rate, parameters, start, t, **given), tensor(parameters).log()
    sizes = abs(expected).max(0) + 1e-9

    def path(logs):
        return solved(
            Adaptive(t[-1], "fused", tolerance=1e-7), rate, logs.exp()[None], start, t, **given
        )[0]

    assert abs((path(logs).numpy() - expected) / sizes).max() < 2e-6
    direction = np.linspace(1, -0.5, len(logs))
    above, below = (
        radau(rate, np.exp(logs.numpy() + h * direction), start, t, **given) for h in (1e-3, -1e-3)
    )
    slopes = torch.autograd.functional.jacobian(path, logs).numpy() @ direction
    assert abs((slopes - (above - below) / 2e-3) / sizes).max() < 2e-5


@pytest.mark.parametrize("name", ["oscillating", "dosed"])
def test_the_torch_back_end_gives_the_same_values_and_gradients(name):
    rate, parameters, start, t, given = PROBLEMS[name]
    found = []
    for stepper in (Adaptive(t[-1]), Dopri5(t[-1])):
        learned = tensor([parameters]).requires_grad_(), tensor(start).requires_grad_()
        path = solved(stepper, rate, *learned, t, **given)
        found.append([path, *torch.autograd.grad(path.square().sum(), learned)])
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-6)


def test_each_draw_has_its_own_steps_and_one_that_blows_up_harms_no_other():
    def rate(x, p):
        return p[..., :1] * x + p[..., 1:] * x**2

    parameters, t = tensor([[-1, 0], [-1e6, 0], [0, 5]]), [0, 1e-6, 1, 2]
    paths = solved(Adaptive(2, checks=False), rate, parameters, [1.0], t)[..., 0]
    torch.testing.assert_close(paths[:2], (parameters[:2, :1] * tensor(t)).exp(), atol=1e-7, rtol=0)
    assert (paths[2, 2:] == torch.inf).all()


def test_positive_does_not_hide_an_unstable_step():
    def exchange(x, p):
        flow = p[..., 0] * (x[..., 0] - x[..., 1]).clamp(min=-1e9)
        return torch.stack([-flow, flow], -1)

    path = solved(Adaptive(5), exchange, tensor([[200.0]]), [1, 0], [0, 5], positive=True)
    assert path[0, -1].tolist() == pytest.approx([0.5, 0.5], abs=1e-6)


@pytest.mark.parametrize("prior", ["rbf+linear", "polynomial+matern32", "divergence-free"])
def test_a_gp_is_traced_too(prior):
    gp = process(prior, inputs=0)
    field, t = gp.field(prior_sites(gp, 2)), tensor([[0, 0.1, 0.3]])
    start, schedule = (
        Belief(torch.full((2, 1, gp.outputs), 0.3).double()),
        Schedule(t, t.new_zeros(1, 3, 0)),
    )
    paths = (
        solve(System(field), start, schedule, s).states for s in (Adaptive(1, "fused"), RK4(0.002))
    )
    torch.testing.assert_close(*paths, atol=1e-6, rtol=1e-6)


def assigned(x, p):
    rates = torch.zeros_like(x)
    rates[..., 0], rates[..., 1] = x[..., 1], -p[..., 0] * x[..., 0].sin()
    return rates


MATRIX = tensor([[-1, 2], [-2, -1]])
TRACEABLE = [
    assigned,
    lambda x, p: p * (3 * x).ceil() - x % 2,
    lambda x, p: x @ MATRIX - p * x.sum(-1, keepdim=True),
    lambda x, p: torch.where(x > 0.6, -p * x.sqrt(), 0.1 - x.abs() ** 1.5),
    lambda x, p: torch.sigmoid(p * x.flip(-1)) - functional.softplus(x) / (1 + x.exp().log1p()),
    lambda x, p: torch.einsum("...i,ij->...j", x.tanh().clamp(-0.5, 0.5), MATRIX) * 2**p,
]
UNTRACEABLE = [
    lambda x, p: -p * torch.erf(x),
    lambda x, p: -p * x if x.sum() > 0 else p * x,
    lambda x, p: -p * torch.as_tensor(np.sin(x.detach().numpy())),
    lambda x, p: -p * (3 * x).long(),
    lambda x, p: -p * x * MATRIX[1, (x > 2).long()],
]


@pytest.mark.parametrize("rate", TRACEABLE + UNTRACEABLE)
def test_a_function_gives_the_same_path_whether_or_not_it_can_be_traced(rate):
    problem = rate, tensor([[0.7]]), [1.0, 0.4], [0, 0.5]
    torch.testing.assert_close(
        solved(Adaptive(1), *problem), solved(Dopri5(1), *problem), atol=1e-6, rtol=0
    )
    if rate in TRACEABLE:
        solved(Adaptive(1, "fused"), *problem)
    else:
        with pytest.raises(pg.UsageError, match="cannot be traced"):
            solved(Adaptive(1, "fused"), *problem)


def test_a_value_that_the_function_reads_from_outside_may_change():
    outside = {"speed": 1.0}

    def rate(x, p):
        return -outside["speed"] * x

    for outside["speed"] in (1.0, 3.0):
        end = solved(Adaptive(1), rate, tensor([[1.0]]), [1.0], [0, 1])[0, -1, 0]
        assert end.item() == pytest.approx(np.exp(-outside["speed"]))
