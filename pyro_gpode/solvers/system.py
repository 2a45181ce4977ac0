"""The equations of motion, for one or many draws: `dz = rate(z, u) dt + L(z, u) dB`, and doses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.data.units import Units
from pyro_gpode.fields.drawn import DrawnField, Part, with_inputs
from pyro_gpode.fields.field_map import FieldMap
from pyro_gpode.fields.terms import SparseGP, WeightGP
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.jumps import Jumps

DOSE_GAINS, EFFECTS = "gains of the doses", "effects on the field"
"""Among a sequence's own parameters, which cannot clash with a function's argument names."""


@dataclass(frozen=True)
class Diffusion:
    """`L L^T = time_scale * Cov f(z) + noise noise^T`. At order 2 it acts on the velocity."""

    gps: list[SparseGP | WeightGP]
    spreads: list[Tensor | None]
    """For each term, a factor of its whitened values' covariance; None where they are given."""
    time_scale: Tensor
    noise: Tensor
    """`(draw or 1, output, source)`."""
    at_mean: bool = False
    """Whether a Gaussian state takes it at its mean alone, which is three times as fast."""
    learned: Tensor | None = None
    """`(GP output, state)`, if only some of the rates have a GP."""
    jumps: Jumps | None = None
    field_map: FieldMap | None = None
    """If what was stated binds the noise, `L` is multiplied by its `gain`."""

    def with_jumps_as_noise(self) -> Diffusion:
        """The Brownian motion that adds the same variance."""
        if self.jumps is None:
            return self
        added = self.jumps.rate**0.5 * self.jumps.root[-self.noise.shape[1] :]
        noise = torch.cat([self.noise, added.expand(len(self.noise), -1, -1)], 2)
        return replace(self, noise=noise, jumps=None)

    def covariance(self, z: Tensor, u: Tensor) -> Tensor:
        """`L L^T` at the states `(draw, row, state)` and the inputs `(row, input)`."""
        total = self.unmapped_covariance(z, u)
        if self.field_map is not None:
            gain = self.field_map.gain(z)
            total = gain @ total @ gain.mT
        lead = z.shape[-1] - self.noise.shape[1]
        return pad(total, (lead, 0, lead, 0))

    def unmapped_covariance(self, z: Tensor, u: Tensor) -> Tensor:
        x, total = with_inputs(z, u), (self.noise @ self.noise.mT)[:, None]
        for gp, spread in zip(self.gps, self.spreads, strict=True):
            field_covariance = gp.covariance(x, spread)
            if self.learned is not None:
                field_covariance = self.learned.T @ field_covariance @ self.learned
            total = total + self.time_scale * field_covariance
        return total

    def beside_constants(self, count: int) -> Diffusion:
        """For a state with so many more coordinates at its end, which get no noise."""
        noise, sparse = (
            pad(self.noise, (0, 0, 0, count)),
            [gp for gp in self.gps if isinstance(gp, SparseGP)],
        )
        if self.learned is not None:
            return replace(self, noise=noise, learned=pad(self.learned, (0, count)))
        gps: list[SparseGP | WeightGP] = []
        for gp in sparse:  # the weights of the other terms are given, and add no variance
            factors = noise.new_ones(gp.outputs) if gp.relevance is None else gp.relevance
            gps.append(replace(gp, outputs=gp.outputs + count, relevance=pad(factors, (0, count))))
        return replace(self, gps=gps, spreads=[None] * len(gps), noise=noise)


@dataclass(frozen=True)
class System:
    field: DrawnField
    """The rate, with the jump that each dose makes."""
    diffusion: Diffusion | None = None
    own_physics: Callable[[dict[str, Tensor]], Part] | None = None
    """If sequences differ in their physics, that term of the field at their own parameters."""

    def given(self, parameters: dict[str, Tensor]) -> System:
        """The equations of the sequences with these parameters, and not of the typical one."""
        if not parameters:
            return self
        terms = self.field.terms
        if self.own_physics is not None:
            terms = terms | {"physics": (self.own_physics(parameters),)}
        effects = parameters.get(EFFECTS, self.field.effects)
        field = replace(self.field, terms=terms, gains=parameters.get(DOSE_GAINS), effects=effects)
        return System(field, self.diffusion)

    def inferred(self, state: Tensor) -> Tensor:
        """A state that comes from measurements, as a path is to begin at it."""
        return self.field.field_map.inferred(state) if self.field.field_map else state

    def first_state(self, start: Belief) -> Tensor:
        """One for each draw."""
        state = start.sample(self.field.draws)
        return state if start.covariance is None else self.inferred(state)

    def drift_in(self, units: Units, z: Tensor, u: Tensor) -> Tensor:
        """`(draw, row, state)`: the expected rate of `g(z) = units.to_user(z)`, at `(row, state)`.

        By Ito's lemma it is `g' f + g'' diag(L L^T) / 2`, so on a curved scale noise adds to it.
        """
        states = z.expand(self.field.draws, -1, -1)
        rate, z = self.field(states, u).double().cpu(), z.double().cpu()
        if self.diffusion is not None and units.curve is not None:
            noise = self.diffusion.covariance(states, u).diagonal(dim1=-2, dim2=-1)
            rate = rate + units.curvature(z) * noise.to(rate) / 2
        return rate * units.log_slope(z).exp()

    def carrying(self, start: Belief) -> tuple[System, Belief]:
        """The system and its start, with the effects as further coordinates that never move."""
        assert self.field.effects is not None
        count, draws = self.field.effects.shape[-1], max(self.field.draws, len(start.state))
        field, mean = self.field.carrying(start.state.expand(draws, -1, -1))
        covariance = (
            None if start.covariance is None else pad(start.covariance, (0, count, 0, count))
        )
        diffusion = self.diffusion and self.diffusion.beside_constants(count)
        return System(field, diffusion), replace(
            start, mean=mean, covariance=covariance, parameters={}
        )
