"""The GP-SDE paper's views of an SDE, and the cost of moments against sampling."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from matplotlib.patches import Ellipse
from scipy import sparse
from scipy.sparse.linalg import expm_multiply
from torch import Tensor
from torch.distributions import MultivariateNormal, kl_divergence

import pyro_gpode as pg
from benchmarks.harness import Row, Trial, run, show
from pyro_gpode.fields.terms import SparseGP
from pyro_gpode.plots.style import LATER, MODEL, panels, save
from pyro_gpode.solvers.moments import factor

Function = Callable[[Tensor], Tensor]
ARROWS = torch.tensor(  # where each stands, and where it points
    [[-1.5, -1, 0.3, 1], [-1.1, 0.2, 0.7, 0.8], [0, 0.9, 1, 0.1], [1.2, 0.4, 0.6, -0.8]]
).double()


def conditioned(prior: str) -> tuple[Function, Function]:
    """The mean and the covariance of a GP through the arrows."""
    one = torch.ones(1).double()
    gp = SparseGP(pg.kernels.KERNELS[prior](), ARROWS[:, :2], 1.3 * one.expand(1, 2), 0.4 * one, 2)
    whitened = gp.whitener @ ARROWS[:, 2:].reshape(gp.whitener.shape[-1], -1) / gp.variance.sqrt()
    (mean,) = gp.parts(whitened.reshape(1, -1, 2), None)
    return (
        lambda z: mean(z.reshape(1, -1, 2)).reshape(z.shape),
        lambda z: (
            gp.covariance(z.reshape(1, -1, 2), None).reshape(*z.shape, 2) + 0.02 * torch.eye(2)
        ),
    )


def fokker_planck(drift: Tensor, covariance: Tensor, start: Tensor, gap: float, t: float) -> Tensor:
    """The density at time `t` on a square grid, by central differences and a matrix exponential."""
    count = len(drift)
    first = sparse.diags([-0.5 / gap, 0.5 / gap], [-1, 1], (count, count))
    second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (count, count)) / gap**2
    eye = sparse.identity(count)
    terms = [
        (-sparse.kron(first, eye), drift[..., 0]),
        (-sparse.kron(eye, first), drift[..., 1]),
        (sparse.kron(second, eye) / 2, covariance[..., 0, 0]),
        (sparse.kron(eye, second) / 2, covariance[..., 1, 1]),
        (sparse.kron(first, first), covariance[..., 0, 1]),
    ]
    operator = sum(d @ sparse.diags(values.flatten().numpy()) for d, values in terms)
    return torch.tensor(expm_multiply(t * operator.tocsr(), start.flatten().numpy())).view_as(start)


def views(trial: Trial) -> Row:
    """The paper's first figure. It reports how far the means lie from the grid solution's."""
    torch.manual_seed(trial.seed)
    line, t = torch.linspace(-4, 4, 121).double(), torch.linspace(0, 3, 31).double()
    grid = torch.stack(torch.meshgrid(line, line, indexing="ij"), -1)
    start = MultivariateNormal(ARROWS[0, :2], 0.02 * torch.eye(2).double())
    (figure, axes), row = panels(3, 3, 3, 2.8, sharex=True, sharey=True), {}
    for panel, prior in zip(axes, ("rbf", "curl-free", "divergence-free"), strict=True):
        drift, covariance = conditioned(prior)
        sde = drift, lambda z, covariance=covariance: factor(covariance(z))
        paths = pg.sde.euler_maruyama(*sde, start.sample((4000,)), t)
        first, gap = start.log_prob(grid).exp(), float(line[1] - line[0])
        density = fokker_planck(drift(grid), covariance(grid), first, gap, float(t[-1]))
        means, covariances = pg.sde.moments(*sde, start.mean, t, start.covariance_matrix)
        centre = (grid * density[..., None]).sum((0, 1)) / density.sum()
        row[f"{prior}_paths"] = float((paths[:, -1].mean(0) - centre).norm())
        row[f"{prior}_gaussian"] = float((means[-1] - centre).norm())
        panel[0].plot(*paths[:60].permute(2, 1, 0), color=MODEL, linewidth=0.4, alpha=0.5)
        panel[1].contourf(line, line, density.T.clamp(min=0), 12, cmap="Blues")
        panel[2].plot(*means.T, color=MODEL)
        for mean, matrix in zip(means[::6], covariances[::6], strict=True):
            values, vectors = np.linalg.eigh(matrix.numpy())
            angle = np.degrees(np.arctan2(*vectors[::-1, 0]))
            panel[2].add_patch(
                Ellipse(mean, *4 * values**0.5, angle=angle, color=MODEL, alpha=0.15)
            )
        panel[0].set(ylabel=prior, xlim=(-3, 3), ylim=(-2.5, 2.5))
        for axis in panel:
            axis.quiver(*ARROWS.T, color=LATER, zorder=3)
    for axis, title in zip(axes[0], ("sampled paths", "FPK on a grid", "Gaussian"), strict=True):
        axis.set_title(title)
    save(figure, trial.figure())
    return row


def benes(trial: Trial) -> Row:
    """`dz = tanh(z) dt + dB` in each dimension, to time 2 in steps of 0.05.

    The error is the KL divergence from the Gaussian with the exact moments. Paths are doubled
    until their sample moments do as well as the better moment method.
    """
    torch.manual_seed(trial.seed)
    rows, t = {}, torch.tensor([0.0, 2.0])
    for size in (1, 3, 10, 30, 100, 200):
        start, eye = torch.linspace(0.5, 1, size).double(), torch.eye(size).double()
        sde = torch.tanh, lambda _, eye=eye: eye
        exact = MultivariateNormal(start + 2 * start.tanh(), (6 - 4 * start.tanh() ** 2).diag())
        row: Row = {}

        def scored(name: str, solve: Callable[[], tuple[Tensor, ...]]) -> Row:
            seconds, errors = [], []
            for _ in range(5):
                started = time.perf_counter()
                found = solve()
                seconds.append(time.perf_counter() - started)
                errors.append(float(kl_divergence(exact, MultivariateNormal(*found))))  # noqa: B023
            return {f"{name}_ms": 1000 * np.median(seconds), f"{name}_kl": np.median(errors)}

        for method in ("linearized", "cubature"):
            row |= scored(method, partial(_final_moments, *sde, start, t, method))
        target, count = min(row["linearized_kl"], row["cubature_kl"]), 2 * size + 2
        while True:
            row |= scored("sampling", partial(_sample_moments, *sde, start, t, count))
            if row["sampling_kl"] <= target:
                break
            count *= 2
        rows[size] = row | {"paths": count}
        show(f"  dimension {size}", rows[size])
    figure, ((axis,),) = panels(1, 1, 5, 3.2)
    for name in ("linearized", "cubature", "sampling"):
        axis.loglog(list(rows), [row[f"{name}_ms"] for row in rows.values()], "o-", label=name)
    axis.set(xlabel="dimension", ylabel="milliseconds")
    axis.legend(frameon=False)
    save(figure, trial.figure())
    return {"sampling_over_linearized": row["sampling_ms"] / row["linearized_ms"]}


def _final_moments(
    drift: Function, diffusion: Function, start: Tensor, t: Tensor, method: str
) -> tuple[Tensor, ...]:
    def jacobian(z: Tensor) -> Tensor:
        return z.cosh().pow(-2).diag_embed()

    found = pg.sde.moments(drift, diffusion, start, t, None, method, 0.05, jacobian)
    return found.mean[-1], found.covariance[-1]


def _sample_moments(
    drift: Function, diffusion: Function, start: Tensor, t: Tensor, count: int
) -> tuple[Tensor, ...]:
    ends = pg.sde.euler_maruyama(drift, diffusion, start.expand(count, -1), t, 0.05)[:, -1]
    return ends.mean(0), torch.atleast_2d(ends.T.cov())


if __name__ == "__main__":
    run(__doc__, {"views": views, "benes": benes}, 1)
