"""What the model sees of the data: a film's coordinates, or sequences cut for windows."""

from __future__ import annotations

from typing import Any

from pyro_gpode import tables
from pyro_gpode.building.refusals import population_cause
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import Cuts
from pyro_gpode.errors import UsageError
from pyro_gpode.runs.record import View
from pyro_gpode.settings import Settings, flag
from pyro_gpode.video.finding import find_scene

FEATURE_OPTIONS = (
    *("encoder", "decoder", "likelihood", "width", "latent_dim", "order", "prior"),
    *("diffusion", "state_prior", "physics", "log", "scale", "effects"),
)
"""For images, each of these describes the model of image features, and so asks for it."""


def view_of(data: Sequences, options: dict[str, Any]) -> tuple[View, str | None]:
    """The view and, for images, the reason for it."""
    settings = Settings().given(**options)
    built_in = settings.model in ("auto", *tables.MODELS)
    if not data.is_images:
        if settings.follow != "auto":
            raise UsageError("--follow is for films and images. Leave it out.")
        # Other guides, and a user's own model, may hold something for each whole sequence.
        on_windows = built_in and settings.guide == "amortized"
        on_windows &= not population_cause(data, settings)
        return View(Cuts.of(data) if on_windows else Cuts()), None
    if settings.follow == "features":
        return View(), "--follow features is given"
    if settings.follow == "auto":
        if not built_in or settings.guide not in tables.STATE_GUIDES:
            return View(), "the model or the guide is your own"
        if given := [name for name in FEATURE_OPTIONS if name in options]:
            return View(), f"{flag(given[0])} is given"
    data.require_values()
    scene, reason = find_scene(data, settings.follow)
    if scene is None and settings.follow != "auto":
        raise UsageError(f"Nothing can be followed: {reason}. Leave --follow out, or raise --size.")
    return View(scene=scene), reason
