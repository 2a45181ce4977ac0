"""All sequences as one run of solver steps, with the values that are measured between them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from pyro_gpode.fitting.laplace.series import Series

Array = np.ndarray


@dataclass(frozen=True)
class Timeline:
    """A node is the beginning of a solver step. The last of each sequence has a step of 0."""

    series: Series
    steps: Array
    """`(node,)`."""
    early_shares: Array
    """`(node,)`: the share of each step's process noise that is added before it."""
    inputs: Array
    """`(node, input)`."""
    is_first: Array
    """`(node,)`: whether a sequence begins there."""
    row_nodes: Array
    """`(sequence, time)`: the node of each row."""
    nodes: Array
    channels: Array
    values: Array
    margins: Array
    """These four are `(measurement,)`, in the order of the nodes."""

    @classmethod
    def from_series(cls, series: Series) -> Timeline:
        """The very steps that the SDE's filter will take, so that the fit carries over."""
        schedule = series.forcing.schedule(torch.tensor(series.t), torch.tensor(series.u))
        grid = schedule.grid(series.max_step, even=True)
        counts = grid.ends[:, -1].numpy()
        places = np.arange(counts.max() + 1)
        exists = places <= counts[:, None]
        last_step = np.minimum(places, counts[:, None] - 1).clip(0)

        def by_node(by_step: torch.Tensor) -> Array:
            return by_step.numpy()[np.arange(len(counts))[:, None], last_step][exists]

        row_nodes = grid.ends.numpy() + (np.cumsum(counts + 1) - counts - 1)[:, None]
        scored = series.y if series.targets is None else series.targets
        sequence, row, channel = np.nonzero(np.isfinite(scored))
        has_margins = series.margins is not None and series.targets is None
        margins = np.asarray(series.margins) if has_margins else np.zeros(scored.shape)
        return cls(
            series=series,
            steps=by_node(grid.steps) * (places < counts[:, None])[exists],
            early_shares=by_node(grid.early_shares()),
            inputs=by_node(grid.inputs),
            is_first=np.broadcast_to(places == 0, exists.shape)[exists],
            row_nodes=row_nodes,
            nodes=row_nodes[sequence, row],
            channels=np.ascontiguousarray(channel),
            values=scored[sequence, row, channel],
            margins=margins[sequence, row, channel],
        )

    @property
    def owners(self) -> Array:
        """`(node,)`: the sequence of each."""
        return self.is_first.cumsum() - 1

    def halved(self, path: Array) -> tuple[Timeline, Array]:
        """With steps of half the length, and a path `(node, state)` carried over to them."""
        finer = Timeline.from_series(replace(self.series, max_step=self.series.max_step / 2))
        old, new = (np.cumsum(np.roll(c.steps, 1) + c.is_first) for c in (self, finer))
        return finer, np.column_stack([np.interp(new, old, column) for column in path.T])

    def with_effects_measured(self, path: Array) -> Timeline:
        """As if the channels of the effects had been seen to follow this path."""
        series, y = self.series, self.series.y.copy()
        own = slice(series.channels - series.effects, series.channels)
        y[..., own] = np.where(np.isfinite(y[..., :1]), path[self.row_nodes, own], np.nan)
        return Timeline.from_series(replace(series, y=y))

    def interpolated(self, by_row: Array) -> Array:
        """`(node, column)` from `(sequence, time, column)`, which may hold NaN."""
        by_node = np.zeros((len(self.steps), by_row.shape[2]))
        for nodes, rows in zip(self.row_nodes, by_row, strict=True):
            wanted = np.arange(nodes[0], nodes[-1] + 1)
            for place, column in enumerate(rows.T):
                if (known := np.isfinite(column)).any():
                    by_node[wanted, place] = np.interp(wanted, nodes[known], column[known])
        return by_node
