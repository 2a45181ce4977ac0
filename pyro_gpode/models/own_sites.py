"""Find the sample sites that a user's edit adds, and refuse the edits that cannot be honoured."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import FilterObstacle, UsageError
from pyro_gpode.fields.free_values import OwnSite
from pyro_gpode.models.base import HOOKS, LatentModel
from pyro_gpode.models.own_modules import evaluating
from pyro_gpode.models.replay import replay
from pyro_gpode.models.sketch import CONTENT
from pyro_gpode.runtime.randomness import Stream, seeded

TRIAL_DRAWS = 7


def inspect_edits(model: LatentModel, data: Sequences) -> None:
    """Set `model.own_sites` and `model.takes_draws_together`, by running it on a few rows."""
    built_in = (
        type(part).__module__.startswith(("pyro_gpode.", "torch.")) for part in model.modules()
    )
    if all(built_in) and not (model.edits(*HOOKS) or model.starts_at_first_row):
        return
    try:
        _inspect(model, model.batch(data))
    except FilterObstacle as obstacle:
        model.give_up_filter(obstacle)
        _inspect(model, model.batch(data))


def _inspect(model: LatentModel, everything: Batch) -> None:
    trial = model.under_prior().unchecked()
    with (
        torch.no_grad(),
        evaluating(trial),
        seeded(0, Stream.FIRST_CALL),
        pyro.poutine.block(),
        pyro.get_param_store().scope(),
        pyro.validation_enabled(False),
    ):
        small, larger = _few_rows(everything, 2, 2), _few_rows(everything, 3, 5)
        sites, others = _found_sites(trial, small), _found_sites(trial, larger)
        for name in sorted(sites.keys() | others.keys()):
            shapes = [found[name].centre.shape for found in (sites, others) if name in found]
            if len(shapes) < 2 or shapes[0] != shapes[1]:
                raise UsageError(
                    f"The site {name!r} changes with the rows or sequences of the batch. A site "
                    "may be global, or lie in `batch.plate()` with one value for each sequence."
                )
        model.own_sites = sites | model.subjects.separate
        if model.edits(*HOOKS) or not model.starts_at_first_row:
            model.takes_draws_together = _takes_draws_together(trial, larger)
    if not model.takes_draws_together:
        warnings.warn(
            f"{type(model).__name__} does not broadcast over several draws, so it runs them one "
            "at a time, which is slow. With several draws, a global scalar site is `(draw, 1)`, "
            "so `site[..., None]` multiplies `batch.t`, and `site[..., None, None]` a path.",
            stacklevel=1,
        )


def _few_rows(everything: Batch, sequences: int, rows: int) -> Batch:
    owner = torch.arange(sequences, device=everything.t.device) % len(everything)
    start = everything.start[owner]
    return everything.cut(owner, start, torch.minimum(start + rows, everything.lengths[owner]))


def _found_sites(model: LatentModel, batch: Batch) -> dict[str, OwnSite]:
    with _Finding(model, batch) as finding:
        model(batch)
    for name in ("obs", *model.state_sites):
        if name not in finding.seen:
            raise UsageError(f"The model's forward has no site {name!r}, which forecasts need.")
    return finding.sites


class _Finding(Messenger):
    """Describes each new site, and holds it at its prior's median for the sites after it."""

    def __init__(self, model: LatentModel, batch: Batch) -> None:
        super().__init__()
        self.batch, self.is_fitted = batch, model.plan.from_laplace
        self.known = {*model.process.event_shapes, *model.state_sites, "segments"}
        self.known |= {CONTENT} if model.coding else set()
        self.known |= set(model.subjects.separate)
        self.sites: dict[str, OwnSite] = {}
        self.seen: set[str] = set()

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name = message["name"]
        self.seen.add(name)
        if name == "obs" and not message["infer"].get("is_auxiliary"):
            self.batch.require_targets(message["value"])
        if name in self.known or message["is_observed"] or site_is_subsample(message):
            return
        # A Laplace fit changes the sizes of the earlier sites, which must not move this one.
        with seeded(0, Stream.FIRST_CALL) if self.is_fitted else nullcontext():
            site = self.sites[name] = _described(name, message)
        value = site.transform(site.centre).expand(message["fn"].shape())
        message.update(value=value, done=True)


def _described(name: str, message: dict[str, Any]) -> OwnSite:
    prior, frames = message["fn"], message["cond_indep_stack"]
    if prior.support.is_discrete:
        raise UsageError(
            f"The site {name!r} is discrete, and guides and NUTS here need gradients. Sum it out, "
            "or use a continuous site."
        )
    whole = all(
        frame.dim == -1 and (frame.name == "sequences" or frame.size == frame.full_size)
        for frame in frames
    )
    if not whole or len(prior.batch_shape) != len(frames):
        raise UsageError(
            f"The site {name!r} has the batch shape {tuple(prior.batch_shape)}. It may lie in one "
            "plate: `batch.plate()`, or your own without subsampling. Declare its other axes with "
            "`.to_event()`."
        )
    per_sequence = any(frame.name == "sequences" for frame in frames)
    plate = (frames[0].name, frames[0].size) if frames and not per_sequence else None
    return OwnSite.from_prior(prior, per_sequence, plate)


def _takes_draws_together(model: LatentModel, batch: Batch) -> bool:
    """Whether several draws at once give what they give one by one."""
    blind = batch.blind()
    draws = [pyro.poutine.trace(model).get_trace(blind) for _ in range(TRIAL_DRAWS)]
    names = [name for name in draws[0].stochastic_nodes if name != "obs"]
    names = [name for name in names if not site_is_subsample(draws[0].nodes[name])]
    values = {name: torch.stack([draw.nodes[name]["value"] for draw in draws]) for name in names}

    def locations(some: slice, together: bool) -> Tensor:
        model.takes_draws_together = together
        chosen = {name: value[some] for name, value in values.items()}
        return replay(model, blind, chosen, drift_only=True).emission.location

    try:
        apart = torch.cat([locations(slice(k, k + 1), False) for k in range(TRIAL_DRAWS)])
    except NotImplementedError:
        raise UsageError(
            "The distribution of the site 'obs' needs a mean and a variance. For heavy tails use "
            "a StudentT with more than 2 degrees of freedom."
        ) from None
    try:
        together = locations(slice(None), True)
    except (RuntimeError, ValueError, IndexError):
        return False
    return together.shape == apart.shape and torch.allclose(together, apart, 1e-2, 1e-2, True)
