"""Each sequence's own unknowns, in coordinates that Laplace's Gaussian whitens under each draw.

A state that is drawn apart from the field belongs to another path than the one that this field
would fit to the rows, and the ELBO then takes each draw of the field for a bad one. So the state
guide gives a first guess, Newton's method corrects it, and the guide's family lies around that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.free_values import size_of
from pyro_gpode.fields.priors import standard_normal
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.guides.refit import Refitted, SequenceFit, typical_effects
from pyro_gpode.guides.states import PerSequence, StateGuide
from pyro_gpode.guides.whitened import AUXILIARY
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import register
from pyro_gpode.models.replay import replay


@dataclass(frozen=True)
class FittedStates:
    model: LatentModel
    follows_sequences: bool
    """Whether one path was seen to fit each whole sequence."""

    def sample(self, nodes: dict[str, Any], batch: Batch, states: StateGuide | None) -> None:
        """`nodes` are Pyro's messages at the global sites."""
        model = self.model.with_plan(replace(self.model.plan, segment=None)).unchecked()
        sites, leading = self._by_draw(nodes)
        guess = None if states is None else states(batch)
        with torch.no_grad(), pyro.validation_enabled(False):
            fit = SequenceFit(model, {name: value.detach() for name, value in sites.items()})
            found = self._fitted(
                fit,
                batch.unobserved(),
                None if guess is None else guess[0],
                isinstance(states, PerSequence),
            )
        path = None
        if self.model.plan.segment and self.follows_sequences:
            at_mode = sites | fit.values(found.mode)[0]
            path = replay(model, batch.unobserved(), at_mode, drift_only=True).states
            path = path.reshape(*leading, *path.shape[1:])
        mode, root = (part.reshape(*leading, *part.shape[1:]) for part in (found.mode, found.root))
        with batch.plate():
            noises = []
            if size := size_of(model.sequence_sites):
                own = standard_normal((size,), mode)
                noises.append(pyro.sample("whitened_own", own, infer=dict(AUXILIARY)))
            if states is not None:
                register(states)
                noises.append(
                    pyro.sample("whitened_state", states.whitened(batch), infer=dict(AUXILIARY))
                )
            free = mode + (root @ torch.cat(noises, -1)[..., None])[..., 0]
            values, log_jacobian = fit.values(free)
            density = -log_jacobian - root.slogdet().logabsdet
            if guess is not None:
                # This is 0, and its gradient teaches the guide to guess these states.
                score = dist.Normal(*guess, validate_args=False).log_prob(free[..., size:].detach())
                density = density - (score - score.detach()).sum(-1).nan_to_num(0, 0, 0)
            for name, value in values.items():
                pyro.sample(name, dist.Delta(value, density, value.dim() - density.dim()))
                density = torch.zeros_like(density)
            if isinstance(states, PerSequence):
                states.sample_segments(batch, path)

    def _fitted(
        self, fit: SequenceFit, given: Batch, guess: Tensor | None, is_close: bool
    ) -> Refitted:
        model = fit.model
        if guess is None:
            return fit.everything(None, given)
        guess = guess.expand(count_draws(fit.sites), -1, -1)
        window = given.between(given.start, given.last_context_row + 1)
        if not self.follows_sequences:
            window = window.head(model.plan.window)
        found = replace(fit, sites=fit.sites | typical_effects(model)).state(
            guess, window, is_close
        )
        if model.sequence_sites or model.plan.state_prior is not None:
            return fit.everything(found.mode, given)
        return found

    def _by_draw(self, nodes: dict[str, Any]) -> tuple[Sites, tuple[int, ...]]:
        """The sites with one axis of draws, and the axes that Pyro has before the plate."""
        process = self.model.process
        values = {name: node["value"] for name, node in nodes.items() if node["type"] == "sample"}
        sites = process.flatten(values)
        for name, site in self.model.global_own_sites.items():
            sites[name] = values[name].reshape(-1, *site.typical.shape[2:])
        name, shape = next(iter(process.event_shapes.items()))
        return sites, tuple(values[name].shape[: values[name].dim() - len(shape)][:-1])
