"""Find the sample sites that a user's edit adds, and refuse the edits that cannot be honoured."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import FilterObstacle, UsageError
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.replay import replay
from pyro_gpode.randomness import Stream, seeded

if TYPE_CHECKING:
    from pyro_gpode.models.base import LatentModel

HOOKS = ("forward", "sample_field", "sample_state", "field", "dynamics", "decode", "emit")
PRIOR_DRAWS = 201
QUARTILE_RANGE = 1.349
"""Of a standard normal. Unlike a standard deviation, it exists for every prior."""

TRIAL_DRAWS = 7


@dataclass(frozen=True)
class OwnSite:
    """Guides work on its free values: unconstrained, and standardized by its prior."""

    per_sequence: bool
    transform: Transform
    """From unconstrained values to the site's own."""
    centre: Tensor
    spread: Tensor
    event_dim: int
    plate: tuple[str, int] | None
    """The name and size of a plate of the user's own that it lies in."""

    @classmethod
    def of(
        cls, prior: Distribution, per_sequence: bool, plate: tuple[str, int] | None = None
    ) -> OwnSite:
        """From draws of the prior, whose batch axis, if it is per sequence, is passed over."""
        transform = biject_to(prior.support)
        draws = transform.inv(prior.sample((PRIOR_DRAWS,)))
        draws = draws[:, 0] if per_sequence and prior.batch_shape else draws
        low, centre, high = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), 0)
        spread = (high - low) / QUARTILE_RANGE
        return cls(per_sequence, transform, centre, spread, len(prior.event_shape), plate)

    @property
    def size(self) -> int:
        return self.centre.numel()

    def at(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The value at `(..., size)`, and the map's log-Jacobian for each of its events."""
        centre, spread = self.centre.to(free), self.spread.to(free)
        leading = free.shape[:-2] if self.plate else free.shape[:-1]  # the plate takes that axis
        unconstrained = centre + spread * free.reshape((*leading, *centre.shape))
        value = self.transform(unconstrained)
        events = value.shape[: value.dim() - self.event_dim]
        curving = self.transform.log_abs_det_jacobian(unconstrained, value).reshape((*events, -1))
        stretching = spread.log().expand_as(unconstrained).reshape((*events, -1))
        return value, curving.sum(-1) + stretching.sum(-1)


def inspect_edits(model: LatentModel, data: Sequences) -> None:
    """Set `model.own_sites` and `model.takes_draws_together`, by running it on a few rows."""
    built_in = (
        type(part).__module__.startswith(("pyro_gpode.", "torch.")) for part in model.modules()
    )
    if all(built_in) and not model.edits(*HOOKS) and model.population is None:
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
        model.own_sites = sites | (model.population.separate if model.population else {})
        if model.population is None or model.edits(*HOOKS):
            model.takes_draws_together = _takes_draws_together(trial, larger)
    if not model.takes_draws_together:
        warnings.warn(
            f"{type(model).__name__} does not broadcast over several draws, so it runs them one "
            "at a time, which is slow. Index sites from the right, as in `site[..., None, None]`.",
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
        self.batch, self.known = (
            batch,
            {*model.process.event_shapes, *model.state_sites, "segments"},
        )
        self.known |= set(model.population.separate if model.population else ())
        self.sites: dict[str, OwnSite] = {}
        self.seen: set[str] = set()

    def _pyro_sample(self, message: dict[str, Any]) -> None:
        name = message["name"]
        self.seen.add(name)
        if name == "obs" and not message["infer"].get("is_auxiliary"):
            self.batch.require_targets(message["value"])
        if name in self.known or message["is_observed"] or site_is_subsample(message):
            return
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
    return OwnSite.of(prior, per_sequence, plate)


def _takes_draws_together(model: LatentModel, batch: Batch) -> bool:
    """Whether several draws at once give what they give one by one."""
    blind = replace(batch, context=torch.zeros_like(batch.context), scored=False)
    draws = [pyro.poutine.trace(model).get_trace(blind) for _ in range(TRIAL_DRAWS)]
    names = [name for name in draws[0].stochastic_nodes if name != "obs"]
    names = [name for name in names if not site_is_subsample(draws[0].nodes[name])]
    values = {name: torch.stack([draw.nodes[name]["value"] for draw in draws]) for name in names}

    def locations(some: slice, together: bool) -> Tensor:
        model.takes_draws_together = together
        chosen = {name: value[some] for name, value in values.items()}
        return replay(model, blind, chosen, Dynamics.drift_paths).emission.location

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
