"""What the model sees of the data: a film's coordinates, or sequences cut for windows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pyro_gpode import tables
from pyro_gpode.data.angles import angles_in, unwrapped
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import Cuts
from pyro_gpode.data.units import Angle
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.defaults.refusals import codes_obstacle, population_cause
from pyro_gpode.forecasting.tracks import encoded
from pyro_gpode.models.images.base import Scene
from pyro_gpode.models.images.finding import NOTHING_TO_FOLLOW, tracked_scenes
from pyro_gpode.settings import Settings


@dataclass(frozen=True)
class View:
    """The way from a run's data to what its model trains on."""

    cuts: Cuts = Cuts()
    scene: Scene | None = None
    angles: tuple[Angle, ...] = ()

    def of(self, data: Sequences) -> Sequences:
        if self.scene:
            return encoded(self.scene, data)
        return self.cuts.applied(unwrapped(data, self.angles))


def view_of(data: Sequences, options: dict[str, Any]) -> tuple[View, str | None]:
    """The view and, for images that are not read as codes, the reason for it."""
    settings = Settings().given(**options)
    built_in = settings.model in ("auto", *tables.MODELS)
    if not data.is_images:
        if settings.follow != "auto":
            raise UsageError("--follow is for films and images. Leave it out.")
        # Other guides, and a user's own model, may hold something for each whole sequence.
        on_windows = built_in and settings.guide == "amortized"
        on_windows &= not population_cause(data, settings)
        is_plain = not (settings.log or settings.likelihood in tables.COUNTS or settings.scale)
        # Physics may state where an angle starts, and so needs it as it is written.
        angles = angles_in(data, not settings.physics) if is_plain and not data.labels.doses else ()
        return View(Cuts.from_data(data) if on_windows else Cuts(), angles=angles), None
    if not (obstacle := codes_obstacle(settings)):
        return View(), None
    if settings.follow in ("auto", "features", "learned"):
        return View(), f"networks read and draw the frames, because of {obstacle}"
    data.require_values()
    scenes = tracked_scenes(data, settings.follow)
    if not scenes:
        raise UsageError(NOTHING_TO_FOLLOW)
    why = f"{scenes[0].description}, modelled as a table because of {obstacle}"
    return View(scene=scenes[0]), why
