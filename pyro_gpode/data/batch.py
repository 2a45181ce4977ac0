"""Scaled tensors, as models and guides take them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_gpode.errors import UsageError


@dataclass(frozen=True)
class Batch:
    """Sequences in the model's units. Missing values are 0, and padding repeats the last time."""

    t: Tensor
    """`(sequence, time)`, in float64."""
    y: Tensor
    """`(sequence, time, *event)`."""
    mask: Tensor
    """True where `y` holds a value; broadcasts to `y`."""
    u: Tensor
    """`(sequence, time, input)`: row k acts from time k to time k + 1."""
    context: Tensor
    """`(sequence, time)`: the rows that the guide may read."""
    lengths: Tensor
    """`(sequence,)`: the number of rows before the padding."""
    indices: Tensor
    """`(sequence,)`: the place of each sequence in the data set."""
    size: int
    """The number of sequences in the data set."""
    source: str
    """The data set's fingerprint."""
    weight: float = 1.0
    """A factor on every per-sequence term, on top of the plate's `size / len(batch)`."""
    scored: bool = True
    """False makes the model sample `obs`."""
    frames: Tensor | None = None
    """`(sequence, some)`: where given, only these rows are decoded and stand for all."""
    divisible: bool = True
    """False if the guide can only take all of the sequences at once."""
    stride: int = 1
    """How many rows of the data set lie between two rows here."""
    parameters: dict[str, Tensor] | None = None
    """What `sample_subject` drew for each sequence. Such a sequence starts at its first row."""
    codes: Tensor | None = None
    """`(sequence, time, value)`: for images that are read as codes, what each frame of the context
    says: its codes, their uncertainty, and the content."""
    picture: Tensor | None = None
    """`(sequence, *event)`: in training, another frame of each sequence, for its content."""

    def __len__(self) -> int:
        return len(self.t)

    @property
    def observed(self) -> Tensor:
        """`(sequence, time)`: the rows that hold a value."""
        return self.mask.flatten(2).any(-1)

    @property
    def start(self) -> Tensor:
        """`(sequence,)`: the first context row, where the initial state is anchored."""
        if self.parameters is not None:
            return torch.zeros_like(self.lengths)  # doses may come before any measurement
        return self.context.byte().argmax(1)

    @property
    def last_context_row(self) -> Tensor:
        """`(sequence,)`; 0 where there is no context."""
        return (self.context * torch.arange(self.t.shape[1]).to(self.lengths)).amax(1)

    @contextmanager
    def plate(self) -> Iterator[None]:
        """The sequence plate. Model and guide both open it here, so that their scales agree."""
        with (
            pyro.plate("sequences", self.size, subsample=self.indices, dim=-1),
            pyro.poutine.scale(scale=self.weight),
        ):
            yield

    def unobserved(self) -> Batch:
        """Keep the context for the guide, and let the model sample `obs`."""
        return replace(self._masked(self.context), scored=False, frames=None)

    def blind(self) -> Batch:
        """With nothing given and nothing scored, so that the model runs freely."""
        return replace(self, context=torch.zeros_like(self.context), scored=False)

    def require_targets(self, observed: Tensor | None) -> None:
        """Refuse a site `obs` that scores anything but these values."""
        if observed is None or observed.shape != self.y.shape or not torch.equal(observed, self.y):
            raise UsageError(
                "The site 'obs' must score batch.y as it is, or its draws would not be forecasts "
                "of the data. Change its distribution instead."
            )

    def decoding(self, count: int) -> Batch:
        """With so many random rows of each sequence to stand for all."""
        if self.t.shape[1] <= count:
            return self
        order = torch.rand(self.t.shape).to(self.t.device) + self.observed
        return replace(self, frames=order.topk(count).indices)

    def at_frames(self, path: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The path, values and mask of the rows to decode, and a weight that makes up for it."""
        if self.frames is None:
            return path, self.y, self.mask, path.new_ones(())
        index = torch.arange(len(self), device=path.device)[:, None], self.frames
        weight = self.observed.sum(1).clamp(min=1) / self.observed[index].sum(1).clamp(min=1)
        return path[..., index[0], index[1], :], self.y[index], self.mask[index], weight

    def select(self, which: Tensor | slice) -> Batch:
        """Some of the sequences."""
        names = (
            "t",
            "y",
            "mask",
            "u",
            "context",
            "lengths",
            "indices",
            "frames",
            "codes",
            "picture",
        )
        parts = {k: v[which] for k in names if (v := getattr(self, k)) is not None}
        return replace(self, **parts)

    def cut(self, sequences: Tensor, start: Tensor, stop: Tensor, stride: int = 1) -> Batch:
        """The rows `start:stop:stride` of the given sequences, each piece as a sequence."""
        lengths = (stop - start + stride - 1) // stride
        steps = torch.arange(int(lengths.max()), device=start.device)
        rows = start[:, None] + stride * torch.minimum(steps, lengths[:, None] - 1)
        piece = replace(self._rows(sequences, rows, lengths), stride=self.stride * stride)
        if stride == 1 or not self.u.shape[-1]:
            return piece
        skipped = rows[..., None] + torch.arange(stride, device=start.device)
        inputs = self.u[sequences[:, None, None], skipped.clamp(max=self.t.shape[1] - 1)]
        return replace(piece, u=inputs.mean(2))

    def between(self, start: Tensor, stop: Tensor) -> Batch:
        """The rows `start:stop` of each sequence."""
        return self.cut(torch.arange(len(self)).to(start), start, stop)

    def up_to(self, last: Tensor) -> Batch:
        """The rows of each sequence up to and including this one."""
        return self.between(torch.zeros_like(last), last + 1)

    def head(self, count: int, stride: int = 1) -> Batch:
        """The first `count` context rows, taking every `stride`-th: an encoder's window."""
        if stride == 1 and count <= self.t.shape[1] and self.context[:, :count].all():
            names = ("t", "y", "mask", "u", "context", *["codes"] * (self.codes is not None))
            first: dict[str, Any] = {name: getattr(self, name)[:, :count] for name in names}
            return replace(self, **first, lengths=self.lengths.clamp(max=count), frames=None)
        rank = self.context.cumsum(1) - 1
        chosen = self.context & (rank % stride == 0) & (rank < count * stride)
        lengths = chosen.sum(1)
        order = (~chosen).byte().argsort(dim=1, stable=True)[:, : int(lengths.max())]
        steps = torch.arange(order.shape[1], device=order.device)
        rows = order.gather(1, torch.minimum(steps, lengths[:, None] - 1))
        return self._rows(torch.arange(len(self), device=order.device), rows, lengths)

    def anchors(self, every: int) -> tuple[Tensor, Tensor]:
        """Each `every`-th context row, `(sequence, segment)`, and which of those exist.

        A segment that does not exist is anchored at the last row, so it has no length.
        """
        rank = self.context.cumsum(1)
        wanted = torch.arange(0, int(rank.max()), every, device=rank.device) + 1
        rows = torch.searchsorted(rank, wanted.repeat(len(self), 1))
        return torch.minimum(rows, self.lengths[:, None] - 1), wanted <= rank[:, -1:]

    def _rows(self, sequences: Tensor, rows: Tensor, lengths: Tensor) -> Batch:
        index = sequences[:, None], rows
        real = torch.arange(rows.shape[1], device=rows.device) < lengths[:, None]
        mask = self.mask[index]
        return replace(
            self,
            t=self.t[index],
            y=self.y[index],
            mask=mask & _spread(real, mask),
            u=self.u[index],
            context=self.context[index] & real,
            lengths=lengths,
            indices=self.indices[sequences],
            frames=None,
            codes=None if self.codes is None else self.codes[index],
            picture=None if self.picture is None else self.picture[sequences],
        )

    def _masked(self, rows: Tensor) -> Batch:
        mask = self.mask & _spread(rows, self.mask)
        return replace(self, y=self.y * mask, mask=mask)


def _spread(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(*rows.shape, *[1] * (like.dim() - 2))
