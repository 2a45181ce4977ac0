"""Give a mechanism process noise, if the evidence wants it.

Equations that are right but for small unmeasured pushes miss the data in long runs. Taken for
independent errors, those make the parameters' intervals far too narrow, and put them in the wrong
place. So the one Laplace fit goes on from the mechanism's mode, with the path let loose.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace

import numpy as np
import torch

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import LaplaceObstacle, NumericalError
from pyro_gpode.fields.free_values import places_of, size_of
from pyro_gpode.fitting.construction import construct, device_of
from pyro_gpode.fitting.defaults.linear import series_of
from pyro_gpode.fitting.laplace import newton, search
from pyro_gpode.fitting.laplace.checks import narrowed
from pyro_gpode.fitting.laplace.first import FromPaths
from pyro_gpode.fitting.laplace.noise import Noise, Sensors
from pyro_gpode.fitting.laplace.probing import program_of
from pyro_gpode.fitting.laplace.program import Program
from pyro_gpode.fitting.laplace.trials import WORTHWHILE
from pyro_gpode.fitting.populations.searched_model import SearchedModel
from pyro_gpode.fitting.starts.laplace_fit import FIRST_PROCESS_NOISE, wanted_of
from pyro_gpode.fitting.starts.laplace_start import (
    flat_places,
    gaussian_of,
    start_field,
    time_scale_of,
)
from pyro_gpode.fitting.starts.signs import condition_population
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.own_sites import inspect_edits
from pyro_gpode.models.sde import LEAST_NOISE
from pyro_gpode.models.subjects.mode import PopulationMode, PopulationPoint

LEAST_SPREAD = 0.01
"""Of a state along its path, for the first guess of its noise."""

DISTURBED = "process noise has more evidence than the equations alone"


def with_disturbances(model: LatentModel, data: Sequences) -> LatentModel:
    """The same mechanism as an SDE, or the model as it is."""
    plan, mode = model.plan, model.mode
    if mode is None or not plan.physics or model.scaling.doses or plan.effects:
        return model
    if not data.observed.any(1).all() or data.observed.sum() > search.MOST_ROWS:
        return model
    with torch.no_grad():
        first = SearchedModel(model, data).search(set())
        run = first.replayed(mode.point.alone())[0]
    noisy = model if isinstance(model, GPSDE) else _as_sde(model, data)
    if not noisy.filters:
        return model
    try:
        found = _searched(noisy, data, mode.point, run.path[0].cpu().numpy())
    except (NumericalError, LaplaceObstacle):
        return model
    point = found.point
    is_stiff = point.solver_error() > len(point.timeline.values)
    has_strayed = found.log_evidence + found.quiet_lead < mode.evidence - WORTHWHILE
    if is_stiff or has_strayed or not point.noise.drives:
        return model
    disturbed = _at_mode(noisy, narrowed(found, everything=False))
    assert disturbed.mode is not None
    disturbed.mode = replace(disturbed.mode, rival=mode.rival)
    condition_population(disturbed, data, run.path[0])
    return disturbed


def _as_sde(model: LatentModel, data: Sequences) -> GPSDE:
    plan = model.plan.because(DISTURBED, model="sde", solver="rk4", diffusion="conditional")
    with warnings.catch_warnings(action="ignore"):  # it is dropped if it has no filter
        other = construct(plan, model.scaling, model.features).to(device_of(plan.device))
        other.load_state_dict(model.state_dict(), strict=False)
        inspect_edits(other, data)
    assert isinstance(other, GPSDE)
    return other


def _searched(
    model: GPSDE, data: Sequences, point: PopulationPoint, path: np.ndarray
) -> newton.Mode:
    program, scaling, plan = program_of(model, data), model.scaling, model.plan
    assert program is not None
    if program.own.keys() != model.population.separate.keys() or program.parameters:
        raise LaplaceObstacle("the program has unknowns that the mechanism's search holds still")
    values, step = model.likelihood.targets(data), min(plan.max_step, scaling.spacing)
    step = plan.max_step if plan.was_asked("max_step") else step
    series = series_of(
        values, data, scaling, None, step / scaling.unit, model.forcing, "gaussian", values
    )
    series = replace(series, knowledge=model.process.knowledge)
    own = np.broadcast_to(
        point.separate.cpu().numpy()[:, None], (*path.shape[:2], program.own_size)
    )
    process_noise = FIRST_PROCESS_NOISE * path.std((0, 1))[-model.process.outputs :].clip(
        LEAST_SPREAD
    )
    noise = Noise.from_guesses(
        Sensors("gaussian", np.zeros(1, int)), np.ones(1), np.diag(process_noise), False
    )
    places = places_of(model.population.shared)
    if not places.keys() >= (program.shared | program.spreads).keys():
        raise LaplaceObstacle("the program has unknowns that the mechanism's search holds still")
    shared = point.shared.cpu().numpy()
    others, spreads = (
        np.concatenate([np.zeros(0), *(shared[places[name]] for name in sites)])
        for sites in (program.shared, program.spreads)
    )
    guess = FromPaths(noise, np.dstack([own, path]), others, spreads)
    program = replace(program, emits=True)
    # The equations alone would rule out noise that is too small to show, so the odds are even.
    wanted = replace(wanted_of(model, program), prefers_quiet=False)
    return search.fitted(series, [guess], wanted, None, program).mode


@torch.no_grad()
def _at_mode(model: GPSDE, found: newton.Mode) -> LatentModel:
    point, noise = found.point, found.point.noise
    start_field(model, found, levels_off=False)
    model.likelihood.start_at(torch.tensor(noise.values[noise.places[0]]).exp())
    excess = (noise.process_noise - LEAST_NOISE).clip(LEAST_NOISE / 100)
    model.process_log_noise.requires_grad_(False).copy_(torch.tensor(excess).log())
    model.log_time_scale.requires_grad_(False).fill_(
        math.log(time_scale_of(point, noise.process_noise**2))
    )
    assert point.program is not None
    model.mode = _as_populations(model, found, point.program)
    step = (
        {}
        if model.plan.was_asked("max_step")
        else {"max_step": point.timeline.series.max_step * model.scaling.unit}
    )
    return model.with_plan(model.plan.because("its error is small beside the noise", **step))


def _as_populations(model: LatentModel, found: newton.Mode, program: Program) -> PopulationMode:
    """The joint guide starts from each subject's likelihood: its posterior over its prior."""
    point, sites = found.point, model.global_sites_described
    centre, root = gaussian_of(model, found)
    count, size = len(point.timeline.row_nodes), program.own_size
    own, response = np.zeros((count, size)), np.zeros((count, size, len(centre)))
    covariance, precision, slope = np.zeros((count, size, size)), np.zeros((count, size, size)), own
    cross = response
    if (first := point.first) is not None and size:
        centres, spreads = (part[:, :size] for part in first.prior(point.others, point.noise))
        own = point.smoothed.path[point.timeline.is_first, :size]
        through = first.by_own[..., :size] * spreads[:, None]
        explained = through.mT @ point.smoothed.first_information @ through
        covariance = spreads[:, :, None] * (np.eye(size) - explained) * spreads[:, None]
        places = {
            name: np.arange(size_of(sites))[place] for name, place in places_of(sites).items()
        }
        where, moving = flat_places(model, point, places), np.zeros_like(response)
        for step, place in zip(np.diag(point.prior.spreads), where, strict=True):
            path = point.expected_path(
                point.prior, point.weights + step, point.steps.response(point.prior, step)
            )
            response[..., place] = path[point.timeline.is_first, :size] - own
        moving[..., where[len(where) - point.prior.others :]] = first.centres_by_others[:, :size]
        whole = np.linalg.inv(covariance)
        precision = whole - np.eye(size) / spreads[:, None] ** 2
        cross = moving / spreads[..., None] ** 2 - whole @ response
        slope = (centres - own) / spreads**2
    device = model.process.like.device
    own_root, information, between, own_slope, values = (
        torch.tensor(part, device=device)
        for part in (np.linalg.cholesky(covariance), precision, cross, slope, own)
    )
    mode = PopulationPoint(centre.to(device), values)
    return PopulationMode(
        mode, root.to(device), own_root, information, between, own_slope, found.log_evidence
    )
