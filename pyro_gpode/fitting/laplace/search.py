"""The whole fit: a smooth beginning, and then the terms and noises that the evidence wants."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import stats

from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.laplace import decoding
from pyro_gpode.fitting.laplace.bases import Monomials, Pairs, Waves
from pyro_gpode.fitting.laplace.first import FromLinear, FromPaths, Guess
from pyro_gpode.fitting.laplace.gp_term import (
    gp_along,
    with_better_lengthscales,
    with_faint_gp,
    with_gp,
)
from pyro_gpode.fitting.laplace.jumps import with_jumps
from pyro_gpode.fitting.laplace.newton import Mode, searched
from pyro_gpode.fitting.laplace.noise import LEAST
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import CURVE_ODDS, Prior, TermPrior
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.timeline import Timeline
from pyro_gpode.fitting.laplace.trials import (
    LONG_SEARCH,
    SHORT_SEARCH,
    WORTHWHILE,
    better_of,
    unless_failed,
)
from pyro_gpode.fitting.laplace.wanted import Asked, Wanted
from pyro_gpode.kernels import Pairwise, Periodic

Array = np.ndarray

QUIET_ODDS = 1.5
"""What process noise has to add to the log evidence. Its wide prior costs about as much again."""

GAUSSIAN_REACH = 1.25
"""In spreads: half the width of a box with a Gaussian's height and mass."""

SAME_SENSORS = 1.5
"""Two fits agree on the measurement noise if its variances differ by less than this factor."""

FIRST_STEPS, DECODING_ROUNDS = 3, 8

MOST_ROWS = 16_000
"""The weights are fitted to so many rows at most."""

MOST_STEPS_PER_ROW = 16

ERROR_PER_VALUE = 0.005
"""The solver's error may add 1 to the chi-squared, and beside process noise this for each value."""

QUIETER = 6
"""Process noise is taken away in stages, each of which divides it by this."""


@dataclass(frozen=True)
class Found:
    mode: Mode
    guess: Guess
    """What it began from, which also says what its hidden states are."""
    may_be_law: bool = True
    """False if one path fits only because it had to, or if draws of that law would run away."""
    is_in_pieces: bool = False


@np.errstate(all="ignore")  # a wild trial is refused by its score
def fitted(
    series: Series,
    guesses: list[Guess],
    wanted: Wanted,
    earlier: Found | None = None,
    program: Program | None = None,
) -> Found:
    """From the best of the guesses and of an `earlier` fit to fewer rows."""
    some = series.shortened(wanted.search_rows)
    if some.values >= series.values or isinstance(guesses[0], FromPaths):
        found = _chosen(series, guesses, wanted, earlier, program)
        if not (wanted.is_final and wanted.gp) or found.mode.point.prior.gp:
            return found
        adding = partial(with_faint_gp, found.mode, wanted.gp)
        return replace(found, mode=better_of(found.mode, adding, -WORTHWHILE))
    if earlier is None or earlier.mode.point.timeline.series.values < some.values / 2:
        earlier = _chosen(some, guesses, wanted, earlier, program)
    if not wanted.is_final:
        return earlier
    mode = unless_failed(partial(_on_other_rows, earlier, series.shortened(MOST_ROWS)))
    if mode is None and not wanted.needs_all_rows:
        return earlier
    if mode is None:
        raise NumericalError("The field that fits the last rows does not fit the others.")
    if earlier.mode.unseen_process_noise is not None:
        mode = _quiet_if_possible(mode, wanted)
    if wanted.may_jump:
        mode = better_of(mode, partial(with_jumps, mode))
    return replace(earlier, mode=_decoded_again(mode))


def _chosen(
    series: Series,
    guesses: list[Guess],
    wanted: Wanted,
    earlier: Found | None,
    program: Program | None,
) -> Found:
    timeline = Timeline.from_series(series)
    starts = [(guess, partial(_begun, timeline, guess, wanted, program)) for guess in guesses]
    begun = []
    if earlier is not None and (mode := unless_failed(partial(_on_other_rows, earlier, series))):
        begun.append(Found(mode, earlier.guess))
    # A second trial is of the model that the first found. A final fit may find a better one.
    if wanted.is_final or not begun:
        begun = [
            Found(mode, guess) for guess, start in starts if (mode := unless_failed(start))
        ] + begun
    if not begun:
        raise NumericalError("The Laplace fit found no field with a finite likelihood.")
    found = max(begun, key=lambda one: one.mode.log_evidence)
    mode = with_better_lengthscales(_decoded_again(found.mode), wanted.terms)
    if wanted.gp and not mode.point.prior.gp:
        mode = better_of(mode, partial(with_gp, mode, wanted.gp), WORTHWHILE)
    if not mode.converged:
        mode = better_of(mode, partial(searched, mode.point, LONG_SEARCH), -WORTHWHILE)
    mode = _with_growing_noise(_with_finer_steps(mode, wanted))
    noisy, mode = mode, _decoded_again(_quiet_if_possible(mode, wanted))
    if wanted.may_jump:  # one path may fit only by making a law of a jump
        jumping = partial(with_jumps, mode if mode.point.noise.drives else noisy)
        mode = better_of(mode, jumping, QUIET_ODDS)
    return replace(found, mode=_with_strict_odds(mode))


def _begun(timeline: Timeline, guess: Guess, wanted: Wanted, program: Program | None) -> Mode:
    """Without the GP that the evidence may add."""
    path, noise = _path_of(guess, timeline, program), guess.noise
    centre = guess.affine if isinstance(guess, FromLinear) else None
    states = path[:, program.own_size :] if program else path
    terms = tuple(_first_term(asked, timeline, states, guess) for asked in wanted.terms)
    prior = Prior(terms, centre, program.others if program else 0)
    weights = np.zeros(len(prior.spreads))
    if program is not None:
        noise = program.noise_for(noise)
        if isinstance(guess, FromPaths):
            prior.others_in(weights)[:], noise.values[noise.places[4]] = guess.others, guess.spreads
        else:
            program, noise = decoding.at_first(program, timeline, path, noise)
    # While no weight reads the effects, the smoother would put them all back at 0.
    first = timeline.with_effects_measured(path) if timeline.series.effects else timeline
    point = Point.around_path(first, prior, weights, noise, path, program)
    if centre is None:
        # Before the field fits, terms would be dropped and residuals taken for measurement noise.
        point = searched(point, FIRST_STEPS, tunes=False).point
        if first is not timeline:
            point = searched(point, FIRST_STEPS).point
            point = point.on(timeline, point.steps.path)
    else:
        point = replace(point, counts_volume=True)
    return _with_growing_noise(_with_finer_steps(searched(point, SHORT_SEARCH), wanted))


def _path_of(guess: Guess, timeline: Timeline, program: Program | None) -> Array:
    """Each sequence's own sites begin at the centres of their priors."""
    path = guess.path(timeline)
    if program is None or isinstance(guess, FromPaths):
        return path
    return np.pad(path, [(0, 0), (program.own_size, 0)])


def _first_term(asked: Asked, timeline: Timeline, path: Array, guess: Guess) -> TermPrior:
    is_centred = isinstance(guess, FromLinear)
    is_chain = isinstance(guess, FromLinear) and guess.is_chain
    if asked.is_gp:
        term = gp_along(asked, timeline, path, is_centred)
        return term if asked.variance else replace(term, variances=term.usual)
    x, neighbours = np.hstack([path, timeline.inputs]), timeline.series.neighbours
    if isinstance(asked.kernel, Pairwise | Periodic):
        second = Pairs(neighbours) if neighbours else Waves()
        return TermPrior.from_asked(asked, second, timeline, path, is_chain)
    term = TermPrior.from_asked(
        asked, asked.basis(x[:, : x.shape[1] - 2 * neighbours]), timeline, path, is_chain
    )
    # Around a centre that was fitted, weights are small for no merit of the prior.
    is_fixed = is_centred and isinstance(term.basis, Monomials)
    return replace(term, is_fixed=term.is_fixed or is_fixed)


def _with_strict_odds(mode: Mode) -> Mode:
    point = mode.point
    present = sum(term.present.sum() for term in point.prior.terms if term.present is not None)
    if not present:
        return mode
    search = partial(searched, replace(point, prior=point.prior.with_strict_odds()), SHORT_SEARCH)
    most_loss = present * math.log(CURVE_ODDS)  # a search that loses more has gone astray
    strict = better_of(mode, search, -most_loss)
    return replace(
        strict, unseen_process_noise=mode.unseen_process_noise, quiet_lead=mode.quiet_lead
    )


def _decoded_again(mode: Mode) -> Mode:
    """With the decoder fitted to the path, and the rest to that, for as long as it gains."""
    for _ in range(DECODING_ROUNDS if decoding.decodes(mode.point.program) else 0):
        before, search = mode, partial(searched, decoding.again(mode.point), SHORT_SEARCH)
        mode = replace(better_of(mode, search), unseen_process_noise=mode.unseen_process_noise)
        if mode.log_evidence < before.log_evidence + WORTHWHILE:
            break
    return mode


def _quiet_if_possible(mode: Mode, wanted: Wanted) -> Mode:
    """A model with process noise holds the one without as a limit. So if the two blame the sensors
    for different shares of the residuals, the one without has to be clearly likelier."""
    quiet = unless_failed(partial(_without_process_noise, mode, wanted))
    if quiet is None or quiet is mode:
        return _unbiased(mode)
    if wanted.prefers_quiet:
        ratios = quiet.point.measured.variances / mode.point.measured.variances
        agrees = np.log(ratios).mean() < math.log(SAME_SENSORS)
        is_enough = agrees and mode.log_evidence < quiet.log_evidence + QUIET_ODDS
    else:
        is_enough = mode.log_evidence < quiet.log_evidence + _at_even_odds(mode)
    if wanted.is_quiet or is_enough:
        return quiet
    noisy = _unbiased(mode)
    lead = quiet.log_evidence - noisy.log_evidence
    return quiet if lead > WORTHWHILE else replace(noisy, quiet_lead=max(lead, 0))


def _at_even_odds(mode: Mode) -> float:
    """What process noise has to add to the log evidence for its model to be the likelier one.

    A share `p` of its prior lies below the reach of Laplace's Gaussian, and fits as no noise does.
    So its whole evidence `Z + p Z_quiet` exceeds `Z_quiet` once `Z > (1 - p) Z_quiet`.
    """
    noise = mode.point.noise
    is_process_noise = np.zeros_like(noise.free)
    is_process_noise[noise.places[2]] = noise.free[noise.places[2]]
    spreads = np.linalg.norm(mode.noise_root[is_process_noise[noise.free]], axis=1)
    centres, widths = (part[is_process_noise] for part in noise.prior)
    below = stats.norm.cdf(
        noise.values[is_process_noise] - GAUSSIAN_REACH * spreads, centres, widths
    )
    return math.log1p(-below.prod())


def _unbiased(mode: Mode) -> Mode:
    if mode.point.counts_volume or not mode.point.noise.drives:
        return mode
    point = replace(mode.point, counts_volume=True)
    return better_of(mode, partial(searched, point, LONG_SEARCH), -WORTHWHILE)


def _on_other_rows(found: Found, series: Series) -> Mode:
    point = found.mode.point
    if (process_noise := found.mode.unseen_process_noise) is not None:  # more rows may show them
        point = replace(
            point, noise=point.noise.with_process_noise(process_noise, found.guess.noise)
        )
    timeline = Timeline.from_series(replace(series, max_step=point.timeline.series.max_step))
    return searched(
        point.on(timeline, _path_of(found.guess, timeline, point.program)), SHORT_SEARCH
    )


def _with_finer_steps(mode: Mode, wanted: Wanted) -> Mode:
    timeline = mode.point.timeline
    has_room = 2 * len(timeline.steps) <= MOST_STEPS_PER_ROW * timeline.row_nodes.size
    allowed = 1 + ERROR_PER_VALUE * len(mode.point.measured.values) * mode.point.noise.drives
    if not (wanted.refines_step and has_room and mode.point.solver_error() > allowed):
        return mode
    halved = mode.point.on(*timeline.halved(mode.point.steps.path))
    finer = better_of(mode, partial(searched, halved, SHORT_SEARCH), -WORTHWHILE)
    return mode if finer is mode else _with_finer_steps(finer, wanted)


def _with_growing_noise(mode: Mode) -> Mode:
    point = mode.point
    if point.emitted is not None:
        return mode
    noise = point.noise.growing_where(point.timeline, *point.left_out(), WORTHWHILE)
    if np.array_equal(noise.free, point.noise.free):
        return mode
    seen = point.seeing(point.smoothed.path).seen[0], point.seen[1]
    return better_of(mode, partial(searched, replace(point, noise=noise, seen=seen), SHORT_SEARCH))


def _without_process_noise(mode: Mode, wanted: Wanted) -> Mode:
    """This is given up once the evidence has clearly fallen."""
    point, process_noise = replace(mode.point, counts_volume=False), mode.point.noise.process_noise
    while (process_noise := process_noise / QUIETER).max() > LEAST:
        quiet = searched(
            replace(point, noise=point.noise.with_process_noise(process_noise)), FIRST_STEPS
        )
        if decoding.is_regressed(point.program):  # the noise may only excuse crooked coordinates
            quiet = _decoded_again(quiet)
        if not (quiet.log_evidence > mode.log_evidence - 5 * WORTHWHILE or wanted.is_quiet):
            return mode
        point = quiet.point
    quiet = searched(
        replace(point, noise=point.noise.with_process_noise(process_noise)), LONG_SEARCH
    )
    return replace(
        _with_finer_steps(quiet, wanted), unseen_process_noise=mode.point.noise.process_noise
    )
