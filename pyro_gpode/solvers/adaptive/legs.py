"""A schedule as error control takes it: for each draw, legs within which the field is smooth."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.solvers.grid import Clock
from pyro_gpode.solvers.schedule import Schedule


@dataclass(frozen=True)
class Legs:
    """A leg runs from one row or stop to the next. All tensors are `(draw, sequence, leg, ...)`."""

    t: Tensor
    held: Tensor
    """The inputs, their slopes, and the earliest and the latest time that the field may see."""
    kicks: Tensor | None
    """What is added to the state as the leg begins."""
    places: Tensor | None
    """If there are stops, the legs that begin at the schedule's rows, and then at its jumps."""
    schedule: Schedule

    @classmethod
    def through(cls, schedule: Schedule, field: DrawnField, draws: int, dtype: torch.dtype) -> Legs:
        """`dtype` is that in which the field will be computed."""
        stops, cut, places, shape = schedule.stops, schedule, None, (1, len(schedule.t))
        if stops is not None and stops.jumps.numel() + stops.bends.numel():
            times = torch.cat([stops.jumps.detach(), stops.bends], -1)
            shape = len(times), len(schedule.t)
            cut, places = schedule.repeated(len(times)).cut_at(times.flatten(0, 1))
            places = places.unflatten(0, shape).expand(draws, -1, -1)
        ends = torch.cat([cut.t[:, 1:], cut.t[:, -1:]], 1)
        # At a leg's very ends, rounding would decide which side of a switch the field is on.
        margin = ((ends - cut.t).abs() / 2).clamp(max=stops.margin(dtype) if stops else 0)
        bounds = torch.stack([cut.t.minimum(ends) + margin, cut.t.maximum(ends) - margin], -1)
        held = torch.cat([cut.inputs.double(), cut.slopes, bounds], -1).unflatten(0, shape)
        kicks = field.kicks(None if cut.doses is None else cut.doses.unflatten(0, shape), draws)
        t = cut.t.unflatten(0, shape).expand(draws, -1, -1)
        return cls(t, held.expand(draws, -1, -1, -1), kicks, places, schedule)

    @property
    def has_moving_jumps(self) -> bool:
        return self.schedule.stops is not None and self.schedule.stops.jumps.requires_grad

    def at_rows(self, path: Tensor) -> Tensor:
        """The part of `(draw, sequence, leg, state)` that the schedule asked for."""
        if self.places is None:
            return path
        return path.take_along_dim(self.places[..., : self.schedule.t.shape[1], None], 2)

    def with_gradients_of_jumps(self, field: DrawnField, path: Tensor) -> Legs:
        """A jump that comes later by `d` moves the state by `(rate before - rate after) d`. So
        kicks of that size, which are 0 here, give the jumps' times their gradients."""
        stops, rows = self.schedule.stops, self.schedule.t.shape[1]
        assert stops is not None and self.places is not None
        places = self.places[..., rows : rows + stops.jumps.shape[-1], None]
        with torch.no_grad():
            state, t = path.take_along_dim(places, 2), self.t.take_along_dim(places[..., 0], 2)
            inputs = self.held.take_along_dim(places, 2)[..., : self.schedule.inputs.shape[-1]]
            onward = stops.margin(path.dtype) * (self.t[..., -1:] - self.t[..., :1]).sign()
            before, after = (
                field(
                    state.flatten(1, 2),
                    self.schedule.clock.extend(inputs, at).flatten(1, 2).to(path),
                )
                for at in (t - onward, t + onward)
            )
        later = (stops.jumps - stops.jumps.detach()).to(path)[..., None]
        moves = (before - after).nan_to_num(0, 0, 0).view_as(state) * later
        kicks = torch.zeros_like(path) if self.kicks is None else self.kicks
        return replace(self, kicks=kicks.scatter_add(2, places.expand_as(moves), moves))


def seen_within(held: Tensor, clock: Clock, time: Tensor, since: Tensor) -> Tensor:
    """What the field sees besides the state, at a `time` that lies `since` after its leg began."""
    count = held.shape[-1] // 2 - 1
    inputs, slopes, earliest, latest = held.split([count, count, 1, 1], -1)
    time = time.maximum(earliest[..., 0]).minimum(latest[..., 0])
    return clock.extend(inputs + since[..., None] * slopes, time)
