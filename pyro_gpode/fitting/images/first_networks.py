"""First values for the networks of images: codes that redraw the frames, and are easy to forecast.

The ELBO alone finds no such codes, since the field that it would judge them by is still unknown.
Here a linear forecast, which least squares keeps up to date, stands in for that field.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.fitting.defaults.features import of_images
from pyro_gpode.fitting.defaults.survey import Survey
from pyro_gpode.models.images.base import some_of
from pyro_gpode.models.images.coding import MOST_FRAMES
from pyro_gpode.models.images.learned import Learned
from pyro_gpode.models.images.networks import FrameDecoder, Standardized
from pyro_gpode.models.own_modules import adopted, start_training
from pyro_gpode.runtime import progress
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.settings import Settings

STEPS, BATCH, RATE, WARM_UP = 1000, 32, 4e-3, 0.05

LONG_STEPS = 2500
"""The usual steps show how many codes the frames need. It may take this many for the networks to
tell how a sequence looks from how it moves."""

GROWTH = 0.7
"""Over this share of the steps, the decoder's picture moves from the next frame to any. A warp can
only be learned from frames that it nearly matches."""

WARP_BLUR = 3
"""Until then the warp has a loss of its own, over squares of so many pixels a side."""

AHEAD = 2
"""Two frames, a stride apart, forecast the one so many strides further on."""

STRIDE_RADIANS, LEAST_STRIDES = 0.5, 12
"""A stride lasts up to the first, if a sequence then holds the second. Over the neighbouring frames
of a film any smooth code is easy to forecast, so those would teach the encoder nothing."""

TIMED_SEQUENCES = 50

CODE_NOISE = 0.05
"""The decoder gets codes that are off by this, so that near codes draw alike frames."""

FORECAST_WEIGHT, MEMORY, RIDGE = 0.3, 0.95, 0.1

SPEED_WEIGHT, CURVE_WEIGHT = 3.0, 0.1
"""Under the ridge, these say how large each kind of coefficient may be."""

MOST_CURVED = 3
"""The field of more codes has no polynomial, so their forecast here has none either."""

LEAST_ERROR, LEAST_SPREAD = 1e-5, 1e-3
"""Variances of the codes, under which nothing more is gained."""


def learned_scene(data: Sequences, size: int, steps: int, settings: Settings) -> Learned:
    """With so many codes. If the user has limited SVI's steps, this takes no more either."""
    frames = data.y[data.observed][:: data.observed.sum() // MOST_FRAMES + 1]
    frames = frames.reshape(len(frames), -1, *frames.shape[-2:])
    mean = (np.nansum(frames, 0) / np.isfinite(frames).sum(0).clip(1)).astype(np.float32)
    spread = max(float(np.sqrt(np.nanmean(np.square(frames - mean)))), 1e-6)
    encoder, decoder = (
        adopted(part, name) if isinstance(part, nn.Module) else None
        for name, part in (("encoder", settings.encoder), ("decoder", settings.decoder))
    )
    scene = Learned(mean, spread, size, np.zeros(0, np.float32), (encoder, decoder))
    with seeded(settings.seed, Stream.MODEL, size):
        networks = scene.networks().to(settings.device)
        windows = _Windows(data, torch.tensor(mean).to(next(networks.parameters())))
        start_training(networks)
        _train(networks[0], networks[1], windows, min(steps, settings.steps or steps))
    return scene.with_weights(networks)


@torch.inference_mode(False)
@torch.enable_grad()
def _train(encoder: nn.Module, decoder: nn.Module, windows: _Windows, steps: int) -> None:
    parameters = [*encoder.parameters(), *decoder.parameters()]
    optimizer = torch.optim.Adam(parameters, RATE, (0.9, 0.98), fused=True)
    forecast = _LinearForecast()
    _let_statistics_adapt(encoder, True)
    for step in range(steps):
        done = max(step / steps, progress.deadline().used / progress.PROPOSING)
        if step and progress.is_late(progress.PROPOSING):
            break
        reach = min(1, done / GROWTH)
        frames, is_known, t, u = windows.drawn(reach)
        codes = encoder(frames.flatten(0, 1))[0].unflatten(0, frames.shape[:2])
        now, near, elsewhere = codes[:, 1], codes[:, 3], codes[:, 4]
        drawn = decoder(now + CODE_NOISE * torch.randn_like(now), frames[:, 3], near)
        misfit = (is_known[:, 1] * (drawn - frames[:, 1])).square().mean() + 1e-12
        # The error counts against the codes' spread within a sequence, so that content earns none.
        spread = (now - elsewhere).T @ (now - elsewhere) / (2 * BATCH)
        spread = spread + LEAST_SPREAD * torch.eye(len(spread)).to(spread)
        errors = forecast.errors(codes[:, :3], t, u) + LEAST_ERROR
        loss = misfit.log() + FORECAST_WEIGHT * (errors.log().sum() - spread.logdet()) / len(errors)
        if isinstance(decoder, FrameDecoder) and reach < 1:
            # Painting does better at first, and a warp that the blend leaves out would not learn.
            warped = decoder.warped(now, frames[:, 3], near)
            blurred = functional.avg_pool2d(warped - frames[:, 1], WARP_BLUR, 1)
            loss = loss + (1 - reach) * (blurred.square().mean() + 1e-12).log()
        if not loss.isfinite():
            raise NumericalError("The networks' first training gave numbers that are not finite.")
        progress.reach(done, "training the networks")
        share = min((done + 1 / steps) / WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        optimizer.param_groups[0]["lr"] = RATE * share
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    _let_statistics_adapt(encoder, False)


def _let_statistics_adapt(encoder: nn.Module, adapts: bool) -> None:
    for part in encoder.modules():
        if isinstance(part, Standardized):
            part.adapts = adapts


class _Windows:
    """Of five frames: two a stride apart, a later one, the decoder's picture, and one from
    anywhere in their sequence."""

    def __init__(self, data: Sequences, mean: Tensor) -> None:
        scaling, is_frame = Scaling.from_data(data, False, False, False), data.observed
        frames = torch.from_numpy(data.y[is_frame]).to(mean).view(-1, *mean.shape)
        self.is_known, self.frames = ~frames.isnan(), torch.where(frames.isnan(), mean, frames)
        stride = _stride(data, scaling)
        self.t, self.u = (
            torch.from_numpy(part[is_frame]).to(mean.device)
            for part in (scaling.times(data) / stride, scaling.inputs(data))
        )
        counts, owners = is_frame.sum(1), is_frame.nonzero()[0]
        firsts = (counts.cumsum() - counts)[owners]
        self.offsets = stride * torch.tensor([0, 1, 1 + min(AHEAD, counts.max() - 2)])
        has_room = np.arange(len(owners)) + int(self.offsets[-1]) < firsts + counts[owners]
        self.starts, self.firsts, self.counts = (
            torch.from_numpy(part[has_room])
            for part in (np.arange(len(owners)), firsts, counts[owners])
        )

    def drawn(self, reach: float) -> tuple[Tensor, ...]:
        """The frames, their known pixels, and the times and inputs of the first three. The picture
        lies within this share of the sequence from the second, and is never that one itself."""
        chosen = torch.randint(len(self.starts), (BATCH,))
        rows = self.starts[chosen, None] + self.offsets
        elsewhere = self.firsts[chosen] + (torch.rand(BATCH) * self.counts[chosen]).long()
        other = self.firsts[chosen] + (torch.rand(BATCH) * self.counts[chosen]).long()
        picture = rows[:, 1] + (reach * (other - rows[:, 1])).round().long()
        picture = torch.where(picture == rows[:, 1], rows[:, 0], picture)
        every = torch.column_stack([rows, picture, elsewhere])
        inputs = self.u[rows[:, :1] + torch.arange(int(self.offsets[-1]))]
        return self.frames[every], self.is_known[every], self.t[rows], inputs.flatten(1)


def _stride(data: Sequences, scaling: Scaling) -> int:
    """In frames. The principal components of the frames show how fast things move."""
    some = data[some_of(len(data), TIMED_SEQUENCES)]
    with seeded(0, Stream.MODEL):  # the components are found at random, and no seed may move them
        features = of_images(some.y, None)
    # What differs between sequences is no motion, and would make the motion seem slow.
    centres = np.ma.masked_invalid(features.values).mean(1, keepdims=True).filled(0)
    motion = replace(features, values=features.values - centres)
    survey = Survey.from_features(motion, (some.t - scaling.origin) / scaling.spacing)
    rows = STRIDE_RADIANS * survey.rows_per_radian
    return max(1, int(min(rows, np.median(data.observed.sum(1)) / LEAST_STRIDES)))


def _curves(codes: Tensor) -> Tensor:
    """Their monomials of the second and third degrees."""
    if codes.shape[1] > MOST_CURVED:
        return codes[:, :0]
    factors = (torch.combinations(torch.arange(codes.shape[1]), degree, True) for degree in (2, 3))
    return torch.cat([codes[:, places].prod(-1) for places in factors], 1)


class _LinearForecast:
    """The acceleration as a linear function of the codes, their curves and speeds, and inputs."""

    def __init__(self) -> None:
        self.gram: Tensor | float = 0.0
        self.cross: Tensor | float = 0.0

    def errors(self, codes: Tensor, t: Tensor, u: Tensor) -> Tensor:
        """Each code's mean squared one, at the last of three times, from the first two."""
        before, after = t.diff().clamp(min=1e-2).to(codes)[..., None].unbind(1)
        speed = (codes[:, 1] - codes[:, 0]) / before
        bend, reach = codes[:, 2] - codes[:, 1] - after * speed, after * (before + after) / 2
        features = [
            codes[:, 1],
            SPEED_WEIGHT * speed,
            u.to(codes),
            CURVE_WEIGHT * _curves(codes[:, 1]),
        ]
        design = functional.pad(torch.cat(features, 1), (0, 1), value=1)
        design = design * reach / reach.mean()
        with torch.no_grad():
            self.gram = MEMORY * self.gram + design.T @ design
            self.cross = MEMORY * self.cross + design.T @ bend
            ridge = RIDGE * torch.eye(design.shape[1]).to(design)
            weights = torch.linalg.solve(self.gram + ridge, self.cross)
        return (bend - design @ weights).square().mean(0)
