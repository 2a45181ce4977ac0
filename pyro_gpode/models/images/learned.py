"""Codes that networks have learned. They assume nothing of what moves."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.models.images.base import Scene, some_of
from pyro_gpode.models.images.coding import MOST_FRAMES, Coding, Encoded
from pyro_gpode.models.images.networks import FrameDecoder, FrameEncoder, OwnDecoder, OwnEncoder

FRAMES_AT_ONCE = 256


@dataclass(frozen=True)
class Learned(Scene):
    """The networks as they were before SVI. A model and its guide train copies of them."""

    background: np.ndarray
    spread: float
    """Of the pixels around the `background`."""
    size: int
    weights: np.ndarray
    """All their tensors, flat. It is empty before any training."""
    own: tuple[nn.Module | None, nn.Module | None] = field(default=(None, None), compare=False)
    """The user's encoder and decoder, which a run does not store."""

    @property
    def names(self) -> list[str]:
        return [f"code {k + 1}" for k in range(self.size)]

    @property
    def description(self) -> str:
        return f"{self.size} learned code(s)"

    def networks(self) -> nn.ModuleList:
        """A new encoder and decoder, with the `weights`."""
        mean, (encoder, decoder) = torch.tensor(self.background), copy.deepcopy(self.own)
        both = nn.ModuleList(
            [
                OwnEncoder(encoder, self.size)
                if encoder
                else FrameEncoder(mean, self.spread, self.size),
                OwnDecoder(decoder) if decoder else FrameDecoder(mean, self.size),
            ]
        )
        tensors = list(both.state_dict().values())
        sizes = [tensor.numel() for tensor in tensors]
        if sum(sizes) == len(self.weights):  # otherwise a run's own checks refuse the user's parts
            for tensor, values in zip(
                tensors, torch.tensor(self.weights).split(sizes), strict=True
            ):
                tensor.copy_(values.view_as(tensor))
        return both.to(torch.get_default_dtype())

    def with_weights(self, networks: nn.Module) -> Learned:
        flat = [tensor.flatten().float().cpu() for tensor in networks.state_dict().values()]
        return replace(self, weights=torch.cat(flat).numpy())


@dataclass(frozen=True)
class LearnedCoding(Coding):
    """A sequence's content is one of its frames, less the mean image, and then that one's codes."""

    scene: Learned

    @classmethod
    def from_scene(cls, scene: Scene, data: Sequences, most_content: int | None) -> LearnedCoding:
        assert isinstance(scene, Learned)
        nothing, centre = np.zeros(0), np.zeros(scene.background.size + scene.size)
        parts = nothing, centre, nothing, nothing, scene.spread**2, np.zeros(3)
        coding = cls(scene, np.zeros(scene.size), 1.0, *parts)
        misfits = coding._misfits(data[some_of(len(data), MOST_FRAMES // data.t.shape[1] + 1)])
        missing = np.isnan(data.y[data.observed]).reshape(data.observed.sum(), -1).mean(1)
        return replace(
            coding, usual=np.array([*np.quantile(misfits, [0.9]), np.quantile(missing, 0.9), 0])
        )

    def misfit(self, data: Sequences) -> float:
        misfits = np.sort(self._misfits(data))
        return float(misfits[: len(misfits) - len(misfits) // 10].mean())

    @torch.no_grad()
    def read(self, data: Sequences) -> Encoded:
        """For the field's start. A model's guide reads frames by its own encoder."""
        codes, encoder = np.full((*data.t.shape, self.size), np.nan), self._networks[0]
        parts = self._frames(data).split(FRAMES_AT_ONCE)
        codes[data.observed] = torch.cat([encoder(part)[0] for part in parts]).numpy()
        return Encoded(codes, 0 * codes[..., :1], codes[..., :0])

    @cached_property
    def _networks(self) -> nn.ModuleList:
        return self.scene.networks().eval()

    def _frames(self, data: Sequences) -> Tensor:
        frames = data.y[data.observed].reshape(-1, *self.scene.background.shape)
        filled = np.where(np.isnan(frames), self.scene.background, frames)
        return torch.from_numpy(filled).to(torch.get_default_dtype())

    @torch.no_grad()
    def _misfits(self, data: Sequences) -> np.ndarray:
        """Each frame is redrawn from its own codes, and the first frame of its sequence."""
        frames, counts = self._frames(data), data.observed.sum(1)
        codes = torch.from_numpy(self.read(data).codes[data.observed]).to(frames)
        firsts = torch.from_numpy((counts.cumsum() - counts).repeat(counts))
        misfits = []
        for some in torch.arange(len(frames)).split(FRAMES_AT_ONCE):
            drawn = self._networks[1](codes[some], frames[firsts[some]], codes[firsts[some]])
            misfits.append((drawn - frames[some]).square().mean((1, 2, 3)))
        return torch.cat(misfits).numpy() / self.variance
