"""Both back ends of the ODE solver."""

import pytest
import torch
from torch.testing import assert_close

import pyro_gpode as pg
from pyro_gpode.fields.drawn import Affine, DrawnField
from pyro_gpode.solvers.steppers import RK4, Dopri5
from tests.examples import prior_sites, process, rollout

FIRST_ORDER = ["divergence-free", "curl-free", "hamiltonian", "rotation"]
FUSED = [(prior, 1) for prior in [*FIRST_ORDER, "divergence-free+curl-free+rotation"]] + [
    (prior, order)
    for prior in ("rbf", "linear", "rbf+linear", "matern32", "matern52+linear", "polynomial+rbf")
    for order in (1, 2)
]
BACKENDS = ["torch", "fused"]


def linear(matrix):
    return DrawnField(
        {"linear": (Affine(torch.nn.functional.pad(matrix.T, (0, 0, 0, 1))[None]),)}, 1
    )


def no_inputs(t):
    return t.new_zeros(*t.shape, 0)


@pytest.mark.parametrize("inputs", [0, 2])
@pytest.mark.parametrize(("prior", "order"), FUSED)
def test_the_back_ends_agree_in_values_and_every_gradient(prior, order, inputs):
    built = process(prior, 4, inputs, order, inducing=7, features=19, dtype=torch.float32)
    sites = prior_sites(built, 2)
    if "polynomial" in prior:
        sites["inducing_polynomial"] *= 0.01  # or its paths would blow up
        built.terms[0].reach.fill_(1.5)
        built.terms[0].ceiling.fill_(0.05)
    sites = {site: value.requires_grad_() for site, value in sites.items()}
    state, u = torch.randn(2, 3, 4).requires_grad_(), torch.randn(3, 5, inputs).requires_grad_()
    t, weights = (0.3 * torch.rand(3, 5)).double().cumsum(1), torch.randn(2, 3, 5, 4)
    leaves = [state, *sites.values(), *built.parameters(), *[u] * bool(inputs)]
    found = []
    for backend in BACKENDS:
        solver = RK4(0.1, backend=backend)
        path = rollout(solver, built.field(sites), state, t, u, torch.tensor([0, 2, 4]))
        found.append([path, *torch.autograd.grad((path * weights).sum(), leaves)])
    for reference, fused in zip(*found, strict=True):
        assert (reference - fused).norm() <= 1e-4 * reference.norm()


@pytest.mark.parametrize(
    ("prior", "order"), [("rbf+linear", 2), ("divergence-free+hamiltonian", 1)]
)
def test_the_fused_reverse_pass_passes_gradcheck(prior, order):
    built = process(prior, 2, 1, order, inducing=3, features=3)
    sites, t = prior_sites(built, 2), torch.tensor([[0, 0.2, 0.5]]).double()

    def path(state, u, *_):
        return rollout(RK4(0.2, backend="fused"), built.field(sites), state, t, u)

    given = [torch.randn(2, 1, 2).double(), torch.randn(1, 3, 1).double(), *sites.values()]
    leaves = [x.requires_grad_() for x in given] + list(built.parameters())
    assert torch.autograd.gradcheck(path, leaves, fast_mode=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rk4_converges_at_fourth_order_both_ways_from_the_anchor(backend):
    matrix, state = torch.tensor([[-0.3, 1], [-1, 0]]).double(), torch.ones(1, 1, 2).double()
    t = torch.tensor([[0.0, 2, 5]]).double()
    exact = torch.linalg.matrix_exp((t[0, :, None, None] - 2) * matrix).sum(-1)
    paths = [
        rollout(RK4(h, backend=backend), linear(matrix), state, t, no_inputs(t), torch.tensor([1]))
        for h in (0.2, 0.1)
    ]
    coarse, fine = ((path - exact).abs().max() for path in paths)
    assert fine < 1e-5 and 13 < coarse / fine < 19


def test_dopri5_agrees_with_fine_fixed_steps():
    built = process("rbf+linear", inputs=0)
    field, state = built.field(prior_sites(built, 2)), torch.randn(2, 2, 4).double()
    t = torch.tensor([[0, 0.4, 1], [0, 0.7, 0.7]]).double()
    adaptive, fixed = (
        rollout(solver, field, state, t, no_inputs(t)) for solver in (Dopri5(1), RK4(0.01))
    )
    assert_close(adaptive, fixed, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_blow_up_is_reported_with_its_time(backend):
    t = torch.arange(60.0).double()[None]
    with pytest.raises(pg.DivergenceError, match="time index 7"):
        rollout(
            RK4(0.1, backend=backend),
            linear(3 * torch.eye(2)),
            torch.ones(1, 1, 2),
            t,
            no_inputs(t).float(),
        )


def test_insisting_on_the_fused_back_end_is_refused_where_it_does_not_apply():
    class Own(pg.kernels.RBF):
        pass

    built, t = process(Own(), inputs=0), torch.tensor([[0, 1.0]]).double()
    with pytest.raises(pg.UsageError, match="--backend auto"):
        rollout(
            RK4(1, backend="fused"),
            built.field(prior_sites(built, 1)),
            torch.ones(1, 1, 4).double(),
            t,
            no_inputs(t),
        )
