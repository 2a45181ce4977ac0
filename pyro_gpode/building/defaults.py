"""Settle every open option from the data, and refuse what cannot work."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from pyro_gpode import kernels
from pyro_gpode.building import features
from pyro_gpode.building.delay import estimate_delays
from pyro_gpode.building.survey import Survey
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.kernels.structured import StructuredKernel
from pyro_gpode.settings import Settings, flag
from pyro_gpode.solvers.grid import Clock

MOST_DIRECT_CHANNELS = 6
"""Up to this many channels are taken to be coordinates of the state."""

DURATIONS = ("period", "delay", "max_step")
"""The options that are lengths of time."""


def settle(data: Sequences, settings: Settings) -> tuple[Settings, Scaling, Survey, np.ndarray]:
    """Complete settings, the scaling, the survey, and the slopes that are hidden states."""
    data.require_values()
    if data.observed.sum(1).max() < 2 or math.isnan(data.packed(data.observed).spacing):
        raise UsageError(
            "No sequence has values at two different times, so there is no motion to learn."
        )
    settings = in_numbers(data, settings).otherwise(
        likelihood="bernoulli" if data.is_images else "gaussian"
    )
    refuse_mismatches(data, settings)
    scaling = Scaling.of(data, settings.log, settings.likelihood == "poisson", settings.same_units)
    if not data.is_images:
        settings = _with_decoder(settings, scaling.modelled[0])
    survey = _survey(data, settings, scaling)
    scaling = replace(scaling, delay=_delays(data, settings, scaling, survey))
    clock = clock_of(settings, scaling)
    inputs = clock.extend(torch.tensor(scaling.inputs(data)), torch.tensor(scaling.times(data)))
    hidden = survey.hidden_slopes(inputs.numpy())
    settings = _with_state(data, settings, survey, hidden.shape[1])
    if (
        settings.decoder == "identity"
        and (kept := _keeping_structure(scaling, settings)) is not scaling
    ):
        scaling, survey = kept, _survey(data, settings, kept)
    settings = _with_effort(data, _with_times(data, settings, survey, scaling.unit))
    return settings, replace(scaling, unit=scaling.unit * survey.pace), survey, hidden


def clock_of(settings: Settings, scaling: Scaling) -> Clock:
    span = scaling.span / scaling.unit if settings.time_input else None
    return Clock(span, settings.period / scaling.unit if settings.period else None)


def starting_values(
    term: kernels.Kernel, terms: tuple[kernels.Kernel, ...], settings: Settings, images: bool
) -> dict[str, float]:
    """Where one term of a sum starts. The term that starts strongest tends to keep the load."""
    straight = isinstance(term, kernels.WeightKernel)
    mixed = any(isinstance(other, kernels.WeightKernel) != straight for other in terms)
    if images and settings.encoder != "projection":
        return {"variance": 0.1, "lengthscale": 2.0}
    if images and mixed:
        # The decoder can bend the coordinates until the motion is linear, which extrapolates.
        return {"variance": 1.0 if straight else 1e-4, "lengthscale": 3.0}
    # Points lie further apart in more dimensions. Too long a start leaves the field nearly linear.
    pairs = settings.latent_dim / 2
    return {
        "variance": 0.03 if mixed and isinstance(term, kernels.Linear) else 1.0,
        "lengthscale": min(max(pairs, 1.0), 1.5 * pairs**0.5),
    }


def in_numbers(data: Sequences, settings: Settings) -> Settings:
    """The settings with their durations as numbers, which for dates are seconds."""
    lengths = {
        name: data.labels.duration(value, flag(name))
        for name in DURATIONS
        if (value := getattr(settings, name)) is not None
    }
    for name in ("period", "max_step"):
        if lengths.get(name, 1) <= 0:
            raise UsageError(f"{flag(name)} must be longer than 0.")
    clocked = settings.time_input or data.labels.time in data.labels.reading.get("inputs", ())
    return settings.given(**lengths, time_input=clocked)


def refuse_mismatches(data: Sequences, settings: Settings) -> None:
    images, sde = data.is_images, settings.model == "sde"
    for wrong, message in (
        (
            images and settings.likelihood == "poisson",
            "--likelihood poisson is for counts, not images. Use bernoulli.",
        ),
        (images and settings.log, "--log is for positive quantities, not images. Leave it out."),
        (
            images and settings.decoder == "identity",
            "--decoder identity is for vectors. Use mlp or conv.",
        ),
        (
            not images and settings.likelihood == "bernoulli",
            "--likelihood bernoulli is for images. Use gaussian, student-t or poisson.",
        ),
        (
            not images and settings.decoder == "conv",
            "--decoder conv is for images. Use identity, linear or mlp.",
        ),
        (
            not images and settings.encoder == "conv",
            "--encoder conv is for images. Use projection.",
        ),
        (settings.delay and not data.u.shape[2], "--delay needs inputs. Name them with --inputs."),
        (settings.segment and settings.guide != "shooting", "--segment needs --guide shooting."),
        (
            sde and settings.guide == "shooting",
            "The SDE's own noise does what shooting would. Use another --guide.",
        ),
        (
            sde and settings.solver != "rk4",
            "The SDE's moments take fixed steps. Use --solver rk4, and --max-step for accuracy.",
        ),
        (not sde and settings.diffusion, "--diffusion needs --model sde."),
        (not sde and settings.moments != "cubature", "--moments needs --model sde."),
        (
            settings.order == 2 and (settings.latent_dim or 0) % 2,
            "At --order 2 the state is a position and a velocity. Give an even --latent-dim.",
        ),
    ):
        if wrong:
            raise UsageError(message)


def _with_decoder(settings: Settings, channels: int) -> Settings:
    room = settings.latent_dim // (settings.order or 1) if settings.latent_dim else None
    direct = channels <= min(MOST_DIRECT_CHANNELS, room or channels) or settings.physics
    settings = settings.otherwise(decoder="identity" if direct else "linear")
    if settings.decoder == "identity" and room is not None and room < channels:
        raise UsageError(
            f"--decoder identity needs a position for each of the {channels} channels, but "
            f"--latent-dim leaves {room}. Raise it, or choose fewer --columns"
            + (", since the physics acts on them." if settings.physics else " or --decoder linear.")
        )
    return settings


def _survey(data: Sequences, settings: Settings, scaling: Scaling) -> Survey:
    room = settings.latent_dim // (settings.order or 1) if settings.latent_dim else None
    values = scaling.values(data)
    if data.is_images:
        found = features.of_images(values, room)
    else:
        direct = settings.decoder == "identity" or values.shape[-1] <= MOST_DIRECT_CHANNELS
        found = features.of_vectors(values, room or (values.shape[-1] if direct else None))
    return Survey.of(found, (data.t - scaling.origin) / scaling.unit)


def _delays(data: Sequences, settings: Settings, scaling: Scaling, survey: Survey) -> np.ndarray:
    if settings.delay is not None or not data.u.shape[2]:
        return np.full(data.u.shape[2], settings.delay or 0.0)
    return estimate_delays(survey.features.values, scaling.inputs(data)) * data.spacing


def _with_state(data: Sequences, settings: Settings, survey: Survey, hidden: int) -> Settings:
    """The order, size and prior of the state, and how it is read from the data."""
    seen = survey.features.values.shape[-1]
    terms = kernels.parse(settings.prior).terms if settings.prior is not None else ()
    followed = not data.is_images or len(data) < 16 or survey.features.complete
    settings = settings.otherwise(encoder="projection" if followed else "conv", decoder="mlp")
    if data.is_images and settings.encoder != "projection":
        settings = settings.otherwise(order=1)
        settings = settings.otherwise(
            latent_dim=6 * settings.order, context=1 if settings.order == 1 else 5
        )
    else:
        size = settings.latent_dim or 2 * seen
        free = not any(term.square for term in terms) and size % 2 == 0 and size >= 2 * seen
        # Where one frame does not show the motion, the position should be all that is decoded.
        settings = settings.otherwise(order=2 if data.is_images and hidden and free else 1)
        size = max(seen + hidden, 1 + data.is_images, *(term.min_states for term in terms))
        size += size % 2 * any(isinstance(term, kernels.Hamiltonian) for term in terms)
        settings = settings.otherwise(latent_dim=2 * seen if settings.order == 2 else size)
    turning = data.is_images and settings.order == 1 and settings.latent_dim > 1
    settings = settings.otherwise(prior="divergence-free+rotation" if turning else "rbf+linear")
    for term in kernels.parse(settings.prior).terms:
        term.check(settings.latent_dim, settings.order)
    if settings.model == "sde":
        settings = settings.otherwise(diffusion="marginal" if data.is_images else "conditional")
    return settings


def _keeping_structure(scaling: Scaling, settings: Settings) -> Scaling:
    terms, scale = kernels.parse(settings.prior).terms, scaling.scale
    offset = scaling.offset
    if not any(term.shift_invariant for term in terms):
        offset, scale = np.zeros_like(offset), np.hypot(offset, scale)
    for term in terms:
        scale = term.channel_scales(scale, settings.latent_dim)
    return scaling if scale is scaling.scale else replace(scaling, offset=offset, scale=scale)


def _with_times(data: Sequences, settings: Settings, survey: Survey, spacing: float) -> Settings:
    """Lengths in rows and time. `pace` is the number of rows in which the data turns a radian."""
    counts, pace = data.observed.sum(1), survey.pace
    typical = int(np.median(counts))
    sde = settings.model == "sde"
    limit = (0.6 if sde else 0.35) * pace
    if sde and not data.is_images:
        limit = min(limit, 1)
        if not survey.has_momentum:
            # A rough path's drift is far faster than its smoothed pace. It needs a wider prior,
            # and one step a row would overstate it.
            limit, settings = (
                min(limit, 0.5),
                settings.otherwise(variance=np.clip(pace**2 / 2, 1, 100)),
            )
    if settings.period:
        limit = min(limit, settings.period / spacing / 24)
    settings = settings.otherwise(
        max_step=spacing * (limit if limit >= 1 else 1 / math.ceil(1 / limit)),
        stride=1 if sde and not data.is_images else max(1, min(int(pace / 8), typical // 32)),
    )
    stride = settings.stride
    context = min(max(round(1.5 * pace / stride), 5), 16, max(typical // stride // 4, 1))
    window = min(max(round(14 * pace / stride), 16), 128)
    settings = settings.otherwise(context=(context - 1) * stride + 1, window=window * stride)
    if settings.guide == "shooting":
        settings = settings.otherwise(segment=max(2, min(round(4 * pace), math.ceil(typical / 2))))
    return settings


def _with_effort(data: Sequences, settings: Settings) -> Settings:
    """Sizes and training lengths that take from half a minute to a few minutes."""
    terms = kernels.parse(settings.prior).terms
    coupled = any(isinstance(term, StructuredKernel) for term in terms)
    states = settings.latent_dim + data.u.shape[2]
    if settings.encoder == "conv" or data.is_images:
        if settings.model == "sde":  # each cubature point needs the GP's whole covariance
            settings = settings.otherwise(num_inducing=8, batch_size=16, steps=1400)
        return settings.otherwise(
            num_inducing=16,
            num_features=64,
            width=256,
            steps=2000,
            batch_size=32,
            particles=1,
            kl_weight=1.0,
            learning_rate=0.01,
            restarts=1,
        )
    compiled = (
        settings.physics is None
        and settings.solver == "rk4"
        and all(
            type(term) is kernels.RBF or isinstance(term, StructuredKernel | kernels.WeightKernel)
            for term in terms
        )
    )
    # A Gaussian guide pays too much for a curved field, so on few values it underfits.
    few = float(np.clip(np.isfinite(data.y).sum() / 500, 0.4, 1))
    return settings.otherwise(
        kl_weight=few if settings.model == "ode" else 1.0,
        num_inducing=min(16 * states, 32 if coupled else 64),
        num_features=128,
        width=64,
        steps=1200 if compiled else 500,
        batch_size=16,
        particles=4 if settings.model == "ode" else 2,
        learning_rate=0.02,
        restarts=1,
    )
