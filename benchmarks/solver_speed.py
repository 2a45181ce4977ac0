"""A solve of the lynx and hare's equations with its gradient, beside other solvers, in one run.

Each gives the gradient of the sum of a path of 21 years by the four rates, in float64. `rk4` is the
fixed step in torch, at the length that a fit with `--solver rk4` settles on. `diffrax` needs the
`peers` extra.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyro.distributions as dist
import torch

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, run
from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.equations import Equations
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import solve
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.steppers import RK4, Adaptive, Stepper
from pyro_gpode.solvers.system import System

RATES, START, YEARS = np.array([0.55, 0.028, 0.8, 0.024]), [34.0, 5.9], np.arange(21.0)
TOLERANCE, FIXED_STEP, TURNS = 1e-6, 0.625, 30


def hunting(state, inputs, a, b, c, d):
    hare, lynx = state.unbind(-1)
    return torch.stack([(a - b * lynx) * hare, (d * hare - c) * lynx], -1)


def ours(stepper: Stepper, rates: np.ndarray) -> Callable[[], np.ndarray]:
    plain, none = Units(torch.zeros(2), torch.ones(2)), Units(torch.zeros(0), torch.zeros(0))
    physics = pg.Physics(hunting, dict.fromkeys("abcd", dist.Normal(0.0, 1.0)))
    equations = Equations(physics, FieldUnits(plain, none, 1.0), torch.float64)
    t, start = torch.tensor(YEARS)[None], Belief(torch.tensor([[START]]).double())
    schedule = Schedule(t, t.new_zeros(1, len(YEARS), 0))

    def gradient() -> np.ndarray:
        learned = torch.tensor(rates, requires_grad=True)
        part = equations.part(dict(zip("abcd", learned.T, strict=True)))
        path = solve(System(DrawnField({"physics": (part,)}, len(rates))), start, schedule, stepper)
        return torch.autograd.grad(path.states.sum(), learned)[0].numpy()

    return gradient


def in_diffrax(rates: np.ndarray) -> Callable[[], np.ndarray]:
    import diffrax
    import jax
    from jax import numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def total(p):
        term = diffrax.ODETerm(
            lambda t, x, _: x * jnp.stack([p[0] - p[1] * x[1], p[3] * x[0] - p[2]])
        )
        return diffrax.diffeqsolve(
            term,
            diffrax.Dopri5(),
            *(YEARS[0], YEARS[-1], None, jnp.array(START)),
            saveat=diffrax.SaveAt(ts=YEARS),
            stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE),
            max_steps=256,
        ).ys.sum()

    compiled, given = jax.jit(jax.vmap(jax.grad(total))), jnp.array(rates)
    return lambda: np.asarray(compiled(given))


def compared(trial: Trial, draws: int, peer: str) -> Row:
    rates = RATES * np.exp(0.05 * np.random.default_rng(trial.seed).normal(size=(draws, 4)))
    other = in_diffrax(rates) if peer == "diffrax" else ours(RK4(FIXED_STEP), rates)
    tasks = ours(Adaptive(YEARS[-1], tolerance=TOLERANCE), rates), other
    times = np.zeros((TURNS, 2))
    for turn, k in np.ndindex(times.shape):  # they take turns, so a busy machine slows both alike
        started = time.perf_counter()
        tasks[k]()
        times[turn, k] = time.perf_counter() - started
    own, theirs = 1000 * np.median(times, 0)
    gap = np.linalg.norm(tasks[0]() - other()) / np.linalg.norm(other())
    return {
        "ms": own,
        "peer_ms": theirs,
        "speed_up": theirs / own,
        "gap": gap,
        "first_s": times[0, 0],
        "peer_first_s": times[0, 1],
    }


CASES: dict[str, Case] = {
    f"{peer}-{draws}": partial(compared, draws=draws, peer=peer)
    for peer in ("rk4", "diffrax")
    for draws in (1, 8, 256)
}

if __name__ == "__main__":
    run(__doc__, CASES, 1)
