"""Gaussian stand-ins for the way in which a program measures its state, and begins a sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Independent, LogNormal, constraints

from pyro_gpode.fields.free_values import OwnSite, size_of
from pyro_gpode.fitting.laplace.noise import Measured, Noise, excess
from pyro_gpode.fitting.laplace.program import Program, Run
from pyro_gpode.fitting.laplace.timeline import Timeline

Array = np.ndarray

LONGEST_RESIDUAL = 3.0
"""In the model's units. A stand-in lies no further off, so that a far guess takes short steps."""

LONGEST_FIRST_STEP = 2.0
"""In spreads of the prior, of the free values from which a first state follows."""


@dataclass(frozen=True)
class Emitted:
    """The measurements, linearized at a path and at these values of the unknowns."""

    measured: Measured
    """Its `slopes` are those of the logarithms of the variances."""
    by_others: Array
    """`(measurement, unknown)`: the slopes of the locations."""
    others: Array
    noise: Array
    is_constant: bool = False
    """Whether it was the same along another path, as under a linear decoder and Gaussian noise."""

    def after(self, earlier: Emitted | None) -> Emitted:
        if earlier is None or self.by_others.any() or self.measured.slopes.any():
            return self
        parts = zip(self.measured[2:5], earlier.measured[2:5], strict=True)
        return replace(self, is_constant=all(np.allclose(*pair, 1e-6, 1e-6) for pair in parts))

    def at(self, others: Array, noise: Noise) -> Measured:
        base = self.measured
        variances = base.variances * np.exp(base.slopes @ (noise.values - self.noise))
        values = base.values - self.by_others @ (others - self.others)
        return base._replace(
            values=values, variances=variances, slopes=variances[:, None] * base.slopes
        )


@dataclass(frozen=True)
class First:
    """Each sequence's first state, as a linear map of its own sites, whose priors are normal."""

    own: Array
    """`(sequence, value)`: the free values at which that map was taken."""
    centres: Array
    spreads: Array
    """Of their priors."""
    centres_by_others: Array
    spreads_by_noise: Array
    """Of the logarithms."""
    means: Array
    """`(sequence, state)`."""
    by_own: Array
    by_others: Array
    others: Array
    noise: Array

    def at(self, others: Array, noise: Noise) -> tuple[Array, Array]:
        """The means and the covariances."""
        root = self.by_own * self.prior(others, noise)[1][:, None]
        return self.means + self.by_others @ (others - self.others), root @ root.mT

    def prior(self, others: Array, noise: Noise) -> tuple[Array, Array]:
        """The centres and spreads of the own sites."""
        centres = self.centres + self.centres_by_others @ (others - self.others)
        return centres, self.spreads * np.exp(self.spreads_by_noise @ (noise.values - self.noise))

    def covariance_slopes(self, noise: Noise) -> Array:
        """`(sequence, state, state, value of the noise)`."""
        root = self.by_own * self.prior(self.others, noise)[1][:, None]
        return 2 * np.einsum("sik,sjk,skv->sijv", root, root, self.spreads_by_noise)

    def likeliest(self, others: Array, noise: Noise, by_means: Array) -> Array:
        """The own sites, given the gradient of the log-likelihood by the first means."""
        centres, spreads = self.prior(others, noise)
        found = centres + spreads**2 * np.einsum("sik,si->sk", self.by_own, by_means)
        return self.own + (found - self.own).clip(-LONGEST_FIRST_STEP, LONGEST_FIRST_STEP)


@torch.no_grad()
def looked_at(
    program: Program,
    timeline: Timeline,
    path: Array,
    others: Array,
    noise: Noise,
    own: Array | None,
) -> tuple[Emitted | None, First | None]:
    """From one run, whose first draw is at these values. Each other draw nudges one of them."""
    if not (program.emits or program.begins):
        return None, None
    riding, states = program.own_size, path.shape[1] - program.own_size
    own = (
        np.zeros((len(timeline.row_nodes), size_of(program.own | program.first)))
        if own is None
        else own.copy()
    )
    own[:, :riding] = path[timeline.is_first, :riding]
    free, places = program.free_values(others, noise), np.arange(len(noise.values))
    levels = places[noise.places[4]]
    if program.emits and program.has_steady_noise:
        levels = np.append(levels, places[noise.places[0]])
    counts = [1, states, own.shape[1], size_of(program.shared), len(levels)]
    _, in_path, in_own, *in_free = (program.nudge * torch.eye(sum(counts)).to(free)).split(
        counts, 1
    )
    nudges = torch.nn.functional.pad(torch.cat(in_free, 1), (0, len(free) - sum(counts[3:])))
    program.set_parameters(others)
    batch = program.batch(timeline.series)
    along = program.tensor(path[timeline.row_nodes, riding:]) + in_path[:, None, None]
    runs = list(program.runs(batch, free + nudges, program.tensor(own) + in_own[:, None], along))

    def differences(parts: list[Tensor]) -> tuple[Array, ...]:
        """The value, and its slopes in the state, the own sites, the others and the noise."""
        values = torch.cat(parts).double().movedim(0, -1).numpy()
        slopes = (values[..., 1:] - values[..., :1]) / program.nudge
        by_state, by_own, by_sites, by_levels = np.split(slopes, np.cumsum(counts[1:-1]), -1)
        by_others = np.zeros((*slopes.shape[:-1], len(others)))
        by_noise = np.zeros((*slopes.shape[:-1], len(noise.values) if len(levels) else 1))
        by_others[..., : counts[3]], by_noise[..., levels] = by_sites, by_levels
        return values[..., 0], by_state, by_own, by_others, by_noise

    emitted = first = None
    if program.emits:
        mask, emission = batch.mask, runs[0].emission
        _, by_state, by_own, by_others, _ = differences(
            [run.emission.location[:, mask] for run in runs]
        )
        by_noise = differences([run.emission.distribution.variance[:, mask].log() for run in runs])[
            4
        ]
        slope, information, real = (
            part.expand_as(emission.location)[0][mask].double().numpy()
            for part in (
                *emission.slope_and_information(batch.y),
                emission.distribution.log_prob(batch.y),
            )
        )
        variances = 1 / np.maximum(information, abs(slope) / LONGEST_RESIDUAL).clip(1e-12)
        rows, residuals = np.hstack([by_own[:, :riding], by_state]), -slope * variances
        values = residuals + (rows * path[timeline.nodes]).sum(1)
        gap = excess(real, residuals, variances)
        measured = Measured(
            timeline.nodes, timeline.channels, rows, values, variances, by_noise, gap
        )
        if not (by_others.any() or by_noise.any()) and batch.y.shape[2] > path.shape[1]:
            measured = _collapsed(measured, batch.y.shape[2])
            by_others = np.zeros((len(measured.values), len(others)))
        slopes = np.broadcast_to(measured.slopes, (len(measured.values), len(noise.values)))
        emitted = Emitted(measured._replace(slopes=slopes), by_others, others, noise.values)
    if program.begins:
        state, _, by_own, by_others, _ = differences([run.state for run in runs])
        priors = [normal_priors(program, run) for run in runs]
        centres, _, _, centres_by_others, _ = differences([prior[0] for prior in priors])
        logs, _, _, _, by_noise = differences([prior[1].log() for prior in priors])
        by_noise = np.broadcast_to(by_noise, (*logs.shape, len(noise.values)))
        carried = np.broadcast_to(np.eye(riding, own.shape[1]), (len(own), riding, own.shape[1]))
        by_own = np.concatenate([carried, by_own], 1)
        means = np.hstack([own[:, :riding], state]) + np.einsum("sik,sk->si", by_own, centres - own)
        by_others = np.pad(by_others, [(0, 0), (riding, 0), (0, 0)]) + by_own @ centres_by_others
        prior = centres, np.exp(logs), centres_by_others, by_noise
        first = First(own, *prior, means, by_own, by_others, others, noise.values)
    return emitted, first


def _collapsed(measured: Measured, channels: int) -> Measured:
    """Each node's many values as one for each coordinate, which say the same about the state."""
    is_new = np.diff(measured.nodes, prepend=-1) != 0
    nodes, owners, size = measured.nodes[is_new], is_new.cumsum() - 1, measured.rows.shape[1]
    places = np.arange(len(owners)) - np.flatnonzero(is_new)[owners]
    table = np.zeros((len(nodes), max(channels, places.max() + 1), size + 1))
    whitened = (
        np.column_stack([measured.rows, measured.values]) / measured.variances[:, None] ** 0.5
    )
    table[owners, places] = whitened
    upper = np.asarray(np.linalg.qr(table, "r"))
    upper *= np.where(upper.diagonal(0, 1, 2) < 0, -1, 1)[..., None]
    kept, count = upper[:, :size].reshape(-1, size + 1), len(nodes) * size
    left = np.square(upper[:, size, size]).sum() + np.log(measured.variances).sum()
    left += (len(owners) - count) * math.log(2 * math.pi)
    return Measured(
        nodes.repeat(size),
        np.tile(np.arange(size), len(nodes)),
        kept[:, :size].copy(),
        kept[:, size].copy(),
        np.ones(count),
        np.zeros((count, 1)),
        measured.correction - left / 2,
    )


def normal_priors(program: Program, run: Run) -> tuple[Tensor, Tensor]:
    """`(draw, sequence, value)`: the centres and spreads of the free values in the plate."""
    subjects, shape = program.model.subjects, run.state.shape[:2]
    centres, spreads = [run.state.new_zeros(*shape, 0)], [run.state.new_zeros(*shape, 0)]
    for name, site in (program.own | program.first).items():
        if name in subjects.varies:
            centre, spread = (part[:, None] for part in subjects.around(run.sites, name))
        else:
            centre, spread = _as_normal(run.priors[name], site)
        for parts, part in ((centres, centre), (spreads, spread)):
            whole = part.to(run.state).expand(*shape, *site.centre.shape)
            parts.append(whole.reshape(*shape, -1))
    return torch.cat(centres, -1), torch.cat(spreads, -1)


def _as_normal(prior: Any, site: OwnSite) -> tuple[Tensor, Tensor]:
    """A prior with a location and a scale follows them. Any other stays at its quartiles."""
    while isinstance(prior, Independent):
        prior = prior.base_dist
    is_unbounded = isinstance(prior, LogNormal) or prior.support is constraints.real
    if is_unbounded and hasattr(prior, "loc") and hasattr(prior, "scale"):
        return (prior.loc - site.centre) / site.spread, prior.scale / site.spread
    return torch.zeros(()), torch.ones(())
