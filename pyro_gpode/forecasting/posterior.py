"""Draw the global sites, and replay `forward` at them from what is believed of each sequence."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.contexts.base import Estimator, Key, Pieces, estimator_for
from pyro_gpode.guides import Guide
from pyro_gpode.guides.fitted import ModelAndGuide
from pyro_gpode.guides.joint import JointGuide
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import HOOKS
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.replay import Replay, replay
from pyro_gpode.runtime.randomness import Stream, seeded

DRAWS_AT_ONCE = 32
VALUES_AT_ONCE = 8_000_000
"""About how many values one replay decodes."""


@dataclass(frozen=True)
class Posterior:
    fitted: ModelAndGuide
    estimator: Estimator
    chains: Chains | None = None
    """Draws of all sites by MCMC or by resampling, which then stand in for the guide's."""
    most_draws_at_once: int = DRAWS_AT_ONCE

    @property
    def model(self) -> LatentModel:
        return self.fitted.model

    @cached_property
    def example(self) -> Batch:
        return self.estimator.example()

    @cached_property
    def blank(self) -> Batch:
        """One row with nothing given: the least that `forward` runs on."""
        return self.example.select(slice(1)).head(1).blind()

    @property
    def draws_at_once(self) -> int:
        return self.most_draws_at_once if self.model.takes_draws_together else 1

    def with_refit_rows(self, count: int) -> Posterior:
        return replace(self, estimator=self.estimator.with_refit_rows(count))

    def dynamics(self, sites: Sites, model: LatentModel) -> Dynamics:
        """The equations that `forward` solves at these draws, for a typical sequence."""
        sites = model.global_sites(sites)
        with self.fitted.scope(), seeded(0, Stream.FIRST_CALL):
            solved = replay(model, self.blank, sites).dynamics if model.edits(*HOOKS) else None
            return solved or model.dynamics(sites)

    @torch.no_grad()
    def back_end(self) -> str:
        """A sentence on how the equations are solved, and why."""
        with seeded(0, Stream.FIRST_CALL):
            sites = self.sites(1)
        state = self.model.process.like.new_zeros(self.model.plan.latent_dim)
        obstacle = self.dynamics(sites, self.model).obstacle(state, self.blank)
        if self.model.has_objects:
            obstacle = "walls, or several objects"
        is_sampled = self.model.draws_functions or self.model.coding
        if obstacle is None and not (is_sampled or self.model.filters):
            obstacle = "an SDE without its filter"
        if obstacle is None:
            return "The solver runs compiled."
        return f"The solver runs in torch, which is several times slower, because of {obstacle}."

    @torch.no_grad()
    def sites(self, count: int, prior: bool = False, first: int = 0) -> Sites:
        """Draws of the global sites, and of the training states where the guide holds them."""
        if self.chains is not None and not prior:
            return self.chains.take(first, count)
        with self.fitted.scope():
            if count > 1 and not prior and self._draws_together:
                with pyro.plate("draws", count, dim=-2):
                    return self.model.plausible(self._draw_sites(prior, together=True))
            draws = [self._draw_sites(prior) for _ in range(count)]
        sites = {site: torch.cat([draw[site] for draw in draws]) for site in draws[0]}
        return sites if prior else self.model.plausible(sites)

    def site_chunks(
        self, count: int, seed: int, prior: bool = False
    ) -> Iterator[tuple[slice, Sites]]:
        """Draws of the sites, a few at a time. One seed gives the same ones to every question."""
        for first in range(0, count, self.draws_at_once):
            draws = slice(first, min(first + self.draws_at_once, count))
            with seeded(seed, Stream.GLOBAL_SITES, first):
                sites = self.sites(draws.stop - first, prior, first)
            yield draws, sites

    @torch.no_grad()
    def condition(self, sites: Sites, batch: Batch, key: Key) -> list[Pieces]:
        """Pieces that cover a batch that holds the context alone."""
        with self.fitted.scope():
            return self.estimator.condition(sites, batch, key)

    def replays(
        self, model: LatentModel, sites: Sites, groups: list[Pieces]
    ) -> Iterator[tuple[slice, Pieces, Replay]]:
        """This model, or a variant of it, run over the pieces, a few draws and pieces at a time."""
        sites = model.global_sites(sites)
        for group in groups:
            for draws, pieces in _small_parts(group, count_draws(sites)):
                some = {site: values[draws] for site, values in sites.items()}
                with seeded(*pieces.key), self.fitted.scope():
                    run = replay(model.unchecked(), pieces.batch, some, pieces.belief, judges=True)
                yield draws, pieces, run

    @property
    def _draws_together(self) -> bool:
        """Whether the guide is a Laplace fit's, with no global part of the user's own."""
        guide = self.fitted.guide
        if type(guide) is Guide:
            return isinstance(guide.field, Whitened) and not self.model.edits("sample_field")
        has_own = any(getattr(guide, part, None) for part in ("own_global", "own_per_sequence"))
        return type(guide) is JointGuide and not has_own and not self.model.edits(*HOOKS)

    def _draw_sites(self, prior: bool, together: bool = False) -> Sites:
        model, guide, stored = self.model, self.fitted.guide, self.estimator.stored_sites
        own = model.global_own_sites
        source: Any
        if prior and not own:
            return model.sample_field()
        if prior:
            source, batch, stored = model.under_prior(), self.blank, ()
        else:
            source = guide.sample_field if isinstance(guide, Guide) and not stored else guide
            batch = self.estimator.rows.all if stored else self.example
        drawn = pyro.poutine.trace(source).get_trace(batch)
        sites = pyro.poutine.replay(model.sample_field, trace=drawn)()
        values = {site: drawn.nodes[site]["value"] for site in (*own, *stored)}
        values = {site: value if together else value[None] for site, value in values.items()}
        return (
            sites
            | values
            | {k: values[k].reshape(-1, *v.typical.shape[2:]) for k, v in own.items()}
        )


def prepared(model: LatentModel, guide: Callable[..., Any], data: Sequences) -> Posterior:
    estimator = estimator_for(model, guide, data)
    return Posterior(ModelAndGuide(estimator.model, guide, estimator.example()), estimator)


def _small_parts(pieces: Pieces, draws: int) -> Iterator[tuple[slice, Pieces]]:
    room = max(1, VALUES_AT_ONCE // pieces.batch.y[0].numel())
    draws_at_once, pieces_at_once = min(draws, room), max(1, room // draws)
    for top in range(0, len(pieces.batch), pieces_at_once):
        for first in range(0, draws, draws_at_once):
            some = slice(first, min(first + draws_at_once, draws))
            yield some, pieces.select(slice(top, top + pieces_at_once), some)
