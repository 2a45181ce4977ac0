"""Modes of a mechanism's posterior that lie apart from the best one, and fit about as well."""

from __future__ import annotations

from collections.abc import Collection

import torch

from pyro_gpode.fields.free_values import OwnSite, at, places_of
from pyro_gpode.models.subjects.mode import PopulationMode

ABOUT_AS_GOOD = 3.0
"""A difference of log evidence, which stands for odds of 20 to 1."""

APART = 3.0
"""In standard deviations of the two modes together."""


def are_apart(one: PopulationMode, other: PopulationMode) -> bool:
    return bool(_distances(one, other).max() > APART)


def described(
    best: PopulationMode,
    modes: list[PopulationMode],
    sites: dict[str, OwnSite],
    parameters: Collection[str],
) -> str | None:
    """A warning that names the `parameters` in which the best rival differs, if there is one."""
    places = places_of(sites)
    for other in sorted(modes, key=lambda mode: -mode.evidence):
        distances = _distances(best, other)
        names = [name for name in parameters if distances[places[name]].max() > APART]
        if names and other.evidence > best.evidence - ABOUT_AS_GOOD:
            first, second = (
                ", ".join(
                    f"{name} = {float(at(sites, mode.point.shared)[name]):.3g}" for name in names
                )
                for mode in (best, other)
            )
            return (
                f"Several modes fit about equally well: {first}, and {second}. The intervals "
                "describe the first alone. Give priors that rule the other out, or more data."
            )
    return None


def _distances(one: PopulationMode, other: PopulationMode) -> torch.Tensor:
    variances = one.shared_root.square().sum(1) + other.shared_root.square().sum(1)
    return (one.point.shared - other.point.shared).abs() / variances.sqrt()
