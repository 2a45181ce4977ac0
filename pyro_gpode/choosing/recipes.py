"""The candidates of a contest. Each recipe adds some, and may build on the best so far."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pyro_gpode.building.refusals import is_law_and_gp, structure_obstacle
from pyro_gpode.choosing.candidate import Candidate, needs_gp
from pyro_gpode.choosing.entries import Entries
from pyro_gpode.choosing.variants import hidden_states, may_ramp, variants, whole_states
from pyro_gpode.errors import NumericalError

Recipe = Callable[[Entries], None]

MOST_HIDDEN_WITH_GP = 3
"""A GP learns little in more dimensions, and its filter slows with their square."""

FAR_WORSE = 2.0
"""Times the autoregression's CRPS. Past this, even one path through all rows explains nothing."""

MANY_CHANNELS = {
    "start": "slopes",
    "prior": "rbf",  # among so many states, some draws of a linear term would run away
    "forecast_share": 1.0,
    "num_inducing": 32,
    "steps": 500,
    "batch_size": 5,
    "particles": 1,
    "learning_rate": 0.04,
}

FROM_ODE = {"steps": 400, "batch_size": 8, "particles": 1, "learning_rate": 0.01}
SDE_ONLY = ("model", "diffusion", "moments", "inference", "forecast_share")


def channels_as_state(entries: Entries) -> None:
    """A curved field of the channels alone, and then of the channels and their slopes."""
    for options in whole_states(entries.data, entries.asked | entries.common):
        if not is_explained(entries):
            entries.add(options)


def is_explained(entries: Entries) -> bool:
    """Whether one path of the channels fits all rows, up to white noise. Hidden states and other
    scales then have nothing to add."""
    if not entries.candidates:
        return False
    best = entries.best(entries.candidates)
    if entries.validation and best.crps > FAR_WORSE * entries.baseline:
        return False
    return best.plan.start == "slopes" and best.is_deterministic


def linear_models(entries: Entries) -> None:
    """A linear SDE with hidden states; then, one at a time, seasons, other scales and ramps."""
    entries.add({"start": "linear-only"})
    for variant in variants(entries.data, entries.asked, entries.best_linear().plan):
        linear = entries.best_linear()
        entries.add(linear.options | {"latent_dim": linear.plan.latent_dim} | variant)


def curves_beside_linear(entries: Entries) -> None:
    """The best linear model with a polynomial and a GP, at a few numbers of states."""
    if entries.asked.get("start") == "linear-only" or entries.asked.get("wander"):
        return
    linear = entries.best_linear()
    if not linear.plan.from_laplace:
        _curve_by_svi(entries, linear)
        return
    if not is_law_and_gp(entries.asked.get("prior", "linear")):  # whose mean has to stay 0
        given = entries.asked | entries.common
        for options in whole_states(entries.data, given) + hidden_states(entries.data, given):
            entries.add(_ways_of_seeing(linear) | options)
        return
    # A linear model may take a curved scale in place of the curve that a GP learns.
    for size in _sizes(entries, linear):
        entries.add(linear.options | {"start": "linear", "scale": "plain", "latent_dim": size})


def _ways_of_seeing(linear: Candidate) -> dict[str, Any]:
    return {k: v for k, v in linear.options.items() if k in ("seasons", "between_rows")}


def _curve_by_svi(entries: Entries, linear: Candidate) -> None:
    """Without the second-order fit there is time for one candidate only."""
    if entries.validation is None and not needs_gp(entries.asked):
        return
    model = linear.posterior.model
    if model.features < model.scaling.modelled[0] and "start" not in entries.asked:
        entries.add(MANY_CHANNELS | {"latent_dim": model.features + 2})
    else:
        entries.add(linear.options | {"start": "linear", "latent_dim": linear.plan.latent_dim})


def _sizes(entries: Entries, linear: Candidate) -> list[int]:
    """A GP may do with fewer states than a linear model needs to imitate it."""
    if "latent_dim" in entries.asked:
        return [linear.plan.latent_dim]
    visible, size = linear.posterior.model.features, linear.plan.latent_dim
    # Several channels may well be the whole state, but one channel alone cannot swing.
    third = visible + 2 if visible == 1 and size > 2 else visible
    return sorted({visible + 1, third, min(size, visible + MOST_HIDDEN_WITH_GP)})


def variants_of_curves(entries: Entries) -> None:
    """The best curved model on the linear one's scale, and with the other kind of inputs."""
    linear = entries.best_linear()
    if not (entries.curved and linear.plan.from_laplace):
        return
    leader = entries.best(entries.curved)
    # A structure that the prior has in the user's units would not survive a curved scale.
    is_structured = any(term.kernel.square for term in leader.posterior.model.process.terms)
    if linear.plan.scale != leader.plan.scale and not is_structured:
        entries.add(leader.options | {"scale": linear.plan.scale})
    # A linear model makes up for the wrong kind of inputs with more states. A GP may not.
    likeliest = max(entries.curved, key=lambda candidate: candidate.log_odds)
    for one in (entries.best(entries.curved), likeliest):
        if may_ramp(entries.data, entries.asked, one.plan):
            other = "hold" if one.plan.between_rows == "linear" else "linear"
            entries.add(one.options | {"between_rows": other})


def wandering_level(entries: Entries) -> None:
    """A level and a trend that wander, on the best linear model's scale and with its seasons."""
    if entries.asked.keys() & {"wander", "start"} or needs_gp(entries.asked):
        return
    linear = entries.best_linear()
    settings = replace(linear.plan.settings, latent_dim=entries.asked.get("latent_dim"))
    if not structure_obstacle(entries.data, settings, "wander"):
        entries.add(linear.options | {"wander": True, "latent_dim": None})


def trained_on_forecasts(entries: Entries) -> None:
    """Under a model that is wrong, the field that best predicts each next row may be poor further
    ahead. So if no candidate looks right, SVI trains an ODE on windows, and an SDE from its field.
    """
    if entries.validation is None or entries.asked.keys() & {"start", "guide_start"}:
        return
    leader = entries.best(entries.eligible).plan
    if not leader.from_laplace or any(one.looks_right for one in entries.eligible):
        return
    if leader.seasons or leader.wander or not entries.may_start_from_guess:
        return
    options = {"guide_start": "guess", "start": "slopes"}
    asked = {name: value for name, value in entries.asked.items() if name not in SDE_ONLY}
    try:
        ode = entries.build(options | {"model": "ode"}, asked)
        ode.train()
    except NumericalError:
        return
    sizes = {"latent_dim": ode.plan.latent_dim, "num_inducing": ode.plan.num_inducing}
    entries.add(options | sizes | FROM_ODE, field_of=ode)


RECIPES: tuple[Recipe, ...] = (
    channels_as_state,
    linear_models,
    curves_beside_linear,
    variants_of_curves,
    wandering_level,
    trained_on_forecasts,
)
