"""A coding as named arrays, for a run folder. Loading builds only the classes listed here."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.models.images.album import Album
from pyro_gpode.models.images.alike import Alike, Finder
from pyro_gpode.models.images.arms import Arm
from pyro_gpode.models.images.coding import Coding, Motion
from pyro_gpode.models.images.following import Look
from pyro_gpode.models.images.learned import Learned, LearnedCoding
from pyro_gpode.models.images.projected import Projected
from pyro_gpode.models.images.rails import OnLoop, OnRail, Rail
from pyro_gpode.models.images.scenes import Objects, Thing, Turning
from pyro_gpode.models.images.spinning import Spinning
from pyro_gpode.models.images.sprites import Sprite

KINDS: tuple[type, ...] = (
    *(list, Coding, Motion, Contacts, Alike, Finder, Album, Spinning, Projected),
    *(Objects, Thing, Look, Rail, Sprite, Turning, Arm, OnRail, OnLoop, Learned, LearnedCoding),
)
"""A class is stored as its place here, and its fields by their names. So only add to the end."""


def flattened(value: Any, key: str) -> dict[str, np.ndarray]:
    if value is None:
        return {}
    if isinstance(value, list):
        parts = {str(place): part for place, part in enumerate(value)}
    elif is_dataclass(value):
        parts = {f.name: getattr(value, f.name) for f in fields(value) if f.compare}
    else:
        return {key: np.asarray(value)}
    arrays = {f"{key}.kind": np.array(KINDS.index(type(value)))}
    for name, part in parts.items():
        arrays |= flattened(part, f"{key}.{name}")
    return arrays


def rebuilt(arrays: dict[str, np.ndarray], key: str) -> Any:
    """The inverse of `flattened`."""
    if key in arrays:
        return arrays[key] if arrays[key].ndim else arrays[key].item()
    if f"{key}.kind" not in arrays:
        return None
    kind = KINDS[int(arrays[f"{key}.kind"])]
    if kind is list:
        parts: list[Any] = []
        while (part := rebuilt(arrays, f"{key}.{len(parts)}")) is not None:
            parts.append(part)
        return parts
    return kind(**{f.name: rebuilt(arrays, f"{key}.{f.name}") for f in fields(kind) if f.compare})
