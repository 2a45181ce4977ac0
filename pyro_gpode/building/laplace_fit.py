"""Run the second-order fit for a plan, and settle the options that it decides."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.building.linear_defaults import Groundwork, series_of
from pyro_gpode.building.settling import Settled
from pyro_gpode.building.survey import Survey
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.laplace import search
from pyro_gpode.laplace.checks import narrowed
from pyro_gpode.laplace.first import FromLinear, FromSlopes, Guess
from pyro_gpode.laplace.gp_term import WantedGP
from pyro_gpode.laplace.newton import Mode
from pyro_gpode.laplace.noise import Noise, Sensors
from pyro_gpode.models.dynamics import forcing_of
from pyro_gpode.plan import Plan

FIRST_STEP = 0.3
"""In radians. The fit halves it for as long as its error matters."""

FIRST_SHOCKS = 0.2
"""So much process noise lets the path follow the data before the field does."""

NOISE_SHARE = 0.7
"""Of a smoother's error on left-out rows, which holds some of the motion too."""

MOST_INDUCING, MOST_INDUCING_VALUES = 256, 480
MOST_POLYNOMIAL_WEIGHTS = 300
"""With more, the default has a linear term in the polynomial's place."""

NARROW_BANDWIDTH, NARROW_NOISE_SHARE = 0.6, NOISE_SHARE / 3
"""A wide smoother may round off fast stretches, so the search also starts close to the rows."""

REFINING = {"steps": 100, "learning_rate": 0.03, "forecast_share": 0.0}
ROWS_PER_STEP = 1000
"""Of SVI. Longer records are seen in windows."""

PARTICLES = 2, 8
"""The least and the most. Short records get more."""


def with_mode(settled: Settled, data: Sequences, groundwork: Groundwork) -> Settled:
    plan, scaling, survey = settled.plan, settled.scaling, settled.survey
    assert survey is not None
    scaling = replace(scaling, unit=scaling.spacing * survey.rows_per_radian)
    step = plan.max_step
    if settled.linear is None and not plan.was_asked("max_step"):
        rows = min(FIRST_STEP * survey.rows_per_radian, step / scaling.spacing)
        step = scaling.spacing / math.ceil(1 / rows - 1e-9)
    settled = replace(settled, scaling=scaling)
    forcing, values = forcing_of(plan, scaling), survey.features.values
    series = series_of(
        values, data, scaling, groundwork.fitted_rows, step / scaling.unit, forcing, "gaussian"
    )
    if plan.wander and settled.linear:
        drifting = np.flatnonzero(settled.linear.system.forcing[:, -1])
        series = replace(series, drifting=tuple(drifting))
    wanted = _wanted(settled, is_final=groundwork.fitted_rows is None)
    found = search.fitted(series, _guesses(settled), wanted, groundwork.earlier)
    if plan.latent_dim > values.shape[-1] and found.mode.point.noise.drives:
        found = replace(found, mode=narrowed(found.mode))
    return replace(settled, plan=_decided(plan, found.mode, scaling.unit, data), found=found)


def _guesses(settled: Settled) -> list[Guess]:
    plan, survey, sensors = settled.plan, settled.survey, _sensors(settled)
    assert survey is not None
    if settled.linear is not None:
        system = settled.linear.system if plan.wander else settled.linear.system.in_chain()
        rows = survey.rows_per_radian  # the linear model counts time in rows
        noise = Noise.of(sensors, system.noise, math.sqrt(rows) * system.root, not plan.wander)
        return [FromLinear(noise, rows * np.hstack([system.drift, system.forcing]))]
    return from_slopes(survey, sensors, plan.order)


def from_slopes(survey: Survey, sensors: Sensors, order: int, effects: int = 0) -> list[Guess]:
    """At two bandwidths. The last `effects` channels have no process noise."""
    size = len(survey.noise)
    root = FIRST_SHOCKS * np.diag(np.arange(size) < size - effects)
    starts = (NOISE_SHARE, survey.smoother.bandwidth), (NARROW_NOISE_SHARE, NARROW_BANDWIDTH)
    guesses: list[Guess] = []
    for share, width in starts:
        noise = Noise.of(sensors, share * survey.noise, root, mixes=False)
        noise.free[noise.places[2]] = root.diagonal() > 0
        guesses.append(FromSlopes(noise, width, order))
    return guesses


def _sensors(settled: Settled) -> Sensors:
    plan, scaling = settled.plan, settled.scaling
    groups = np.arange(len(scaling.scale)) * (not plan.same_units)
    if plan.likelihood == "poisson":
        return Sensors("poisson", groups, counts=(scaling.offset, scaling.scale))
    zeros = -scaling.offset / scaling.scale if plan.lets_noise_grow else None
    return Sensors(str(plan.likelihood), groups, zeros)


def _wanted(settled: Settled, is_final: bool) -> search.Wanted:
    plan, scaling = settled.plan, settled.scaling
    channels = len(scaling.scale)
    arguments = plan.latent_dim + len(scaling.input_scale) + forcing_of(plan, scaling).clock.size
    terms = kernels.parse(plan.prior).terms
    curved = [term for term in terms if isinstance(term, kernels.StationaryKernel)]
    polynomial = any(isinstance(term, kernels.Polynomial) for term in terms)
    if not plan.was_asked("prior"):
        polynomial &= channels * math.comb(arguments + 3, 3) <= MOST_POLYNOMIAL_WEIGHTS
    if plan.start == "linear-only":
        polynomial, curved = False, []
    least, most = 1, min(MOST_INDUCING, MOST_INDUCING_VALUES // channels)
    if plan.was_asked("num_inducing"):
        least = most = plan.num_inducing
    gp = WantedGP(curved[0], least, most) if curved else None
    return search.Wanted(polynomial, gp, not plan.was_asked("max_step"), is_final)


def _decided(plan: Plan, mode: Mode, unit: float, data: Sequences) -> Plan:
    first, *gp = mode.point.prior.terms
    prior = ("linear" if first.chances is None else "polynomial") + "+rbf" * len(gp)
    if not gp and any(plan.was_asked(name) for name in ("lengthscale", "variance", "num_inducing")):
        prior += "+rbf"
    if plan.start == "linear-only":
        plan = plan.because("the model is linear", prior=prior)
    by_evidence = {"prior": prior, "num_inducing": gp[0].basis.size if gp else 1}
    longest = int(data.observed.sum(1).max())
    window = max(2, min(longest, ROWS_PER_STEP))
    count = ROWS_PER_STEP // window
    particles = int(np.clip(count // len(data), *PARTICLES))
    refining = REFINING | {
        "window": window,
        "batch_size": count,
        "particles": particles,
        "stride": 1,
    }
    if plan.model == "ode":
        refining = {"steps": REFINING["steps"]}  # the encoder needs its usual windows
    step = {"max_step": mode.point.course.series.max_step * unit}
    for reason, options in (
        ("the evidence chose it", by_evidence),
        ("its error is small beside the noise", step),
        ("training only refines Laplace's approximation", refining),
    ):
        plan = plan.because(reason, **{k: v for k, v in options.items() if not plan.was_asked(k)})
    return plan
