"""Put a model and a guide together from options, objects or the user's own files."""

from __future__ import annotations

import copy
import runpy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from pyro_gpode import kernels
from pyro_gpode.building.defaults import (
    DURATIONS,
    clock_of,
    refuse_mismatches,
    settle,
    starting_values,
)
from pyro_gpode.building.start import start_from_data
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.fields.physics import StateUnits
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.guides import Guide, StateGuide
from pyro_gpode.guides.states import STATE_GUIDES
from pyro_gpode.kernels.base import Sum
from pyro_gpode.models import GPODE, GPSDE, LatentModel
from pyro_gpode.models.decoders import DECODERS
from pyro_gpode.models.likelihoods import LIKELIHOODS
from pyro_gpode.randomness import seeded
from pyro_gpode.settings import Settings, flag
from pyro_gpode.solvers.ode import Solver

MODELS: dict[str, type[LatentModel]] = {"ode": GPODE, "sde": GPSDE}

_OPEN_AFTER_BUILDING = {
    "model",
    "guide",
    "inducing_guide",
    "moments",
    "backend",
    "context",
    "window",
    "segment",
}
"""With the training options, these may still be set for a model that the user built."""


_default_seed = ContextVar("seed", default=0)
"""While a model file runs, the fit's seed, so that --seed reaches the model that it builds."""

_reopening: ContextVar[tuple[Settings, Scaling, int] | None] = ContextVar("saved", default=None)
"""While a run's model file runs again, the run's settings, scaling and number of features."""


def build(data: Sequences, **options: Any) -> tuple[LatentModel, Callable[..., Any]]:
    """A Pyro model and guide for the data, not yet fitted. The options are those of `fit`."""
    model = build_model(data, **options)
    return model, build_guide(model, data)


def build_model(data: Sequences, **options: Any) -> LatentModel:
    """The model alone, with its parameters started from the data."""
    if not isinstance(data, Sequences):
        raise UsageError(
            f"The data is a {type(data).__name__}. Pass it through pg.read or pg.Sequences."
        )
    settings = Settings(seed=_default_seed.get()).given(**options)
    with seeded(settings.seed, 1):
        if not isinstance(settings.model, str) or settings.model not in MODELS:
            return _adopted(data, settings, options)
        # Training changes a module in place, and the caller's should stay as it is.
        own = {
            k: copy.deepcopy(v)
            for k, v in options.items()
            if isinstance(v, nn.Module) and k != "guide"
        }
        settings = settings.given(**own)
        saved, saved_scaling, saved_features = _reopening.get() or (None, None, None)
        if saved and saved_scaling and list(data.y.shape[2:]) == saved_scaling.event:
            open_options = vars(saved).keys() - {*DURATIONS, "guide", "segment"}
            settings = settings.otherwise(**{name: getattr(saved, name) for name in open_options})
        else:
            saved_scaling = saved_features = None
        settings, scaling, survey, hidden = settle(data, settings)
        features = survey.features.values.shape[-1]
        model = construct(settings, saved_scaling or scaling, saved_features or features)
        if model.features == features:
            start_from_data(model, data, survey, hidden)
    return model.to(device_of(settings.device))


def build_guide(model: LatentModel, data: Sequences) -> Callable[..., Any]:
    """The guide that the model's settings name."""
    choice = model.settings.guide
    with seeded(model.settings.seed, 2):
        if choice in STATE_GUIDES:
            guide: Any = Guide(model, data)
        elif isinstance(choice, str):
            guide = _exported(choice, "build_guide")(model, data)
        elif isinstance(choice, type) and issubclass(choice, StateGuide):
            guide = Guide(model, data, choice)
        else:
            guide = choice if isinstance(choice, nn.Module) else choice(model, data)
    if not callable(guide):
        raise UsageError(f"build_guide returned {type(guide).__name__}; expected a Pyro guide.")
    return guide.to(model.process.like.device) if isinstance(guide, nn.Module) else guide


def construct(settings: Settings, scaling: Scaling, features: int) -> LatentModel:
    """A model of the right shape for complete settings, without a look at any data."""
    outputs = settings.latent_dim // settings.order
    prior, clock = _with_hyperparameters(settings, scaling), clock_of(settings, scaling)
    remedy = "Lower --num-inducing or --latent-dim."
    check_size(settings.num_inducing * outputs, "The number of inducing values", remedy, 16_384)
    check_size(
        settings.width * np.prod(scaling.modelled), "The decoder's size", "Use smaller images."
    )
    process = FieldProcess(
        prior,
        _state_units(settings, scaling),
        len(scaling.input_scale) + clock.size,
        settings.num_inducing,
        settings.num_features if settings.model == "ode" else 0,
        settings.physics,
    )
    if (own := settings.state_prior) is not None and (own.batch_shape + own.event_shape) not in (
        (),
        (outputs,),
    ):
        raise UsageError(f"state_prior must be over one number, or over the {outputs} positions.")
    decoder = settings.decoder
    if isinstance(decoder, str):
        decoder = DECODERS[decoder](outputs, scaling.modelled, settings.width)
    family = LIKELIHOODS.get(settings.likelihood, settings.likelihood)
    parts = process, _solver(settings, scaling), decoder, family(scaling, settings.same_units)
    return MODELS[settings.model](settings, scaling, *parts, features)


def rebuild_own(
    data: Sequences, source: Any, saved: Settings, scaling: Scaling, features: int
) -> LatentModel:
    """The user's own model, with a run's settings and scaling in place of today's defaults."""
    token = _reopening.set((saved, scaling, features))
    try:
        model = build_model(data, model=source, device=saved.device, seed=saved.seed)
    finally:
        _reopening.reset(token)
    built = model.settings
    model.settings = built.given(**(vars(saved) | {"prior": None}))
    model.solver = replace(model.solver, backend=saved.backend, method=saved.solver)
    if model.scaling.to_dict() != scaling.to_dict() or built.max_step != saved.max_step:
        # It was built before the run was opened, or by hand, so under today's defaults.
        model.scaling = model.likelihood.scaling = scaling
        model.process.units = _state_units(model.settings, scaling)
        model.solver = _solver(model.settings, scaling)
    return model


def _solver(settings: Settings, scaling: Scaling) -> Solver:
    clock = clock_of(settings, scaling)
    return Solver(settings.max_step / scaling.unit, settings.solver, settings.backend, clock)


def device_of(name: Any) -> torch.device:
    """The device, if this machine has it."""
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise UsageError(f"--device is {name!r}; expected cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device is {name}, but PyTorch finds no such CUDA GPU. Use --device cpu."
        )
    return torch.device(name)


def _adopted(data: Sequences, settings: Settings, options: dict[str, Any]) -> LatentModel:
    """The user's own model, with the options that do not change its shape."""
    model = settings.model
    if not isinstance(model, nn.Module):
        token = _default_seed.set(settings.seed)
        try:
            model = (_exported(model, "build_model") if isinstance(model, str) else model)(data)
        finally:
            _default_seed.reset(token)
    if not isinstance(model, LatentModel):
        raise UsageError(
            f"build_model returned {type(model).__name__}; expected the result of pg.build_model."
        )
    allowed = _OPEN_AFTER_BUILDING | {
        f.name for f in fields(settings) if f.metadata["group"] == "training"
    }
    for name, value in options.items():
        if name not in allowed and value is not None and value != getattr(model.settings, name):
            raise UsageError(
                f"{flag(name)} cannot change a model that is already built. Set it where the model "
                "is."
            )
    model.settings = model.settings.given(
        **{k: v for k, v in options.items() if k in allowed - {"model"}}
    )
    if model.settings.guide == "shooting" and isinstance(model, GPODE):
        model.settings = model.settings.otherwise(segment=max(2, model.settings.window // 4))
    refuse_mismatches(data, model.settings)
    model.solver = replace(model.solver, backend=model.settings.backend)
    model.supplied = {"model", "guide", "inducing_guide"} - (options.keys() - {"model"})
    return model.to(device_of(model.settings.device))


def _exported(path: str, name: str) -> Callable[..., Any]:
    if not Path(path).is_file():
        raise UsageError(f"There is no file {path}.")
    sys.path.insert(0, folder := str(Path(path).resolve().parent))  # as for a script
    try:
        function = runpy.run_path(path).get(name)
    finally:
        sys.path.remove(folder)
    if not callable(function):
        raise UsageError(f"{path} does not define the function {name}.")
    return function


def _with_hyperparameters(settings: Settings, scaling: Scaling) -> kernels.Kernel:
    """The prior, with a starting value for each hyperparameter that has none of its own."""
    terms, parts = kernels.parse(settings.prior).terms, []
    for term in terms:
        usual = starting_values(term, terms, settings, scaling.is_images)
        unset = (name for name in usual if getattr(term, name, 0) is None)
        parts.append(replace(term, **{k: getattr(settings, k) or usual[k] for k in unset}))
    return Sum(parts=tuple(parts))


def _state_units(settings: Settings, scaling: Scaling) -> StateUnits:
    """Coordinates that are channels have their units. Hidden ones have none."""
    offset, scale = (
        torch.zeros(settings.latent_dim).double(),
        torch.ones(settings.latent_dim).double(),
    )
    if settings.decoder == "identity":
        offset[: len(scaling.offset)] = torch.tensor(scaling.offset)
        scale[: len(scaling.scale)] = torch.tensor(scaling.scale)
    if settings.order == 2:
        scale[len(scale) // 2 :] = scale[: len(scale) // 2] / scaling.unit
    inputs = torch.tensor(scaling.input_offset), torch.tensor(scaling.input_scale)
    return StateUnits(offset, scale, *inputs, scaling.unit, settings.order)
