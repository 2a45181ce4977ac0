"""What the two models share: a GP field, an initial state, and an emission."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import FieldProcess, Sites
from pyro_gpode.models.likelihoods import Bernoulli, Likelihood
from pyro_gpode.plan import ASKED, Plan
from pyro_gpode.settings import Settings
from pyro_gpode.solvers.ode import Solver

Gaussians = dict[str, tuple[Tensor, Tensor]]
"""For each inducing site, a mean and a factor of the flattened values' covariance."""


@dataclass(frozen=True)
class Start:
    """First guesses from the data, in the model's units, at which a guide can begin."""

    inducing: dict[str, Tensor]
    """Whitened values, by site."""
    states: Tensor
    """`(sequence, time, state)`."""
    projection: Tensor | None
    """`(value, feature)`: from a flat centred observation to its features; None for itself."""
    centre: Tensor
    lift: Tensor
    """`(2 * feature, state)`: from the features and their slopes to the state."""
    bandwidth: float
    """The time over which smoothing the features pays."""


class LatentModel(nn.Module):
    """Call it, like its guide, with a `Batch` from `batch`."""

    draws_functions = True
    """Whether a field is a whole function from the GP, or its mean given the inducing values."""

    def __init__(
        self,
        settings: Settings | Plan,
        scaling: Scaling,
        process: FieldProcess,
        solver: Solver,
        decoder: nn.Module,
        likelihood: Likelihood,
        features: int,
    ) -> None:
        super().__init__()
        self.plan = settings if isinstance(settings, Plan) else Plan.of(settings)
        self.scaling, self.solver = scaling, solver
        self.process, self.decoder, self.likelihood = process, decoder, likelihood
        self.features = features
        """How many features of an observation the projection encoder follows."""
        self.start: Start | None = None
        """Absent in a model that is rebuilt to take saved parameters."""
        self.supplied: set[str] = set()
        """If the user built it, the options that come with it when it is given again."""

    @property
    def settings(self) -> Settings:
        """The plan's values, without its reasons."""
        return self.plan.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        before = vars(self.settings)
        changed = [name for name, value in vars(settings).items() if value is not before[name]]
        self.plan = Plan.of(settings, {**self.plan.reasons, **dict.fromkeys(changed, ASKED)})

    @property
    def state_sites(self) -> tuple[str, ...]:
        """The sites of the initial state, which split it equally."""
        return ("position", "velocity")[: self.plan.order]

    def batch(
        self, data: Sequences, indices: Any = None, context: int | np.ndarray | None = None
    ) -> Batch:
        """Scaled tensors of all sequences, or of a minibatch. The guide may read `context` rows."""
        self.scaling.check(data)
        data.require_values()
        like = self.process.like
        y = self.likelihood.targets(data)
        mask = ~np.isnan(y)
        observed = mask.reshape(*data.t.shape, -1).any(-1)
        if data.is_images and (mask.reshape(*data.t.shape, -1).all(-1) == observed).all():
            mask = observed.reshape(*data.t.shape, *[1] * (y.ndim - 2))
        given = data.context_rows(context)
        batch = Batch(
            t=torch.tensor(self.scaling.times(data), device=like.device),
            y=torch.tensor(y).nan_to_num_(0).to(like),
            mask=torch.tensor(mask, device=like.device),
            u=torch.tensor(self.scaling.inputs(data)).to(like),
            context=torch.tensor(given, device=like.device),
            lengths=torch.tensor(np.isfinite(data.t).sum(1), device=like.device),
            indices=torch.arange(len(data), device=like.device),
            size=len(data),
            source=data.fingerprint,
        )
        return (
            batch if indices is None else batch.select(torch.as_tensor(indices, device=like.device))
        )

    def use_posterior(self, gaussians: Callable[[], Gaussians | None]) -> None:
        """Learn where the guide's inducing moments are, for a model that integrates them out."""

    def sample_field(self, batch: Batch | None = None) -> Sites:
        """The global sites alone, as a model of their own."""
        register(self)
        return self.process.sample()

    def sample_state(self) -> Tensor:
        """The initial state, `(..., sequence, state)`. Call it inside the plate."""
        zero = self.process.like.new_zeros(self.process.outputs)
        priors = [dist.Normal(zero, torch.ones_like(zero)).to_event(1)] * self.plan.order
        if (own := self.plan.state_prior) is not None:
            priors[0] = own if own.event_shape else dist.Independent(own.expand(zero.shape), 1)
        parts = [
            pyro.sample(site, prior)
            for site, prior in zip(("position", "velocity"), priors, strict=False)
        ]
        return torch.cat(torch.broadcast_tensors(*parts), -1).to(zero)

    def paths(
        self,
        sites: Sites,
        batch: Batch,
        state: tuple[Tensor, Tensor] | None,
        moments: str | None = None,
    ) -> Tensor:
        """One path for each draw of the global sites: `(draw, sequence, time, state)`.

        `state` is the location and scale, `(draw or 1, sequence, state)`, at `batch.start`.
        """
        raise NotImplementedError

    def prior_paths(self, sites: Sites, batch: Batch, moments: str | None = None) -> Tensor:
        """As `paths`, from initial states that the prior draws."""
        state = self.prior_states(sites, batch)
        return self.paths(sites, batch, (state, torch.zeros_like(state)), moments)

    def prior_states(self, sites: Sites, batch: Batch) -> Tensor:
        with pyro.plate("draws", max(map(len, sites.values())), dim=-2), batch.plate():
            return self.sample_state()

    def field(self, sites: Sites) -> DrawnField:
        """The ODE's right-hand side, or the SDE's drift, for each draw."""
        return self.process.field(sites)

    def decode(self, path: Tensor) -> Tensor:
        """The likelihood's input, `(..., *event)`, from the position in `(..., state)`."""
        position = path[..., : self.process.outputs]
        decoded = self.decoder(position.reshape(-1, position.shape[-1]))
        if self.scaling.is_images and not isinstance(self.likelihood, Bernoulli):
            decoded = decoded.sigmoid()
        return decoded.reshape(*path.shape[:-1], *self.scaling.modelled)

    def emit(self, path: Tensor, batch: Batch) -> Tensor:
        """Record the path, `(..., sequence, time, state)`, and score or sample `obs`."""
        pyro.deterministic("path", path, event_dim=2)
        axes = 1 + len(self.scaling.modelled)
        if not batch.scored:
            return pyro.sample("obs", self.likelihood(self.decode(path)).to_event(axes))
        y, mask, weight = batch.y, batch.mask, path.new_ones(())
        if batch.frames is not None:
            index = torch.arange(len(batch), device=path.device)[:, None], batch.frames
            path, y, mask = path[..., index[0], index[1], :], y[index], mask[index]
            observed = batch.observed
            weight = observed.sum(1).clamp(min=1) / observed[index].sum(1).clamp(min=1)
        with pyro.poutine.scale(scale=weight):
            values = self.likelihood(self.decode(path)).mask(mask).to_event(axes)
            return pyro.sample("obs", values, obs=y)


def by_draw(state: Tensor, draws: int) -> tuple[Tensor, tuple[int, ...]]:
    """`(..., sequence, state)` as `(draw, sequence, state)`, and the axes to give back to it."""
    flat = state.reshape(-1, *state.shape[-2:])
    if len(flat) < draws:
        return flat.expand(draws, -1, -1), (draws,)
    return flat, tuple(state.shape[:-2])


def register(module: nn.Module) -> None:
    """Put a module's parameters in Pyro's global store, under names that no other module has.

    The store keeps a parameter alive, so its `id` cannot pass to another one meanwhile.
    """
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            pyro.param(f"{name}@{id(parameter):x}", parameter)
