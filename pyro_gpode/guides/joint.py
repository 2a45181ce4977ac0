"""One guide over a population's parameters, its GP and its subjects, which all trade off."""

from __future__ import annotations

import math

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import at, size_of
from pyro_gpode.guides.guide import Guide
from pyro_gpode.guides.whitened import give_values
from pyro_gpode.models.base import LatentModel, register
from pyro_gpode.models.subjects.mode import PopulationMode
from pyro_gpode.models.subjects.population import Population

START_SHARE = 0.9
"""Of Laplace's spread, which is too wide where the posterior bends."""


class SharedGuide(nn.Module):
    """A Gaussian with a full covariance over the free values of all global sites."""

    def __init__(self, population: Population, mode: PopulationMode | None) -> None:
        super().__init__()
        self.sites, size = population.shared, size_of(population.shared)
        self.centre = nn.Buffer(mode.point.shared.clone() if mode else torch.zeros(size).double())
        self.root = nn.Buffer(mode.shared_root.clone() if mode else torch.eye(size).double())
        self.loc = nn.Parameter(torch.zeros(size))
        self.log_scale = nn.Parameter(torch.full((size,), math.log(START_SHARE)))
        self.lower = nn.Parameter(torch.zeros(size, size))

    def forward(self, batch: Batch | None = None) -> Tensor:
        """Returns the draw in the coordinates that `root` makes round."""
        size = len(self.loc)
        unit = self.lower.tril(-1) / math.sqrt(size) + torch.eye(size).to(self.lower)
        family = dist.MultivariateNormal(self.loc, scale_tril=self.log_scale.exp()[:, None] * unit)
        whitened = pyro.sample("joint_shared", family, infer={"is_auxiliary": True})
        give_values(self.sites, self.free(whitened), self.root.diagonal().log().sum(), self.loc)
        return whitened

    def free(self, whitened: Tensor) -> Tensor:
        return self.centre + whitened.double() @ self.root.T


class SubjectsGuide(nn.Module):
    """Each subject's values follow the population's prior, times a learned Gaussian likelihood.

    That is the exact form for a linear model, both where a subject's data decide its values and
    where they say little. A guide that is blind to the prior makes the population too sure.
    """

    def __init__(self, population: Population, sequences: int, mode: PopulationMode | None) -> None:
        super().__init__()
        self.population = population
        size, shared = size_of(population.separate), size_of(population.shared)
        self.centre = nn.Buffer(torch.zeros(sequences, size).double())
        self.whitener = nn.Buffer(torch.eye(size).double().repeat(sequences, 1, 1))
        self.factor = nn.Parameter(torch.zeros(sequences, size, size))
        self.information_vector = nn.Parameter(torch.zeros(sequences, size))
        self.coupling = nn.Parameter(torch.zeros(sequences, size, shared))
        if mode is not None:
            self._start_at(mode)

    def forward(self, free: Tensor, whitened: Tensor, which: Tensor) -> None:
        """Given a draw of the global sites in both its forms, inside the plate."""
        population, leading = self.population, free.shape[:-1]
        sites = at(population.shared, free.reshape(-1, free.shape[-1]))
        centre, spread = (part.reshape(*leading, -1) for part in population.hierarchy(sites))
        whitener, factor = self.whitener[which], self.factor[which].double()
        information, slope = factor @ factor.mT, whitener * spread[..., None, :]
        shift = self.coupling[which] @ whitened[..., None] / math.sqrt(whitened.shape[-1])
        offset = whitener @ (self.centre[which] - centre)[..., None]
        information_vector = slope.mT @ (
            self.information_vector[which, :, None] + shift + information @ offset
        )
        identity = torch.eye(slope.shape[-1]).to(slope)
        covariance = torch.linalg.inv(identity + slope.mT @ information @ slope)
        family = dist.MultivariateNormal((covariance @ information_vector)[..., 0], covariance)
        drawn = pyro.sample("joint_subjects", family, infer={"is_auxiliary": True})
        give_values(population.separate, drawn, 0.0, self.information_vector)

    @torch.no_grad()
    def _start_at(self, mode: PopulationMode) -> None:
        root, shared = mode.own_root, len(mode.shared_root)
        values, axes = torch.linalg.eigh(root.mT @ mode.own_information @ root)
        self.centre.copy_(mode.point.separate)
        self.whitener.copy_(torch.linalg.inv(root))
        self.factor.copy_(axes * values.clamp(min=0).sqrt()[:, None])
        self.information_vector.copy_(-(root.mT @ mode.own_slope[..., None])[..., 0])
        self.coupling.copy_(-root.mT @ mode.cross_information @ mode.shared_root * shared**0.5)


class JointGuide(Guide):
    """`q(global sites) q(subjects | global sites)`, for a model with a population."""

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        population = model.subjects
        if not isinstance(population, Population):
            raise UsageError("--guide joint is for named states, doses or effects.")
        super().__init__(model, data, field=SharedGuide(population, model.mode))
        # A saved run's free values keep their meaning, and it refuses other names or states.
        for name, site in (population.shared | population.separate).items():
            self.register_buffer(f"centre of {name}".replace(".", " "), site.centre)
            self.register_buffer(f"spread of {name}".replace(".", " "), site.spread)
        states = ", ".join(model.plan.physics.states) if model.plan.physics else ""
        self.register_buffer(f"states {states}".replace(".", " "), torch.zeros(0))
        self.source, self.subjects = data.fingerprint, None
        if population.separate:
            self.subjects = SubjectsGuide(population, len(data), model.mode)

    def forward(self, batch: Batch) -> None:
        whitened = self.sample_field(batch)
        if self.subjects is None and self.own_per_sequence is None:
            return
        if batch.source != self.source:
            raise UsageError(
                "This guide holds its training subjects only. For others, use the result's predict."
            )
        assert isinstance(self.field, SharedGuide)
        with batch.plate():
            if self.subjects is not None:
                register(self.subjects)
                self.subjects(self.field.free(whitened), whitened, batch.indices)
            self.sample_own(batch)

    def sample_field(self, batch: Batch) -> Tensor:
        register(self.field)
        return super().sample_field(batch)
