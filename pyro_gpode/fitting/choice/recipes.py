"""The candidates for vectors. Each recipe proposes options, and may build on the best so far."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pyro_gpode.fitting.choice import variants
from pyro_gpode.fitting.choice.candidate import Candidate, needs_gp
from pyro_gpode.fitting.choice.contest import Options
from pyro_gpode.fitting.choice.tables import TRIALS, TableContest
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.refusals import is_law_and_gp, structure_obstacle
from pyro_gpode.fitting.linear.search import MOST_STATES
from pyro_gpode.runtime import progress

Proposals = Iterator[Options]

MOST_HIDDEN_WITH_GP = 3
"""A GP learns little in more dimensions, and its filter slows with their square."""

FEWER_HIDDEN, RIVALS = (0, 1, 2, 3, 5), 3

LINEAR, STEADY = {"start": "linear-only"}, {"jumps": False}

ON_FORECASTS = {"guide_start": "guess", "start": "slopes"} | effort.ON_FORECASTS.options

MANY_CHANNELS = {"start": "slopes", "prior": "rbf"} | effort.MANY_CHANNELS.options
"""Among so many states, some draws of a linear term would run away."""


def likelihoods(contest: TableContest) -> Proposals:
    """The quickest kind of model settles the likelihood of all candidates."""
    others = variants.likelihoods_to_try(contest.data, contest.asked)
    first = LINEAR if contest.has_linear else next(channels_as_state(contest), {})
    for name in (None, *others) if others else ():
        if not any(one.writes_likelihood for one in contest.candidates):
            yield first | ({"likelihood": name} if name else {})
    for one in [one for one in contest.candidates if one.is_linear and "scale" not in one.options]:
        # Noise that grows with the level gives wild values too, but not on a logarithmic scale.
        if "student-t" in others and variants.may_curve_scale(
            contest.data, contest.asked, one.plan
        ):
            yield _like(one) | {"scale": "log"}
    if contest.candidates and not contest.is_looking_ahead:
        best = contest.best(contest.candidates)
        alike = [one for one in contest.candidates if one.plan.likelihood == best.plan.likelihood]
        contest.candidates = alike
        contest.common |= {k: v for k, v in best.options.items() if k == "likelihood"}
        if best.plan.likelihood == "student-t" and contest.validation:
            contest.score_without_wild_values()
            for one in alike:
                one.validate(contest.validation)


def channels_as_state(contest: TableContest) -> Proposals:
    """A curved field of the channels alone, and then of the channels and their slopes."""
    for options in variants.whole_states(contest.data, contest.asked | contest.common):
        if not (contest.is_explained or any(one.has_own_terms for one in contest.candidates)):
            yield options


def per_capita_rates(contest: TableContest) -> Proposals:
    """Where zeros stay zero, a field under which they have to."""
    given = contest.asked | contest.common
    if names := variants.absorbing_channels(contest.data, given):
        for options in variants.whole_states(contest.data, given | {"per_capita": names}):
            yield options | {"per_capita": names}


def gp_alone(contest: TableContest) -> Proposals:
    """A law's monomials are picked before it meets the stated signs, and may leave no room for
    them. A GP has all slopes to spare."""
    for one in contest.curved[:1] if "prior" not in contest.asked else ():
        signs = one.posterior.model.process.signs
        if signs is not None and signs.log_odds < 0:
            yield one.options | {"prior": "rbf"}


def further_states(contest: TableContest) -> Proposals:
    """Where no linear model can start them."""
    if not any(one.looks_right or one.plan.order == 2 for one in contest.candidates):
        yield from variants.hidden_states(contest.data, contest.asked | contest.common)


def linear_models(contest: TableContest) -> Proposals:
    """A linear SDE with hidden states; then, one at a time, seasons, other scales and ramps."""
    if not any(one.is_linear for one in contest.candidates):
        yield LINEAR
    if math.isinf(contest.best_linear.score):
        yield from _smaller(contest, contest.best_linear)
    for variant in variants.variants(contest.data, contest.asked, contest.best_linear.plan):
        yield from _until_bounded(contest, _like(contest.best_linear) | variant)


def smaller_linear_models(contest: TableContest) -> Proposals:
    """The evidence gave the size, but it takes a jump for motion, and is generous anyway."""
    yield from _smaller(contest, contest.best_linear)


def _until_bounded(contest: TableContest, options: Options) -> Proposals:
    """The data may leave a hidden state free to run away, or idle. That says nothing against the
    rest of a linear model, so it is tried again with fewer."""
    yield options
    last = contest.candidates[-1]
    if last.is_linear and (math.isinf(last.score) or last.has_idle_states):
        yield from _smaller(contest, last)


def _smaller(contest: TableContest, linear: Candidate) -> Proposals:
    if "latent_dim" not in contest.asked and not linear.plan.wander and linear.plan.from_laplace:
        sizes = (linear.posterior.model.features + hidden for hidden in FEWER_HIDDEN)
        yield from (_like(linear) | {"latent_dim": size} for size in sizes if size < linear.states)


def _like(linear: Candidate) -> Options:
    return linear.options | {"latent_dim": linear.plan.latent_dim}


def equal_of_autoregression(contest: TableContest) -> Proposals:
    """If that still forecasts clearly better, it sees a season or more of the past."""
    linear, validation = contest.best_linear, contest.validation
    if not (validation and contest.is_beaten and linear.plan.from_laplace):
        return
    if season := variants.season_in(contest.data, contest.asked, linear.plan):
        yield from _until_bounded(contest, linear.options | season)
    size = min(validation.autoregression.lags * linear.posterior.model.features, MOST_STATES)
    if contest.is_beaten and size > linear.states and not linear.plan.wander:
        yield linear.options | {"latent_dim": size}


def curves_beside_linear(contest: TableContest) -> Proposals:
    """The best linear model with a polynomial and a GP, at a few numbers of states."""
    asked, linear = contest.asked, contest.best_linear
    model = linear.posterior.model
    if asked.get("start") == "linear-only" or asked.get("wander"):
        return
    if not linear.plan.from_laplace:  # SVI leaves time for one candidate only
        is_wide = model.features < model.scaling.modelled[0] and "start" not in asked
        # Further components hold mostly noise and drift, and a field on them loses the cycle.
        wide = MANY_CHANNELS | {"latent_dim": model.features}
        if contest.validation or needs_gp(asked):
            yield wide if is_wide else _like(linear) | {"start": "linear"}
    elif not is_law_and_gp(asked.get("prior", "linear")):  # whose mean has to stay 0
        given = contest.data, asked | contest.common
        seeing = {k: v for k, v in linear.options.items() if k in ("seasons", "between_rows")}
        for options in variants.whole_states(*given) + variants.hidden_states(*given):
            yield seeing | options | STEADY
    else:
        # A GP may do with fewer states than a linear model needs to imitate it. Several channels
        # may well be the whole state, but one channel alone cannot swing.
        visible = model.features
        third = visible + 2 if visible == 1 and linear.states > 2 else visible
        sizes = {visible + 1, third, min(linear.states, visible + MOST_HIDDEN_WITH_GP)}
        if contest.validation is None and contest.curved:  # so few rows support no further state
            sizes = {size for size in sizes if visible < size <= linear.states}
        for size in [linear.states] if "latent_dim" in asked else sorted(sizes):
            # A linear model may take a curved scale in place of the curve that a GP learns.
            yield (
                linear.options | STEADY | {"start": "linear", "scale": "plain", "latent_dim": size}
            )


def variants_of_curves(contest: TableContest) -> Proposals:
    """The best curved model with the linear one's scale and jumps, and the other kind of inputs."""
    linear = contest.best_linear
    if not (contest.curved and linear.plan.from_laplace):
        return
    leader = contest.best(contest.curved)
    # A structure that the prior has in the user's units would not survive a curved scale.
    is_structured = any(term.kernel.square for term in leader.posterior.model.process.terms)
    if linear.plan.scale != leader.plan.scale and not is_structured:
        yield leader.options | {"scale": linear.plan.scale}
    if linear.has_jumps and not leader.has_jumps:
        yield leader.options | {"jumps": None}
    # A linear model makes up for the wrong kind of inputs with more states. A GP may not.
    likeliest = max(contest.curved, key=lambda candidate: candidate.log_evidence)
    for one in (contest.best(contest.curved), likeliest):
        if variants.may_ramp(contest.data, contest.asked, one.plan):
            other = "hold" if one.plan.between_rows == "linear" else "linear"
            yield one.options | {"between_rows": other}


def wandering_level(contest: TableContest) -> Proposals:
    """A level and a trend that wander, on the best linear model's scale and with its seasons."""
    asked, linear = contest.asked, contest.best_linear
    settings = replace(linear.plan.settings, latent_dim=asked.get("latent_dim"))
    is_open = not (asked.keys() & {"wander", "start"} or needs_gp(asked | contest.common))
    if is_open and not structure_obstacle(contest.data, settings, "wander"):
        yield linear.options | {"wander": True, "latent_dim": None, "jumps": None}


def without_jumps(contest: TableContest) -> Proposals:
    """Jumps may only excuse what a model gets wrong, so the leaders meet themselves without any."""
    for _, one in contest.weighed(contest.candidates)[:RIVALS]:
        if one.has_jumps and "jumps" not in contest.asked:
            yield one.options | STEADY


def trained_on_forecasts(contest: TableContest) -> Proposals:
    """Under a model that is wrong, the field that best predicts each next row may be poor further
    ahead. So if no candidate looks right, SVI trains one on windows."""
    if not (contest.validation and contest.may_train and contest.eligible):
        return
    leader = contest.best(contest.eligible).plan
    if contest.asked.keys() & {"start", "guide_start"} or leader.seasons or leader.wander:
        return
    if leader.from_laplace and not any(one.looks_right for one in contest.eligible):
        yield ON_FORECASTS


WITHOUT_LINEAR = likelihoods, per_capita_rates, channels_as_state, gp_alone, further_states
WITH_LINEAR = (
    *(
        likelihoods,
        per_capita_rates,
        channels_as_state,
        gp_alone,
        linear_models,
        smaller_linear_models,
    ),
    *(without_jumps, curves_beside_linear, variants_of_curves, equal_of_autoregression),
    *(wandering_level, without_jumps, trained_on_forecasts),
)


def followed(contest: TableContest) -> TableContest:
    """The recipes in turn, until one path explains the data."""
    with progress.step(0, TRIALS):
        contest.follow(*(WITH_LINEAR if contest.has_linear else WITHOUT_LINEAR))
    return contest
