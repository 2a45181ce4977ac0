"""Find out what a program does besides the usual, by running it at random values."""

from __future__ import annotations

from dataclasses import dataclass, replace

import pyro
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, UsageError
from pyro_gpode.fields.drawn import Affine
from pyro_gpode.fields.free_values import OwnSite, places_of, size_of
from pyro_gpode.fields.priors import is_standard_normal
from pyro_gpode.fitting.laplace.emitted import normal_priors
from pyro_gpode.fitting.laplace.program import Program, Run
from pyro_gpode.kernels.structured import DAMPING
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import HOOKS, STATE_SITES
from pyro_gpode.models.decoders import Identity
from pyro_gpode.models.dynamics import Dynamics
from pyro_gpode.models.likelihoods import Gaussian, Poisson, StudentT
from pyro_gpode.models.noise_sites import GROWING, LOADINGS, PROCESS, STEADY
from pyro_gpode.models.own_modules import copied
from pyro_gpode.models.sde_dynamics import SDE
from pyro_gpode.runtime.randomness import Stream, seeded

PRECISIONS = ((torch.float64, 1e-6), (torch.float64, 1e-3), (torch.float32, 1e-3))
"""With the step of a difference in each. A program may hold constants in single precision."""

MOST_UNKNOWNS, MOST_OWN = 2000, 40
"""The global unknowns that a dense curvature can hold, and a sequence's own."""

MOST_FREE_LEVELS = 6
"""The noise of more channels is fitted with the decoder, given the path."""

TRIED_POINTS, TRIED_VALUES = 128, 200_000

BUILT_IN = Dynamics, SDE


def program_of(model: LatentModel, data: Sequences) -> Program | None:
    """None if it only sums its terms, and measures its first coordinates by its likelihood."""
    plan = model.plan
    is_usual = type(model.decoder) is Identity and _has_usual_noise(model)
    if is_usual and not (model.edits(*HOOKS) or plan.physics or plan.state_prior):
        return None
    with seeded(0, Stream.FIRST_CALL), pyro.poutine.block():
        for dtype, nudge in PRECISIONS:
            try:
                probe = _Probe.from_model(model, data, dtype, nudge)
                if probe.has_derivatives():
                    return probe.program_as_found()
            except (RuntimeError, UsageError):
                if dtype is PRECISIONS[-1][0]:
                    raise
    raise LaplaceObstacle("the program's rates or measurements have no derivatives")


def _has_usual_noise(model: LatentModel) -> bool:
    kind = type(model.likelihood)
    return kind is Poisson or (kind in (Gaussian, StudentT) and STEADY in model.process.hyperpriors)


@dataclass(frozen=True)
class _Answers:
    rates: Tensor
    locations: Tensor
    starts: Tensor
    """The first states, and the centres of the priors in the plate."""
    scores: Tensor
    run: Run

    def moves_from(self, other: _Answers) -> bool:
        return not all(map(_same, self.means, other.means))

    @property
    def means(self) -> tuple[Tensor, ...]:
        return self.rates, self.locations, self.starts


@dataclass(frozen=True)
class _Probe:
    """A program that takes all its sites for unknowns, and one draw of all that it is given."""

    program: Program
    rows: Batch
    points: Batch
    """First rows of sequences, under which the field is asked at the `arguments`."""
    arguments: tuple[Tensor, Tensor]
    free: Tensor
    own: Tensor
    path: Tensor

    @classmethod
    def from_model(
        cls, model: LatentModel, data: Sequences, dtype: torch.dtype, nudge: float
    ) -> _Probe:
        model = copied(model)[0].cpu().to(dtype).eval().unchecked().under_prior()
        model = model.with_plan(replace(model.plan, segment=None))
        model.filters, model.process.num_features, model.estimates = False, 0, {}
        model.process.other_noise = {}  # a decoder is fitted at its estimate
        model.process.signs = None  # they are imposed on the fit's Gaussian
        rows = replace(model.batch(data), scored=False)
        rows = rows.select(slice(max(1, TRIED_VALUES // rows.y[0].numel())))
        with pyro.get_param_store().scope() as store, pyro.validation_enabled(False):
            sites = pyro.poutine.trace(model).get_trace(rows.head(1)).nodes
        first = {k: OwnSite.from_prior(sites[k]["fn"], True) for k in STATE_SITES if k in sites}
        shared = model.global_sites_described
        scored = (
            site for site in sites.values() if site["type"] == "sample" and site["is_observed"]
        )
        has_factors = any(not site["infer"].get("_deterministic") for site in scored)
        fixed = {name: site.typical[0].to(dtype) for name, site in shared.items()}
        shared = {k: v for k, v in shared.items() if k not in (STEADY, GROWING, PROCESS, LOADINGS)}
        if size_of(model.sequence_sites) > MOST_OWN:
            raise LaplaceObstacle(f"each sequence has more than {MOST_OWN} unknowns of its own")
        program = Program(model, rows, nudge, fixed, store, shared, {}, model.sequence_sites, first)
        program = replace(program, has_factors=has_factors)

        owners, times = torch.randint(len(rows), (TRIED_POINTS,)), torch.rand(TRIED_POINTS)
        times = (times * rows.lengths[owners]).long()
        inputs = model.forcing.schedule(rows.t, rows.u).seen[owners, times]

        def drawn(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.float64).to(dtype) / 2

        def states(*shape: int) -> Tensor:
            values = drawn(1, *shape, model.plan.latent_dim)
            return 1 + values / 4 if model.scaling.state_scale else 2 * values

        levels = fixed[STEADY].numel() if STEADY in fixed else 1
        return cls(
            program,
            rows,
            rows.cut(owners, 0 * owners, 0 * owners + 1),
            (states(TRIED_POINTS), inputs),
            drawn(1, size_of(shared) + levels),
            drawn(1, 1, size_of(program.own | first)),
            states(*rows.t.shape),
        )

    def answers(self) -> _Answers:
        program, rows, points = self.program, self.rows, self.points
        (run,) = program.runs(rows, self.free, self.own.expand(1, len(rows), -1), self.path)
        own = self.own.expand(1, len(points), -1)
        (pointwise,) = program.runs(points, self.free, own, self.arguments[0][:, :, None])
        starts = torch.cat([run.state, normal_priors(program, run)[0]], -1)
        scores = run.emission.distribution.log_prob(rows.y)[:, rows.mask]
        rates = pointwise.field(*self.arguments).expand_as(self.arguments[0])
        return _Answers(rates, run.emission.location, starts, scores, run)

    @torch.no_grad()
    def has_derivatives(self) -> bool:
        """Whether a difference hardly depends on its step."""
        base, slopes = self.answers(), []
        for step in (self.program.nudge, 3 * self.program.nudge):
            arguments = self.arguments[0] + step, self.arguments[1]
            parts = {name: getattr(self, name) + step for name in ("free", "own", "path")}
            moved = replace(self, arguments=arguments, **parts).answers()
            changes = [
                after - before for after, before in zip(moved.means, base.means, strict=True)
            ]
            slopes.append([change.nan_to_num(0, 0, 0) / step for change in changes])
        return all(
            ((short - long).abs() <= 0.05 * (short.abs() + long.abs()) + 1e-4).double().mean() > 0.8
            for short, long in zip(*slopes, strict=True)
        )

    def program_as_found(self) -> Program | None:
        program, model = self.program, self.program.model
        with torch.no_grad():
            self._refuse_other_rows()
            base, weights = self.answers(), [term.site for term in model.process.terms]
            weights += [DAMPING] * model.process.is_damped
            if type(base.run.dynamics) not in BUILT_IN:
                raise LaplaceObstacle("the program solves its equations in a way of its own")
            moving = {k: v for k, v in program.shared.items() if self._with(k).moves_from(base)}
            added = base.rates - self._of_terms(base)
            others = (self._with(site) for site in weights)
            is_sum = all(_same(one.rates - self._of_terms(one), added) for one in others)
            begins, emits, may_grow = self._begins(base), not self._is_direct(0), self._is_direct(1)
        # The fit finds the hyperparameters by itself, and the weights of terms that are only added.
        hidden = {name for term in model.process.terms for name in term.hyperpriors}
        shared = {k: v for k, v in moving.items() if k not in hidden | set(weights * is_sum)}
        spreads = {k: v for k, v in program.shared.items() if k not in {*moving, *hidden, *weights}}
        parameters, decoding = self._estimates()
        reads_terms = bool(moving.keys() & set(weights))
        room = MOST_UNKNOWNS - size_of(shared)
        if room < 0 or sum(value.numel() for value in parameters.values()) > room:
            if room < 0 or not reads_terms:
                raise LaplaceObstacle(f"the program has more than {MOST_UNKNOWNS} unknowns")
            parameters = {}  # they stay as they are, until SVI trains them
        has_rest = bool(parameters) or not (is_sum and _same(added, 0 * added))
        if not (has_rest or begins or emits or program.has_factors) and may_grow:
            return None
        known = model.process.field(base.run.sites).terms.keys() - {"physics"}
        return replace(
            program,
            shared=shared,
            spreads=spreads,
            parameters=parameters,
            decoding=decoding,
            terms=tuple(known) if is_sum and has_rest else (),
            adds_terms=is_sum or not reads_terms,
            reads_terms=reads_terms,
            has_rest=has_rest,
            emits=emits,
            begins=begins,
            may_grow=may_grow,
            has_steady_noise=not emits
            or self.free.shape[1] - size_of(program.shared) <= MOST_FREE_LEVELS,
        )

    def _with(self, site: str) -> _Answers:
        """With another value of one site."""
        free, place = self.free.clone(), places_of(self.program.shared)[site]
        free[:, place] += torch.rand_like(free[:, place]) / 2 + 0.1
        return replace(self, free=free).answers()

    def _of_terms(self, answers: _Answers) -> Tensor:
        field = self.program.model.process.field(answers.run.sites)
        terms = {name: parts for name, parts in field.terms.items() if name != "physics"}
        zero = Affine(self.free.new_zeros(1, self._size + 1, self.program.model.process.outputs))
        return replace(field, terms=terms | {"zero": (zero,)})(*self.arguments)

    @property
    def _size(self) -> int:
        return sum(part.shape[-1] for part in self.arguments)

    def _refuse_other_rows(self) -> None:
        path = self.path.clone()
        path[:, :, ::2] += 0.5
        before, after = (
            one.answers().locations[:, :, 1::2] for one in (self, replace(self, path=path))
        )
        if not _same(before, after):
            raise LaplaceObstacle("a row's measurement depends on the states of other rows")

    def _begins(self, base: _Answers) -> bool:
        first = self.program.first
        if self.program.own or not first:
            return True
        drawn = [site.at(self.own[..., places_of(first)[name]])[0] for name, site in first.items()]
        is_standard = all(is_standard_normal(base.run.priors[name]) for name in first)
        return not (is_standard and _same(base.run.state, torch.cat(drawn, -1)))

    def _is_direct(self, growth: float) -> bool:
        """Whether it is the likelihood around the first coordinates, with so much growing noise."""
        model, rows = self.program.model, self.rows
        if not _has_usual_noise(model) or rows.y.shape[2] > model.process.outputs:
            return False
        grows = getattr(model.likelihood, "grows", torch.zeros(())).fill_(growth)
        answers, locations = self.answers(), self.path[..., : rows.y.shape[2]]
        if model.scaling.season_weights:
            locations = locations + model.scaling.season(rows.t).to(locations)
        sites = answers.run.sites if STEADY in answers.run.sites else None
        usual = model.likelihood.given(sites)(locations).log_prob(rows.y)[:, rows.mask]
        grows.zero_()
        return _same(answers.scores, usual)

    @torch.enable_grad()
    def _estimates(self) -> tuple[dict[str, Tensor], tuple[str, ...]]:
        """The first values of those that move a rate, and the names of those that only decode."""
        self.program.model.process.requires_grad_(False)
        found = {k: v for k, v in self.program.estimates().items() if v.requires_grad}
        answers = self.answers()

        def reaching(values: Tensor) -> list[str]:
            if not (found and values.requires_grad):
                return []
            parts = torch.autograd.grad(
                values.sum(), list(found.values()), None, True, allow_unused=True
            )
            return [name for name, part in zip(found, parts, strict=True) if part is not None]

        of_rates = {name: found[name].detach().clone() for name in reaching(answers.rates)}
        return of_rates, tuple(name for name in reaching(answers.scores) if name not in of_rates)


def _same(one: Tensor, other: Tensor) -> bool:
    tolerance = 100 * torch.finfo(one.dtype).eps ** 0.75
    return torch.allclose(one, other.to(one).expand_as(one), tolerance, tolerance, equal_nan=True)
