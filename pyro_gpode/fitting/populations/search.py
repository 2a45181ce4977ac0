"""The mode of a population's posterior, by Gauss-Newton steps, and the curvature there.

SVI alone would crawl along the ridges on which parameters trade off. Started here, and in
coordinates in which this curvature is round, it only has to correct Laplace's approximation.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import NumericalError, check_size
from pyro_gpode.fields.free_values import at, places_of
from pyro_gpode.fields.priors import on_device
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides.refit import typical_effects
from pyro_gpode.models import LatentModel
from pyro_gpode.models.emission import Decoded
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.models.noise_sites import PRIOR_SPREAD, STEADY, USUAL
from pyro_gpode.models.replay import Replay, replay
from pyro_gpode.models.subjects.mode import PopulationMode, PopulationPoint
from pyro_gpode.runtime import progress
from pyro_gpode.runtime.randomness import Stream, seeded

DIFFERENCE = 1e-5
DAMPINGS = (0.0, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 1e3)
"""Levenberg's factors, which are all tried at once."""

SETTLED = 0.05
"""A change of the log evidence that ends the search."""

RESIDUAL_DRAWS, NARROWING_DRAWS = 7, 64
NARROWINGS = (0, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5)
"""Precisions that may be added to the prior's 1."""

NOISE_REACHES = (1.0, 0.1, 0.01)
"""The log of the noise is searched for on ever finer grids, each so wide to either side."""

VARIANCE_RANGE, FASTEST_CHANGE = (1e-6, 100.0), 3.0
"""A GP term's variance stays within the first, and changes by at most the second in a step."""


class Search:
    """It changes the noise and the GP's variances of its model, which is a copy in float64."""

    def __init__(self, model: LatentModel, batch: Batch, held: set[str]) -> None:
        """`held` names the global sites that stay where they are."""
        self.model, self.population, self.batch = model, model.population, batch
        self.places = places_of(self.population.shared)
        spreads = {spread for _, spread in self.population.varies.values()}
        self.held = held | spreads | {STEADY}  # a mode would put these too low
        self.moving = torch.cat(
            [
                torch.full((site.size,), name not in self.held, device=batch.y.device)
                for name, site in self.population.shared.items()
            ]
        )
        self.mask = batch.mask.expand_as(batch.y)
        remedy = "Use fewer sequences or rows, or lower --num-inducing."
        check_size(len(self.moving) * batch.y.numel(), "The size of the first fit", remedy)

    def run(self, point: PopulationPoint, iterations: int, scales: bool = True) -> PopulationMode:
        """With `scales`, the noise, the spreads and the GP's variances move too."""
        before = -math.inf
        for _ in range(iterations):
            system = _System(self, point)
            if abs(system.mode.evidence - before) < SETTLED or (
                before > -math.inf and progress.is_late(progress.SEARCHING)
            ):
                return system.mode
            before, trials = system.mode.evidence, system.trials()
            costs = self.costs(trials)
            best = int(costs.argmin())
            point = PopulationPoint(trials.shared[best], trials.separate[best])
            point = self._with_scales(point, system) if scales else point
        return _System(self, point).mode

    def marginal(self, mode: PopulationMode) -> PopulationMode:
        """With the global values moved to their mode when the subjects are integrated out.

        The joint mode is off by an amount that more subjects do not shrink, while they do shrink
        the intervals. So one more step follows the slopes averaged over each subject's uncertainty.
        """
        point, count = mode.point, mode.point.separate.shape[-1]
        if not count:
            return mode
        moves = math.sqrt(count) * mode.own_root.movedim(-1, 0)
        try:
            around = [
                _System(self, PopulationPoint(point.shared, point.separate + move))
                for move in (*moves, *-moves)
            ]
            system = _System(self, point)
            system.shared_slope = torch.stack([one.shared_slope for one in around]).mean(0)
            system.own_slope = torch.stack([one.own_slope for one in around]).mean(0)
            trials, undamped = system.trials(), 1 + DAMPINGS.index(0.0)
            moved = _System(
                self, PopulationPoint(trials.shared[undamped], trials.separate[undamped])
            ).mode
        except (NumericalError, torch.linalg.LinAlgError):
            return mode
        return moved if moved.evidence > mode.evidence else mode

    def narrowed(self, mode: PopulationMode) -> PopulationMode:
        """With the loosest directions pulled in, as far as that raises the ELBO.

        Where parameters multiply each other, a ridge bends, and wide draws would leave it.
        """
        precision, point = torch.cholesky_inverse(mode.shared_root), mode.point
        noise = torch.randn(NARROWING_DRAWS, len(precision)).to(precision) * self.moving
        own_noise = torch.randn(NARROWING_DRAWS, *point.separate.shape, 1).to(precision)
        # Each subject is drawn given the global values, by the Gaussian of the normal equations.
        coupling, best = _System(self, point).coupling, (-math.inf, mode)
        for extra in NARROWINGS:
            root = _root_of_inverse(precision + extra * self.moving.diag())
            moves = noise @ root.T
            own_moves = mode.own_root @ own_noise - coupling @ moves[:, None, :, None]
            costs = self.costs(
                PopulationPoint(point.shared + moves, point.separate + own_moves[..., 0])
            )
            bound = float(root.diagonal().log().sum() - costs.mean())
            if bound > best[0]:
                best = bound, replace(mode, shared_root=root)
        return best[1]

    def replayed(
        self, points: PopulationPoint, noise: Sites | None = None
    ) -> tuple[Replay, Tensor]:
        """The model's run at several points, and the subjects' deviations.

        Without `noise` for the prior's draws, each field is its mean given the inducing values.
        """
        self.model.process.num_features = self.model.plan.num_features if noise else 0
        population, model = self.population, self.model
        sites = at(population.shared, points.shared)
        centre, spread = population.hierarchy(sites)
        deviations = (points.separate - centre) / spread
        others = typical_effects(model) | {
            name: site.transform(site.centre)[None].to(centre)
            for name, site in model.own_sites.items()
            if not site.per_sequence
        }
        if STEADY in sites:  # the search keeps it in the likelihood
            sites[STEADY] = cast(Gaussian, model.likelihood).noise.reshape(1, -1)
        values = others | sites | (noise or {}) | at(population.separate, deviations)
        return replay(model, self.batch.blind(), values, drift_only=True), deviations

    def residual_misfit(self, point: PopulationPoint) -> float:
        """What the GP's variance between its inducing points adds to the squared errors. The ELBO
        pays half of it, and it grows in proportion to the variance."""
        terms = [t for t in self.model.process.terms if t.noise_shape and t.site not in self.held]
        if not terms or not self.model.draws_functions:
            return 0.0
        with seeded(0, Stream.MODEL):
            noise = {
                term.noise_site: torch.randn(RESIDUAL_DRAWS, *term.noise_shape).to(point.shared)
                for term in terms
                if term.noise_shape
            }
        mean = self.replayed(point.alone())[0].emission
        drawn = self.replayed(point.alone(RESIDUAL_DRAWS), noise)[0].emission
        squares = (
            mean.slope_and_information(self.batch.y)[1] * (drawn.location - mean.location) ** 2
        )
        return float(squares[:, self.mask].sum(1).nan_to_num(1e12, 1e12).median())

    def costs(self, points: PopulationPoint) -> Tensor:
        """Minus the log posterior, with each subject's prior taken as normal in its free values."""
        run, deviations = self.replayed(points)
        scores = torch.where(self.mask, run.emission.distribution.log_prob(self.batch.y), 0)
        squares = deviations.square().sum((1, 2)) + self.prior_squares(points.shared)
        return (squares / 2 - scores.sum((1, 2, 3))).nan_to_num(math.inf, math.inf, math.inf)

    def prior_squares(self, shared: Tensor) -> Tensor:
        """Twice minus the log prior of `(..., value)`: for a standard normal, the sum of squares.

        A flat prior is far from normal in its tails, and those are where its parameter lies.
        """
        squares, physics = shared.square().sum(-1), self.model.plan.physics
        for name, prior in (physics.priors if physics else {}).items():
            if not isinstance(prior, Normal | LogNormal):
                free = shared[..., self.places[name]]
                value, stretch = self.population.shared[name].at(free)
                density = on_device(prior, free.device).log_prob(value) + stretch
                squares = squares - free[..., 0] ** 2 - 2 * density - math.log(2 * math.pi)
        return squares

    def _with_scales(self, point: PopulationPoint, system: _System) -> PopulationPoint:
        """A step of expectation-maximization for the noise, the spreads and the GP's variances."""
        run, deviations = self.replayed(point.alone())
        shared, population = point.shared.clone(), self.population
        if isinstance(run.emission, Decoded) and hasattr(self.model.likelihood, "log_noise"):
            spread = system.location_spread()
            for reach in NOISE_REACHES:
                self._fit_noise(run.emission.location[0], spread, reach)
        if STEADY in self.places:
            level = cast(Gaussian, self.model.likelihood).noise.flatten()
            shared[self.places[STEADY]] = (level / USUAL).log() / PRIOR_SPREAD
        for name, place in places_of(population.separate).items():
            if name in population.varies:
                site = population.varies[name][1]
                squares, known = (
                    deviations[0, :, place].square().sum(0),
                    system.known[:, place].sum(0),
                )
                scale = population.shared[site].spread.flatten().to(shared)
                free = shared[self.places[site]]
                step = (scale * (squares - known) - free) / (scale**2 * (squares + known) + 1)
                shared[self.places[site]] += step
        variances = system.mode.shared_root.square().sum(1)
        for term in self.model.process.terms:
            if term.site not in self.held and "variance" in term.logs:
                place, log = self.places[term.site], term.logs["variance"]
                # MacKay's rule: the squared size of the values, over how many the data determine.
                determined = (1 - variances[place]).sum().clamp(min=1e-9)
                paid = system.residual_misfit if term.noise_shape else 0
                ratio = shared[place].square().sum() / (determined + paid)
                change = ratio.clamp(1 / FASTEST_CHANGE, FASTEST_CHANGE).log()
                new = (log + change).clamp(*map(math.log, VARIANCE_RANGE))
                shared[place] *= ((log - new) / 2).exp()
                log.copy_(new)
        return PopulationPoint(shared, point.separate)

    def _fit_noise(self, location: Tensor, spread: Tensor, reach: float) -> None:
        likelihood, both = (
            self.model.likelihood,
            torch.stack([location - spread, location + spread]),
        )
        log_noise = likelihood.get_parameter("log_noise")
        trials = [log_noise + step for step in torch.linspace(-reach, reach, 11).tolist()]
        scores = []
        for trial in trials:
            log_noise.copy_(trial)
            each = torch.where(self.mask, likelihood(both).log_prob(self.batch.y), 0).sum((0, 1, 2))
            scores.append(each if log_noise.dim() else each.sum())
        best = torch.stack(scores).nan_to_num(-math.inf).argmax(0, keepdim=True)
        log_noise.copy_(torch.stack(trials).gather(0, best)[0].clamp(min=math.log(1e-4)))


class _System:
    """The normal equations at a point. Subjects are independent given the global values, so one
    difference serves the same value of all of them, and each is eliminated on its own.

    The curvature is `[[shared, cross^T], [cross, own]]`, where `own` has a block for each subject.
    The global values' marginal precision is then `shared - sum of cross^T own^-1 cross`.
    """

    def __init__(self, search: Search, point: PopulationPoint) -> None:
        self.point, moving = point, search.moving
        shared, own = int(moving.sum()), point.separate.shape[-1]
        nudges = DIFFERENCE * torch.eye(1 + shared + own).to(point.shared)
        directions = torch.eye(len(moving)).to(nudges)[moving]
        run, deviations = search.replayed(
            PopulationPoint(
                point.shared + nudges[:, 1 : 1 + shared] @ directions,
                point.separate + nudges[:, None, 1 + shared :],
            )
        )

        def differences(values: Tensor) -> tuple[Tensor, Tensor]:
            slopes = ((values[1:] - values[0]) / DIFFERENCE).nan_to_num(0, 0, 0).flatten(2)
            slopes = slopes.movedim(0, -1)
            return slopes[..., :shared] @ directions, slopes[..., shared:]

        self.shape = search.batch.y.shape
        slope, information = (
            torch.where(search.mask, part[0], 0).flatten(1)[..., None]
            for part in run.emission.slope_and_information(search.batch.y)
        )
        by_shared, by_own = self.slopes = differences(run.emission.location * search.mask)
        prior_by_shared, prior_by_own = differences(deviations)
        deviation = deviations[0, ..., None]
        own_information = by_own.mT @ (information * by_own)
        cross_information, own_slope = by_own.mT @ (information * by_shared), by_own.mT @ slope

        self.own = own_information + prior_by_own.mT @ prior_by_own
        self.cross = cross_information + prior_by_own.mT @ prior_by_shared
        self.own_slope = own_slope + prior_by_own.mT @ deviation
        rows = torch.cat([information.sqrt() * by_shared, prior_by_shared], 1).flatten(0, 1)
        self.shared = rows.T @ rows + torch.eye(len(moving)).to(rows)
        gradient = (by_shared.mT @ slope + prior_by_shared.mT @ deviation).sum(0)[:, 0]
        self.shared_slope = (
            gradient
            + moving * torch.func.grad(search.prior_squares)(point.shared).nan_to_num(0, 0, 0) / 2
        )

        scores = run.emission.distribution.log_prob(search.batch.y)[0][search.mask].sum()
        self.residual_misfit = search.residual_misfit(point)
        squares = (
            deviation.square().sum() + search.prior_squares(point.shared) + self.residual_misfit
        )
        own_root, shared_root, log_volume = self._eliminate(search, prior_by_own)
        parts = own_information, cross_information, own_slope[..., 0]
        evidence = float(scores - squares / 2 + log_volume)
        self.mode = PopulationMode(point, shared_root, own_root, *parts, evidence)

    def _eliminate(self, search: Search, prior_by_own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The roots of a mode, and the log of the posterior's volume over the prior's."""
        own_root = _root_of_inverse(self.own)
        self.known = 1 - (prior_by_own @ own_root).square().sum(-1)
        """`(sequence, own)`: the share of each value's prior variance that the data takes away."""
        self.coupling = own_root @ own_root.mT @ self.cross
        marginal = self.shared - (self.cross.mT @ self.coupling).sum(0)
        population = search.population
        for name, place in places_of(population.separate).items():
            if name in population.varies:
                site = population.varies[name][1]
                scale = population.shared[site].spread.flatten().to(marginal)
                # Each subject that the data pins down tells as much about a spread as one draw.
                counted = self.known[:, place].square().sum(0)
                marginal.diagonal()[search.places[site]] += 2 * counted * scale**2
        if STEADY in search.places:
            counts = search.mask.sum((0, 1)).reshape(population.shared[STEADY].size, -1).sum(1)
            marginal.diagonal()[search.places[STEADY]] += 2 * counts * PRIOR_SPREAD**2
        shared_root = _root_of_inverse(marginal)
        volume = shared_root.diagonal().log().sum() + (prior_by_own @ own_root).slogdet()[1].sum()
        return own_root, shared_root, volume

    def trials(self) -> PopulationPoint:
        """The point itself, and where each damped step leads."""
        shared, separate = [self.point.shared], [self.point.separate]
        for damping in DAMPINGS:
            own, joint = (
                part + damping * part.diagonal(dim1=-2, dim2=-1).diag_embed()
                for part in (self.own, self.shared)
            )
            coupling, alone = (
                torch.linalg.solve(own, part) for part in (self.cross, self.own_slope)
            )
            step = torch.linalg.solve(
                joint - (self.cross.mT @ coupling).sum(0),
                self.shared_slope - (self.cross.mT @ alone).sum(0)[:, 0],
            )
            shared.append(self.point.shared - step)
            separate.append(self.point.separate - alone[..., 0] + coupling @ step)
        return PopulationPoint(torch.stack(shared), torch.stack(separate))

    def location_spread(self) -> Tensor:
        by_shared, by_own = self.slopes
        through_shared = (by_shared - by_own @ self.coupling) @ self.mode.shared_root
        roots = torch.cat([through_shared, by_own @ self.mode.own_root], -1)
        return roots.norm(dim=-1).reshape(self.shape)


def _root_of_inverse(precision: Tensor) -> Tensor:
    """Lower triangular, from the factor of the reversed matrix."""
    factor, failed = torch.linalg.cholesky_ex(precision.flip(-2, -1))
    if failed.any() or not factor.isfinite().all():
        raise NumericalError("The equations blow up at the parameters that were tried.")
    identity = torch.eye(precision.shape[-1]).to(precision)
    return torch.linalg.solve_triangular(factor.flip(-2, -1).mT, identity, upper=False)
