"""Fused against torchdiffeq rollouts and SVI steps, and how time and memory grow with size."""

import argparse
import multiprocessing
import resource
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import pyro_gpode as pg
from benchmarks import systems
from benchmarks.harness import Row, show
from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.forecasting.posterior import prepared
from pyro_gpode.solvers import reference
from pyro_gpode.solvers.fused import rk4

SHAPES = {  # prior, rows, states, inducing points, features, steps
    "Van der Pol": ("rbf", 1, 2, 16, 256, 200),
    "digits, RBF": ("rbf", 32, 6, 32, 64, 15),
    "digits, divergence-free": ("divergence-free", 32, 6, 32, 64, 15),
    "motion capture": ("rbf", 16, 5, 100, 256, 250),
    "wide batch": ("rbf", 512, 5, 100, 256, 10),
}
_LEARNED = ("inverse_lengthscale", "amplitudes", "centres", "weights", "mixing")


def compared(slow: Callable[[], Any], fast: Callable[[], Any], rounds: int = 7) -> Row:
    """Median times. The two take turns, so that a busy machine slows both alike."""
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for task, kept, repeats in zip((slow, fast), times, (2, 6), strict=True):
            for repeat in range(repeats):
                started = time.perf_counter()
                task()
                kept += [time.perf_counter() - started] * (repeat > 0)
    first, second = (1000 * np.median(kept) for kept in times)
    return {"torchdiffeq_ms": first, "fused_ms": second, "ratio": first / second}


def rollouts(prior: str, rows: int, states: int, inducing: int, features: int, count: int) -> Row:
    """Forward and backward, from a drawn field to the gradients of its tensors and the states."""
    none = torch.zeros(0)
    units = FieldUnits(Units(torch.zeros(states), torch.ones(states)), Units(none, none), 1.0, 1)
    process = FieldProcess(pg.kernels.parse(prior), units, 0, inducing, features)
    state = torch.randn(1, rows, states, requires_grad=True)
    steps, inputs = torch.full((rows, count), 0.05), torch.zeros(rows, count, 0)
    leaves, parts = [state], []
    for part in process.field(process.sample()).parts:
        own = {k: v.detach() for k, v in vars(part).items() if k in _LEARNED and v is not None}
        leaves += [tensor.requires_grad_() for tensor in own.values()]
        parts.append(replace(part, **own))

    def task(integrate: Callable[..., torch.Tensor]) -> None:
        field = DrawnField({prior: tuple(replace(part) for part in parts)}, 1)
        torch.autograd.grad(integrate(field, state, steps, inputs).square().sum(), leaves)

    return compared(partial(task, reference.integrate), partial(task, rk4.integrate))


def stepper(data: pg.Sequences, **options: Any) -> Callable[[], float]:
    """One whole step of plain SVI, late enough that the windows have their full length."""
    posterior = prepared(*pg.build(data, model="ode", guide_start="guess", **options), data)
    trainer = Trainer(posterior.fitted, posterior.estimator, posterior.model.plan.budget)
    trainer.done = trainer.total * 3 // 4
    return trainer.step


def svi_steps(data: pg.Sequences, **options: Any) -> Row:
    slow, fast = (stepper(data, backend=backend, **options) for backend in ("torch", "fused"))
    return compared(slow, fast)


def walks(count: int, rows: int, channels: int = 50) -> pg.Sequences:
    """Periodic motion with the shape and pace of the motion capture data."""
    rng = np.random.default_rng(0)
    phase = 2 * np.pi * (np.arange(rows) / 34 + rng.random((count, 1)))
    waves = np.stack([np.sin(phase), np.cos(phase), np.sin(2 * phase), np.cos(2 * phase)], -1)
    noise = 0.1 * rng.standard_normal((count, rows, channels))
    return pg.Sequences(waves @ rng.standard_normal((4, channels)) + noise)


def workload(sequences: int = 8, rows: int = 200, samples: int = 100) -> Row:
    """A short fit and a forecast of all the data. It runs in a process of its own."""
    pg.fit(walks(2, 20, 4), model="ode", steps=2, progress=False)  # loads the compiled code
    data, started = walks(sequences, rows, 4), time.perf_counter()
    result = pg.fit(data, model="ode", steps=100, progress=False)
    fitted = time.perf_counter()
    forecast = partial(result.predict, data, context=20, num_samples=samples)
    return {
        "fit_s": fitted - started,
        "predict_s": min(timeit.repeat(forecast, number=1, repeat=2)),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def main() -> None:
    parts = ["rollouts", "steps", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    chosen = parser.parse_args().only
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} thread(s)")
    for name, shape in SHAPES.items() if "rollouts" in chosen else ():
        show(f"rollout, {name}", rollouts(*shape))
    if "steps" in chosen:
        whole = systems.van_der_pol(0)[0]
        for name, data, step, options in (
            ("Van der Pol", whole.packed(whole.context_rows(50)), 1 / 28, {}),
            ("motion capture", walks(16, 250), 1, {"latent_dim": 5}),
        ):
            _, rows, _, inducing, features, _ = SHAPES[name]
            sizes = {"batch_size": rows, "num_inducing": inducing, "num_features": features}
            sizes |= {"max_step": step, "window": 250, "particles": 1}
            show(f"SVI step, {name}", svi_steps(data, **sizes, **options))
            show(f"SVI step, {name}, default sizes", svi_steps(data, **options))
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        sizes = [{}, {"sequences": 80}, {"rows": 2000}, {"samples": 1000}]
        for size in sizes if "growth" in chosen else ():
            show(f"growth, {size or 'base'}", pool.submit(workload, **size).result())


if __name__ == "__main__":
    main()
