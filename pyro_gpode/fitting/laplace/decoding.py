"""Fit the point estimates that only the measurements depend on, such as a decoder's weights.

They may be far more than a dense curvature can hold. So they take steps of
expectation-maximization between the searches, given the path.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import optimize
from torch import Tensor, nn

from pyro_gpode.fields.free_values import size_of
from pyro_gpode.fitting import last_layer
from pyro_gpode.fitting.laplace.noise import Noise, inverse_mills_ratio
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.models.decoders import MLP
from pyro_gpode.models.own_modules import start_training

Array = np.ndarray

MOST_ITERATIONS, PATIENCE = 300, 20

STATISTICS_PASSES = 50

KEPT_BACK = 5
"""Every so many rows only judge the steps, which says how many the data supports."""


def decodes(program: Program | None) -> bool:
    return (
        program is not None
        and program.emits
        and (bool(program.decoding) or not program.has_steady_noise)
    )


def is_regressed(program: Program | None) -> bool:
    """Whether the decoder follows a new path at once, and at little cost. An edited program
    may do anything with the decoder's output, so there it takes the usual steps."""
    if program is None or program.model.edits("decode", "emit", "forward"):
        return False
    return isinstance(program.model.decoder, MLP) and program.model.decoder.is_regressed


def at_first(
    program: Program, timeline: Timeline, path: Array, noise: Noise
) -> tuple[Program, Noise]:
    """Along a first guess of the path. The program's own spreads get a first value too."""
    if not decodes(program) and not (program.emits and program.spreads):
        return program, noise
    return _fitted(program, timeline, path[None], np.zeros(program.others), noise, is_first=True)


def again(point: Point) -> Point:
    """Along draws of the path, since its mean lies closer to the data than it does."""
    assert point.program is not None
    variances, axes = np.linalg.eigh(point.path_covariances)
    signs = np.random.default_rng(0).choice([-1, 1], variances.shape)
    deviation = np.einsum("kij,kj->ki", axes, signs * np.sqrt(variances.clip(0)))
    paths = point.smoothed.path + np.array([deviation, -deviation])
    program, noise = _fitted(point.program, point.timeline, paths, point.others, point.noise, False)
    other = Point.around_path(
        point.timeline, point.prior, point.weights, noise, point.steps.path, program
    )
    return replace(other, first=point.first, counts_volume=point.counts_volume)


@torch.no_grad()
def _uncensored(program: Program, rows: Tensor, positions: Tensor, spreads: Tensor) -> Tensor:
    """With each 0 replaced by the expected value of what lay under its limit."""
    margins = program.tensor(program.model.scaling.margins(rows.numpy()))
    expected = program.model.decoder(positions.mean(0))
    z = (rows + margins - expected) / spreads
    hazards = program.tensor(inverse_mills_ratio(z.numpy()))
    return torch.where(margins > 0, expected - spreads * hazards, rows)


@torch.no_grad()
def _measure_statistics(decoder: nn.Module, positions: Tensor) -> None:
    """Batch normalization has to see its inputs in training mode, before it can be evaluated."""
    if any(name.endswith("running_mean") for name, _ in decoder.named_buffers()):
        start_training(decoder)
        for _ in range(STATISTICS_PASSES):
            decoder(positions.flatten(0, 1))
        decoder.eval()


@torch.enable_grad()
def _fitted(
    program: Program, timeline: Timeline, paths: Array, others: Array, noise: Noise, is_first: bool
) -> tuple[Program, Noise]:
    program, riding = program.copied(), program.own_size
    program.set_parameters(others)
    batch, estimates = program.batch(timeline.series), program.estimates()
    counts = [size_of(program.shared), size_of(program.spreads)]
    shared, spreads, steady = program.free_values(others, noise).tensor_split(
        np.cumsum(counts).tolist()
    )
    spreads, steady = spreads.clone(), steady.clone()
    decoder, regressed = program.model.decoder, is_regressed(program)
    names = [name for name in program.decoding if not (regressed and name.startswith("decoder."))]
    unknowns = [estimates[name] for name in names]
    unknowns += [spreads.requires_grad_()] * is_first
    unknowns += [steady.requires_grad_()] * (not program.has_steady_noise)
    own = np.pad(
        paths[:, timeline.is_first, :riding], [(0, 0), (0, 0), (0, size_of(program.first))]
    )
    along = program.tensor(own), program.tensor(paths[:, timeline.row_nodes, riding:])
    positions = along[1][..., : program.model.process.outputs][:, batch.context]
    _measure_statistics(decoder, positions)
    if regressed and isinstance(decoder, MLP):
        rows = batch.y.where(batch.mask, math.nan)[batch.context]
        last_layer.solve(decoder, positions, _uncensored(program, rows, positions, steady.exp()))
    if not any(unknown.numel() for unknown in unknowns):
        return program, noise
    sizes, count = [unknown.numel() for unknown in unknowns], int(batch.mask.sum())

    def costs(flat: Array) -> Tensor:
        """`(sequence, time)`: minus the mean log-likelihood that each row adds."""
        for unknown, part in zip(unknowns, torch.tensor(flat).split(sizes), strict=True):
            unknown.data.copy_(part.view_as(unknown))
        free = torch.cat([shared, spreads, steady]).expand(len(paths), -1)
        runs = program.runs(batch, free, *along)
        scores = torch.cat([run.emission.distribution.log_prob(batch.y) for run in runs])
        return -torch.where(batch.mask, scores, 0).mean(0).sum(-1) / count

    def descended(rows: Tensor, iterations: int, callback: object = None) -> Array:
        def cost_and_gradient(flat: Array) -> tuple[float, Array]:
            cost = costs(flat)[rows].sum() + spreads.square().sum() / (2 * count)
            cost = cost + 0 * unknowns[0].sum()
            parts = torch.autograd.grad(cost, unknowns, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in parts]).double().nan_to_num(0, 0, 0)
            return float(cost.detach().nan_to_num(1e10, 1e10)), gradient.numpy()

        options = {"maxiter": iterations, "ftol": 0.01 / count}
        return optimize.minimize(
            cost_and_gradient,
            start,
            jac=True,
            method="L-BFGS-B",
            callback=callback,
            options=options,
        ).x

    start = torch.cat([unknown.detach().flatten() for unknown in unknowns]).double().numpy()
    judging = batch.context & (batch.context.flatten().cumsum(0).view_as(batch.t) % KEPT_BACK == 0)
    judged: list[float] = []

    def judge(flat: Array) -> None:
        with torch.no_grad():
            judged.append(float(costs(flat)[judging].sum()))
        if len(judged) - np.argmin(judged) > PATIENCE:
            raise StopIteration

    iterations = MOST_ITERATIONS
    if len(start) > math.sqrt(count) * batch.y.shape[2]:  # so many could fit the noise
        judge(start)
        descended(~judging, MOST_ITERATIONS, judge)
        iterations = int(np.argmin(judged))
    costs(descended(batch.context, iterations) if iterations else start)
    values = noise.values.copy()
    values[noise.places[4]], values[noise.places[0]] = (
        spreads.detach().numpy(),
        steady.detach().numpy(),
    )
    return program, replace(noise, values=values).moved(0 * values)
