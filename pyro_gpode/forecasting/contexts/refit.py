"""Laplace's method refits the state under each drawn field, on each segment of the context."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.contexts.base import Estimator, Key, Pieces
from pyro_gpode.forecasting.contexts.windows import TrainingRows
from pyro_gpode.guides import MAP, Guide, StateGuide
from pyro_gpode.guides.refit import SequenceFit
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import Replaying
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

BANK_WINDOWS, BANK_STARTS, BANK_LATER = 64, 32, 96
"""The bank holds first guesses of states. They come from so many training windows: so many from
their beginnings, and so many from along them."""

WHOLE_PATH_WINDOWS = 8
"""The longest segment that is tried after a Laplace fit, in windows."""


def encoder_of(model: LatentModel, guide: Callable[..., Any]) -> StateGuide | None:
    """The guide of the states, if it serves any window of any sequence."""
    states = guide.states if isinstance(guide, Guide) and not model.sequence_sites else None
    return states if states is not None and states.amortized else None


class Refit(Estimator):
    """Cuts the context, from its end, into segments of `refit_rows` observed rows.

    Each has its own state, and the last runs on into the forecast. A long segment averages noise
    away. A short one follows a system that strays from any one solution.

    An encoder gives the first guess, and lets training take windows that start anywhere. Any other
    guide holds the states of the training sequences alone, and so trains on their beginnings.
    """

    needs = "a model whose initial state is a site"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return bool(model.state_sites)

    @property
    def encoder(self) -> StateGuide | None:
        return encoder_of(self.model, self.guide)

    @cached_property
    def rows(self) -> TrainingRows:
        return super().rows if self.encoder is None else self._rows_with_values()

    @property
    def stored_sites(self) -> tuple[str, ...]:
        # Under shooting, or where no path follows all rows, the first state does not carry them.
        plan = self.model.plan
        is_in_pieces = plan.segment or (plan.from_laplace and not self.takes_whole_sequences)
        if self.encoder is not None or is_in_pieces:
            return ()
        return (*self.model.state_sites, *super().stored_sites)

    def training_batch(self, progress: float) -> Batch:
        plan = self.model.plan
        progress = 1.0 if plan.from_laplace or plan.segment else progress
        if self.encoder is None or self.takes_whole_sequences:
            return self.rows.growing_prefixes(plan, progress)
        return self.rows.growing_windows(plan, progress)

    def states(self, sites: Sites, segments: Batch) -> Belief:
        """The state at each segment's first row, `(draw or 1, segment, state)`."""
        plan = self.model.plan
        if self.encoder is not None:
            too_short = segments.context.sum(1) < plan.context
            return self.refitted(sites, segments, self.encoder(segments)[0], too_short)
        # After a Laplace fit, only the states that the guide holds are points.
        are_points = isinstance(getattr(self.guide, "states", None), MAP) and not plan.from_laplace
        everyone = torch.ones_like(segments.lengths).bool()
        return self.refitted(sites, segments, segments.y.new_zeros(()), everyone, not are_points)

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
        return self.model.observation.refit_lengths(plan.context, longest)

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
            plan = self.model.plan
            if self.encoder is None:
                batch = self.training_batch(1.0)
            else:
                batch = self.rows.windows(plan.window // 2 + 1, BANK_WINDOWS, plan.stride)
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
