"""The times at which a user's equations switch. A solver that did not stop there could step over
a pulse, and would give no gradient to a switching time.

The equations are called at a frozen state and many times. Each comparison, rounding and look-up in
them has an outcome, and a stretch whose ends differ in any outcome is cut up until the place is
found. Since each edge of a pulse has its own comparison, no pulse is too short for that. What
NumPy computes cannot be watched, so there the rates themselves are searched for rough places.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_gpode.errors import check_size
from pyro_gpode.fields.drawn import DrawnField, Known, ordinary_values
from pyro_gpode.fields.watching import Watch
from pyro_gpode.solvers.schedule import Schedule, Stops

CELLS = 16
"""A stretch is cut into so many in each round."""

PRECISION = 1e-14
"""Of a jump's time, relative to the size of the times."""

SMOOTH_ROUNDS = 4
"""Equations that cannot jump need stops only near the middle of a pulse, and get so many rounds."""

CELLS_IN_A_GAP, CELLS_IN_A_SEQUENCE = 128, 4096
"""The search for rough places has at least so many. A shorter pulse in NumPy may go unseen."""

ROUNDING = 1e-6
"""Of a rate. A smaller change may come from single precision."""

SURELY_NEGATIVE = 1e-10
"""Of its first term. A sum that is nearer to 0 may take either sign by rounding."""

NUDGE, FURTHEST_MOVE = 1e-7, 1e-4
"""A parameter is nudged by the first share. A jump that then moves by more than the second share
of the times is another one."""

POINTS_AT_ONCE, MOST_SWITCHES = 2**17, 20_000_000

_ROUNDINGS = {"floor", "ceil", "round", "trunc", "fix", "floor_divide", "floordiv"}
_ROUNDINGS |= {"sign", "sgn", "heaviside"}
_REMAINDERS = {"mod", "imod", "remainder", "fmod"}
_BOUNDS = {"abs", "relu", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract"}


def with_stops(schedule: Schedule, field: DrawnField, states: int) -> Schedule:
    """The schedule, with the stops that the field's physics needs if it reads the time."""
    parts = [p for p in field.parts if isinstance(p, Known) and p.time_origin is not None]
    if not parts or schedule.clock.span is None:
        return schedule
    (physics,) = parts
    size = abs(physics.time_origin or 0) + float(schedule.t.abs().max()) + schedule.clock.span
    parameters = physics.parameters.double().expand(-1, len(schedule.t), -1)
    search = _Search(physics, parameters.detach(), schedule, states, size)
    jumps, bends = search.run()
    if jumps.numel() and parameters.requires_grad and torch.is_grad_enabled():
        moves = (parameters - parameters.detach())[:, :, None]
        jumps = jumps + (search.slopes(jumps) * moves).sum(-1)
    return replace(schedule, stops=Stops(jumps, bends, size))


class _Stretches(NamedTuple):
    """Stretches of time, each within one gap between rows, under one draw."""

    draw: Tensor
    sequence: Tensor
    row: Tensor
    begin: Tensor
    end: Tensor

    def select(self, which: Tensor | slice) -> _Stretches:
        return _Stretches(*(part[which] for part in self))

    def chunks(self, cells: int) -> Iterator[_Stretches]:
        count = max(1, POINTS_AT_ONCE // cells)
        return (self.select(slice(k, k + count)) for k in range(0, len(self.draw), count))

    def times(self, cells: int) -> Tensor:
        """`(stretch, cells + 1)`."""
        shares = torch.arange(cells + 1).to(self.begin) / cells
        return torch.lerp(self.begin[:, None], self.end[:, None], shares)

    def narrowed(self, times: Tensor, marks: Tensor, width: int) -> _Stretches:
        """One for each mark, `(stretch, cell)`, from that cell's time over `width` cells."""
        owner, cell = marks.nonzero().T
        return self.select(owner)._replace(begin=times[owner, cell], end=times[owner, cell + width])

    def joined(self, others: list[_Stretches]) -> _Stretches:
        return _Stretches(*(torch.cat(parts) for parts in zip(self, *others, strict=True)))


class _Outcomes(Watch):
    """What the equations decide at each of so many points."""

    def __init__(self, points: int) -> None:
        super().__init__()
        self.points = points
        self.jumps: list[Tensor] = []
        self.bends: list[Tensor] = []
        self.quarter_turns: list[Tensor] = []

    def note(self, name: str, arguments: list[Any], result: Any) -> None:
        if not isinstance(result, Tensor) or self.points not in result.shape[:2]:
            return
        first = arguments[0]
        divides_evenly = name in ("div", "divide") and isinstance(arguments[-1], str)
        if not result.is_floating_point() or name in _ROUNDINGS or divides_evenly:
            self.jumps.append(result.clone())
        elif name in _REMAINDERS:
            self.jumps.append(((first - result) / arguments[1]).round())
        elif name == "frac":
            self.jumps.append(first.trunc())
        elif name in _BOUNDS:
            self.bends.append((result - first).sign())
        elif name in _SUMS:  # such as the distance from a bell's peak
            self.bends.append(result < -SURELY_NEGATIVE * abs(first))
        elif name in ("sin", "cos"):
            self.quarter_turns.append((first * 2 / math.pi).floor())

    def changes(self, outcomes: list[Tensor], like: Tensor) -> Tensor:
        """`(stretch, cell)`: whether any of them differs between the ends of a cell."""
        changed = torch.zeros_like(like[:, 1:], dtype=torch.bool)
        for outcome in outcomes:
            values = outcome.as_subclass(Tensor).reshape(*like.shape, -1).nan_to_num()
            changed |= (values[:, 1:] != values[:, :-1]).any(-1)
        return changed


@dataclass(frozen=True)
class _Search:
    physics: Known
    parameters: Tensor
    """`(draw, sequence, parameter)`."""
    schedule: Schedule
    states: int
    size: float

    @torch.no_grad()
    def run(self) -> tuple[Tensor, Tensor]:
        """The times of the jumps and of the bends, as `Stops` has them."""
        gaps = self._gaps()
        jumps, bends, leaves_torch = self._by_outcomes(gaps)
        if leaves_torch:
            more_jumps, more_bends = self._by_roughness(gaps)
            jumps, bends = jumps.joined([more_jumps]), bends.joined([more_bends])
        return self._table(jumps), self._table(bends)

    def slopes(self, jumps: Tensor) -> Tensor:
        """`(draw, sequence, jump, parameter)`: of the jumps' times, by searching again."""
        count = self.parameters.shape[-1]
        nudges = NUDGE * torch.where(self.parameters == 0, 1, self.parameters.abs())
        nudged = self.parameters + nudges * torch.eye(count).to(nudges)[:, None, None]
        moved = replace(self, parameters=nudged.flatten(0, 1)).run()[0][..., : jumps.shape[-1]]
        moved = torch.nn.functional.pad(
            moved, (0, jumps.shape[-1] - moved.shape[-1]), value=math.inf
        )
        moves = (moved.unflatten(0, (count, -1)) - jumps).movedim(0, -1)
        return torch.where(moves.abs() < FURTHEST_MOVE * self.size, moves / nudges[:, :, None], 0)

    def _gaps(self) -> _Stretches:
        """Without their very ends: the solver stops at the rows anyway."""
        t = self.schedule.t
        margin = 100 * PRECISION * self.size
        is_real = t.diff().abs() > 2 * margin
        draw, sequence, row = is_real.expand(len(self.parameters), -1, -1).nonzero().T
        begin, end = t[sequence, row], t[sequence, row + 1]
        inward = margin * (end - begin).sign()
        return _Stretches(draw, sequence, row, begin + inward, end - inward)

    def _by_outcomes(self, stretches: _Stretches) -> tuple[_Stretches, _Stretches, bool]:
        nothing, is_jump = stretches.select(slice(0)), stretches.draw[:0].bool()
        rounds, leaves_torch, can_jump = 0, False, False
        while self._is_wide(stretches) and (can_jump or rounds < SMOOTH_ROUNDS):
            parts, kinds = [], []
            for some in stretches.chunks(CELLS):
                times = some.times(CELLS)
                x, parameters = self._arguments(some, times)
                with _Outcomes(times.numel()) as seen:
                    self.physics.rate(x, parameters)
                can_jump, leaves_torch = bool(seen.jumps), seen.leaves_torch
                # Between two quarter turns a wave runs one way, so it passes a threshold but once.
                jumps = seen.changes(seen.jumps, times)
                marks = jumps | seen.changes(seen.bends + seen.quarter_turns * can_jump, times)
                parts.append(some.narrowed(times, marks, 1))
                kinds.append(jumps[marks])
            stretches, is_jump, rounds = nothing.joined(parts), torch.cat(kinds), rounds + 1
            remedy = "Ask for fewer samples or times, or write the mean of a fast switch instead."
            check_size(len(is_jump), "The number of switches in t", remedy, MOST_SWITCHES)
        if not rounds:
            return nothing, nothing, False
        return stretches.select(is_jump), stretches.select(~is_jump), leaves_torch

    def _by_roughness(self, gaps: _Stretches) -> tuple[_Stretches, _Stretches]:
        """Where the second difference of a rate peaks, as it does at a jump, a kink or a spike."""
        cells = max(CELLS_IN_A_GAP, CELLS_IN_A_SEQUENCE // (self.schedule.t.shape[1] - 1))
        nothing, parts = gaps.select(slice(0)), []
        for some in gaps.chunks(cells):
            times = some.times(cells)
            rates = self._rates(some, times)
            rough, slack = rates.diff(2, 1).abs(), ROUNDING * rates.abs().amax(1, keepdim=True)
            around = torch.nn.functional.pad(rough, (0, 0, 2, 2), mode="reflect")
            is_peak = (rough > around[:, 1:-3]) & (rough >= around[:, 3:-1])
            is_peak[:, 0] = rough[:, 0] >= rough[:, 1]
            stands_out = rough > slack + torch.minimum(around[:, :-4], around[:, 4:])
            parts.append(some.narrowed(times, (is_peak & stands_out).any(-1), 2))
        jumps, bends = [], []
        for some in nothing.joined(parts).chunks(CELLS):
            while self._is_wide(some):
                times = some.times(CELLS)
                rough = self._rates(some, times).diff(2, 1).abs().sum(-1)
                some = some.narrowed(times, torch.nn.functional.one_hot(rough.argmax(1)), 2)
            before, after = self._rates(some, some.times(1)).unbind(1)
            is_jump = ((after - before).abs() > ROUNDING * (1 + before.abs())).any(-1)
            jumps.append(some.select(is_jump))
            bends.append(some.select(~is_jump))
        return nothing.joined(jumps), nothing.joined(bends)

    def _is_wide(self, stretches: _Stretches) -> bool:
        return bool(((stretches.end - stretches.begin).abs() > PRECISION * self.size).any())

    def _rates(self, stretches: _Stretches, times: Tensor) -> Tensor:
        rates = self.physics.rate(*self._arguments(stretches, times))
        return rates.reshape(*times.shape, -1).nan_to_num(0, 0, 0)

    def _arguments(self, stretches: _Stretches, times: Tensor) -> tuple[Tensor, Tensor]:
        """The field's argument and the parameters at these times, as one draw of many rows."""
        schedule, rows = self.schedule, (stretches.sequence[:, None], stretches.row[:, None])
        since = (times - schedule.t[rows])[..., None]
        seen = schedule.clock.extend(schedule.inputs[rows] + since * schedule.slopes[rows], times)
        state = ordinary_values(self.states).to(seen).expand(*times.shape, -1)
        parameters = self.parameters[stretches.draw, stretches.sequence]
        x = torch.cat([state, seen], -1).flatten(0, 1)
        return x[None], parameters.repeat_interleave(times.shape[1], 0)[None]

    def _table(self, found: _Stretches) -> Tensor:
        """`(draw, sequence, stop)`, in rising order. A place that was found twice counts once."""
        draws, sequences = self.parameters.shape[:2]
        times, order = ((found.begin + found.end) / 2).sort()
        paths, order = (found.draw * sequences + found.sequence)[order].sort(stable=True)
        times = times[order]
        is_new = torch.ones_like(paths, dtype=torch.bool)
        is_new[1:] = (paths.diff() > 0) | (times.diff() > 100 * PRECISION * self.size)
        paths, times = paths[is_new], times[is_new]
        places = torch.arange(len(paths)).to(paths) - torch.searchsorted(paths, paths)
        width = int(places.max()) + 1 if len(places) else 0
        table = self.schedule.t[:, -1:].repeat(draws, width)
        table[paths, places] = times
        return table.reshape(draws, sequences, width)
