"""The choice where no linear model can serve as a yardstick: few candidates, and the evidence."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from pyro_gpode.building.construction import kind_of_subclass
from pyro_gpode.building.laplace_fit import tamed
from pyro_gpode.building.linear_defaults import Groundwork
from pyro_gpode.building.refusals import linear_obstacle
from pyro_gpode.choosing.candidate import Candidate
from pyro_gpode.choosing.stability import runs_away
from pyro_gpode.choosing.variants import hidden_states, whole_states
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError
from pyro_gpode.settings import Settings


def likeliest(data: Sequences, asked: dict[str, Any], common: dict[str, Any]) -> Candidate:
    """The first state that one path fits, or else the one with the most evidence."""
    given = asked | common
    kind = kind_of_subclass(given["model"]) or given["model"]
    structures = whole_states(data, given)
    structures += [one for one in hidden_states(data, given) if one not in structures]
    if given.get("start", "slopes") != "slopes":
        structures = [{}]
    found: list[Candidate] = []
    for options in structures:
        is_guessed = options.get("order") == 2 and "order" not in asked
        if is_guessed and any(one.has_own_terms for one in found):
            continue  # its terms would mean something else
        if "latent_dim" in options and any(one.looks_right or one.plan.order == 2 for one in found):
            continue
        if candidate := _tried(data, asked, common | options, may_refuse=bool(found) or is_guessed):
            if is_guessed and candidate.has_own_terms:
                continue
            found.append(candidate)
            if candidate.is_deterministic and not _calls_the_motion_noise(candidate, data):
                return _bounded(candidate, data, asked)
    if not found:
        raise NumericalError("The second-order fit found no field with a finite likelihood.")
    found.sort(key=lambda one: -one.log_odds)
    if kind == "ode":  # it cannot follow whole sequences, so its noise has to hold what it misses
        found[0] = Candidate.of(data, asked, found[0].options, Groundwork(in_pieces=True), data)
    return _bounded(found[0], data, asked)


def _bounded(candidate: Candidate, data: Sequences, asked: dict[str, Any]) -> Candidate:
    """A learned field's prior is that the system stays bounded, which a Gaussian does not know."""
    found = candidate.settled.found
    if candidate.plan.physics or found is None or not runs_away(candidate.posterior):
        return candidate
    if found.may_be_law:
        candidate = Candidate.of(
            data, asked, candidate.options, Groundwork(found=tamed(found)), data
        )
    if runs_away(candidate.posterior) and "guide_start" not in asked:
        raise LaplaceObstacle("draws of Laplace's Gaussian would run away")
    return candidate


def _tried(
    data: Sequences, asked: dict[str, Any], options: dict[str, Any], may_refuse: bool
) -> Candidate | None:
    """With `may_refuse`, the user's program need not take this size or order."""
    is_own = isinstance(asked.get("model"), type)
    errors = (RuntimeError, ValueError, IndexError) if may_refuse and is_own else ()
    with suppress(NumericalError, *errors):
        return Candidate.of(data, asked, options, Groundwork(), data)
    return None


def _calls_the_motion_noise(candidate: Candidate, data: Sequences) -> bool:
    """Whether one path "fits" only because its misses hold what even a linear model explains."""
    if candidate.looks_right or candidate.plan.physics:
        return False
    options = {"model": "sde", "start": "linear-only", "guide_start": "laplace"}
    if linear_obstacle(data, Settings().given(**options)):
        return False
    with suppress(NumericalError):
        linear = Candidate.of(data, {}, options, Groundwork(), data)
        return linear.log_evidence > candidate.log_evidence
    return False
