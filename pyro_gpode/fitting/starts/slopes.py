"""Start the parameters from the data: states by smoothing, the field by regression on slopes."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.fitting import last_layer
from pyro_gpode.fitting.defaults.settling import defaults_for
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.fitting.starts.signs import place_signs
from pyro_gpode.models.base import LatentModel, Start
from pyro_gpode.models.decoders import MLP, Decoder
from pyro_gpode.models.noise_sites import STEADY

MOST_REGRESSED_WEIGHTS, MOST_DESIGN_VALUES = 4096, 4_000_000
"""The regression for the first field is skipped past the first, and thinned to the second."""

RIDGE, INDEPENDENT_SLOPES = 0.05, 200
"""Smoothed slopes are rough and share their errors, so more than so many add nothing."""


@torch.no_grad()
def start_from_data(
    model: LatentModel, data: Sequences, survey: Survey, hidden: np.ndarray
) -> None:
    """Set the model's own parameters, and leave a `Start` on it for the guide."""
    rows_per_radian = survey.rows_per_radian
    lift = lift_of(model, survey, hidden)
    value, slope, curvature = survey.estimates * rows_per_radian ** np.arange(3)[:, None, None]
    states, rates = np.hstack([value, slope]) @ lift, np.hstack([slope, curvature]) @ lift
    usual = defaults_for(data)
    spare = usual.spare_coordinates(lift, model.plan)
    states[:, spare] = usual.spare_spread * torch.randn(len(states), int(spare.sum())).numpy()
    rates[:, spare] = -usual.spare_decay * states[:, spare]
    batch, index = model.batch(data), (survey.sequences, survey.rows)
    inputs = model.forcing.schedule(batch.t, batch.u).seen[index]
    effects = torch.randn(len(data), model.plan.effects)[survey.sequences]
    x = torch.cat([_tensor(states), effects, inputs], 1)
    place_inducing_points(model, x)
    if model.process.signs is not None:
        place_signs(model, x)
    inducing = _regression(model, x, _tensor(rates[:, -model.process.outputs :]))
    start_emission(model, survey)
    model.start = for_guides(model, data, survey, lift, inducing)


@contextmanager
def keeping_frozen(model: LatentModel) -> Iterator[None]:
    """What the user has fixed stays as it is set. A noise that is a site has no say in that."""
    is_site = STEADY in model.process.hyperpriors
    frozen = [
        (value, value.clone())
        for name, value in model.named_parameters()
        if not (value.requires_grad or (is_site and name == "likelihood.log_noise"))
    ]
    with torch.no_grad():
        yield
        for parameter, value in frozen:
            parameter.copy_(value)


def for_guides(
    model: LatentModel,
    data: Sequences,
    survey: Survey,
    lift: np.ndarray,
    inducing: dict[str, Tensor],
) -> Start:
    features, rows_per_radian = survey.features, survey.rows_per_radian
    return Start(
        inducing=inducing,
        states=_tensor(_at_anchors(model, data, survey) @ lift),
        projection=None if features.projection is None else _tensor(features.projection),
        centre=_tensor(features.centre),
        lift=_tensor(lift),
        bandwidth=max(1.5 * survey.smoother.bandwidth, 1.5 * model.plan.stride) / rows_per_radian,
    )


def lift_of(model: LatentModel, survey: Survey, hidden: np.ndarray) -> np.ndarray:
    """`(2 * feature, state)`: the state as a linear function of the features and their slopes."""
    visible, size = model.features, model.plan.latent_dim
    lift = np.zeros((2 * visible, size))
    lift[:visible, :visible] = np.eye(visible)
    if model.plan.order == 2:
        lift[visible:, size // 2 : size // 2 + visible] = np.eye(visible)
        return lift
    spare = min(size - visible, visible)
    axes = hidden[:, :spare] if hidden.shape[1] >= spare else np.eye(visible, spare)
    lift[visible:, visible : visible + spare] = axes / (
        survey.rows_per_radian * survey.estimates[1] @ axes
    ).std(0).clip(0.1 * abs(axes).max(0))
    return lift


def _at_anchors(model: LatentModel, data: Sequences, survey: Survey) -> np.ndarray:
    """Smoothed features and slopes at the rows where a guide may anchor a state; 0 elsewhere."""
    rank = data.observed.cumsum(1) - 1
    index = np.nonzero(data.observed & (rank % (model.plan.segment or rank.shape[1]) == 0))
    value, slope, _ = survey.smoother.at(index[0], index[1])
    table = np.zeros((*rank.shape, 2 * model.features))
    table[index] = np.hstack([value, slope * survey.rows_per_radian])
    return table


def place_inducing_points(model: LatentModel, x: Tensor, scale: Tensor | float = 1.0) -> None:
    """Among the arguments `x`, whose distances count in units of `scale`."""
    knowledge = model.process.knowledge
    resting = knowledge.equilibria.points if knowledge and knowledge.equilibria else x[:0]
    x = (knowledge.images(x) if knowledge else x) / scale
    for term in model.process.terms:
        if term.noise_shape:
            count = term.shape[0]
            cloud = x.repeat(-(-2 * count // len(x)), 1)
            cloud = cloud + torch.randn_like(cloud) * (0.02 if len(x) >= 2 * count else 0.2)
            with warnings.catch_warnings(action="ignore"):  # an empty cluster just stays put
                centres = kmeans2(
                    cloud.double().cpu().numpy(), count, minit="++", rng=model.plan.seed
                )[0]
            term.points.copy_(_tensor(centres).to(x) * scale)
            term.points[: len(resting)] = resting[:count]


def _regression(model: LatentModel, x: Tensor, rates: Tensor) -> dict[str, Tensor]:
    """The whitened values whose mean field best fits the rates, under their prior."""
    process = model.process
    sites = process.typical()
    if process.physics:
        rates = rates - process.equations.part(sites)(x[None])[0].nan_to_num(0, 0, 0)
    sizes = [term.shape[0] * term.shape[1] for term in process.terms]
    if not 0 < sum(sizes) <= MOST_REGRESSED_WEIGHTS or not rates.any():
        return {term.site: torch.zeros(term.shape) for term in process.terms}
    chosen = torch.randperm(len(x))[: max(50, MOST_DESIGN_VALUES // (sum(sizes) * process.outputs))]
    design = process.design(sites, x[chosen]).double()
    ridge = RIDGE * max(1, len(chosen) / INDEPENDENT_SLOPES)
    gram, products = design.T @ design, design.T @ rates[chosen].flatten().double()
    # Where they are mostly noise, a close fit would be far wilder than any draw of the prior.
    for _ in range(12):
        weights = torch.linalg.solve(gram + ridge * torch.eye(len(gram)), products)
        if weights.square().mean() <= 1:
            break
        ridge *= 3
    parts = zip(process.terms, weights.to(x).split(sizes), strict=True)
    return {term.site: part.reshape(term.shape) for term, part in parts}


def start_emission(model: LatentModel, survey: Survey) -> None:
    features = survey.features
    loadings, noise = defaults_for(model.scaling).first_emission(survey)
    if noise is not None:
        model.likelihood.start_at(_tensor(noise))
    if isinstance(model.decoder, Decoder):
        bias = model.observation.unbounded(_tensor(features.centre))
        model.decoder.start_at(bias, None if loadings is None else _tensor(loadings))
    if isinstance(model.decoder, MLP) and features.examples is not None:
        last_layer.start_at_examples(model.decoder, *map(_tensor, features.examples))


def _tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.get_default_dtype())
