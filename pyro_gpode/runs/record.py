"""All that is fixed before training starts, and its form as JSON."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from torch import nn

from pyro_gpode import kernels, statements, tables
from pyro_gpode.data.holdout import Holdout
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.assembly import SavedModel, build_guide, rebuild_own
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.view import View
from pyro_gpode.fitting.construction import construct, device_of, kind_of_subclass
from pyro_gpode.kernels.base import Sum
from pyro_gpode.models import LatentModel
from pyro_gpode.models.images.base import Scene
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.own_modules import adopted
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.plan import SAVED, Plan
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.settings import PARTS, Settings


@dataclass(frozen=True)
class Record:
    settings: dict[str, Any]
    """Every option, settled. Those in `own` are None."""
    reasons: dict[str, str]
    own: list[str]
    """The options that were the user's own objects or files."""
    scaling: Scaling
    features: int
    data: Sequences
    holdout: Holdout | None
    choice: Choice
    view: View
    coding: Coding | None = None
    """The model's, if it reads images as codes."""

    @property
    def followed(self) -> Scene | None:
        """The scene, if its codes are places or an angle."""
        scene = self.coding.scene if self.coding else self.view.scene
        return scene if scene and (scene.followed or scene.is_phase) else None

    @cached_property
    def modelled(self) -> Sequences:
        """The data as the model trains on it."""
        return self.view.of(self.data)

    @classmethod
    def from_model(
        cls,
        model: LatentModel,
        data: Sequences,
        holdout: Holdout | None,
        choice: Choice,
        view: View,
    ) -> Record:
        values = {f.name: plain(f.name, getattr(model.plan, f.name)) for f in fields(Settings)}
        own = [
            name for name in PARTS if values[name] is None and getattr(model.plan, name) is not None
        ]
        if model.supplied:
            own = [
                "model",
                *(
                    name
                    for name in own
                    if name in ("guide", "inducing_guide") and name not in model.supplied
                ),
            ]
        elif type(model) is not tables.member(tables.MODELS, model.plan.model):
            own = ["model", *own]
        return cls(
            values,
            dict(model.plan.reasons),
            own,
            model.scaling,
            model.features,
            data,
            holdout,
            choice,
            view,
            model.coding,
        )

    def rebuild(self, device: str, **parts: Any) -> tuple[LatentModel, Callable[..., Any]]:
        """The model and guide, ready for the saved parameters. `parts` are the user's own."""
        for name in self.own:
            if parts.get(name) is None:
                how = f"--{name} FILE.py, or " if name in ("model", "guide") else ""
                raise UsageError(
                    f"This run has the user's own {name}, and a run stores no code. Give it again: "
                    f"{how}pg.load(path, {name}=...)."
                )
        changed = {k: v for k in ("backend", "solver") if (v := parts.pop(k, None))}
        for name, value in parts.items():
            if (
                value is not None
                and name not in self.own
                and value != "auto"
                and plain(name, value) != self.settings.get(name)
            ):
                raise UsageError(f"This run needs no {name} of your own. Leave it out.")
        stored = {
            k: _kernel(v) if k == "prior" and isinstance(v, list) else v
            for k, v in self.settings.items()
        }
        stored |= (
            {name: _as_own(name, parts[name]) for name in self.own if name != "model"}
            | changed
            | {"device": device}
        )
        plan = Plan.from_settings(
            Settings().given(**stored), dict.fromkeys(stored, SAVED) | self.reasons
        )
        subclass = parts["model"] if "model" in self.own else None
        kind = kind_of_subclass(subclass)
        if kind not in (None, plan.model):
            raise UsageError(f"This run's model is an {plan.model}, but that given is an {kind}.")
        if "model" in self.own and kind is None:
            saved = SavedModel(plan, self.scaling, self.features, self.coding)
            model = rebuild_own(self.modelled, parts["model"], saved)
        else:
            with seeded(plan.seed, Stream.MODEL):
                model = construct(plan, self.scaling, self.features, subclass, self.coding)
            inspect_edits(model.to(device_of(device)), self.modelled)
        return model, build_guide(model, self.modelled)

    def check(self) -> None:
        """A stranger's record may not name a file to run."""
        if (
            self.settings["model"] not in tables.MODELS
            or self.settings["guide"] not in (*tables.GUIDES, None)
            or set(self.own) - set(PARTS)
        ):
            raise ValueError("it names a model or a guide that is not built in")


def plain(name: str, value: Any) -> Any:
    """An option as JSON holds it, or None if it is code."""
    if isinstance(value, kernels.Kernel):
        terms = [{"name": term.name, **vars(term)} for term in value.terms]
        built_in = all(type(term) is kernels.KERNELS.get(term.name) for term in value.terms)
        return (
            terms
            if built_in
            and all(isinstance(v, str | int | float | None) for t in terms for v in t.values())
            else None
        )
    if name in ("period", "seasons") and isinstance(value, list | tuple):
        return list(value)
    if name in statements.EXAMPLES:
        return value and statements.in_one_form(name, value)
    if name == "device":
        return str(value)
    if name in ("model", "guide") and str(value).endswith(".py"):
        return None
    return value if isinstance(value, str | int | float) else None


def _as_own(name: str, part: Any) -> Any:
    """The saved parameters go into a copy of a network, as training's did."""
    return adopted(part, name) if isinstance(part, nn.Module) and name != "guide" else part


def _kernel(terms: list[dict[str, Any]]) -> kernels.Kernel:
    return Sum(
        parts=tuple(
            kernels.KERNELS[t["name"]](**{k: v for k, v in t.items() if k != "name"}) for t in terms
        )
    )
