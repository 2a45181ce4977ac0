"""The one Pyro program. Training, forecasts, prior draws and NUTS all run its `forward`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.free_values import OwnSite, shared_sites
from pyro_gpode.fields.objects import ObjectsProcess
from pyro_gpode.fields.priors import on_device, standard_normal
from pyro_gpode.fields.process import FieldProcess, Sites, count_draws
from pyro_gpode.models.decoders import LastLayerPosterior
from pyro_gpode.models.drawn_sites import drawn_sites, running, running_batch
from pyro_gpode.models.dynamics import Dynamics, HeldAtInfinity, forcing_of
from pyro_gpode.models.emission import Decoded
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.likelihoods import Bernoulli, Gaussian, Likelihood
from pyro_gpode.models.noise_sites import DECODER_DRAW, LOADINGS
from pyro_gpode.models.own_modules import Estimated
from pyro_gpode.models.plan import Plan
from pyro_gpode.models.sketch import OfCodes, Painted
from pyro_gpode.models.subjects.base import STATE_SITES, Subjects
from pyro_gpode.models.subjects.mode import PopulationMode
from pyro_gpode.models.subjects.population import Population
from pyro_gpode.settings import is_portable
from pyro_gpode.solvers.schedule import Forcing
from pyro_gpode.solvers.steppers import Stepper
from pyro_gpode.solvers.system import Diffusion, System

Gaussians = dict[str, tuple[Tensor, Tensor]]
"""For each inducing site, a mean and a factor of the flattened values' covariance."""

HOOKS = (
    "forward",
    "sample_field",
    "sample_subject",
    "sample_state",
    "field",
    "dynamics",
    "decode",
    "emit",
)
"""The methods that a user's subclass may replace."""

_REGISTERED = WeakIdKeyDictionary()
"""The modules' own parameters that have been put in a store of Pyro's."""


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
    fitted_rows: Tensor | None = None
    """`(sequence, time)`: where `states` are those of the Laplace fit."""


@dataclass(frozen=True)
class Fitted:
    """What a Laplace fit saw and left. It no longer holds once any of that changes."""

    data: str
    """The fingerprint."""
    kind: type
    tensors: dict[str, Tensor]
    frozen: tuple[str, ...]
    """The parameters that it fitted, and that SVI must leave alone."""
    log_evidence: float | None
    """In the model's units, if it saw all rows."""
    converged: bool


class LatentModel(nn.Module):
    """Call it, like its guide, with a `Batch` from `batch`."""

    draws_functions = True
    """Whether a field is a whole function from the GP, or its mean given the inducing values."""

    filters = False
    """Whether a filter integrates the path out."""

    path_method: str | None = None
    checks = True
    """Whether a scored path that blows up raises."""
    is_finer = False

    def __init__(
        self,
        plan: Plan,
        scaling: Scaling,
        process: FieldProcess,
        decoder: nn.Module,
        likelihood: Likelihood,
        features: int,
    ) -> None:
        super().__init__()
        self._plan, self.scaling = plan, scaling
        self.process, self.decoder, self.likelihood = process, decoder, likelihood
        self.last_layer_posterior: LastLayerPosterior | None = None
        self.observation = scaling.observation
        self.features = features
        """How many features of an observation the projection encoder follows."""
        self.start: Start | None = None
        """Absent in a model that is rebuilt to take saved parameters."""
        self.gaussian: tuple[Tensor, Tensor] | None = None
        """Laplace's approximation, if any: the global free values' mean, and a root."""
        self.bends = False
        """Whether the weights follow the values of other sites there, and not their free values."""
        self.fitted_to: Fitted | None = None
        self.estimates: dict[str, Tensor] = {}
        """What the Laplace fit found for each `pyro.param` of the program."""
        self.supplied: set[str] = set()
        """If the user built it, the options that come with it when it is given again."""
        self.own_sites: dict[str, OwnSite] = {}
        """The latent sites that a subclass adds."""
        self.subjects = Subjects()
        """How each sequence begins, and how it differs from the others."""
        self.mode: PopulationMode | None = None
        """For a population, where its guide begins. It is absent wherever `start` would be."""
        self.takes_draws_together = True
        """Whether `forward` broadcasts over a leading axis of draws."""

    def __call__(self, batch: Batch) -> Tensor:
        if batch.scored or not self.checks:
            return self._run(batch)
        # Pyro's `Predictive` first draws once from the prior, whose paths may well run away.
        with HeldAtInfinity():
            return self.unchecked()._run(batch)

    def _run(self, batch: Batch) -> Tensor:
        with running(batch), Estimated(self.estimates) if self.estimates else nullcontext():
            return super().__call__(batch)

    def forward(self, batch: Batch) -> Tensor:
        sites = self.sample_field()  # the GP's inducing values, and all else that has a prior
        dynamics = self.dynamics(sites)
        with batch.plate():
            state, batch = self.sample_subject(sites, batch)
            path = dynamics.solve(state, batch)
            return self.emit(path, batch)

    def sample_field(self, batch: Batch | None = None) -> Sites:
        """The global sites alone, as a model of their own."""
        register(self)
        sites = self.process.sample()
        drawn_sites().update(sites)
        return sites

    def sample_subject(self, sites: Sites, batch: Batch) -> tuple[Tensor, Batch]:
        """The initial state, and the batch with each sequence's own parameters.

        Call it inside the plate.
        """
        return self.subjects.sample(sites, batch, self.sample_state)

    def sample_state(self) -> Tensor:
        """The initial state, `(..., sequence, state)`. Call it inside the plate."""
        self.subjects.require_state_alone()
        zero = self.process.like.new_zeros(self.process.outputs)
        priors = [standard_normal(zero.shape, zero)] * self.plan.order
        if (own := self.plan.state_prior) is not None:
            own = on_device(own, zero.device)
            priors[0] = own if own.event_shape else dist.Independent(own.expand(zero.shape), 1)
        parts = [pyro.sample(site, prior) for site, prior in zip(STATE_SITES, priors, strict=False)]
        if len(parts) == 1:
            return parts[0].to(zero)
        return torch.cat(torch.broadcast_tensors(*parts), -1).to(zero)

    def field(self, sites: Sites) -> DrawnField:
        """The ODE's right-hand side, or the SDE's drift, for each draw."""
        return self.process.field(sites)

    def dynamics(self, sites: Sites) -> Dynamics:
        """The equations of motion for each draw."""
        return Dynamics(self.system(self.field(sites)), self.forcing, self.stepper)

    def system(self, field: DrawnField, diffusion: Diffusion | None = None) -> System:
        varies = self.process.physics is not None and self.process.physics.varying
        return System(field, diffusion, self.process.equations.part if varies else None)

    def decode(self, path: Tensor) -> Tensor:
        """The likelihood's input, `(..., *event)`, from the position in `(..., state)`."""
        if isinstance(self.decoder, OfCodes) and (batch := running_batch()) is not None:
            return self.decoder.along(path, self.decoder.sample_content(path), not batch.scored)
        position = path[..., : self.process.outputs]
        decoded = self.decoder(position.reshape(-1, position.shape[-1]))
        if not isinstance(self.likelihood, Bernoulli):  # which takes logits
            decoded = self.observation.bounded(decoded)
        decoded = decoded.reshape(*path.shape[:-1], *self.scaling.modelled)
        return decoded + self._drawn_correction(position)

    def _drawn_correction(self, position: Tensor) -> Tensor | float:
        """How a learned decoder differs from its estimate under each draw."""
        sites, batch = drawn_sites(), running_batch()

        def by_draw(site: str) -> Tensor:
            return sites[site][:, None] if len(sites[site]) > 1 else sites[site][0]

        change: Tensor | float = 0.0
        if LOADINGS in sites:
            change = nn.functional.pad(position, (0, 1), value=1) @ by_draw(LOADINGS)
        # These draws are of the posterior already, so the data must not be scored under them.
        is_drawn = DECODER_DRAW in sites and batch is not None and not batch.scored
        posterior = self.last_layer_posterior
        if is_drawn and posterior is not None and posterior.covers(self.decoder):
            change = change + posterior(self.decoder.hidden(position), by_draw(DECODER_DRAW))
        return change

    def emit(self, path: Tensor, batch: Batch) -> Tensor:
        """Record the path, `(..., sequence, time, state)`, and score or sample `obs`."""
        pyro.deterministic("path", path, event_dim=2)
        path, y, mask, weight = batch.at_frames(path)
        emission = Decoded(self.likelihood.given(drawn_sites()), self._located(path, batch))
        values: Any = emission.distribution
        if batch.scored:
            values = values.mask(mask)
        with nullcontext() if batch.frames is None else pyro.poutine.scale(scale=weight):
            return pyro.sample(
                "obs",
                values.to_event(y.dim() - 1),
                obs=y if batch.scored else None,
                infer={"emission": emission},
            )

    def _located(self, path: Tensor, batch: Batch) -> Tensor:
        if self.scaling.season_weights:
            return self.decode(path) + self.scaling.season(batch.t).to(path)
        if not self.scaling.state_scale:
            return self.decode(path)
        states = self.process.units.state.to_user(path)
        return self.likelihood.location_of(self.population.channels(states, batch))

    @property
    def plan(self) -> Plan:
        """What was settled. It never changes; `with_plan` gives a model with another."""
        return self._plan

    @property
    def coding(self) -> Coding | None:
        """For images that are read as codes, the way from frames to those and back."""
        return self.decoder.coding if isinstance(self.decoder, OfCodes) else None

    @property
    def has_objects(self) -> bool:
        """Whether the field is one of several objects, or has walls. It then runs in torch."""
        return isinstance(self.process, ObjectsProcess)

    @property
    def forcing(self) -> Forcing:
        return forcing_of(self.plan, self.scaling)

    @property
    def stepper(self) -> Stepper:
        family = tables.member(tables.SOLVERS, self.plan.solver)
        stepper = family(self.plan.max_step / self.scaling.unit, self.plan.backend, self.checks)
        stepper = stepper.beside(self.likelihood.least_noise)
        return stepper.finer() if self.is_finer else stepper

    @property
    def starts_at_first_row(self) -> bool:
        """Whether it says how a sequence begins. Such a sequence needs no context, and is never
        cut. Otherwise any stretch of a sequence is one too, and starts where its context does."""
        return self.subjects.start_at_first_row

    @property
    def population(self) -> Population:
        """The `subjects` of a model with named states, doses or effects. No other has one."""
        if not isinstance(self.subjects, Population):
            raise AttributeError("This model has no population.")
        return self.subjects

    @property
    def has_laplace_fit(self) -> bool:
        """Whether it starts from the general one, in `fitting/laplace/`."""
        return self.plan.from_laplace and not self.subjects.have_own_search

    @property
    def keeps_inducing_count(self) -> bool:
        """Whether the user, a guide or another search relies on the number that it has now."""
        is_asked = self.plan.was_asked("num_inducing") or bool(self.supplied)
        return is_asked or self.subjects.have_own_search

    @property
    def state_sites(self) -> tuple[str, ...]:
        """The sites of the initial state, which split it equally."""
        return self.subjects.state_sites(self.plan.order)

    @property
    def sequence_sites(self) -> dict[str, OwnSite]:
        """Those of `own_sites` that have a value for each sequence."""
        return {name: site for name, site in self.own_sites.items() if site.per_sequence}

    @property
    def global_own_sites(self) -> dict[str, OwnSite]:
        return {name: site for name, site in self.own_sites.items() if not site.per_sequence}

    @property
    def global_sites_described(self) -> dict[str, OwnSite]:
        """All of them but the noise of the prior's draws, in the order of their free values."""
        return self.global_own_sites | shared_sites(self.process)

    def batch(
        self, data: Sequences, indices: Any = None, context: int | np.ndarray | None = None
    ) -> Batch:
        """Scaled tensors of all sequences, or of a minibatch. The guide may read `context` rows."""
        if not self.starts_at_first_row:
            data.require_values()
            if context is not None and np.any(np.equal(context, 0)):
                raise UsageError(f"--context is {context}; expected a whole number from 1 up.")
        batch = self.as_tensors(data, context)
        return (
            batch if indices is None else batch.select(torch.as_tensor(indices).to(batch.indices))
        )

    def as_tensors(self, data: Sequences, context: int | np.ndarray | None = None) -> Batch:
        """As `batch`, also of sequences that hold no value."""
        self.scaling.check(data)
        like = self.process.like
        y = self.likelihood.targets(data)
        mask = self.observation.mask(~np.isnan(y))
        given = data.context_rows(context)
        codes = None
        if self.coding is not None and given.any() and not isinstance(self.decoder, Painted):
            # A frame's reading may depend on its neighbours, so it must not see later ones.
            seen = data if context is None else data.first(context)
            codes = torch.tensor(np.concatenate(self.coding.read(seen), -1)).to(like)
        return Batch(
            t=torch.tensor(self.scaling.times(data), device=like.device),
            y=torch.tensor(y).nan_to_num_(0).to(like),
            mask=torch.tensor(mask, device=like.device),
            u=torch.tensor(self.scaling.inputs(data)).to(like),
            context=torch.tensor(given, device=like.device),
            lengths=torch.tensor(np.isfinite(data.t).sum(1), device=like.device),
            indices=torch.arange(len(data), device=like.device),
            size=len(data),
            source=data.fingerprint,
            codes=codes,
        )

    def global_sites(self, sites: Sites) -> Sites:
        """Without those that have a value for each sequence."""
        separate = (*STATE_SITES, *self.sequence_sites)
        return {site: values for site, values in sites.items() if site not in separate}

    def reported(self, draws: Sites) -> Sites:
        """Draws of the sites for users: with the noise, and each subject's values."""
        if isinstance(self.likelihood, Gaussian) and self.scaling.noise_shape:
            noise = self.likelihood.spread(draws)
            draws = {"noise": noise.expand(count_draws(draws), -1)} | draws  # a user's own stands
        return draws | self.subjects.by_sequence(draws)

    def plausible(self, draws: Sites) -> Sites:
        """The guide's draws, without any tail that the data rules out and a Gaussian cannot."""
        return draws

    def use_posterior(self, gaussians: Callable[[], Gaussians | None]) -> None:
        """Learn where the guide's inducing moments are, for a model that integrates them out."""

    def give_up_filter(self, obstacle: Exception) -> None:
        """Sample the path instead, for a model that would integrate it out."""

    def as_sites(self, state: Tensor) -> Sites:
        """Values of the initial state's sites."""
        return dict(zip(self.state_sites, state.chunk(self.plan.order, -1), strict=True))

    @property
    def is_portable(self) -> bool:
        """Whether a copy in another process does the same: it runs none of the user's own code."""
        return is_portable(vars(self.plan)) and not self.edits(*HOOKS)

    def edits(self, *methods: str) -> bool:
        """Whether the user has replaced any of these methods."""
        homes = (getattr(getattr(self, name), "__globals__", {}) for name in methods)
        return not all(home.get("__name__", "").startswith("pyro_gpode.") for home in homes)

    def drawing_by(self, method: str | None) -> Self:
        """The same parameters, with paths drawn by another method than that of training."""
        model = copy.copy(self)
        model.path_method = method
        return model

    def with_plan(self, plan: Plan) -> Self:
        """The same parameters, under a plan that gives them the same shapes."""
        model = copy.copy(self)
        model._plan = plan
        return model

    def under_prior(self) -> Self:
        """The same parameters, with nothing taken from the guide."""
        return self.with_plan(replace(self.plan, diffusion=self.plan.diffusion and "conditional"))

    def unchecked(self) -> Self:
        """The same parameters, with paths that may blow up."""
        model = copy.copy(self)
        model.checks = False
        return model

    def finer(self) -> Self:
        """The same parameters, with equations that are solved far more accurately."""
        step = min(self.plan.max_step, self.scaling.spacing)
        model = self.with_plan(replace(self.plan, max_step=step))
        model.is_finer = True
        return model


@effectful(type="register")
def register(module: nn.Module) -> None:
    """Put a module's parameters in Pyro's global store, under names that no other module has.

    Names follow the order in which modules are first called, so a saved store loads into a new
    model that is called in the same order.
    """
    store = pyro.get_param_store()
    for path, parameter in module.named_parameters():
        if parameter.requires_grad:
            pyro.param(_name_in(store, f"{type(module).__name__}.{path}", parameter), parameter)


def _name_in(store: Any, name: str, parameter: Tensor) -> str:
    if known := store.param_name(parameter):
        return known
    free, copies = name, itertools.count(2)
    while free in store and store[free].unconstrained() in _REGISTERED:
        free = f"{name}#{next(copies)}"
    if free in store:  # it was loaded from a file
        with torch.no_grad():
            parameter.copy_(store[free])
        del store[free]
    _REGISTERED[parameter] = None
    return free
