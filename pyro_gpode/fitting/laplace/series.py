"""The data as the Laplace fit sees it: standardized, and in the model's time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pyro_gpode.fields.knowledge import Knowledge
from pyro_gpode.solvers.schedule import Forcing


@dataclass(frozen=True)
class Series:
    y: np.ndarray
    """`(sequence, time, channel)`, NaN where missing."""
    t: np.ndarray
    """`(sequence, time)`, in typical gaps between rows. Padding repeats the last time."""
    u: np.ndarray
    max_step: float
    forcing: Forcing
    family: str
    """Of the observation noise."""
    unseen: tuple[int, ...] = ()
    """Those of the field's arguments, the state and then the inputs, that its own terms ignore."""
    effects: int = 0
    """So many of the last channels have no rate, and so stay as each sequence begins."""
    neighbours: int = 0
    """The inputs are the places of so many other objects, which push the first two channels."""
    periodic: bool = False
    """Whether the first channel is an angle in radians, on which the field depends periodically."""
    drifting: tuple[int, ...] | None = None
    """If given, the field is known but for a constant in each of these rates."""
    targets: np.ndarray | None = None
    """`(sequence, time, channel)`: what the program scores, where `y` only stands in for it."""
    places: np.ndarray | None = None
    """`(sequence, time, 2)`: each row's sequence and row in the data."""
    margins: np.ndarray | None = None
    """As `y`: where a value is only known to lie under a limit, how far above it that is."""
    knowledge: Knowledge | None = None
    """What the user has stated, and the terms go through."""

    @property
    def channels(self) -> int:
        return self.y.shape[2]

    @cached_property
    def values(self) -> int:
        return int(np.isfinite(self.y).sum())

    def shortened(self, rows: int) -> Series:
        """About so many rows: sequences from all over the data, and of long ones the end."""
        lengths = (self.t < self.t[:, -1:]).sum(1) + 1
        count = min(len(lengths), math.ceil(rows / lengths.clip(max=rows).mean()))
        chosen = np.linspace(0, len(lengths) - 1, count).round().astype(int)[:, None]
        first = (lengths[chosen] - rows).clip(0)
        return self.at((chosen, first + np.arange(min(rows, self.t.shape[1]))))

    def in_pieces(self, rows: int) -> Series:
        """Each sequence cut into equal pieces, which hold at most so many rows with a value."""
        pieces = []
        for sequence, is_measured in enumerate(np.isfinite(self.y).any(-1)):
            measured = np.flatnonzero(is_measured)
            parts = np.array_split(measured, max(1, math.ceil(len(measured) / rows)))
            pieces += [(sequence, part[0], part[-1]) for part in parts if len(part)]
        owners, first, last = np.array(pieces).T[..., None]
        wanted = first + np.arange((last - first).max() + 1)
        return self.at((owners, np.minimum(wanted, last))).only(wanted <= last)

    def at(self, index: tuple[Any, Any]) -> Series:
        """The rows at this index of sequences and times."""
        names = "y", "t", "u", "targets", "places", "margins"
        parts = {name: getattr(self, name) for name in names}
        return replace(self, **{k: part[index] for k, part in parts.items() if part is not None})

    def only(self, rows: np.ndarray) -> Series:
        """With the values of all other rows missing."""
        y = np.where(rows[..., None], self.y, np.nan)
        if self.targets is None:
            return replace(self, y=y)
        return replace(self, y=y, targets=np.where(rows[..., None], self.targets, np.nan))

    @property
    def inputs(self) -> int:
        """How many the field sees, with the clock's readings."""
        return self.u.shape[2] + self.forcing.clock.size

    @cached_property
    def regular(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each sequence's values, and inputs with the clock, interpolated to whole rows.

        Stretches far from any measured row are NaN.
        """
        sequences = []
        for y, t, u in zip(self.y, self.t, self.u, strict=True):
            measured = np.isfinite(y).any(1)
            # A long gap would fill the grid with made-up rows, so it is kept as one row of NaN.
            rows = np.unique(np.round(t[measured] - t[0])[:, None] + np.arange(-2, 3)) + t[0]
            rows = rows[(rows > t[measured][0] - 0.5) & (rows < t[measured][-1] + 0.5)]
            values = np.stack([_interpolated(rows, t, column) for column in y.T], 1)
            values[1:][np.diff(rows) > 1.5] = np.nan
            held = u[(np.searchsorted(t, rows + 1e-6, side="right") - 1).clip(0)]
            schedule = self.forcing.schedule(torch.tensor(rows[None]), torch.tensor(held[None]))
            grid = schedule.grid(math.inf)
            inputs = grid.inputs[0].numpy()
            sequences.append((values, np.vstack([inputs, np.zeros((1, inputs.shape[1]))])))
        return sequences


def _interpolated(rows: np.ndarray, t: np.ndarray, column: np.ndarray) -> np.ndarray:
    present = np.isfinite(column)
    return np.interp(rows, t[present], column[present]) if present.any() else np.zeros(len(rows))
