"""Draw the global sites, condition on a context, and replay `forward` from there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.guides import Guide
from pyro_gpode.inference.base import Inference, Key, Pieces, inference_for
from pyro_gpode.inference.effects import draw_effects, typical_effects
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import STATE_SITES
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.own_sites import HOOKS
from pyro_gpode.models.replay import Replay, replay
from pyro_gpode.models.with_guide import ModelAndGuide
from pyro_gpode.prediction.calibration import Calibration
from pyro_gpode.prediction.chains import Chains
from pyro_gpode.randomness import Stream, seeded

DRAWS_AT_ONCE = 32
VALUES_AT_ONCE = 8_000_000
"""About how many values one replay decodes."""


@dataclass(frozen=True)
class Posterior:
    fitted: ModelAndGuide
    inference: Inference
    refit_rows: int = 0
    """The observed rows in a segment of the context, for the methods that refit states."""
    chains: Chains | None = None
    """Draws of all sites by MCMC, which then stand in for the guide's."""
    calibration: Calibration = Calibration()

    @property
    def model(self) -> LatentModel:
        return self.fitted.model

    @cached_property
    def example(self) -> Batch:
        return self.inference.example()

    @cached_property
    def blank(self) -> Batch:
        """One row with nothing given: the least that `forward` runs on."""
        row = self.example.select(slice(1)).head(1)
        return replace(row, context=torch.zeros_like(row.context), scored=False)

    @property
    def draws_at_once(self) -> int:
        return DRAWS_AT_ONCE if self.model.takes_draws_together else 1

    def dynamics(self, sites: Sites, model: LatentModel) -> Dynamics:
        """The equations that `forward` solves at these draws of the global sites."""
        with self.fitted.scope(), seeded(0, Stream.FIRST_CALL):
            solved = replay(model, self.blank, sites).dynamics if model.edits(*HOOKS) else None
            return solved or model.dynamics(sites)

    @torch.no_grad()
    def back_end(self) -> str:
        """A sentence on how the equations are solved, and why."""
        with seeded(0, Stream.FIRST_CALL):
            sites = self.global_sites(self.sites(1))
        obstacle = self.dynamics(sites, self.model).obstacle(self.model.process.like)
        if obstacle is None:
            return "The solver runs compiled."
        return f"The solver runs in torch, which is several times slower, because of {obstacle}."

    def sites(self, count: int, prior: bool = False, first: int = 0) -> Sites:
        """Draws of the global sites, and of the training states where the guide holds them."""
        if self.chains is not None and not prior:
            return self.chains.take(first, count)
        with self.fitted.scope():
            draws = [self._draw_sites(prior) for _ in range(count)]
        return {site: torch.cat([draw[site] for draw in draws]) for site in draws[0]}

    def global_sites(self, sites: Sites) -> Sites:
        separate = (*STATE_SITES, *self.model.sequence_sites)
        return {site: values for site, values in sites.items() if site not in separate}

    def condition(self, sites: Sites, batch: Batch, key: Key) -> tuple[Sites, list[Pieces]]:
        """The global sites, and pieces that cover a batch that holds the context alone."""
        model = self.model
        shared = self.global_sites(sites)
        separate = [site for site in sites if site not in shared]
        with self.fitted.scope():
            if separate and self.inference.rows.holds(batch):
                effects = {site: sites[site][:, batch.indices] for site in separate}
            elif model.sequence_sites:
                effects = self._new_effects(shared, batch, key)
            else:
                return shared, self.inference.condition(shared, batch, key, self.refit_rows)
        state = None
        if model.state_sites:
            drawn = torch.cat([effects.pop(site) for site in model.state_sites], -1)
            state = drawn, torch.zeros_like(drawn)
        return shared, [replace(Pieces.whole(batch, state, (*key, 0)), effects=effects)]

    def replays(
        self, sites: Sites, batch: Batch, key: Key, moments: str | None = None, prior: bool = False
    ) -> Iterator[tuple[slice, Pieces, Replay]]:
        """The model run over the batch, a few draws and pieces at a time."""
        model = self.model.drawing_by(moments)
        if prior:
            blind = replace(batch, context=torch.zeros_like(batch.context))
            model, groups = model.under_prior(), [Pieces.whole(blind, None, key)]
        else:
            sites, groups = self.condition(sites, batch, key)
        for group in groups:
            for draws, pieces in _small_parts(group, count_draws(sites)):
                some = {site: values[draws] for site, values in sites.items()}
                try:
                    with seeded(*pieces.key), self.fitted.scope():
                        run = _replayed(model, some, pieces)
                except DivergenceError as error:
                    raise pieces.located(error) from None
                yield draws, pieces, run

    def _new_effects(self, sites: Sites, batch: Batch, key: Key) -> Sites:
        """A sequence's own sites hold along all of it, so its context stays in one piece."""
        typical = sites | typical_effects(self.model)
        (first,) = self.inference.condition(typical, batch, key, batch.t.shape[1])
        with seeded(*key, 2):
            return draw_effects(self.model, sites, batch, first.state and first.state[0])

    def _draw_sites(self, prior: bool) -> Sites:
        model, guide, stored = self.model, self.fitted.guide, self.inference.stored_sites
        own = [name for name, site in model.own_sites.items() if not site.per_sequence]
        source: Any
        if prior and not own:
            return model.sample_field()
        if prior:
            source, batch, stored = model.under_prior(), self.blank, ()
        else:
            source = (
                guide.sample_field if isinstance(guide, Guide) and not (stored or own) else guide
            )
            batch = self.inference.rows.all if stored else self.example
        drawn = pyro.poutine.trace(source).get_trace(batch)
        sites = pyro.poutine.replay(model.sample_field, trace=drawn)()
        return sites | {site: drawn.nodes[site]["value"][None] for site in (*own, *stored)}


def prepared(model: LatentModel, guide: Callable[..., Any], data: Sequences) -> Posterior:
    inference = inference_for(model, guide, data)
    return Posterior(ModelAndGuide(model, guide, inference.example()), inference)


def _small_parts(pieces: Pieces, draws: int) -> Iterator[tuple[slice, Pieces]]:
    room = max(1, VALUES_AT_ONCE // pieces.batch.y[0].numel())
    draws_at_once, pieces_at_once = min(draws, room), max(1, room // draws)
    for top in range(0, len(pieces.batch), pieces_at_once):
        for first in range(0, draws, draws_at_once):
            some = slice(first, min(first + draws_at_once, draws))
            yield some, pieces.select(slice(top, top + pieces_at_once), some)


def _replayed(model: LatentModel, sites: Sites, pieces: Pieces) -> Replay:
    if pieces.state is not None:
        loc, scale = pieces.state
        state = loc + scale * torch.randn(count_draws(sites), *loc.shape[1:]).to(loc)
        sites = sites | model.as_sites(state)
    return replay(model, pieces.batch, sites | pieces.effects)
