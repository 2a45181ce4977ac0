"""The networks that read a frame as codes, and that draw a frame from codes."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

GRID = 20
"""Both work on a grid with at most so many cells a side. A cell is a square of pixels."""

MAPS, COARSE_SIDE, COARSE_FEATURES, HIDDEN = 16, 8, 32, 128
BLOBS, PLANES, PAINTS, FLOW_SIDE = 12, 4, 24, 4

HANDS = 4
"""The codes move so many hands, as of a clock, and a picture turns by the angle between where they
point now and where they pointed in it. What is learned from small turns then holds for any."""

FLOW, ZOOM = 0.2, 0.3
"""Factors that make these learn slowly, so that neither imitates a turn."""

OWN_SCALES = 0.5, 10.0
"""An encoder's scale is a factor on the codes' noise, which the field's fit has measured."""

FAINTEST = 0.02
"""The mean image is kept so far from 0 and 1, where it would have no logit."""


class Standardized(nn.Module):
    """As batch normalization, but its statistics only follow the batches while it `adapts`. Under
    SVI they have to stand still, or a frame's codes would depend on the other frames."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.adapts = False

    def forward(self, values: Tensor) -> Tensor:
        return functional.batch_norm(values, self.mean, self.variance, training=self.adapts)


class FrameEncoder(nn.Module):
    """`(frame, colour, height, width)` to the location and scale of each frame's codes.

    The low moments of learned heat maps change smoothly as things move. A coarse image serves
    patterns that fill the frame.
    """

    def __init__(self, mean: Tensor, spread: float, codes: int) -> None:
        super().__init__()
        cell, (down, right) = _cell(mean), torch.meshgrid(*_lines(mean), indexing="ij")
        monomials = right, down, right * down, right**2 - 1 / 3, down**2 - 1 / 3
        self.monomials = nn.Buffer(torch.stack(monomials, -1).flatten(0, 1).to(mean))
        self.mean, self.spread = nn.Buffer(mean.clone()), spread
        self.maps = nn.Sequential(
            nn.Conv2d(len(mean), MAPS, 3 * cell, cell, cell),
            nn.SiLU(),
            nn.Conv2d(MAPS, MAPS, 3, padding=1),
        )
        self.coarse = nn.Linear(len(mean) * COARSE_SIDE**2, COARSE_FEATURES)
        size = MAPS * len(monomials) + COARSE_FEATURES
        self.features, self.codes = Standardized(size), Standardized(codes)
        self.straight, self.hidden = nn.Linear(size, codes), nn.Linear(size, HIDDEN)
        self.curved, self.log_scale = (_silent(nn.Linear(HIDDEN, codes)) for _ in range(2))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        changes, cell = (frames - self.mean) / self.spread, _cell(self.mean)
        whole = functional.pad(changes, (0, -frames.shape[-1] % cell, 0, -frames.shape[-2] % cell))
        maps = self.maps(whole.contiguous(memory_format=torch.channels_last))
        moments = maps.flatten(2).softmax(-1) @ self.monomials
        coarse = self.coarse(functional.adaptive_avg_pool2d(changes, COARSE_SIDE).flatten(1))
        features = self.features(torch.cat([moments.flatten(1), coarse], 1))
        hidden = functional.silu(self.hidden(features))
        codes = self.codes(self.straight(features) + self.curved(hidden))
        return codes, self.log_scale(hidden).exp()

    def silenced(self) -> FrameEncoder:
        """With codes of 0 for every frame, until it learns others."""
        _silent(self.straight)
        return self


class FrameDecoder(nn.Module):
    """Codes to frames, `(frame, colour, height, width)`.

    It places blobs and paints from those. That is blended with another frame of the sequence, both
    as it is and turned, scaled and warped, so that a new ground or a new look costs nothing.
    """

    def __init__(self, mean: Tensor, codes: int) -> None:
        super().__init__()
        cell, (down, right) = _cell(mean), _lines(mean)
        self.down, self.right = nn.Buffer(down), nn.Buffer(right)
        self.trunk, self.warp = (_two_layers(size) for size in (codes, 2 * codes))
        self.centres = nn.Linear(HIDDEN, 2 * BLOBS)
        self.centres.weight.data *= 0.3  # the blobs begin apart, and inside the frame
        self.centres.get_parameter("bias").data.uniform_(-0.4, 0.4)
        self.log_sharpness = nn.Parameter(torch.full((BLOBS, 1), 1.5))
        self.planes = nn.Linear(HIDDEN, PLANES * len(down) * len(right))
        self.paint = nn.Sequential(
            *(nn.Conv2d(2 * BLOBS + PLANES, PAINTS, 3, padding=1), nn.SiLU()),
            *(nn.Conv2d(PAINTS, PAINTS, 1), nn.SiLU()),
            *(nn.Conv2d(PAINTS, cell**2 * (len(mean) + 2), 1), nn.PixelShuffle(cell)),
        )
        self.ground = nn.Parameter(mean.logit(FAINTEST))
        self.flow = _silent(nn.Linear(HIDDEN, 2 * FLOW_SIDE**2))
        self.zoom, self.hands = _silent(nn.Linear(HIDDEN, 1)), nn.Linear(codes, 2 * HANDS)
        # A flow on a coarse grid reaches the pixels by one product with these.
        basis = torch.eye(FLOW_SIDE**2).view(1, -1, FLOW_SIDE, FLOW_SIDE)
        basis = functional.interpolate(basis, mean.shape[1:], mode="bilinear", align_corners=True)
        self.flow_basis = nn.Buffer(basis[0].flatten(1))
        still = functional.affine_grid(torch.eye(2, 3)[None], [1, *mean.shape], align_corners=False)
        self.pixels = nn.Buffer(still)

    def forward(self, codes: Tensor, picture: Tensor, picture_codes: Tensor) -> Tensor:
        hidden, (height, width) = self.trunk(codes), picture.shape[-2:]
        blobs, before = self._blobs(hidden), self._blobs(self.trunk(picture_codes))
        planes = self.planes(hidden).view(-1, PLANES, *blobs.shape[2:])
        maps = torch.cat([blobs, before, planes], 1).contiguous(memory_format=torch.channels_last)
        painted = 3 * self.paint(maps)[..., :height, :width].contiguous()
        painted, copies, stays = painted.tensor_split([-2, -1], 1)
        copied = self.warped(codes, picture, picture_codes).lerp(picture, stays.sigmoid())
        return (self.ground + painted).sigmoid().lerp(copied, copies.sigmoid())

    def _blobs(self, hidden: Tensor) -> Tensor:
        centres = self.centres(hidden).view(-1, 2, BLOBS, 1).unbind(1)
        rows, columns = (
            (-((line - centre) * self.log_sharpness.exp()).square().clamp(max=30)).exp()
            for line, centre in zip((self.down, self.right), centres, strict=True)
        )
        return 3 * rows[..., None] * columns[..., None, :]

    def warped(self, codes: Tensor, picture: Tensor, picture_codes: Tensor) -> Tensor:
        """The picture alone, moved from its own codes to these."""
        both = self.warp(torch.cat([codes, picture_codes], 1))
        flow = self.flow(both).view(len(codes), 2, -1) @ self.flow_basis
        now, then = (
            torch.view_as_complex(self.hands(part).view(len(part), HANDS, 2))
            for part in (codes, picture_codes)
        )
        between = (now * then.conj()).sum(1)
        cos, sin = torch.view_as_real(between / (between.abs() + 1e-3)).unbind(1)
        turn = torch.stack([cos, sin, -sin, cos], 1) * (ZOOM * self.zoom(both)).exp()
        turned = self.pixels.view(1, -1, 2) @ turn.view(-1, 2, 2)
        sources = (turned + flow.mT * FLOW).view(-1, *picture.shape[-2:], 2)
        # At a place that is NaN, torch's backward pass reads outside the picture, and may crash.
        return functional.grid_sample(picture, sources.nan_to_num(), "bilinear", "border", False)


class OwnEncoder(nn.Module):
    """The user's encoder of single frames. Its first locations, standardized, are the codes."""

    def __init__(self, network: nn.Module, codes: int) -> None:
        super().__init__()
        self.network, self.codes = network, Standardized(codes)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = (part[:, : len(self.codes.mean)] for part in self.network(frames))
        return self.codes(loc), scale.clamp(*OWN_SCALES)


class OwnDecoder(nn.Module):
    """The user's decoder, from codes to logits. It sees no other frame."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, codes: Tensor, picture: Tensor, picture_codes: Tensor) -> Tensor:
        return self.network(codes).sigmoid().reshape(picture.shape)


def _cell(image: Tensor) -> int:
    return max(2, math.ceil(max(image.shape[-2:]) / GRID))


def _lines(image: Tensor) -> list[Tensor]:
    """The places of the grid's rows and of its columns."""
    return [torch.linspace(-1, 1, math.ceil(side / _cell(image))) for side in image.shape[-2:]]


def _two_layers(inputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU())


def _silent(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
