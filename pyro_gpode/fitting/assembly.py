"""Put a model and a guide together from options, objects or the user's own files."""

from __future__ import annotations

import runpy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import pyro
import torch
from torch import nn

from pyro_gpode import tables
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.construction import (
    construct,
    device_of,
    field_units,
    kind_of_subclass,
)
from pyro_gpode.fitting.defaults.linear import TrialSetup
from pyro_gpode.fitting.defaults.refusals import refuse_mismatches
from pyro_gpode.fitting.defaults.settling import DURATIONS, Settled, settle, surveyed
from pyro_gpode.fitting.populations.start import start_population
from pyro_gpode.fitting.populations.unnamed import start_physics
from pyro_gpode.fitting.starts.encoder import teach_guide
from pyro_gpode.fitting.starts.laplace_fit import with_mode
from pyro_gpode.fitting.starts.linear import start_from_linear
from pyro_gpode.fitting.starts.slopes import keeping_frozen, start_from_data
from pyro_gpode.guides import Guide, StateGuide
from pyro_gpode.guides.codes import FilteredCodes
from pyro_gpode.guides.fitted import unsealed
from pyro_gpode.guides.joint import JointGuide
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.models import GPODE, LatentModel
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.own_modules import adopted, refuse_probabilities
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.plan import ASKED, SAVED, Draft, Plan
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.settings import Settings, flag, without_defaults

_OPEN_AFTER_BUILDING = {
    *("model", "guide", "inducing_guide", "moments", "context", "window", "segment"),
    "follow",
    *(option.name for option in fields(Settings) if option.metadata["group"] == "training"),
}
"""The options that may still be set for a model that the user built."""


PARTS = "model", "prior", "physics", "state_prior", "likelihood", "decoder", "encoder"


@dataclass(frozen=True)
class SavedModel:
    """All that gave a run's model its shape and its units."""

    plan: Plan
    scaling: Scaling
    features: int
    coding: Coding | None


_for_files: ContextVar[dict[str, Any] | None] = ContextVar("for files", default=None)
"""While a model file runs, the fit's seed and guide start, for the model that it builds."""

_reopened: ContextVar[SavedModel | None] = ContextVar("reopened", default=None)
"""While a run's model file runs again, what the run saved. It takes the defaults' place."""


def checked_options(data: Sequences, options: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, with what a running model file inherits, and no part of a result."""
    if not isinstance(data, Sequences):
        raise UsageError(
            f"The data is a {type(data).__name__}. Pass it through pg.read or pg.Sequences."
        )
    options = without_defaults(
        (_for_files.get() or {}) | {k: v for k, v in options.items() if v is not None}
    )
    given = [name for name in ("model", "guide") if isinstance(options.get(name), nn.Module)]
    return options | dict(zip(given, unsealed(*(options[name] for name in given)), strict=True))


def is_reopening() -> bool:
    return _reopened.get() is not None


def is_own_model(model: Any) -> bool:
    """Whether it is a file, a function or an object, and so is not ours to choose."""
    return not (
        kind_of_subclass(model) or (isinstance(model, str) and model in ("auto", *tables.MODELS))
    )


def build_as_asked(data: Sequences, asked: dict[str, Any], **chosen: Any) -> LatentModel:
    """With no choice of model. What is `asked` counts before what is `chosen`."""
    if is_own_model(asked.get("model", "auto")):
        return _adopted(data, Settings().given(**asked), asked)
    saved = _reopened.get()
    if saved and saved.coding and list(data.y.shape[2:]) == saved.scaling.event:
        return _on_saved_codes(data, asked, saved)
    options = {"model": saved.plan.model if saved else "ode"} | chosen | asked
    return build_candidate(data, Draft(Settings().given(**options), asked), TrialSetup())[0]


def build_candidate(
    data: Sequences, draft: Draft, setup: TrialSetup
) -> tuple[LatentModel, Settled]:
    """A built-in model or a subclass of one, started from the data, and what it started from."""
    given: Any = draft.settings.model
    subclass = given if kind_of_subclass(given) else None
    with seeded(draft.settings.seed, Stream.MODEL):
        copies = {
            name: adopted(value, name)
            for name, value in vars(draft.settings).items()
            if isinstance(value, nn.Module) and name != "guide"
        }
        draft.settings = draft.settings.given(model=kind_of_subclass(given), **copies)
        saved = _reopened.get()
        if saved and list(data.y.shape[2:]) != saved.scaling.event:
            saved = None  # the file builds a helper for other data
        if saved:
            later = {*DURATIONS, "segment"}  # `rebuild_own` sets these
            stored = vars(saved.plan.settings)
            draft.default(SAVED, **{k: v for k, v in stored.items() if k not in later})
        settled = settle(data, draft, setup)
        shape = saved or settled
        model = construct(settled.plan, shape.scaling, shape.features, subclass)
        if model.observation.is_bounded and "decoder" in copies and not saved:
            refuse_probabilities(model.decoder, model.process.outputs)
        if not (saved and model.plan.from_laplace) and model.features == settled.features:
            model, settled = _started(model, data, settled, setup, is_saved=bool(saved))
    return _for_its_sites(model, data), settled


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
    if model.coding is not None and not (has_filter and isinstance(guide.field, Whitened)):
        raise UsageError(
            "This model reads images as codes, whose states only a filter can infer. Build the "
            "guide from pg.guides.Guide, or the model with guide_start='guess'."
        )
    (guide,) = unsealed(guide)
    if isinstance(guide, nn.Module):
        guide.to(model.process.like.device)
    if isinstance(guide, Guide):
        with seeded(model.plan.seed, Stream.GUIDE, 1):
            teach_guide(guide, model, data)
    if model.own_sites:
        _cover_own_sites(model, guide, data)
    return guide


def rebuild_own(data: Sequences, source: Any, saved: SavedModel) -> LatentModel:
    """The user's own model, with a run's plan and scaling in place of today's defaults."""
    plan, scaling = saved.plan, saved.scaling
    with _setting(_reopened, saved):
        model = build_as_asked(
            data, checked_options(data, {"model": source, "device": plan.device, "seed": plan.seed})
        )
    if (
        model.fitted_to is not None
    ):  # it was built before the run was opened, by a choice of its own
        model = _in_saved_shape(model, data, saved)
    stored = vars(plan.settings) | {"prior": None}
    model = model.with_plan(Plan.from_settings(model.plan.settings.given(**stored), plan.reasons))
    if model.scaling.to_dict() != scaling.to_dict():
        # It was built before the run was opened, or by hand, so under today's defaults.
        model.scaling = model.likelihood.scaling = scaling
        model.process.units = field_units(model.plan, scaling, model.coding)
    return model


def _on_saved_codes(data: Sequences, asked: dict[str, Any], saved: SavedModel) -> LatentModel:
    """With the parts that a model file gives, and no search."""
    own = {
        name: adopted(part, name) if isinstance(part, nn.Module) else part
        for name, part in asked.items()
        if name in PARTS and name != "model" and getattr(saved.plan.settings, name) is None
    }
    plan = Plan.from_settings(saved.plan.settings.given(**own), saved.plan.reasons)
    subclass = asked["model"] if kind_of_subclass(asked.get("model")) else None
    with seeded(plan.seed, Stream.MODEL):
        model = construct(plan, saved.scaling, saved.features, subclass, saved.coding)
    return _for_its_sites(model, data)


def _in_saved_shape(model: LatentModel, data: Sequences, saved: SavedModel) -> LatentModel:
    """The same class and parts, unless it has the run's shape already."""
    stored, plan = vars(saved.plan.settings), model.plan
    names = "model", "guide_start", "start", "order", "latent_dim", "num_inducing", "prior"
    is_same = all(stored[name] in (None, getattr(plan, name)) for name in names[:-1])
    if is_same and (not isinstance(plan.prior, str) or plan.prior == stored["prior"]):
        return model
    is_built_in = type(model) is tables.member(tables.MODELS, plan.model)
    if not is_built_in and kind_of_subclass(type(model)) != saved.plan.model:
        return model
    parts = {
        k: v for k in PARTS if k != "model" and not isinstance(v := getattr(plan, k), str | None)
    }
    shaped = Plan.from_settings(saved.plan.settings.given(**parts), saved.plan.reasons)
    with seeded(plan.seed, Stream.MODEL):
        other = construct(
            shaped, saved.scaling, saved.features, None if is_built_in else type(model)
        )
    other.supplied = model.supplied
    return _for_its_sites(other, data)


def _started(
    model: LatentModel, data: Sequences, settled: Settled, setup: TrialSetup, is_saved: bool
) -> tuple[LatentModel, Settled]:
    if model.subjects.have_own_search:
        _guess_start(model, data, settled)
        if is_saved:
            return model, settled
        inspect_edits(model, data)
        return start_population(model, data), settled
    if model.has_laplace_fit and not setup.shoots:
        inspect_edits(model, data)
        model, found = with_mode(model, data, settled, setup)
        return model, replace(settled, found=found)
    is_ours = model.plan.start == "linear-only"  # what is frozen there
    with nullcontext() if is_ours else keeping_frozen(model):
        _guess_start(model, data, settled)
    if is_saved or not setup.shoots:
        return model, settled
    assert settled.survey is not None
    inspect_edits(model, data)
    return start_physics(model, data, settled.survey), settled


def _guess_start(model: LatentModel, data: Sequences, settled: Settled) -> None:
    if settled.survey is not None and settled.linear is not None:
        start_from_linear(model, settled.survey, settled.linear)
    elif settled.survey is not None:
        start_from_data(model, data, settled.survey, settled.hidden_slopes)


def _for_its_sites(model: LatentModel, data: Sequences) -> LatentModel:
    """On its device, and with the guide that its sites need."""
    inspect_edits(model.to(device_of(model.plan.device)), data)
    if model.sequence_sites and model.plan.segment:
        raise UsageError(
            f"The site {next(iter(model.sequence_sites))!r} belongs to a whole sequence, which "
            "shooting cuts up. Use --guide per-sequence."
        )
    if model.subjects.have_own_search and model.plan.guide in tables.STATE_GUIDES:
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


def _fitted_in_place(model: LatentModel, data: Sequences) -> LatentModel:
    """If the rows or the model are no longer those of its Laplace fit, it is fitted again.

    It keeps its terms and their sizes, so that a guide which was built for it still suits it.
    """
    before, tensors = model.fitted_to, model.state_dict()
    if not model.has_laplace_fit or model.coding or is_reopening():
        return model
    earlier = before.tensors if before else {}
    changed = {
        k
        for k, v in tensors.items()
        if k not in earlier or not torch.equal(v.cpu(), earlier[k].cpu())
    }
    if before and (before.data, before.kind) == (data.fingerprint, type(model)) and not changed:
        return model
    # What the user has set since then stays as it is.
    parameters = dict(model.named_parameters())
    for name in (set(before.frozen) & parameters.keys()) - changed if before else ():
        parameters[name].requires_grad_()
    if before is None:
        model.process.requires_grad_()
    elif "likelihood.log_noise" in changed:
        model.likelihood.withdraw(model.process)
    settled = surveyed(data, model.plan, model.scaling)
    with seeded(model.plan.seed, Stream.MODEL):
        inspect_edits(model, data)
        fitted, found = with_mode(model, data, settled, TrialSetup())
        if fitted.plan.model == "ode" and found.mode.point.noise.drives:
            for name in fitted.fitted_to.frozen if fitted.fitted_to else ():
                fitted.get_parameter(name).requires_grad_()
            fitted = with_mode(fitted, data, settled, TrialSetup(in_pieces=True))[0]
    return fitted


def _adopted(data: Sequences, settings: Settings, options: dict[str, Any]) -> LatentModel:
    """The user's own model, with the options that do not change its shape."""
    model = settings.model
    if not isinstance(model, nn.Module):
        with _setting(_for_files, {"seed": settings.seed, "guide_start": settings.guide_start}):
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
    with seeded(plan.seed, Stream.MODEL):
        return _for_its_sites(_fitted_in_place(model, data), data)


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
