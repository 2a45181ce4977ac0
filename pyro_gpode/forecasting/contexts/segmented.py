"""What the methods with an explicit state share: a context cut into segments, each refitted."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.contexts.base import Estimator, Key, Pieces
from pyro_gpode.guides.refit import SequenceFit
from pyro_gpode.models.replay import Replaying
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

BANK_STARTS, BANK_LATER = 32, 96
"""How many states from the training paths' beginnings, and from along them, are first guesses."""

REFIT_CONTEXTS = (1, 3, 9, 27)
"""The lengths of segment that are tried for vectors, in contexts."""

WHOLE_PATH_WINDOWS = 8
"""The longest segment that is tried after a Laplace fit, in windows."""

IMAGE_REFIT_CONTEXTS = 4
"""Frames say so much about the state, and cost so much, that one short length serves."""


class Segmented(Estimator):
    """Cuts the context, from its end, into segments of `refit_rows` observed rows.

    Each has its own state, and the last runs on into the forecast. A long segment averages noise
    away. A short one follows a system that strays from any one solution.
    """

    def states(self, sites: Sites, segments: Batch) -> Belief:
        """The state at each segment's first row, `(draw or 1, segment, state)`."""
        raise NotImplementedError

    def bank_batch(self) -> Batch:
        """Training data whose paths give first guesses of states."""
        raise NotImplementedError

    def present(self, sites: Sites, rows: Batch, key: Key) -> Belief:
        """The last segment alone decides it."""
        if not self.stored_sites:
            _, start, _, is_last = _segments(rows, self.refit_rows or self.model.plan.context)
            rows = rows.between(start[is_last], rows.lengths)
        return super().present(sites, rows, key)

    def initial_states(self, sites: Sites, batch: Batch, key: Key) -> list[Pieces]:
        owner, start, stop, is_last = _segments(batch, self.refit_rows or self.model.plan.context)
        with seeded(*key, 0):
            belief = self.states(sites, batch.cut(owner, start, stop))
        # The first segment also runs back to the rows before it, and the last to the very end.
        begin = torch.where(is_last.roll(1), 0, start)
        end = torch.where(is_last, batch.lengths[owner], start.roll(-1))
        pieces = []
        for number, group in enumerate([~is_last, is_last]):  # the last ones may be far longer
            if group.any():
                cut = batch.cut(owner[group], begin[group], end[group])
                rows = torch.arange(cut.t.shape[1], device=owner.device)
                cut = replace(cut, context=rows == (start - begin)[group, None])
                places = owner[group], begin[group]
                pieces.append(Pieces(cut, belief.select(group), *places, (*key, 1, number)))
        return pieces

    def refit_rows_to_try(self) -> list[int]:
        plan = self.model.plan
        longest = min(self.rows.longest, max(plan.window, plan.context))
        if self.takes_whole_sequences:  # one path was seen to fit each of them
            return [self.rows.longest]
        if plan.from_laplace:
            longest = min(self.rows.longest, WHOLE_PATH_WINDOWS * plan.window)
        if self.model.scaling.is_images:
            return [min(longest, IMAGE_REFIT_CONTEXTS * plan.context)]
        return sorted({min(plan.context * count, longest) for count in REFIT_CONTEXTS} | {longest})

    def refitted(
        self, sites: Sites, segments: Batch, guess: Tensor, unguessed: Tensor, spread: bool = True
    ) -> Belief:
        """Laplace's draws around each mode, or without `spread` the modes themselves.

        The segments that `unguessed` marks start from the bank instead of from `guess`.
        """
        shape = count_draws(sites), len(segments), self.model.plan.latent_dim
        guess, refit = guess.expand(shape).clone(), SequenceFit(self.model.unchecked(), sites)
        noise = torch.randn_like(guess) * spread
        if unguessed.any():
            short = segments.select(unguessed).head(self.model.plan.context)
            guess[:, unguessed] = refit.best_guess(self._bank, short)
        return Belief(refit.drawn_state(guess, segments, noise))

    @cached_property
    def _bank(self) -> Tensor:
        with seeded(self.model.plan.seed, Stream.BANK), pyro.poutine.block():
            batch = self.bank_batch()
            batch = replace(batch, frames=torch.zeros_like(batch.lengths)[:, None])
            guided = pyro.poutine.trace(self.guide).get_trace(batch)
            with Replaying(self.model, batch, {}) as run:
                pyro.poutine.replay(self.model, guided)(batch)
            path = run.recorded if run.solved is None else run.solved
            along = path[batch.context]
            return torch.cat(
                [path[:BANK_STARTS, 0], along[torch.randperm(len(along))[:BANK_LATER]]]
            )


def _segments(batch: Batch, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each segment's sequence, the first and the end of the rows it reads, and if it is last."""
    counts, rows = batch.context.sum(1), (~batch.context).byte().argsort(dim=1, stable=True)
    number = (counts + size - 1) // size
    owner = torch.arange(len(batch), device=rows.device).repeat_interleave(number)
    to_go = number.cumsum(0)[owner] - torch.arange(len(owner), device=rows.device)
    rank = (counts[owner] - to_go * size).clamp(min=0)
    stop = rows[owner, torch.minimum(rank + size, counts[owner]) - 1] + 1
    return owner, rows[owner, rank], stop, to_go == 1
