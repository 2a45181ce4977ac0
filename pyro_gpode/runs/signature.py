"""What a run with the user's own parts keeps of them, since it stores no code.

It keeps what the program computes at one value of each site, along some training rows. Parts that
compute anything else there are not those that the posterior was fitted with.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import ordinary_values
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.models.dynamics import by_draw
from pyro_gpode.models.emission import emission_at
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.switches import with_stops

Signature = dict[str, dict[str, Tensor]]
"""The sites' `values`, and the `results` at them under the names that a message gives them."""

SEQUENCES, MOST_NUMBERS = 8, 512

TOLERANCE = 2e-3
"""Relative to the size of a result. Machines and precisions differ by less."""


@torch.inference_mode(False)
@torch.no_grad()
def signature_of(posterior: Posterior, values: dict[str, Tensor] | None = None) -> Signature:
    """By default at a draw of the posterior."""
    model, batch = posterior.model.under_prior(), posterior.estimator.rows.all
    batch = batch.select(slice(None, None, math.ceil(len(batch) / SEQUENCES)))
    batch = model.observation.glimpse(batch).blind()
    if model.coding is not None:
        batch = replace(batch, scored=True)  # so that the codes are drawn without their error
    with seeded(0, Stream.FIRST_CALL):
        if values is None:
            values = {k: v[0] for k, v in model.global_sites(posterior.sites(1)).items()}
        with posterior.fitted.scope(), _Signing(posterior, dict(values)) as signing:
            model.unchecked()(batch)
    return {"values": {k: v.cpu() for k, v in signing.values.items()}, "results": signing.results}


def refuse_other_parts(posterior: Posterior, saved: Signature) -> None:
    found = signature_of(posterior, saved["values"])["results"]
    for what in {**saved["results"], **found}:
        then, now = saved["results"].get(what), found.get(what)
        if then is None or now is None or not _agree(then, now):
            raise UsageError(
                f"The parts given are not those that this run was fitted with: they differ in "
                f"{what}. Give the same ones, or fit again."
            )


def _agree(then: Tensor, now: Tensor) -> bool:
    slack = TOLERANCE * float(then.nan_to_num(0, 0, 0).abs().median()) if len(then) else 0
    return then.shape == now.shape and torch.allclose(now, then, TOLERANCE, slack + 1e-6, True)


class _Signing(Messenger):
    """Nothing is solved, since a solver may be changed, and chaos would magnify its rounding."""

    def __init__(self, posterior: Posterior, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.model, self.values = posterior.model, values
        self.results: dict[str, Tensor] = {}

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name, prior, like = message["name"], message["fn"], self.model.process.like
        # A scene is the run's own, and is stored. Only an edit can draw its frames otherwise.
        is_stored = self.model.coding and not self.model.edits("forward", "decode", "emit")
        if name == "obs" and not is_stored:
            self._keep(
                "the observations' means", emission_at(message, self.model.likelihood).location
            )
        if name == "obs" or message["is_observed"] or site_is_subsample(message):
            return
        if name not in self.values:
            self.values[name] = prior.sample()
        if self.values[name].shape != prior.shape():
            raise UsageError(f"The site {name!r} has another shape than this run was fitted with.")
        message.update(value=self.values[name].to(like), done=True)
        # At two values, since two densities may well cross at one.
        densities = [prior.log_prob(share * message["value"]) for share in (1, 0.9)]
        self._keep(f"the prior of {name!r}", torch.stack(densities))

    def _pyro_solve(self, message: dict[str, Any]) -> None:
        dynamics, state, batch = message["args"]
        start, schedule = by_draw(state, 1)[0], dynamics.schedule(batch)
        shape = *batch.t.shape, start.shape[-1]
        path = ordinary_values(math.prod(shape)).reshape(shape).to(start)
        field = dynamics.system.given(batch.parameters or {}).field
        self._keep("the initial states", start)
        if field.effects is not None:
            field, path_and_effects = field.carrying(path.movedim(1, 0))
            points = path_and_effects.movedim(0, 1)
        else:
            points = path
        rates = field(points.flatten(0, 1)[None], schedule.seen.flatten(0, 1))
        for coordinate, rate in enumerate(rates.unbind(-1), 1):
            self._keep(f"the rate of state {coordinate}", rate)
        if (stops := with_stops(schedule, field, points.shape[-1]).stops) is not None:
            self._keep("the times at which the equations switch", stops.jumps)
        if field.gains is not None:
            self._keep("what the doses do", field.gains)
        message.update(value=path, done=True)

    def _keep(self, what: str, result: Tensor) -> None:
        numbers = result.detach().flatten().double().cpu()
        self.results[what] = numbers[:: len(numbers) // MOST_NUMBERS + 1].clone()
