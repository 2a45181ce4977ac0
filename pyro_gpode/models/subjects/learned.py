"""Subjects with no named states. How they begin, and what a dose does to them, is learned."""

from __future__ import annotations

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites
from pyro_gpode.models.subjects.population import Population, spread_prior
from pyro_gpode.solvers.system import DOSE_GAINS

KNEE = 0.1
"""Above this share of its usual size, a covariate acts on a dose through its logarithm."""


class LearnedPopulation(Population):
    """A dose adds `gain * exp(modifiers . [covariates, effects])` for each unit of its amount."""

    def declare(self) -> None:
        units = self.process.units
        size, doses = len(units.state), len(self.scaling.doses)
        self.process.add_site("initial_centre", dist.Normal(torch.zeros(size), 2).to_event(1))
        self.vary("initial", "initial_centre", spread_prior(torch.ones(size)))
        if doses:
            self.process.add_site("dose_gain", dist.Normal(torch.zeros(doses, size), 1).to_event(2))
        if doses and (count := len(units.inputs) + units.effects):
            self.process.add_site(
                "dose_modifiers", dist.Normal(torch.zeros(count, doses), 1).to_event(2)
            )

    def begin(self, sites: Sites, own: Sites, batch: Batch) -> tuple[Tensor, Sites]:
        if not self.scaling.doses:
            return own["initial"], {}
        gains = sites["dose_gain"][:, None]
        if "dose_modifiers" in sites:
            traits = self._covariates(batch)[None]
            if (effects := own.get("effects")) is not None:
                traits = torch.cat([traits.expand(len(effects), -1, -1), effects], -1)
            gains = gains * (traits @ sites["dose_modifiers"]).exp()[..., None]
        return own["initial"], {DOSE_GAINS: gains}

    def channels(self, states: Tensor, batch: Batch) -> Tensor:
        channels = states.new_zeros(*states.shape[:-1], len(self.scaling.keep))
        channels[..., torch.tensor(self.scaling.keep)] = states[..., : self.scaling.modelled[0]]
        return channels

    def _covariates(self, batch: Batch) -> Tensor:
        """The inputs at the first row, on a scale on which a volume may go as a power of weight."""
        units, first = self.process.units, batch.u[:, 0]
        knee = KNEE * torch.hypot(units.inputs.offset, units.inputs.scale).to(first)
        return (units.inputs_to_user(first) / knee).asinh() - (
            units.inputs.offset.to(first) / knee
        ).asinh()
