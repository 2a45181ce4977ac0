"""Put the Laplace fit's mode into a model, and leave its Gaussian there for the guide."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fields.free_values import OwnSite, at, free_of, places_of, size_of
from pyro_gpode.fields.terms import Term
from pyro_gpode.fitting import last_layer
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.laplace import prior
from pyro_gpode.fitting.laplace.bases import MOST_CANDIDATES, Bumps, Coupled, inducing_of
from pyro_gpode.fitting.laplace.checks import is_law
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.starts.signs import given_signs, place_signs
from pyro_gpode.fitting.starts.slopes import for_guides
from pyro_gpode.guides.hyperparameters import Conditional
from pyro_gpode.kernels import RBF, Polynomial
from pyro_gpode.kernels.structured import DAMPING
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.base import Fitted
from pyro_gpode.models.likelihoods import Gaussian
from pyro_gpode.models.noise_sites import GROWING, LOADINGS, PRIOR_SPREAD, PROCESS, STEADY, USUAL

Array = np.ndarray

NEGLIGIBLE = 1e-6
"""The spread of a term that was asked for, and that the evidence does not want."""

HELD = 1e-12
"""That of a weight that the fit holds at 0."""

REACH = 1.5
"""A polynomial that only imitates a curve levels off at this multiple of the data's extent.
Further out it would be wrong, and would throw paths off to infinity."""

CEILING = 2.0
"""And at this multiple of its largest value along the path. Its terms may cancel only there."""

UNSEEN_REACH = 2.33
"""Process noise that the data neither shows nor rules out keeps its prior's shape. The level that
would just have shown lies so many of that prior's spreads up, and 1% of the draws stop there."""

RESIDUAL_SHARE = 0.2
"""Along the data, the GP's variance between inducing points adds at most this to process noise."""

CURVATURE_STEP = 0.05
"""In spreads of a hyperparameter's prior."""


@torch.no_grad()
def start_from_mode(
    model: LatentModel, data: Sequences, survey: Survey, lift: Array, mode: Mode, may_be_law: bool
) -> None:
    point, noise, process = mode.point, mode.point.noise, model.process
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    start_field(model, mode, levels_off=not (may_be_law and is_law(point)))
    if isinstance(likelihood := model.likelihood, Gaussian) and STEADY in process.hyperpriors:
        likelihood.start_at(torch.tensor(noise.values[noise.places[0]]).exp())
        if GROWING in process.hyperpriors:
            likelihood.grows.copy_(torch.tensor(noise.free[noise.places[1]]))
    if isinstance(model, GPSDE):
        _start_diffusion(model, mode)
    take_estimates(model, point)
    _start_last_layer_posterior(model, point)
    model.gaussian, model.bends = gaussian_of(model, mode), mode.bends
    if process.signs is not None:
        place_signs(model, torch.tensor(point.steps.arguments))
        model.gaussian = given_signs(model, model.global_sites_described, *model.gaussian)

    series, values = point.timeline.series, at(model.global_sites_described, model.gaussian[0])
    start = for_guides(
        model,
        data,
        survey,
        lift,
        {t.site: values[t.site].to(process.like).cpu() for t in process.terms},
    )
    assert series.places is not None
    is_fitted = np.isfinite(series.y).any(-1)
    index, known = tuple(series.places[is_fitted].T), torch.zeros(data.t.shape, dtype=torch.bool)
    path = point.smoothed.path[point.timeline.row_nodes[is_fitted], -point.steps.states :]
    start.states[index], known[index] = torch.tensor(path).to(start.states), True
    model.start = replace(start, fitted_rows=known)

    scored = np.isfinite(model.scaling.select(data.y)).sum()
    is_whole = len(point.timeline.values) == scored
    frozen = tuple(
        name
        for name in trained
        if name in dict(model.named_parameters()) and not model.get_parameter(name).requires_grad
    )
    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    evidence = log_evidence_of(model, mode) if is_whole else None
    model.fitted_to = Fitted(
        data.fingerprint, type(model), tensors, frozen, evidence, bool(mode.converged)
    )


def log_evidence_of(model: LatentModel, mode: Mode) -> float:
    """A learned decoder's loadings are charged as in Schwarz's criterion."""
    loadings = math.prod(model.process.event_shapes.get(LOADINGS, (0,)))
    of_signs = 0.0 if model.process.signs is None else float(model.process.signs.log_odds)
    charge = loadings / 2 * math.log(mode.point.timeline.row_nodes.size)
    return float(mode.log_evidence + mode.quiet_lead + of_signs - charge)


@torch.no_grad()
def start_field(model: LatentModel, mode: Mode, levels_off: bool) -> None:
    """`levels_off` stops a polynomial from growing beyond the data."""
    point, process = mode.point, model.process
    gps = [inducing_of(term.basis)[0] for term in point.prior.terms if term.asked.is_gp]
    count = max(
        map(len, gps),
        default=model.plan.num_inducing if model.keeps_inducing_count else 1,
    )
    for term in process.terms if point.program is None or point.program.adds_terms else ():
        _start_term(term, point.prior.named(term.name), count)
        if isinstance(term.kernel, Polynomial) and point.prior.named(term.name):
            _limit(term, mode, levels_off)
    if process.linear_mean is not None and point.prior.centre is not None:
        process.linear_mean.copy_(torch.tensor(point.prior.centre).T)
    process.requires_grad_(False)  # a change would move the field off its guide's ridges


def gaussian_of(model: LatentModel, mode: Mode) -> tuple[Tensor, Tensor]:
    """The mean of the global sites' free values, and a lower triangular root. What the fit lacks
    keeps its prior."""
    point, noise, sites = mode.point, mode.point.noise, model.global_sites_described
    size = size_of(sites)
    places = {name: np.arange(size)[place] for name, place in places_of(sites).items()}
    centre, root = np.zeros(size), np.eye(size)

    weights = flat_places(model, point, places)
    drawn = slice(len(weights))  # point estimates come last
    centre[weights] = (point.weights / point.prior.spreads)[drawn]
    root[np.ix_(weights, weights)] = _lower(mode.weights_root[drawn])

    levels = np.full(len(noise.values), -1)
    for site, place in zip((STEADY, GROWING, PROCESS), noise.places, strict=False):
        levels[place] = places.get(site, [-1])[0] + np.arange(place.stop - place.start) * (
            site in places
        )
    spreads = point.program.spreads if point.program else {}
    levels[noise.places[4]] = [k for name in spreads for k in places[name]]
    is_site, (middle, spread) = noise.free & (levels >= 0), noise.prior
    levels, rows = levels[is_site], mode.noise_root[is_site[noise.free]] / spread[is_site, None]
    centre[levels] = ((noise.values - middle) / spread)[is_site]
    root[np.ix_(levels, levels)] = lower = _lower(rows)
    # Under process noise, the channels' damping trades off with their measurement noise.
    if noise.drives and len(levels) and point.steps.states == point.timeline.series.channels:
        changes = lower.T @ np.diag(spread)[is_site]
        responses = np.transpose([mode.response(change) for change in changes])
        root[np.ix_(weights, levels)] = responses[drawn]
    _add_decoder(point, places, centre, root)
    return _with_hyperparameters(
        model, point, sites, torch.tensor(centre), torch.tensor(_lower(root))
    )


def flat_places(model: LatentModel, point: Point, places: dict[str, Array]) -> Array:
    """Where each of the fit's weights lies among the sites' free values."""
    found, terms = [np.zeros(0, int)], {term.name: term for term in model.process.terms}
    for term in point.prior.terms:
        own = terms[term.asked.name]
        if isinstance(term.basis, Coupled):
            found.append(places[own.site][: term.basis.size])
        else:  # the fit holds them output by output, and the model function by function
            by_output = places[own.site].reshape(own.shape).T[:, : term.basis.size]
            found.append(by_output[term.free[term.asked.acts_on]])
    if point.prior.dampings:
        found.append(places[DAMPING])
    return np.concatenate(
        [*found, *(places[name] for name in (point.program.shared if point.program else ()))]
    )


def _lower(root: Array) -> Array:
    """The Cholesky factor of `root @ root.T`, without the rounding of that product."""
    upper = np.asarray(np.linalg.qr(root.T, "r")) if len(root) else np.zeros((0, 0))
    return upper.T * np.sign(upper.diagonal())


def _add_decoder(point: Point, places: dict[str, Array], centre: Array, root: Array) -> None:
    """Given the path, each channel is a regression of its own."""
    timeline, noise = point.timeline, point.noise
    variances = np.exp(2 * noise.values[noise.places[0]])
    if STEADY in places and not noise.free[noise.places[0]].any():
        counts = np.bincount(timeline.channels % len(variances), minlength=len(variances))
        centre[places[STEADY]] = (np.log(variances) / 2 - math.log(USUAL)) / PRIOR_SPREAD
        root[places[STEADY], places[STEADY]] = (1 + 2 * counts * PRIOR_SPREAD**2) ** -0.5
    if LOADINGS not in places:
        return
    design = np.pad(point.states[:, : noise.outputs], [(0, 0), (0, 1)], constant_values=1)
    for channel, own in enumerate(places[LOADINGS].reshape(design.shape[1], -1).T):
        rows = design[timeline.nodes[timeline.channels == channel]]
        precision = rows.T @ rows / variances[channel % len(variances)] + np.eye(len(own))
        root[np.ix_(own, own)] = np.linalg.cholesky(np.linalg.inv(precision))


def _start_last_layer_posterior(model: LatentModel, point: Point) -> None:
    posterior = model.last_layer_posterior
    if posterior is None or not posterior.covers(model.decoder):
        return
    timeline, noise = point.timeline, point.noise
    positions = torch.tensor(point.states[np.unique(timeline.nodes), : noise.outputs])
    counts = np.bincount(timeline.channels, minlength=len(posterior.scales)).clip(1)
    scales = np.exp(noise.values[noise.places[0]]) * np.sqrt(len(positions) / counts)
    posterior.scales.copy_(torch.tensor(scales))
    posterior.root.copy_(last_layer.posterior_root(model.decoder, positions, posterior.scales))


def _with_hyperparameters(
    model: LatentModel, point: Point, sites: dict[str, OwnSite], centre: Tensor, root: Tensor
) -> tuple[Tensor, Tensor]:
    """Those that have a prior lie where the search left them, as widely as the evidence allows."""
    if (conditional := Conditional.from_process(model.process, sites)) is None:
        return centre, root
    places, count = places_of(sites), size_of(conditional.sites)
    for term in model.process.terms:
        if (found := point.prior.named(term.name)) is None:
            continue
        for name in term.hyperpriors:
            is_variance = name.startswith("variance")
            value = found.variances.max() if is_variance else inducing_of(found.basis)[1]
            centre[places[name]] = free_of({name: sites[name]}, {name: torch.tensor(value)})
    device = model.process.like.device
    first, mean, lower = (
        part.to(device) for part in (centre[:count], centre[count:], root[count:, count:])
    )
    for place in conditional.places:
        steps = torch.tensor([-1, 0, 1])[:, None] * CURVATURE_STEP * torch.eye(count)[place]
        below, middle, above = conditional(first + steps.to(first), first, mean, lower)[2].tolist()
        root[place, place] = (1 + max(0, 2 * middle - below - above) / CURVATURE_STEP**2) ** -0.5
    return centre, root


def _start_term(term: Term, found: prior.TermPrior | None, count: int) -> None:
    """All GPs have `count` inducing points. Any that one does not need repeat its others."""
    if term.noise_shape:
        points = (
            term.points.detach().cpu().numpy() if found is None else inducing_of(found.basis)[0]
        )
        term.place(torch.tensor(points[np.arange(count) % len(points), : term.inputs]))
    if found is not None and term.noise_shape and "lengthscale" in term.logs:
        lengthscale = inducing_of(found.basis)[1][: term.inputs]
        term.logs["lengthscale"].copy_(torch.tensor(lengthscale).log())
    if found is None or found.asked.is_tied:
        variance = NEGLIGIBLE**2 if found is None else found.variances.max()
        term.logs.get("variance", torch.zeros(())).fill_(math.log(variance))
        term.logs.get("relevance", torch.zeros(())).zero_()
        return
    log_spreads = torch.tensor(found.variances[found.asked.acts_on].T).clamp(min=HELD**2).log() / 2
    term.logs["variance"].zero_()
    term.logs["relevance"].copy_(log_spreads[0] if term.noise_shape else log_spreads)


def _limit(term: Term, mode: Mode, levels_off: bool) -> None:
    """A law goes on without limit. The monomials that it lacks get the ceiling all the same: each
    draw has a little of them, which far from the data would throw half of the paths off."""
    point = mode.point
    place = [found.asked.name for found in point.prior.terms].index(term.name)
    polynomial, weights = point.prior.terms[place], point.prior.shaped(point.weights)[place]
    visited = point.steps.along(polynomial.basis)
    values = np.vstack([local.values for local in visited])
    largest = abs(values @ weights.T).max(0)
    if point.timeline.series.knowledge is not None:  # what its map cancels is as wide as the prior
        root = np.zeros((*weights.shape, len(point.weights)))
        root[polynomial.free] = (point.prior.spreads[:, None] * mode.weights_root)[
            point.prior.owners == place
        ]
        some = values[:: len(values) // MOST_CANDIDATES + 1]
        largest += CEILING * np.linalg.norm(some @ root, axis=2).max(1)
    largest = np.maximum(largest, np.sqrt(polynomial.usual.max(1)))
    term.ceiling.copy_(CEILING * torch.tensor(largest[polynomial.asked.acts_on]))
    is_law = np.zeros_like(polynomial.free)
    if levels_off:
        extent = abs(np.vstack([local.x for local in visited])[:, : term.inputs]).max(0)
        term.reach.copy_(REACH * torch.tensor(extent).clamp(min=1))
    else:
        is_law[polynomial.free] = True if polynomial.present is None else polynomial.present
    term.is_law.copy_(torch.tensor(is_law[polynomial.asked.acts_on].T))


def take_estimates(model: LatentModel, point: Point) -> None:
    """SVI leaves them alone: the guide's Gaussian holds only beside these values."""
    if (program := point.program) is None:
        return
    program.set_parameters(point.others)
    found, own = program.estimates(), dict(model.named_parameters())
    for name, statistic in program.model.decoder.named_buffers() if program.emits else ():
        model.decoder.get_buffer(name).copy_(statistic)
    for name in (*program.parameters, *program.decoding):
        if name in own:
            own[name].requires_grad_(False).copy_(found[name])
        else:
            value = torch.distributions.transform_to(program.store["constraints"][name])(
                found[name]
            )
            model.estimates[name] = value.detach().to(model.process.like)


def _start_diffusion(model: GPSDE, mode: Mode) -> None:
    point, noise = mode.point, mode.point.noise
    root, rates = noise.mixing, noise.process_noise**2
    if mode.unseen_process_noise is not None:
        assert model.correlated_noise is not None
        ceiling = USUAL * math.exp(UNSEEN_REACH * PRIOR_SPREAD)
        model.correlated_noise.ceiling.fill_(ceiling)
        root, rates = np.diag(mode.unseen_process_noise) / ceiling, mode.unseen_process_noise**2
    model.hold_noise(torch.tensor(root), time_scale_of(point, rates))
    assert model.correlated_noise is not None
    model.correlated_noise.jump_rate.fill_(point.jumps.rate if point.jumps else 0)
    if point.jumps is not None:
        variances, axes = np.linalg.eigh(point.jumps.covariance[-len(root) :, -len(root) :])
        model.correlated_noise.jump_root.copy_(torch.tensor(axes * np.sqrt(variances.clip(0))))


def time_scale_of(point: Point, rates: Array) -> float:
    """Far from the data, the GP's variance acts as noise that lasts for up to a radian. `rates` are
    the variances that process noise adds in a unit of time."""
    time_scale = 1.0
    for term in (term for term in point.prior.terms if term.asked.is_gp):
        points, lengthscale = inducing_of(term.basis)
        like = term.basis if isinstance(term.basis, Bumps) else Bumps(RBF(), points, lengthscale)
        explained = np.square(like.mixed(like.at(point.steps.arguments).values)).sum(1).mean()
        left = term.variances[:, 0] * (1 - explained)
        time_scale = min(time_scale, RESIDUAL_SHARE * float((rates / left.clip(1e-30)).min()))
    return time_scale
