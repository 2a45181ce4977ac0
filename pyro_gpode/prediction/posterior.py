"""Latent paths given a context, for any guide."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count as count_from

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import DivergenceError
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides import MAP, Amortized, Guide
from pyro_gpode.prediction.refit import best_guess, refit
from pyro_gpode.randomness import seeded
from pyro_gpode.training.pair import Pair
from pyro_gpode.training.windows import Curriculum

_BANK = 128

Solve = Callable[[Sites, Batch, tuple[Tensor, Tensor] | None], Tensor]


@dataclass(frozen=True)
class Posterior:
    """Draws the field from the guide, and the states from the context.

    The context is cut, from its end, into segments of `memory` observed rows. Each has its own
    state, and the last one runs on into the forecast. With a memory of 0 the encoder alone gives
    the states, from as many rows as it reads.
    """

    pair: Pair
    curriculum: Curriculum
    memory: int
    chain: Sites | None = None
    """Draws of all sites by MCMC, which then stand in for the guide's."""

    def sites(self, count: int, prior: bool = False, first: int = 0) -> Sites:
        """Draws of the global sites, and of the training states where the guide holds them."""
        if self.chain is not None and not prior:
            length = len(next(iter(self.chain.values())))
            # A stride near the golden section spreads any run of draws over the whole chain.
            stride = next(k for k in count_from(int(0.618 * length)) if math.gcd(k, length) == 1)
            rows = torch.arange(first, first + count) * stride % length
            return {site: values[rows] for site, values in self.chain.items()}
        model, guide = self.pair.model, self.pair.guide
        held = model.state_sites if self._holds_states and not prior else ()
        source = guide.sample_field if isinstance(guide, Guide) and not held else guide
        draws = []
        with self.pair.scope():
            for _ in range(count):
                guided = pyro.poutine.trace(model.sample_field if prior else source).get_trace(
                    self.curriculum.all
                )
                states = {site: guided.nodes[site]["value"][None] for site in held}
                draws.append(pyro.poutine.replay(model.sample_field, trace=guided)() | states)
        return {site: torch.cat([draw[site] for draw in draws]) for site in draws[0]}

    def paths(
        self, sites: Sites, batch: Batch, key: tuple[int, ...], moments: str | None = None
    ) -> Tensor:
        """`(draw, sequence, time, state)`, from a batch that holds the context alone."""
        return self.along(sites, batch, key, partial(self.pair.model.paths, moments=moments))

    def along(self, sites: Sites, batch: Batch, key: tuple[int, ...], solve: Solve) -> Tensor:
        """Join what `solve` makes of each segment's state into `(draw, sequence, time, ...)`."""
        model, known = self.pair.model, self.curriculum
        held = [
            sites[site][:, batch.indices]
            for site in model.state_sites
            if site in sites and batch.source == known.all.source
        ]
        sites = {site: values for site, values in sites.items() if site not in model.state_sites}
        trained = bool(held) and torch.equal(batch.context.sum(1), known.counts[batch.indices])
        if trained or not model.state_sites:
            state = torch.cat(held, -1) if trained else None
            with seeded(*key, 0):
                return solve(
                    sites, batch, None if state is None else (state, torch.zeros_like(state))
                )
        owner, start, stop, end = self._segments(batch)
        with seeded(*key, 0):
            loc, scale = self._states(sites, batch.cut(owner, start, stop))
        # The first segment also runs back to the rows before it, and the last to the very end.
        first = torch.cat([owner[:1] >= 0, owner[1:] != owner[:-1]])
        begin, last, path = torch.where(first, 0, start), first.roll(-1), None
        for group in (~last, last):
            if not group.any():
                continue
            pieces = batch.cut(owner[group], begin[group], end[group])
            rows = torch.arange(pieces.t.shape[1], device=owner.device)
            pieces = replace(pieces, context=rows == (start - begin)[group, None])
            try:
                with seeded(*key, 1, int(group is last)):
                    found = solve(sites, pieces, (loc[:, group], scale[:, group]))
            except DivergenceError as error:
                if error.row is not None and error.column is not None:
                    error.row, error.column = (
                        int(owner[group][error.row]),
                        int(begin[group][error.row]) + error.column,
                    )
                raise
            path = (
                found.new_zeros(len(found), *batch.t.shape, *found.shape[3:])
                if path is None
                else path
            )
            piece, row = (rows < pieces.lengths[:, None]).nonzero().T
            path[:, owner[group][piece], begin[group][piece] + row] = found[:, piece, row]
        assert path is not None
        return path

    @property
    def _holds_states(self) -> bool:
        """Whether the guide has a state for each whole training sequence."""
        return not self.curriculum.anywhere and not self.pair.model.settings.segment

    def _segments(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each segment's sequence, first row, and the ends of the rows it reads and gives."""
        size = self.memory or self.pair.model.settings.context
        counts, rows = batch.context.sum(1), (~batch.context).byte().argsort(dim=1, stable=True)
        number = (counts + size - 1) // size
        owner = torch.arange(len(batch), device=rows.device).repeat_interleave(number)
        to_go = number.cumsum(0)[owner] - torch.arange(len(owner), device=rows.device)
        rank = (counts[owner] - to_go * size).clamp(min=0)
        start = rows[owner, rank]
        stop = rows[owner, torch.minimum(rank + size, counts[owner]) - 1] + 1
        return owner, start, stop, torch.where(to_go == 1, batch.lengths[owner], start.roll(-1))

    def _states(self, sites: Sites, windows: Batch) -> tuple[Tensor, Tensor]:
        """The location and scale of each segment's state, `(draw or 1, segment, state)`."""
        model = self.pair.model
        states = getattr(self.pair.guide, "states", None)
        field = model.field(sites)
        guess = windows.y.new_zeros(field.draws, len(windows), model.settings.latent_dim)
        noise = torch.randn_like(guess) * (not isinstance(states, MAP))
        unread = torch.ones_like(windows.lengths, dtype=torch.bool)
        if isinstance(states, Amortized):
            loc, scale = states(windows)
            enough = (
                1 if self.curriculum.varies or self.curriculum.images else model.settings.context
            )
            unread = windows.context.sum(1) < enough
            if not self.memory and not unread.any():
                return loc[None], scale[None]
            guess += loc
        if unread.any():
            short = windows.select(unread).head(model.settings.context)
            guess[:, unread] = best_guess(model, field, self._bank, short)
        state = refit(model, field, guess, windows, noise)
        return state, torch.zeros_like(state)

    @cached_property
    def _bank(self) -> Tensor:
        """States along the training paths, and at their beginnings."""
        everything, model = self.curriculum.all, self.pair.model
        with seeded(model.settings.seed, 6), self.pair.scope():
            batch = self.curriculum.batch(1.0) if self.curriculum.minibatches else everything
            if self.curriculum.anywhere:
                batch = self.curriculum.windows(model.settings.window // 2 + 1, _BANK // 2)
            batch = replace(batch, frames=torch.zeros_like(batch.lengths)[:, None])
            guided = pyro.poutine.trace(self.pair.guide).get_trace(batch)
            path = (
                pyro.poutine.trace(pyro.poutine.replay(model, guided))
                .get_trace(batch)
                .nodes["path"]["value"]
            )
            along = path[batch.context]
            return torch.cat(
                [path[: _BANK // 4, 0], along[torch.randperm(len(along))[: 3 * _BANK // 4]]]
            )


def with_memory(posterior: Posterior) -> Posterior:
    """The posterior of a finished fit, with its memory chosen."""
    return replace(posterior, memory=_best_memory(posterior))


def _best_memory(posterior: Posterior) -> int:
    """The memory that forecasts the training data best.

    A long one averages noise away. A short one follows a system that strays from any one solution.
    """
    model, curriculum = posterior.pair.model, posterior.curriculum
    settings, counts = model.settings, curriculum.counts
    longest = min(int(counts.max()), max(settings.window, settings.context))
    learned = curriculum.images and curriculum.anywhere and settings.encoder != "projection"
    if not model.state_sites or learned:
        return 0
    if curriculum.images:
        return min(longest, 4 * settings.context)
    ahead = max(1, min(longest // 2, int(counts.max()) // 3))
    given = min(longest, int(counts.max()) - ahead)
    candidates = {min(settings.context * 3**k, given): 0.0 for k in range(4)} | {given: 0.0}
    if curriculum.varies:
        candidates[0] = 0.0
    with seeded(settings.seed, 7):
        owner = torch.multinomial((counts >= given + ahead) * counts.double(), 24, replacement=True)
        first = (torch.rand(24).to(counts.device) * (counts[owner] - given - ahead + 1)).long()
        rows = curriculum.rows
        batch = curriculum.all.cut(
            owner, rows[owner, first], rows[owner, first + given + ahead - 1] + 1
        )
        sites = posterior.sites(4)
    batch = replace(batch, context=batch.context & (batch.context.cumsum(1) <= given), source="")
    scored = batch.mask & ~batch.context[..., None]
    for memory in candidates:
        try:
            path = replace(posterior, memory=memory).paths(
                sites, batch.unobserved(), (settings.seed, 8)
            )
        except DivergenceError:
            candidates[memory] = torch.inf
            continue
        miss = model.decode(path).mean(0) - model.likelihood.standardized(batch.y)
        candidates[memory] = float((miss.square().clamp(max=9) * scored).sum())
    # Noise in this test should not cost the long memory that a well-described system deserves.
    memory = max(m for m, error in candidates.items() if error <= 1.1 * min(candidates.values()))
    return longest if memory == given else memory
