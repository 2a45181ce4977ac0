"""A model of the right shape for a plan, made without a look at any data."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from pyro_gpode import kernels, tables
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.units import FieldUnits, Logarithm, Units
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.fields.growth import whitener_of
from pyro_gpode.fields.objects import ObjectsProcess
from pyro_gpode.fields.priors import standard_normal
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fitting.defaults.settling import defaults_for
from pyro_gpode.fitting.knowledge import give_knowledge
from pyro_gpode.fitting.laplace.noise import LEAST as LEAST_NOISE
from pyro_gpode.kernels.base import Sum
from pyro_gpode.models import LatentModel
from pyro_gpode.models.decoders import MLP, LastLayerPosterior
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.models.noise_sites import DECODER_DRAW, LOADINGS, STEADY
from pyro_gpode.models.plan import Plan
from pyro_gpode.models.sketch import Painted, Sketch
from pyro_gpode.models.subjects.learned import LearnedPopulation
from pyro_gpode.models.subjects.mechanism import Mechanism

MOST_INDUCING_VALUES = 16_384

MOST_LOADINGS = 2000
"""A guide's dense covariance holds so many. A larger decoder is a point estimate."""


def construct(
    plan: Plan,
    scaling: Scaling,
    features: int,
    subclass: type[LatentModel] | None = None,
    coding: Coding | None = None,
) -> LatentModel:
    """With a `coding`, the effects are coordinates of the state, and there is no population."""
    family = subclass or tables.member(tables.MODELS, plan.model)
    outputs = plan.latent_dim // plan.order
    effects = plan.effects if coding is None else 0
    searches_paths = bool(scaling.state_scale or effects or plan.physics)
    check_size(
        plan.num_inducing * outputs,
        "The number of inducing values",
        "Lower --num-inducing or --latent-dim.",
        MOST_INDUCING_VALUES,
    )
    check_size(
        plan.width * math.prod(scaling.modelled), "The decoder's size", "Use smaller images."
    )
    kind: Callable[..., FieldProcess] = FieldProcess
    if coding and coding.motion and (coding.objects > 1 or coding.motion.contacts):
        kind = partial(ObjectsProcess, coding.objects, coding.motion.contacts)
    inputs = effects + len(scaling.input_scale[scaling.held]) + forcing_of(plan, scaling).clock.size
    process = kind(
        _with_hyperparameters(plan, scaling),
        field_units(plan, scaling, coding),
        inputs,
        plan.num_inducing,
        plan.num_features if family.draws_functions else 0,
        plan.physics,
        centred=plan.starts_linear,
        graded=plan.from_laplace and not searches_paths,
    )
    give_knowledge(process, plan, scaling, plan.latent_dim + inputs)
    if plan.state_prior is not None:
        shape = plan.state_prior.batch_shape + plan.state_prior.event_shape
        if shape not in ((), (outputs,)):
            raise UsageError(
                f"state_prior must be over one number, or over the {outputs} positions."
            )
    decoder = plan.decoder
    if isinstance(coding, LearnedCoding):
        if coding.motion and coding.motion.never_grows:
            process.steady_whitener = whitener_of(torch.tensor(coding.motion.states))
        own = (part if isinstance(part, nn.Module) else None for part in (plan.encoder, decoder))
        coding = replace(coding, scene=replace(coding.scene, own=(next(own), next(own))))
        decoder = Painted(outputs, scaling.modelled, plan.width, coding)
    elif coding is not None:
        decoder = Sketch(outputs, scaling.modelled, plan.width, coding)
    elif isinstance(decoder, str):
        decoder = tables.member(tables.DECODERS, decoder)(outputs, scaling.modelled, plan.width)
    likelihood = tables.member(tables.LIKELIHOODS, plan.likelihood)(scaling, plan.same_units)
    if plan.from_laplace:
        likelihood.declare(
            process, plan.lets_noise_grow and plan.decoder == "identity" and not searches_paths
        )
    if (plan.starts_linear or plan.from_laplace) and isinstance(likelihood, Gaussian):
        likelihood.floor = LEAST_NOISE  # a linear model can fit precise data precisely
    loadings = outputs + 1, math.prod(scaling.modelled)
    is_learned = plan.decoder != "identity" and isinstance(likelihood, Gaussian)
    is_uncertain = plan.from_laplace and is_learned and not searches_paths
    if is_uncertain and math.prod(loadings) <= MOST_LOADINGS:
        process.add_site(LOADINGS, standard_normal(loadings, process.like))
    if plan.start == "linear-only" and not plan.from_laplace:
        # A prior that is centred on the estimate would shrink to nothing if it were learned.
        for term in process.terms:
            term.logs.requires_grad_(False)
    model = family(plan, scaling, process, decoder, likelihood, features)
    if is_uncertain and isinstance(decoder, MLP):
        model.last_layer_posterior = LastLayerPosterior(decoder)
        process.other_noise[DECODER_DRAW] = decoder.out.in_features, decoder.out.out_features
    if STEADY in process.hyperpriors and plan.from_laplace:
        if not likelihood.log_noise.requires_grad:  # a subclass has fixed it
            likelihood.withdraw(process)
        likelihood.log_noise.requires_grad_(False)  # its site is learned instead
    if plan.physics and plan.physics.states:
        model.subjects = Mechanism(process, scaling)
    elif scaling.doses or effects or not process.terms:
        model.subjects = LearnedPopulation(process, scaling)
    if model.subjects.have_own_search:
        # The start finds the kernels. A change would move the field away from its guide's ridges.
        process.requires_grad_(False)
    return model


def kind_of_subclass(model: object) -> str | None:
    """The name of the built-in model, if this is a subclass of one that takes the usual parts."""
    if not isinstance(model, type) or not issubclass(model, LatentModel):
        return None
    arguments = list(inspect.signature(model).parameters.values())
    if len(arguments) == 1 and arguments[0].kind is arguments[0].POSITIONAL_OR_KEYWORD:
        return None  # it builds itself from the data
    for base in model.__mro__:
        for name in tables.MODELS:
            if tables.member(tables.MODELS, name) is base:
                return name
    raise UsageError(f"{model.__name__} must derive from pg.models.GPODE or pg.models.GPSDE.")


def field_units(plan: Plan, scaling: Scaling, coding: Coding | None = None) -> FieldUnits:
    """Coordinates that are channels or codes have their units. Hidden ones have none."""
    offset = torch.zeros(plan.latent_dim).double()
    scale = torch.ones(plan.latent_dim).double()
    if scaling.state_scale:
        scale = torch.tensor(scaling.state_scale, dtype=torch.float64)
    elif plan.decoder == "identity":
        offset[: len(scaling.offset)] = torch.tensor(scaling.offset)
        scale[: len(scaling.scale)] = torch.tensor(scaling.scale)
    elif coding is not None:
        index = slice(None), slice(coding.size // coding.objects)
        by_object = (part.view(plan.order, coding.objects, -1)[0] for part in (offset, scale))
        for part, value in zip(by_object, (coding.centre, coding.scale), strict=True):
            part[index] = torch.tensor(value).expand(coding.size).reshape(coding.objects, -1)
    if plan.order == 2:
        scale[len(scale) // 2 :] = scale[: len(scale) // 2] / scaling.unit
    is_curved = plan.decoder == "identity" and not scaling.log
    holds_logs, inputs = scaling.log and not scaling.state_scale, scaling.input_units
    return FieldUnits(
        Units(offset, scale, scaling.curve if is_curved else None),
        Units(inputs.offset[scaling.held], inputs.scale[scaling.held]),
        scaling.unit,
        plan.order,
        plan.effects if coding is None else 0,
        tuple(scaling.input_names[scaling.held]),
        0.0 if scaling.dates else scaling.origin,
        scaling.span,
        Logarithm(torch.tensor(scaling.shift)) if holds_logs and scaling.natural_physics else None,
    )


def device_of(name: object) -> torch.device:
    """The device, if this machine has it."""
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise UsageError(f"--device is {name!r}; expected cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device is {name}, but PyTorch finds no such CUDA GPU. Use --device cpu."
        )
    return torch.device(str(name))


def _with_hyperparameters(plan: Plan, scaling: Scaling) -> kernels.Kernel:
    """The prior, with a starting value for each hyperparameter that has none of its own."""
    terms, parts = kernels.parse(plan.prior).terms, []
    for term in terms:
        usual = defaults_for(scaling).starting_values(term, terms, plan)
        unset = [name for name in usual if getattr(term, name, 0) is None]
        parts.append(replace(term, **{name: getattr(plan, name) or usual[name] for name in unset}))
    return Sum(parts=tuple(parts))
