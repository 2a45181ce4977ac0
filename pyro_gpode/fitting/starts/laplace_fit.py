"""Run the Laplace fit for a model, and settle the options that it decides."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pyro_gpode import kernels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError
from pyro_gpode.fields.terms import Term
from pyro_gpode.fitting.defaults import effort
from pyro_gpode.fitting.defaults.linear import TrialSetup, series_of
from pyro_gpode.fitting.defaults.settling import Settled
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.laplace import search
from pyro_gpode.fitting.laplace.checks import narrowed
from pyro_gpode.fitting.laplace.first import FromLinear, FromSlopes, Guess
from pyro_gpode.fitting.laplace.newton import Mode
from pyro_gpode.fitting.laplace.noise import Noise, Sensors
from pyro_gpode.fitting.laplace.probing import MOST_UNKNOWNS, program_of
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.laplace.wanted import Asked, Wanted
from pyro_gpode.fitting.starts.laplace_start import start_field, start_from_mode
from pyro_gpode.fitting.starts.slopes import keeping_frozen, lift_of, start_emission
from pyro_gpode.models import LatentModel
from pyro_gpode.models.noise_sites import GROWING
from pyro_gpode.models.plan import LEFT_TO_SVI, Plan
from pyro_gpode.solvers.updates import FAMILIES
from pyro_gpode.statements import OF_THE_NOISE

FIRST_STEP = 0.3
"""In radians. The fit halves it for as long as its error matters."""

FIRST_PROCESS_NOISE = 0.2
"""So much process noise lets the path follow the data before the field does."""

NOISE_SHARE = 0.7
"""Of a smoother's error on left-out rows, which holds some of the motion too."""

MOST_INDUCING, MOST_INDUCING_VALUES = 256, 480

NARROW_BANDWIDTH, NARROW_NOISE_SHARE = 0.6, NOISE_SHARE / 3
"""A wide smoother may round off fast stretches, so the search also starts close to the rows."""

ROWS_PER_STEP, LONGEST_WHOLE = 1000, 4000
"""A step of SVI takes about so many rows, and whole sequences of up to so many."""

PARTICLES = 2, 8
"""The least and the most. Short records get more."""

MOST_AMPLIFIED = 100.0
"""If a change of the first state grows by more, as in chaos, a draw cannot follow a sequence."""

GP_OPTIONS = ("lengthscale", "variance", "num_inducing")


def with_mode(
    model: LatentModel, data: Sequences, settled: Settled, setup: TrialSetup
) -> tuple[LatentModel, search.Found]:
    """The model at its posterior's mode, with the terms and the step that the evidence wants."""
    survey = settled.survey
    assert survey is not None
    with keeping_frozen(model):
        start_emission(model, survey)
    lift = lift_of(model, survey, settled.hidden_slopes)
    found = setup.found or _found(model, data, settled, setup, lift)
    if not model.supplied:
        model = _with_terms_of(model, found.mode)
    start_from_mode(model, data, survey, lift, found.mode, found.may_be_law)
    fitted = model.fitted_to
    if settled.linear and fitted and fitted.log_evidence is not None:
        log_evidence = fitted.log_evidence - settled.linear.excess_of_final_fit
        model.fitted_to = replace(fitted, log_evidence=log_evidence)
    return model.with_plan(_decided(model, found.mode, data)), found


def _found(
    model: LatentModel, data: Sequences, settled: Settled, setup: TrialSetup, lift: np.ndarray
) -> search.Found:
    program, guesses = program_of(model, data), _guesses(model, settled, lift)
    if (knowledge := model.process.knowledge) is not None:
        flips = knowledge.field_map.output_flips.numpy()
        guesses = [replace(guess, noise=guess.noise.symmetric(flips)) for guess in guesses]
    series, wanted = _series(model, data, settled, setup), wanted_of(model, program)
    wanted = replace(wanted, is_final=setup.fitted_rows is None, is_quiet=setup.in_pieces)
    is_unrolled = settled.survey is not None and settled.survey.features.examples is not None
    if is_unrolled:  # such a decoder's error is far above the solver's
        wanted = replace(wanted, refines_step=False)
    binds_noise = bool(model.plan.statements.keys() & OF_THE_NOISE)
    wanted = replace(
        wanted, may_jump=model.filters and model.plan.jumps is not False and not binds_noise
    )
    if program is not None and not program.adds_terms:
        # Its weights are unknowns like any other, under the kernels that a plain sum would get.
        plain = replace(wanted, terms=_dense(wanted), gp=None, is_final=False)
        start_field(model, search.fitted(series, guesses, plain).mode, levels_off=False)
        program, wanted = program_of(model, data), replace(wanted, terms=(), gp=None)
    if program is not None and program.emits:
        series = _series(model, data, settled, setup, model.likelihood.targets(data))
    found = search.fitted(series, guesses, wanted, setup.earlier, program)
    found = replace(found, may_be_law=False) if is_unrolled else found
    point = found.mode.point
    if model.plan.physics and point.solver_error() > len(point.timeline.values):
        raise NumericalError(f"Fixed steps cannot follow the physics. {model.plan.solver_remedy}")
    has_ridges = point.steps.states > model.features
    has_ridges &= point.noise.drives or (model.plan.order == 1 and point.prior.centre is None)
    if setup.in_pieces:
        if point.noise.drives:
            raise NumericalError("No path without process noise fits the rows, even in pieces.")
        return replace(tamed(found), is_in_pieces=True)
    if has_ridges or point.prior.others:
        found = replace(found, mode=narrowed(found.mode, has_ridges))
    return found


def tamed(found: search.Found) -> search.Found:
    """With its polynomial levelled off beyond the data, and its loosest directions narrowed."""
    return replace(found, mode=narrowed(found.mode, everything=True), may_be_law=False)


def _series(
    model: LatentModel,
    data: Sequences,
    settled: Settled,
    setup: TrialSetup,
    targets: np.ndarray | None = None,
) -> Series:
    plan, scaling, survey = model.plan, model.scaling, settled.survey
    assert survey is not None
    step = plan.max_step
    if not plan.starts_linear and not plan.was_asked("max_step"):
        rows = min(FIRST_STEP * survey.rows_per_radian, step / scaling.spacing)
        step = scaling.spacing / math.ceil(1 / rows - 1e-9)
    parts = data, scaling, setup.fitted_rows, step / scaling.unit, model.forcing
    series = series_of(survey.features.values, *parts, "gaussian", targets)
    series = replace(series, knowledge=model.process.knowledge, unseen=_momenta_given(model))
    if survey.features.projection is None and plan.likelihood in ("gaussian", "student-t"):
        assert series.places is not None
        margins = scaling.margins(scaling.values(data))
        series = replace(series, margins=margins[*np.moveaxis(series.places, -1, 0)])
    if plan.wander and settled.linear:
        drifting = np.flatnonzero(settled.linear.system.forcing[:, -1])
        series = replace(series, drifting=tuple(drifting))
    return series.in_pieces(plan.window) if setup.in_pieces else series


def _momenta_given(model: LatentModel) -> tuple[int, ...]:
    """Those that are stated to be their positions' rates. The energy's GP is then the potential."""
    if (stated := model.process.stated) is None or not isinstance(
        stated.kernel, kernels.Hamiltonian
    ):
        return ()
    half, pairs = model.process.outputs // 2, stated.derivatives.nonzero().tolist()
    return tuple(rate for rate, position in pairs if rate == position + half)


def _guesses(model: LatentModel, settled: Settled, lift: np.ndarray) -> list[Guess]:
    plan, survey, sensors = model.plan, settled.survey, _sensors(model)
    assert survey is not None
    if settled.linear is not None:
        system = settled.linear.system if plan.wander else settled.linear.system.in_chain()
        rows = survey.rows_per_radian  # the linear model counts time in rows
        noise = Noise.from_guesses(
            sensors, system.noise, math.sqrt(rows) * system.root, not plan.wander
        )
        affine = rows * np.hstack([system.drift, system.forcing])
        return [FromLinear(noise, affine, is_chain=not settled.linear.has_idle_states)]
    if model.process.linear_mean is not None:  # it was fitted before, to other rows
        noise = from_slopes(survey, sensors, 1, 0, model.process.outputs)[0].noise
        return [FromLinear(noise, model.process.linear_mean.T.double().cpu().numpy())]
    is_hidden = plan.latent_dim > plan.order * model.features
    guesses = from_slopes(survey, sensors, plan.order, 0, model.process.outputs)
    return [replace(guess, lift=lift if is_hidden else None) for guess in guesses]


def from_slopes(
    survey: Survey, sensors: Sensors, order: int, effects: int, outputs: int
) -> list[FromSlopes]:
    """At two bandwidths. The last `effects` outputs have no process noise."""
    root = FIRST_PROCESS_NOISE * np.diag(np.arange(outputs) < outputs - effects)
    starts = (NOISE_SHARE, survey.smoother.bandwidth), (NARROW_NOISE_SHARE, NARROW_BANDWIDTH)
    guesses = []
    for share, width in starts:
        noise = Noise.from_guesses(sensors, share * survey.noise, root, mixes=False)
        noise.free[noise.places[2]] = root.diagonal() > 0
        guesses.append(FromSlopes(noise, width, order))
    return guesses


def _sensors(model: LatentModel) -> Sensors:
    """Of the features. A program that measures in its own way puts its own in their place."""
    plan, scaling = model.plan, model.scaling
    groups = np.arange(model.features) * (not plan.same_units)
    if plan.likelihood not in FAMILIES or model.features != len(scaling.scale):
        return Sensors("gaussian", groups)
    if plan.likelihood == "poisson":
        return Sensors("poisson", groups, counts=(scaling.offset, scaling.scale))
    zeros = -scaling.offset / scaling.scale if GROWING in model.process.hyperpriors else None
    return Sensors(str(plan.likelihood), groups, zeros)


def wanted_of(model: LatentModel, program: Program | None) -> Wanted:
    """A lone GP beside a law is added only if the evidence wants it."""
    plan, terms = model.plan, model.process.terms
    if plan.start == "linear-only":
        terms = [term for term in terms if not term.noise_shape]
    if program is not None and not program.reads_terms:
        terms = []
    gps = [term for term in terms if term.noise_shape]
    is_law = (isinstance(term.kernel, kernels.Linear | kernels.Polynomial) for term in terms)
    has_law = bool(plan.physics) or any(is_law)
    asked = [_asked(model, term, not has_law, len(gps)) for term in terms]
    if sum(math.prod(term.shape) for term in terms if not term.noise_shape) > MOST_UNKNOWNS:
        raise LaplaceObstacle(f"the field has more than {MOST_UNKNOWNS} weights")
    gp = next((one for one in asked if one.is_gp and has_law and len(gps) == 1), None)
    if gp is not None and any(
        part is not None for part in (gp.variance, gp.lengthscale, gp.points)
    ):
        gp = None
    refines = not plan.was_asked("max_step")
    return Wanted(tuple(one for one in asked if one is not gp), gp, refines, is_final=True)


def _asked(model: LatentModel, term: Term, is_alone: bool, gps: int) -> Asked:
    process, plan = model.process, model.plan
    rates = model.features if plan.starts_linear else term.outputs
    counts = 1, max(1, min(MOST_INDUCING, MOST_INDUCING_VALUES // (rates * max(gps, 1))))
    if model.keeps_inducing_count:
        counts = term.shape[0], term.shape[0]
    given = {name: log.detach().exp() for name, log in term.logs.items() if not log.requires_grad}
    given |= {k.removesuffix(f"_{term.name}"): process.typical()[k][0] for k in term.hyperpriors}
    has_points = term.noise_shape and not term.points.requires_grad
    if model.subjects.have_own_search:  # it has frozen them, and the user has not
        given, has_points = {}, False
    return Asked(
        term.name,
        term.kernel,
        np.ones(process.outputs, bool)
        if process.learned is None
        else process.learned.any(0).cpu().numpy(),
        "relevance" not in term.logs or "variance" in given,
        counts,
        is_alone,
        float(given["variance"]) if "variance" in given else None,
        given["lengthscale"].double().cpu().numpy() if "lengthscale" in given else None,
        term.points.detach().double().cpu().numpy() if has_points else None,
    )


def _dense(wanted: Wanted) -> tuple[Asked, ...]:
    """All terms, none of whose weights may be dropped."""
    terms = (*wanted.terms, wanted.gp) if wanted.gp else wanted.terms
    return tuple(replace(asked, is_tied=True) for asked in terms)


def _with_terms_of(model: LatentModel, mode: Mode) -> LatentModel:
    """Without a GP that the user did not ask for, and the evidence does not want."""
    plan, point = model.plan, mode.point
    is_asked = plan.was_asked("prior") or plan.physics or any(map(plan.was_asked, GP_OPTIONS))
    if point.prior.gp or not point.prior.terms or (is_asked and plan.start != "linear-only"):
        return model
    model.process.keep_terms({term.asked.name for term in point.prior.terms})
    if plan.was_asked("prior") and len(kernels.parse(plan.prior).terms) == len(point.prior.terms):
        return model
    prior = "+".join(term.kernel.name for term in model.process.terms)
    return model.with_plan(plan.because("the evidence chose it", prior=prior))


def follows_sequences(mode: Mode) -> bool:
    """Whether a draw of the field, and of a first state, stays near all of a sequence's rows."""
    point = mode.point
    return not point.noise.drives and point.steps.amplification(point.timeline) < MOST_AMPLIFIED


def _decided(model: LatentModel, mode: Mode, data: Sequences) -> Plan:
    """Windows know less than the rows that gave the mode, so they leave the field's guide alone."""
    plan, unit = model.plan, model.scaling.unit
    inducing = next((term.shape[0] for term in model.process.terms if term.noise_shape), 1)
    is_left = any(parameter.requires_grad for parameter in model.parameters())
    is_left |= mode.point.program is not None and mode.point.program.has_factors
    series, longest = mode.point.timeline.series, int(data.observed.sum(1).max())
    window = longest if longest <= LONGEST_WHOLE else ROWS_PER_STEP
    is_cut = np.isfinite(series.y).any(-1).sum(1).max() < longest
    if plan.model == "ode" and (is_cut or not follows_sequences(mode)):
        window = min(plan.window, math.ceil(longest / 2))
    count = max(1, ROWS_PER_STEP // max(2, window))
    particles = int(np.clip(count // len(data), *PARTICLES))
    sizes = {"window": max(2, window), "batch_size": count, "particles": particles, "stride": 1}
    if plan.model == "ode" and window < longest:
        sizes = {"window": max(2, window), "particles": PARTICLES[0]}
    for reason, options in (
        ("the evidence chose it", {"num_inducing": inducing}),
        ("its error is small beside the noise", {"max_step": series.max_step * unit}),
        ("training only refines Laplace's approximation", effort.REFINING.options | sizes),
        (LEFT_TO_SVI, effort.FINISHING.options if is_left else {}),
    ):
        plan = plan.because(reason, **{k: v for k, v in options.items() if not plan.was_asked(k)})
    return plan
