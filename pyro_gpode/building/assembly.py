"""Put a model and a guide together from options, objects or the user's own files."""

from __future__ import annotations

import runpy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pyro
from torch import nn

from pyro_gpode import tables
from pyro_gpode.building.construction import (
    construct,
    device_of,
    field_units,
    kind_of_subclass,
)
from pyro_gpode.building.laplace_fit import with_mode
from pyro_gpode.building.laplace_start import start_from_mode
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.linear_start import start_from_linear
from pyro_gpode.building.physics_start import start_physics
from pyro_gpode.building.refusals import refuse_mismatches, searches_paths
from pyro_gpode.building.settling import DURATIONS, Settled, settle
from pyro_gpode.building.start import start_from_data
from pyro_gpode.building.subject_start import start_population
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.guides import Guide, StateGuide
from pyro_gpode.guides.codes import FilteredCodes
from pyro_gpode.guides.joint import JointGuide
from pyro_gpode.guides.whitened import WhitenedGuide
from pyro_gpode.models import GPODE, LatentModel
from pyro_gpode.models.own_modules import adopted, refuse_probabilities
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.plan import ASKED, SAVED, Draft, Plan
from pyro_gpode.randomness import Stream, seeded
from pyro_gpode.settings import Settings, flag, without_defaults
from pyro_gpode.training.fitted import unsealed

_OPEN_AFTER_BUILDING = {
    *("model", "guide", "inducing_guide", "moments", "context", "window", "segment"),
    "follow",
    *(option.name for option in fields(Settings) if option.metadata["group"] == "training"),
}
"""The options that may still be set for a model that the user built."""


@dataclass(frozen=True)
class SavedModel:
    """All that gave a run's model its shape and its units."""

    plan: Plan
    scaling: Scaling
    features: int


_default_seed = ContextVar("seed", default=0)
"""While a model file runs, the fit's seed, so that --seed reaches the model that it builds."""

_reopened: ContextVar[SavedModel | None] = ContextVar("reopened", default=None)
"""While a run's model file runs again, what the run saved. It takes the defaults' place."""


def build(data: Sequences, **options: Any) -> tuple[LatentModel, Callable[..., Any]]:
    """A Pyro model and guide for the data, not yet fitted.

    Args:
        data: `Sequences`, which set the scaling and the first guesses.
        **options: As for `fit`.

    Returns:
        The model and the guide. Call either with `model.batch(data)`.
    """
    model = build_model(data, **options)
    return model, build_guide(model, data)


def build_model(data: Sequences, **options: Any) -> LatentModel:
    """The model alone, with its parameters started from the data.

    Args:
        data: `Sequences`, which set the scaling and the first guesses.
        **options: As for `fit`.
    """
    if not isinstance(data, Sequences):
        raise UsageError(
            f"The data is a {type(data).__name__}. Pass it through pg.read or pg.Sequences."
        )
    seed = options.get("seed")
    options = without_defaults(options)
    given = [name for name in ("model", "guide") if isinstance(options.get(name), nn.Module)]
    options |= dict(zip(given, unsealed(*(options[name] for name in given)), strict=True))
    if options.get("model", "auto") == "auto":
        options["model"] = "ode"  # choosing takes training, which is for `fit`
    settings = Settings(seed=_default_seed.get() if seed is None else seed).given(**options)
    with seeded(settings.seed, Stream.MODEL):
        if kind := kind_of_subclass(settings.model):
            model = _from_data(data, settings.given(model=kind), options, options["model"])
        elif isinstance(settings.model, str) and settings.model in tables.MODELS:
            model = _from_data(data, settings, options)
        else:
            model = _adopted(data, settings, options)
    inspect_edits(model.to(device_of(model.plan.device)), data)
    if model.sequence_sites and model.plan.segment:
        raise UsageError(
            f"The site {next(iter(model.sequence_sites))!r} belongs to a whole sequence, which "
            "shooting cuts up. Use --guide per-sequence."
        )
    if model.population is not None and model.plan.guide in tables.STATE_GUIDES:
        for name in ("guide", "inducing_guide", "encoder"):
            if model.plan.was_asked(name):
                warnings.warn(
                    f"{flag(name)} is passed over: a population's sites get one joint guide.",
                    stacklevel=1,
                )
        model = model.with_plan(model.plan.because("a population's sites trade off", guide="joint"))
    if model.sequence_sites and model.plan.guide == "amortized":
        reason = "an encoder cannot see the sites that each sequence has of its own"
        model = model.with_plan(model.plan.because(reason, guide="per-sequence"))
    return model


def build_candidate(
    data: Sequences, draft: Draft, groundwork: Groundwork
) -> tuple[LatentModel, Settled]:
    """A built-in model that shares the groundwork with others, and what it was started from."""
    with seeded(draft.settings.seed, Stream.MODEL):
        settled = _fitted(settle(data, draft, groundwork), data, groundwork)
        model = construct(settled.plan, settled.scaling, settled.features)
        _start(model, data, settled)
    return model.to(device_of(model.plan.device)), settled


def build_guide(model: LatentModel, data: Sequences) -> Callable[..., Any]:
    """The guide that the model's plan names."""
    choice: Any = model.plan.guide
    guide: Any
    with seeded(model.plan.seed, Stream.GUIDE):
        if choice == "joint":
            guide = JointGuide(model, data)
        elif isinstance(choice, str) and choice in tables.STATE_GUIDES:
            guide = Guide(model, data)
        elif isinstance(choice, str):
            guide = _exported(choice, "build_guide")(model, data)
        elif isinstance(choice, type) and issubclass(choice, StateGuide):
            guide = Guide(model, data, choice)
        elif isinstance(choice, nn.Module):
            guide = choice
        else:
            guide = choice(model, data)
    if not callable(guide):
        raise UsageError(f"build_guide returned {type(guide).__name__}; expected a Pyro guide.")
    has_filter = isinstance(getattr(guide, "states", None), FilteredCodes)
    if model.coding is not None and not (has_filter and isinstance(guide.field, WhitenedGuide)):
        raise UsageError(
            "This model reads images as codes, which only the amortized guide can do. To give a "
            "guide of your own, leave the model to fit, or build it with pg.build_model."
        )
    (guide,) = unsealed(guide)
    if isinstance(guide, nn.Module):
        guide.to(model.process.like.device)
    if model.own_sites:
        _cover_own_sites(model, guide, data)
    return guide


def rebuild_own(data: Sequences, source: Any, saved: SavedModel) -> LatentModel:
    """The user's own model, with a run's plan and scaling in place of today's defaults."""
    plan, scaling = saved.plan, saved.scaling
    with _setting(_reopened, saved):
        model = build_model(data, model=source, device=plan.device, seed=plan.seed)
    stored = vars(plan.settings) | {"prior": None}
    model = model.with_plan(Plan.of(model.plan.settings.given(**stored), plan.reasons))
    if model.scaling.to_dict() != scaling.to_dict():
        # It was built before the run was opened, or by hand, so under today's defaults.
        model.scaling = model.likelihood.scaling = scaling
        model.process.units = field_units(model.plan, scaling, model.coding)
    return model


def _from_data(
    data: Sequences, settings: Settings, options: dict[str, Any], subclass: type | None = None
) -> LatentModel:
    copies = {
        name: adopted(value, name)
        for name, value in options.items()
        if isinstance(value, nn.Module) and name != "guide"
    }
    draft, saved = Draft(settings.given(**copies), options), _reopened.get()
    if saved and list(data.y.shape[2:]) != saved.scaling.event:
        saved = None  # the file builds a helper for other data
    if saved:
        later = {*DURATIONS, "segment"}  # `rebuild_own` sets these
        draft.default(
            SAVED, **{k: v for k, v in vars(saved.plan.settings).items() if k not in later}
        )
    settled = _fitted(settle(data, draft), data, Groundwork())
    features = settled.features
    if saved:
        model = construct(settled.plan, saved.scaling, saved.features, subclass)
    else:
        model = construct(settled.plan, settled.scaling, features, subclass)
    if data.is_images and "decoder" in copies and not saved:
        refuse_probabilities(model.decoder, model.process.outputs)
    frozen = [
        (value, value.clone())
        for value in model.parameters()
        if subclass and not value.requires_grad
        if settled.plan.start != "linear-only" and model.population is None
    ]
    if model.features == features:
        _start(model, data, settled)
    for parameter, value in frozen:  # what a subclass has fixed stays as it set it
        parameter.copy_(value)
    if model.population is not None and not saved:
        inspect_edits(model, data)
        model = start_population(model, data)
    elif model.plan.physics and model.plan.from_laplace and settled.survey and not saved:
        model = start_physics(model, data, settled.survey)
    return model


def _fitted(settled: Settled, data: Sequences, groundwork: Groundwork) -> Settled:
    """The second-order fit of a population or of physics needs its model, and comes later."""
    if settled.plan.from_laplace and not searches_paths(data, settled.plan.settings):
        return with_mode(settled, data, groundwork)
    return settled


def _start(model: LatentModel, data: Sequences, settled: Settled) -> None:
    if settled.survey is None:
        return
    if settled.found is not None:
        start_from_mode(model, data, settled.survey, settled.found.mode)
    elif settled.linear is None:
        start_from_data(model, data, settled.survey, settled.hidden_slopes)
    else:
        start_from_linear(model, settled.survey, settled.linear)


def _adopted(data: Sequences, settings: Settings, options: dict[str, Any]) -> LatentModel:
    """The user's own model, with the options that do not change its shape."""
    model = settings.model
    if not isinstance(model, nn.Module):
        with _setting(_default_seed, settings.seed):
            builder = _exported(model, "build_model") if isinstance(model, str) else model
            (model,) = unsealed(builder(data))
    if not isinstance(model, LatentModel):
        raise UsageError(
            f"build_model returned {type(model).__name__}; expected the result of pg.build_model."
        )
    for name, value in options.items():
        if name not in _OPEN_AFTER_BUILDING and value != getattr(model.plan, name):
            raise UsageError(
                f"{flag(name)} cannot change a model that is already built. Set it where the model "
                "is."
            )
    changes = {k: v for k, v in options.items() if k in _OPEN_AFTER_BUILDING - {"model"}}
    plan = model.plan.because(ASKED, **changes)
    if plan.guide == "shooting" and isinstance(model, GPODE) and not plan.segment:
        plan = plan.because("a quarter of the window", segment=max(2, plan.window // 4))
    refuse_mismatches(data, plan.settings, with_codes=model.coding is not None)
    model = model.with_plan(plan)
    model.supplied = {"model", "guide", "inducing_guide"} - changes.keys()
    return model


def _cover_own_sites(model: LatentModel, guide: Callable[..., Any], data: Sequences) -> None:
    """Pyro would draw a site that the guide leaves out from its prior, and never learn it."""
    with seeded(model.plan.seed, Stream.FIRST_CALL), pyro.get_param_store().scope():
        sampled = pyro.poutine.trace(guide).get_trace(model.batch(data)).nodes
    left_out = {name: site for name, site in model.own_sites.items() if name not in sampled}
    if isinstance(guide, Guide):
        guide.cover(left_out, len(data))
        guide.to(model.process.like.device)
    elif left_out:
        raise UsageError(
            f"The guide does not sample the site {next(iter(left_out))!r}. Sample it there, or "
            "return a pg.guides.Guide, which covers such sites."
        )


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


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
