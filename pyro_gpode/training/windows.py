"""What each training step sees: random windows, growing prefixes, or everything."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.guides import Amortized, Guide
from pyro_gpode.models import LatentModel

GROWTH = 0.5
"""The share of training over which windows and prefixes grow to their full length."""

DECODED_FRAMES = 6
"""How many frames of an image window are decoded in a step."""


class Curriculum:
    """Makes the batch for a point in training, from torch's random state."""

    def __init__(self, model: LatentModel, guide: Callable[..., Any], data: Sequences) -> None:
        self.settings, self.images = model.settings, data.is_images
        self.minibatches = isinstance(guide, Guide)
        self.anywhere = isinstance(guide, Guide) and (
            guide.states is None or isinstance(guide.states, Amortized)
        )
        self.filtered = not model.state_sites
        # An encoder in front of a learned decoder answers on its own, for any length of context.
        self.varies = self.anywhere and self.settings.decoder != "identity" and not self.images
        if self.anywhere and not data.u.shape[2]:
            data = data.packed(data.observed)
        self.all = replace(model.batch(data), divisible=self.minibatches)
        self.counts = self.all.context.sum(1)
        self.rows = (~self.all.context).byte().argsort(dim=1, stable=True)

    def batch(self, progress: float) -> Batch:
        """`progress` runs from 0 to 1."""
        settings, longest = self.settings, int(self.counts.max())
        final = settings.window if self.anywhere else longest
        if self.anywhere and final >= longest:
            final = 4 * longest  # most windows then hold a whole sequence
        first = min(
            final, settings.context + settings.stride if self.anywhere else max(2, settings.context)
        )
        length = round(first * (final / first) ** min(1, progress / GROWTH))
        if self.anywhere:
            batch = self.windows(final if self.filtered else length, settings.batch_size)
        else:
            batch = self._prefixes(longest if settings.segment else length)
        if self.varies:
            most = math.ceil(settings.context / settings.stride)
            given = torch.randint(1, 2 * most, (len(batch), 1)).to(batch.t.device)
            batch = replace(batch, context=batch.context & (batch.context.cumsum(1) <= given))
        if self.images and batch.t.shape[1] > DECODED_FRAMES:
            order = torch.rand(batch.t.shape).to(batch.t.device) + batch.observed
            batch = replace(batch, frames=order.topk(DECODED_FRAMES).indices)
        return batch

    def windows(self, length: int, count: int) -> Batch:
        """Random windows of `length` observed rows, weighted so that each row counts once.

        Windows may hang over either end of a sequence and are cut off there. That puts every row
        in exactly `length` of them, or in `length / stride` once they are thinned.
        """
        stride = self.settings.stride
        rows = math.ceil(length / stride)
        reach = (rows - 1) * stride
        ends = (self.counts + reach).cumsum(0)
        total = int(ends[-1])
        # One pick in each equal share of all windows covers the data more evenly than chance.
        picks = ((torch.arange(count) + torch.rand(count).double()) * (total / count)).long()
        picks = picks.clamp(max=total - 1).to(ends.device)
        owner = torch.searchsorted(ends, picks, right=True)
        size = self.counts[owner]
        first = picks - (ends[owner] - size)
        last = torch.minimum(first + reach, size - 1)
        first = torch.minimum(torch.where(first < 0, first % stride, first), last)
        batch = self.all.cut(owner, self.rows[owner, first], self.rows[owner, last] + 1, stride)
        return replace(batch, weight=total / (rows * batch.size))

    def _prefixes(self, length: int) -> Batch:
        owner = torch.arange(len(self.all))
        if self.minibatches and len(owner) > self.settings.batch_size:
            owner = torch.randperm(len(owner))[: self.settings.batch_size]
        owner = owner.to(self.rows.device)
        stop = self.rows[owner, self.counts[owner].clamp(max=length) - 1] + 1
        return self.all.cut(owner, torch.zeros_like(stop), stop)
