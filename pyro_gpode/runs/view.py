"""The way from a run's data to what its model trains on."""

from __future__ import annotations

from dataclasses import dataclass

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import Cuts
from pyro_gpode.video.scenes import Scene
from pyro_gpode.video.tracks import encoded


@dataclass(frozen=True)
class View:
    cuts: Cuts = Cuts()
    scene: Scene | None = None

    def of(self, data: Sequences) -> Sequences:
        return encoded(self.scene, data) if self.scene else self.cuts.applied(data)
