"""The amortized guide of images: frames are read as codes, and a filter joins them into a path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pyro
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.fields.drawn import DrawnField
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides.reading import SOUND, NetworkReader, Read, SceneReader
from pyro_gpode.guides.states import StateGuide
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.images.base import like
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.models.replay import replay
from pyro_gpode.models.sketch import CONTENT
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import run_filter
from pyro_gpode.solvers.moments import Measurement, Sweep
from pyro_gpode.solvers.sde_steppers import MomentMatching
from pyro_gpode.solvers.smoother import covariances_with_first, smooth
from pyro_gpode.solvers.system import Diffusion, System

LIKE_STARTS = 24
"""One frame does not show the speed, so that of one of the nearest training starts is taken."""

PLACE_WEIGHT, REMEMBERED_SPREAD = 5.0, 0.03
"""A training state is matched so many times more closely in its place than in its speed. It then
stands for the new state, give or take the second."""

SUDDEN = 0.1
"""A larger change of speed from one frame to the next may be a bounce. Speeds are about 1."""


class FilteredCodes(StateGuide):
    """The state depends on the drawn field, as the filter's steps follow that."""

    amortized = True

    def __init__(self, model: LatentModel, data: Sequences) -> None:
        super().__init__(model, data)
        assert model.coding is not None and model.coding.motion is not None
        self.coding, self.motion = model.coding, model.coding.motion
        self.order = self.motion.states.shape[1] * self.coding.objects // self.coding.size
        """It is 2 also where momenta take the place of speeds."""
        self.effects, self.size = model.plan.effects, model.plan.latent_dim
        self.field, self.forcing = partial(_field_of, model), model.forcing
        self.flatten = partial(_by_draw, model)
        max_step = model.plan.max_step / model.scaling.unit
        self.stepper = MomentMatching(max_step, model.plan.backend, False, "linearized")
        self.reader = (NetworkReader if isinstance(self.coding, LearnedCoding) else SceneReader)(
            model
        )

    def sampler_under(self, sites: Sites, batch: Batch) -> Callable[[Batch], None]:
        return partial(self._sample, self.field(self.flatten(sites), batch))

    def _sample(self, field: DrawnField, batch: Batch) -> None:
        rows = batch.between(batch.start, batch.last_context_row + 1)
        read = self.reader(rows)
        self.sample_path(field, rows, read)
        if self.coding.content_size:
            pyro.sample(CONTENT, self.reader.content(rows, read))

    def sample_path(self, field: DrawnField, rows: Batch, read: Read) -> None:
        """The sites from which the model's path follows."""
        loc, variance = self._first_state(field, rows, read)
        loc, scale = self.adjusted(loc, variance.nan_to_num(1).clamp(1e-10, 1).sqrt(), rows)
        self.sample_at(*(part if len(part) > 1 else part[0] for part in (loc, scale)))

    def adjusted(self, loc: Tensor, scale: Tensor, rows: Batch) -> tuple[Tensor, Tensor]:
        """The location and scale to draw from, given the filter's."""
        return loc, scale

    def first_guess(self, rows: Batch) -> Tensor | None:
        """Of the first state, in place of the line through the first two frames."""
        return None

    def _first_state(self, field: DrawnField, rows: Batch, read: Read) -> tuple[Tensor, Tensor]:
        """Its smoothed mean and variance, with their gradients by the encoder's outputs.

        The compiled filter has none, but they are known. For a code `c` with the precision `p`, and
        `B = Cov(z_0, H z_k)`, the mean moves by `B d(p (c - H z_k))` and the variance by `-B^2 dp`.
        """
        with torch.no_grad():
            sweep = self.filtered(field, rows, read)
            means, covariances = smooth(sweep)
            matrix = self.in_state(torch.eye(self.coding.size).to(means), 0)
            slopes = (covariances_with_first(sweep, covariances) @ matrix.T).nan_to_num(0, 0, 0)
            means = means.nan_to_num()
        precisions = read.codes.isfinite() / read.variance
        gradients = precisions * (read.codes.nan_to_num() - means @ matrix.T)
        moved = (slopes @ (gradients - gradients.detach())[..., None]).sum((2, -1))
        narrowed = (slopes.square() @ (precisions - precisions.detach())[..., None]).sum((2, -1))
        return means[:, :, 0] + moved, covariances[:, :, 0].diagonal(dim1=-2, dim2=-1) - narrowed

    def filtered(
        self, field: DrawnField, rows: Batch, read: Read, method: str | None = None
    ) -> Sweep:
        """Over the rows, which begin with a frame of the context."""
        codes, variance, misfit_variances = read
        is_seen, variance = codes.isfinite(), variance.expand_as(codes)
        if (contacts := self.motion.contacts) is not None:
            is_exact = _in_last_flight(contacts, codes.masked_fill(~is_seen, torch.nan), rows.t)
            variance = variance + ~is_exact * (2 * contacts.slack) ** 2
        matrix = self.in_state(torch.eye(codes.shape[-1]).to(codes), 0)
        measurement = Measurement(
            codes.nan_to_num(),
            is_seen,
            rows.context,
            matrix[None, None, None],
            torch.zeros_like(variance[None]),
            variance[None],
        )
        shocks = like(self.motion.shocks, codes).diag()[None]
        system = System(field, Diffusion([], [], codes.new_ones(()), shocks, True))
        sound = is_seen.all(-1) & (misfit_variances[..., 0] < SOUND)
        start = self._first_belief(codes, misfit_variances, sound, rows, field.draws)
        schedule = self.forcing.schedule(rows.t, rows.u)
        stepper = replace(self.stepper, method=method or self.stepper.method)
        return run_filter(system, start, schedule, measurement, stepper)

    def in_state(self, values: Tensor, derivative: int, effects: float = 0.0) -> Tensor:
        """`(..., state)`, with these values of the codes at their positions or their speeds."""
        by_object = values.unflatten(-1, (self.coding.objects, -1))
        own = nn.functional.pad(by_object, (0, self.effects), value=effects).flatten(-2)
        before = derivative * own.shape[-1]
        return nn.functional.pad(own, (before, self.size - before - own.shape[-1]))

    def _first_belief(
        self, codes: Tensor, misfit_variances: Tensor, sound: Tensor, rows: Batch, draws: int
    ) -> Belief:
        """A wide Gaussian around the line through the first two sound frames. The filter is
        linearized there. Without those, a narrow one around a training state that is alike."""
        sequences, t = torch.arange(len(codes), device=codes.device), rows.t
        first = sound.byte().argmax(1)
        is_later = sound & (t > t[sequences, first, None])
        second = is_later.byte().argmax(1)
        gap = (t[sequences, second] - t[sequences, first]).to(codes)[:, None]
        place, speed = (
            codes[sequences, first],
            (codes[sequences, second] - codes[sequences, first]) / gap,
        )
        is_known = (is_later if self.order == 2 else sound).any(1)
        place, speed = place.expand(draws, -1, -1).clone(), speed.expand(draws, -1, -1).clone()
        if not is_known.all():
            misfit_variance = misfit_variances[sequences, first][~is_known]
            place[:, ~is_known], speed[:, ~is_known] = self._remembered(
                place[:, ~is_known], misfit_variance
            )
        spread = torch.where(is_known[:, None], 1, REMEMBERED_SPREAD).expand_as(place[0]).to(codes)
        mean, spreads = self.in_state(place, 0), self.in_state(spread, 0, effects=1)
        if self.order == 2:
            mean, spreads = mean + self.in_state(speed, 1), spreads + self.in_state(spread, 1, 1)
        if (guess := self.first_guess(rows)) is not None:
            mean = torch.where(is_known[:, None], guess, mean)
        return Belief(mean, spreads.square().diag_embed()[None])

    def _remembered(self, codes: Tensor, misfit_variances: Tensor) -> tuple[Tensor, Tensor]:
        """For each of `(draw, sequence, code)`, the place and speed of a training state near it."""
        states, size = like(self.motion.states, codes), self.coding.size // self.coding.objects
        wanted = (codes + misfit_variances.clamp(max=1).sqrt() * torch.randn_like(codes)).reshape(
            -1, size
        )
        wanted = torch.where(wanted.isnan(), torch.randn_like(wanted), wanted)
        speeds, starts = states[:, -size:], states[: self.motion.starts]
        if self.coding.scene.is_phase:  # all angles are alike
            chosen = torch.randint(len(starts), (len(wanted),))
            return wanted.reshape(codes.shape), speeds[chosen].reshape(codes.shape)
        count = min(LIKE_STARTS, max(2, len(starts) // 3))
        near = torch.cdist(wanted, starts[:, :size]).topk(count, largest=False).indices
        chosen = near[torch.arange(len(near)), torch.randint(count, (len(near),))]
        # That start lies a little aside, where its speed may point off the path that codes keep to.
        targets = torch.cat([PLACE_WEIGHT * wanted, speeds[chosen]], 1)
        known = torch.cat([PLACE_WEIGHT * states[:, :size], speeds], 1)
        chosen = torch.cat([torch.cdist(part, known).argmin(1) for part in targets.split(1024)])
        return states[chosen, :size].reshape(codes.shape), speeds[chosen].reshape(codes.shape)


def _by_draw(model: LatentModel, sites: Sites) -> Sites:
    own = {k: sites[k].reshape(-1, *v.typical[0].shape[1:]) for k, v in model.own_sites.items()}
    return model.process.flatten(sites) | own


def _field_of(model: LatentModel, sites: Sites, rows: Batch) -> DrawnField:
    """With any terms that a user's `forward` adds."""
    if not model.edits("forward"):
        return model.field(sites)
    first = rows.select(slice(1)).head(1).blind()
    with torch.random.fork_rng(devices=[]):  # its draws of a state are not used
        dynamics = replay(model.unchecked(), first, model.global_sites(sites)).dynamics
    assert dynamics is not None
    return dynamics.system.field


def _in_last_flight(contacts: Contacts, codes: Tensor, t: Tensor) -> Tensor:
    """`(sequence, time, code)`: the last run of two frames or more that holds no bounce.

    The model's bounce leaves an object a little off its true path. If the frames either side of one
    both counted in full, that would be taken for speed.
    """
    places = codes.nan_to_num().unflatten(-1, (-1, 2))
    sooner = torch.cat([-codes.new_ones(len(contacts.edges)), codes.new_ones(1)])
    touches = contacts.acceleration(places, 0 * places, sooner).flatten(-2).abs() > SUDDEN
    speeds = codes.diff(dim=1) / t.diff()[..., None].to(codes)
    is_kicked = speeds.diff(dim=1).abs() > SUDDEN
    # Of the two intervals beside a kick, that of the bounce covers less ground.
    was_slower = speeds[:, :-1].abs() < speeds[:, 1:].abs()
    bounces = touches[:, :-1] | touches[:, 1:]
    bounces[:, :-1] |= is_kicked & was_slower
    bounces[:, 1:] |= is_kicked & ~was_slower
    flights = nn.functional.pad(bounces.cumsum(1), (0, 0, 1, 0))
    is_free = nn.functional.pad(~bounces & speeds.isfinite(), (0, 0, 1, 0))
    return flights == (flights * is_free).amax(1, keepdim=True)
