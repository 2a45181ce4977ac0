"""What a training step sees: random windows, or the beginnings of sequences."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.plan import Plan

GROWTH = 0.5
"""The share of training over which windows and prefixes grow to their full length."""

OVERHANG = 4
"""Windows this many times as long as the sequences mostly hold a whole one."""


class TrainingRows:
    """The training data, from which batches are cut by torch's random state."""

    def __init__(self, everything: Batch) -> None:
        self.all = everything
        self.counts = everything.context.sum(1)
        """`(sequence,)`: how many rows hold a value."""
        self.places = (~everything.context).byte().argsort(dim=1, stable=True)
        """`(sequence, k)`: where the k-th of them is."""
        self.longest = int(self.counts.max())

    def holds(self, batch: Batch) -> bool:
        """Whether the batch's context is some of these sequences, each of them whole."""
        if batch.source != self.all.source:
            return False
        return torch.equal(batch.context.sum(1), self.counts[batch.indices])

    def growing_windows(self, plan: Plan, progress: float) -> Batch:
        final = plan.window if plan.window < self.longest else OVERHANG * self.longest
        length = _grown(plan.context + plan.stride, final, progress)
        return self.windows(length, plan.batch_size, plan.stride)

    def growing_prefixes(self, plan: Plan, progress: float) -> Batch:
        length = _grown(max(2, plan.context), self.longest, progress)
        owner = torch.arange(len(self.all))
        if self.all.divisible and len(owner) > plan.batch_size:
            owner = torch.randperm(len(owner))[: plan.batch_size]
        owner = owner.to(self.places.device)
        stop = self.places[owner, self.counts[owner].clamp(max=length) - 1] + 1
        return self.all.cut(owner, torch.zeros_like(stop), stop)

    def windows(self, length: int, count: int, stride: int = 1) -> Batch:
        """Random windows of `length` observed rows, weighted so that each row counts once.

        Windows may hang over either end of a sequence and are cut off there. That puts every row
        in exactly `length` of them, or in `length / stride` once they are thinned.
        """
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
        batch = self.all.cut(owner, self.places[owner, first], self.places[owner, last] + 1, stride)
        return replace(batch, weight=total / (rows * batch.size))


def with_short_contexts(batch: Batch, plan: Plan) -> Batch:
    """Each window's context cut to a random length, from one row to twice the usual."""
    usual = math.ceil(plan.context / plan.stride)
    given = torch.randint(1, 2 * usual, (len(batch), 1)).to(batch.t.device)
    return replace(batch, context=batch.context & (batch.context.cumsum(1) <= given))


def _grown(first: int, final: int, progress: float) -> int:
    first = min(first, final)
    return round(first * (final / first) ** min(1, progress / GROWTH))
