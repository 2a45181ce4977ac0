"""Start an SDE at a linear model, with a GP of about the size of that model's residuals."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from pyro_gpode import kernels
from pyro_gpode.fields.terms import Term
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.linear.refining import Refined
from pyro_gpode.fitting.starts.slopes import place_inducing_points, start_emission
from pyro_gpode.models import GPSDE, LatentModel
from pyro_gpode.models.base import Start

NEGLIGIBLE_VARIANCE = 1e-12

STANDARD_ERRORS = 3
"""The prior spread of the linear term's weights, where it alone is learned."""

NOISE_ROOM = 0.2
"""Each kind of noise starts at this share of a row's shock at least. One that the linear model
put at 0 could not grow back within training, since its logarithm is learned."""

MOST_POINTS = 1500


@torch.no_grad()
def start_from_linear(model: LatentModel, survey: Survey, refined: Refined) -> None:
    assert (
        isinstance(model, GPSDE)
        and model.correlated_noise
        and model.process.linear_mean is not None
    )
    system, alone = refined.system, model.plan.start == "linear-only"
    model.process.linear_mean.copy_(_tensor(np.hstack([system.drift, system.forcing]).T))
    model.correlated_noise.guess.copy_(_tensor(system.root))
    process_noise = np.linalg.norm(system.root, axis=1).clip(1e-6)
    room = (0.01 if alone else NOISE_ROOM) * process_noise
    model.process_log_noise.copy_(_tensor(np.log(room / 4)))
    model.log_time_scale.fill_(math.log(NOISE_ROOM**2))

    start_emission(model, survey)
    if survey.features.loadings is None:
        model.likelihood.start_at(_tensor(np.maximum(system.noise, room[: len(system.noise)])))
    points = _tensor(refined.states)[torch.randperm(len(refined.states))[:MOST_POINTS]]
    place_inducing_points(model, points)
    asked = kernels.parse(model.plan.prior).terms
    for term, kernel in zip(model.process.terms, asked, strict=True):
        if kernel.variance is None and model.plan.variance is None:
            _start_variance(term, float(process_noise.max()) ** 2, len(refined.states), alone)
        if getattr(kernel, "lengthscale", 0) is None and model.plan.lengthscale is None:
            term.logs["lengthscale"].fill_(math.log(points.shape[1]) / 2)
    model.start = Start(
        inducing={term.site: torch.zeros(term.shape) for term in model.process.terms},
        states=torch.zeros(0),
        projection=None,
        centre=_tensor(survey.features.centre),
        lift=torch.zeros(2 * model.features, system.size),
        bandwidth=1.0,
    )


def _start_variance(term: Term, shock: float, rows: int, alone: bool) -> None:
    """`shock` is the largest variance that a row adds to a coordinate."""
    linear = isinstance(term.kernel, kernels.WeightKernel)
    if not alone:
        variance = NOISE_ROOM**2 * shock if linear else shock
    elif linear:
        variance = STANDARD_ERRORS**2 * shock / rows
    else:
        variance = NEGLIGIBLE_VARIANCE
    term.logs["variance"].fill_(math.log(variance))


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.get_default_dtype())
