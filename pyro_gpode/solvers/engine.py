"""The two things that are done with a system: run it from a belief, and filter rows through it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_gpode.fields.drawn import LEAST_STATE, Known
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.moments import Measurement, Sweep
from pyro_gpode.solvers.runaways import limits_of_fixed_steps, refuse_blow_up
from pyro_gpode.solvers.schedule import Schedule
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.steppers import Adaptive, Path, Stepper
from pyro_gpode.solvers.switches import with_stops
from pyro_gpode.solvers.system import System


def solve(system: System, start: Belief, schedule: Schedule, stepper: Stepper) -> Path:
    """The path through `start`, at each row of the schedule.

    Rows before the belief's time follow the rate back from it. An ODE's path is differentiable in
    the system, the start and the inputs.
    """
    system = system.given(start.parameters)
    if system.field.effects is not None:
        path = solve(*system.carrying(start), schedule, stepper)
        return Path._make(_leading(path, start.state.shape[-1], vectors=(0,)))
    if start.last_row is not None:
        longer = _advance(stepper, system, start, start.last_row.followed_by(schedule))
        path = Path._make(None if part is None else part[:, :, 1:] for part in longer)
    elif start.time is None:
        path = _advance(stepper, system, start, schedule)
    else:
        path = _advance(stepper, system, start, schedule.onward_from(start.time))
        if (is_earlier := schedule.t < start.time[:, None]).any():
            first, backward = Belief(path.states[:, :, 0]), schedule.backward_from(start.time)
            past = _advance(stepper.for_drift(), system, first, backward).states.flip(2)
            path = path._replace(states=torch.where(is_earlier[..., None], past, path.states))
    if stepper.checks:
        refuse_blow_up(path.states, path.covariance)
    if system.field.positive:
        path = path._replace(states=path.states.clamp(min=LEAST_STATE))
    return path


def run_filter(
    system: System,
    start: Belief,
    schedule: Schedule,
    measurement: Measurement,
    stepper: MomentMatching,
) -> Sweep:
    """The state at each row given the measurements up to it, and their log-likelihood.

    `start` holds at the first row, before its measurement, or else comes from earlier rows.
    """
    system = system.given(start.parameters)
    if (effects := system.field.effects) is not None:
        blind = replace(measurement, matrix=pad(measurement.matrix, (0, effects.shape[-1])))
        score, *moments = run_filter(*system.carrying(start), schedule, blind, stepper)
        return Sweep(score, *_leading(moments, start.state.shape[-1], vectors=(0, 2)))
    if start.last_row is not None:
        schedule, measurement = start.last_row.followed_by(schedule), measurement.after_empty_row()
    schedule = with_stops(schedule, system.field, start.state.shape[-1])
    sweep = stepper.sweep(system, start, schedule.grid(stepper.max_step, even=True), measurement)
    if start.last_row is not None:
        sweep = Sweep(sweep.log_likelihood, *(part[:, :, 1:] for part in sweep[1:]))
    if stepper.checks:
        refuse_blow_up(sweep.mean, sweep.covariance)
    return sweep


def _advance(stepper: Stepper, system: System, start: Belief, schedule: Schedule) -> Path:
    field = system.field
    path = stepper.advance(system, start, with_stops(schedule, field, start.state.shape[-1]))
    if isinstance(stepper, Adaptive) or not any(isinstance(part, Known) for part in field.parts):
        return path
    if not (is_gone := ~path.states.isfinite().all(-1, keepdim=True)).any():
        return path
    limits = limits_of_fixed_steps(field, path.states, schedule.seen)
    return path._replace(states=torch.where(is_gone, limits, path.states))


def _leading(moments: Iterable[Tensor | None], size: int, vectors: tuple[int, ...]) -> list[Any]:
    """Of the first coordinates alone. The moments at the places `vectors` are those, and the rest
    are matrices."""
    return [
        part if part is None else part[..., :size] if k in vectors else part[..., :size, :size]
        for k, part in enumerate(moments)
    ]


def belief_at(path: Path, schedule: Schedule, row: Tensor, parameters: dict[str, Tensor]) -> Belief:
    """At one row of each sequence. Later rows can be solved, or filtered, from it."""
    index, last_row = (slice(None), torch.arange(len(row)).to(row), row), schedule.at_row(row)
    covariance = None if path.covariance is None else path.covariance[index]
    return Belief(path.states[index], covariance, last_row.t[:, 0], parameters, last_row)
