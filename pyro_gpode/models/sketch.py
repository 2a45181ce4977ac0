"""The decoders of codes: a network that draws the frame, or one that retouches a scene's."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from pyro_gpode.fields.priors import standard_normal
from pyro_gpode.models.decoders import Decoder
from pyro_gpode.models.drawn_sites import drawn_sites
from pyro_gpode.models.images.base import like
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.images.learned import Learned

CONTENT = "content"

DARKEST = 2e-3
"""A drawn pixel is kept so far from 0 and 1, where it would have no logit."""

REACH = 4.0
"""The network's output is in units of so many logits."""

PIXELS_AT_ONCE = 2**18
"""More would not stay in the processor's cache."""


@effectful(type="jitter")
def _jittered(codes: Tensor, noise: Tensor) -> Tensor:
    """It is an effect, so that a replay without noise can leave it out."""
    return codes + noise * torch.randn_like(codes)


class OfCodes(Decoder):
    """A subclass gives `logits`. Called with positions alone, it draws the typical content."""

    def __init__(self, positions: int, event: tuple[int, ...], width: int, coding: Coding) -> None:
        super().__init__(positions, event, width)
        self.coding = coding

    def forward(self, position: Tensor) -> Tensor:
        return self.along(position[:, None], None, jitters=False)[:, 0]

    def sample_content(self, like: Tensor) -> Tensor | None:
        """How a sequence looks. Call it inside the plate."""
        if not self.coding.content_size:
            return None
        if CONTENT not in (drawn := drawn_sites()):  # a program may decode more than once
            drawn[CONTENT] = pyro.sample(CONTENT, self.content_prior(like))
        return drawn[CONTENT]

    def content_prior(self, like: Tensor) -> Any:
        return standard_normal((self.coding.content_size,), like)

    def along(self, path: Tensor, content: Tensor | None, jitters: bool) -> Tensor:
        """Logits `(..., time, *event)`, from `(..., time, state)` and the `(..., content)`.

        With `jitters` the codes get the error of reading and drawing, as a real frame's would have.
        """
        coding, codes = self.coding, self.coding.in_state(path, self.positions)
        # An angle's error is that of the look, which is drawn anyway.
        if jitters and coding.motion is not None and not coding.scene.is_phase:
            noise = like(np.hypot(coding.motion.noise, coding.jitter), codes)
            codes = _jittered(codes, noise)
        content = codes.new_zeros(coding.content_size) if content is None else content
        rows = torch.broadcast_shapes(codes.shape[:-1], (*content.shape[:-1], 1))
        count = max(1, PIXELS_AT_ONCE // coding.scene.background.size)
        flat = (part.expand(*rows, -1).flatten(0, -2) for part in (codes, content[..., None, :]))
        parts = zip(*(part.split(count) for part in flat), strict=True)
        return torch.cat([self.logits(*some) for some in parts]).reshape(*rows, *self.event)

    def logits(self, codes: Tensor, content: Tensor) -> Tensor:
        """`(frame, colour, height, width)`."""
        raise NotImplementedError


class Painted(OfCodes):
    def __init__(self, positions: int, event: tuple[int, ...], width: int, coding: Coding) -> None:
        super().__init__(positions, event, width, coding)
        assert isinstance(coding.scene, Learned)
        self.network = coding.scene.networks()[1]

    def content_prior(self, like: Tensor) -> Any:
        """The guide gives a picture. Without one it is the mean image."""
        return dist.Delta(like.new_zeros(self.coding.content_size), event_dim=1).mask(False)

    def logits(self, codes: Tensor, content: Tensor) -> Tensor:
        mean = like(self.coding.scene.background, codes)
        changes, own_codes = content.tensor_split([mean.numel()], -1)
        drawn = self.redrawn(codes, mean + changes.view(-1, *mean.shape), own_codes)
        return (DARKEST + (1 - 2 * DARKEST) * drawn.clamp(0, 1)).logit()

    def redrawn(self, codes: Tensor, picture: Tensor, picture_codes: Tensor) -> Tensor:
        return self.network(codes, picture, picture_codes)


class Sketch(OfCodes):
    def __init__(self, positions: int, event: tuple[int, ...], width: int, coding: Coding) -> None:
        super().__init__(positions, event, width, coding)
        # Each hidden unit serves two by two pixels, which is three times as fast.
        values = 4 * len(coding.scene.background)
        first, last = nn.Conv2d(values, width, 3, padding=1), nn.Conv2d(width, values, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.get_parameter("bias"))
        self.retouch = nn.Sequential(
            nn.PixelUnshuffle(2), first, nn.SiLU(), last, nn.PixelShuffle(2)
        )

    def logits(self, codes: Tensor, content: Tensor) -> Tensor:
        drawn = self.coding.draw(codes, content)
        height, width = drawn.shape[-2:]
        even = nn.functional.pad(drawn.clamp(-1, 2), (0, width % 2, 0, height % 2))
        return drawn.logit(DARKEST) + REACH * self.retouch(even)[..., :height, :width]
