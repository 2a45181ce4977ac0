"""The ways of seeing the data that a contest tries."""

import math
from typing import Any

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.data.outliers import wild_values
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fitting.defaults import seasons
from pyro_gpode.fitting.defaults.features import MOST_FACTORS, factors_of
from pyro_gpode.fitting.defaults.manifold import curved_factors_of, may_unroll
from pyro_gpode.fitting.defaults.refusals import statement_obstacle, structure_obstacle
from pyro_gpode.fitting.defaults.settling import as_durations
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.defaults.vectors import MOST_DIRECT_CHANNELS
from pyro_gpode.forecasting.baselines import strongest_season
from pyro_gpode.models.plan import Plan, lengths_in
from pyro_gpode.settings import Settings
from pyro_gpode.statements import FIRST_ORDER, stated_in
from pyro_gpode.tables import COUNTS

UNEXPLAINED = 0.05
"""An input follows the channels if they leave less than this share of its changes."""

FEW_COUNTS = 10
"""Past this median, counts are as good as Gaussian."""

MOST_SECOND_ORDER_CHANNELS = 3


def whole_states(data: Sequences, given: dict[str, Any]) -> list[dict[str, Any]]:
    """The options under which the state is the channels, or the channels and their slopes."""
    if given.get("guide_start") != "laplace" or given.get("start", "slopes") != "slopes":
        return []
    if given.get("wander"):
        return []
    channels, terms = _visible(data, given), kernels.parse(given.get("prior", "rbf")).terms
    is_first_order = given.get("physics") or any(term.square for term in terms)
    is_first_order = is_first_order or given.keys() & {*FIRST_ORDER, "signs"}
    orders = (1, 2) if channels <= MOST_SECOND_ORDER_CHANNELS and not is_first_order else (1,)
    orders = (given["order"],) if "order" in given else orders
    return [
        {"start": "slopes", "order": order}
        for order in orders
        if given.get("latent_dim", order * channels) == order * channels
    ]


def hidden_states(data: Sequences, given: dict[str, Any]) -> list[dict[str, Any]]:
    """Where no linear model can start them: the states that were asked for, or one more."""
    if given.get("start", "slopes") != "slopes":
        return [{}]
    if "latent_dim" in given or given.get("physics") or given.get("order") == 2:
        return [{"start": "slopes", "order": given.get("order", 1)}]
    terms, size = kernels.parse(given.get("prior", "rbf")).terms, _visible(data, given) + 1
    size += size % 2 * any(isinstance(term, kernels.Hamiltonian) for term in terms)
    return [{"start": "slopes", "order": 1, "latent_dim": size}]


def absorbing_channels(data: Sequences, given: dict[str, Any]) -> list[str]:
    """Those that are never negative, and have zeros that only zeros follow. The model must allow
    a per-capita field, and the user must have left the field's form open."""
    settings = Settings().given(**given)
    is_set = given.keys() & {"prior", "physics", "scale", "log"} or stated_in(given)
    if is_set or statement_obstacle(settings, "per_capita") or _shows_factors(data, given):
        return []
    names = []
    for name, y in zip(data.labels.channels, np.moveaxis(data.y, 2, 0), strict=True):
        runs = [run[np.isfinite(run)] for run in y]
        after_zero = np.concatenate([run[1:][run[:-1] == 0] for run in runs])
        if np.nanmin(y) == 0 < np.nanmax(y) and len(after_zero) and not after_zero.any():
            names.append(name)
    return names


def curved_channels(data: Sequences, asked: dict[str, Any]) -> dict[str, Any]:
    """The options for many channels that a few states draw through curves, if they are such."""
    is_set = asked.keys() & {"period", "time_input", "wander", "scale", "log"}
    if is_set or not _shows_factors(data, asked) or "poisson" in likelihoods_to_try(data, asked):
        return {}
    if not may_unroll(Settings().given(**{"decoder": "mlp"} | asked)):
        return {}
    scaling = Scaling.from_data(data, False, False, asked.get("same_units", False))
    most = asked["latent_dim"] // asked.get("order", 1) if "latent_dim" in asked else None
    if (curved := curved_factors_of(scaling.values(data), most)) is None:
        return {}
    terms = kernels.parse(asked.get("prior", "rbf")).terms
    if asked.keys() & {"order", "latent_dim"} or any(term.square for term in terms):
        return {"decoder": "mlp"}
    # Each candidate has to fit a decoder of its own, so the slopes decide between the orders.
    survey = Survey.from_features(curved, (data.t - scaling.origin) / scaling.spacing)
    order = 2 if survey.hidden_slopes(scaling.inputs(data)).size else 1
    return {"decoder": "mlp", "order": order, "latent_dim": order * curved.count}


def is_wide(data: Sequences, given: dict[str, Any]) -> bool:
    """Whether the channels show more factors than the Laplace fit can take in good time. A smaller
    state is no way out: that fit would take the smooth factors that it leaves for white noise."""
    if data.changing_channels <= MOST_FACTORS + 1 or not _shows_factors(data, given):
        return False
    return _factors(data, given, MOST_FACTORS + 1) > MOST_FACTORS


def _visible(data: Sequences, given: dict[str, Any]) -> int:
    """The channels, or the factors that many of them show."""
    count, size = data.changing_channels, given.get("latent_dim", math.inf)
    if _shows_factors(data, given):
        count = _factors(data, given, MOST_FACTORS)
    return min(count, size // given.get("order", 1)) if size < math.inf else count


def _shows_factors(data: Sequences, given: dict[str, Any]) -> bool:
    is_direct = given.get("decoder") == "identity" or "physics" in given or stated_in(given)
    return data.changing_channels > MOST_DIRECT_CHANNELS and not is_direct


def _factors(data: Sequences, given: dict[str, Any], most: int) -> int:
    log, same_units = given.get("log", False), given.get("same_units", False)
    scaling = Scaling.from_data(data, log, given.get("likelihood") in COUNTS, same_units)
    values = scaling.values(data)
    curved = curved_factors_of(values, most) if may_unroll(Settings().given(**given)) else None
    return (curved or factors_of(values, most)).count


def variants(data: Sequences, asked: dict[str, Any], plan: Plan) -> list[dict[str, Any]]:
    """Changes to try in turn, of the options that the user left open."""
    changes: list[dict[str, Any]] = []
    if periods := seasons_to_try(data, asked, plan):
        # A pattern can stand in for states, so the size is searched again.
        changes.append(as_durations(data, {"seasons": periods, "latent_dim": None}))
    if may_curve_scale(data, asked, plan):
        changes += [{"scale": "sqrt"}, {"scale": "log"}]
    if may_ramp(data, asked, plan):
        changes.append({"between_rows": "linear"})
    return changes


def may_curve_scale(data: Sequences, asked: dict[str, Any], plan: Plan) -> bool:
    direct = plan.decoder == "identity" and not (plan.log or plan.same_units)
    direct &= not asked.keys() & FIRST_ORDER  # only on a plain scale are they linear in the state
    is_open = "scale" not in asked and plan.likelihood not in COUNTS
    return direct and is_open and bool(np.nanmin(data.y) >= 0)


def seasons_to_try(data: Sequences, asked: dict[str, Any], plan: Plan) -> tuple[float, ...]:
    """The user's periods, or those of the calendar whose patterns the evidence wants."""
    if "seasons" in asked or structure_obstacle(data, plan.settings, "seasons"):
        return ()
    if plan.period:
        return lengths_in(plan.period)
    scaling, gain = Scaling.from_data(data, plan.log, False, plan.same_units), 0.0
    kept: tuple[float, ...] = ()
    for period in seasons.of_calendar(data):
        more = seasons.pattern_of(data, scaling, (*kept, period), None).gain
        if more > gain + seasons.LEAST_GAIN:
            kept, gain = (*kept, period), more
    return kept


def season_in(data: Sequences, asked: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The options of a pattern that nobody has named, if the channels' changes repeat."""
    if "seasons" in asked or plan.seasons or structure_obstacle(data, plan.settings, "seasons"):
        return {}
    rows = strongest_season(Sequences(np.diff(data.y, axis=1), data.t[:, 1:]))
    return (
        as_durations(data, {"seasons": (rows * data.spacing,), "latent_dim": None})
        if rows > 1
        else {}
    )


def likelihoods_to_try(data: Sequences, asked: dict[str, Any]) -> list[str]:
    """Besides the Gaussian."""
    if "likelihood" in asked:
        return []
    values = data.y[np.isfinite(data.y)]
    are_counts = data.are_counts and values.min() == 0 and np.median(values) < FEW_COUNTS
    is_plain = not (asked.get("log") or asked.get("seasons") or "scale" in asked)
    is_plain &= not asked.keys() & {"per_capita", "symmetry"}
    # Many channels dilute a wild value, and make the filter of heavy tails several times slower.
    has_wild_values = data.changing_channels <= MOST_DIRECT_CHANNELS and wild_values(data).any()
    return ["poisson"] * bool(are_counts and is_plain) + ["student-t"] * bool(has_wild_values)


def may_ramp(data: Sequences, asked: dict[str, Any], plan: Plan) -> bool:
    changing = np.nan_to_num(np.diff(data.u, axis=1)).any()
    is_open = "between_rows" not in asked and plan.stride == 1
    return is_open and bool(changing) and not _follows_channels(data)


def _follows_channels(data: Sequences) -> bool:
    """Whether some input changes with the channels in the same row, as a controller's does. On its
    way to the next row, such an input would give that row's values away."""
    y, u = (np.diff(part, axis=1).reshape(-1, part.shape[2]) for part in (data.y, data.u))
    rows = np.isfinite(y).all(1) & np.isfinite(u).all(1)
    y, u = y[rows], u[rows]
    left = u - y @ np.linalg.lstsq(y, u)[0]
    return bool((np.square(left).sum(0) < UNEXPLAINED * np.square(u).sum(0)).any())
