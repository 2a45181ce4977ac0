"""The guide's reading of single frames: codes with variances, and what they say of the content."""

from __future__ import annotations

from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.models.base import LatentModel
from pyro_gpode.models.images.base import like
from pyro_gpode.models.images.coding import MISFIT_POWER, MOST_MISFIT_VARIANCE
from pyro_gpode.models.images.film import STRETCH
from pyro_gpode.models.images.learned import FRAMES_AT_ONCE, Learned
from pyro_gpode.models.images.networks import FrameEncoder
from pyro_gpode.models.sketch import Painted

SOUND = 0.01
"""A frame whose misfit adds less variance than this to its codes can be relied on."""


class Read(NamedTuple):
    """Each is `(sequence, time, ...)`."""

    codes: Tensor
    """NaN outside the context, and where an object is hidden."""
    variance: Tensor
    misfit_variances: Tensor
    """The part of the variance that a frame has for being badly redrawn."""


class SceneReader(nn.Module):
    """A scene has read the frames. A network that begins silent corrects its codes and their
    spread, in units of that spread."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        assert model.coding is not None and model.coding.motion is not None
        self.coding, self.noise = model.coding, model.coding.motion.noise
        self.network = self._network(model)

    def forward(self, batch: Batch) -> Read:
        assert batch.codes is not None
        codes, misfit_variances = batch.codes[..., : self.coding.size + 1].tensor_split([-1], -1)
        noise, misfit_variances = like(self.noise, codes), misfit_variances.nan_to_num()
        change, factor = (0, 1) if self.network is None else self._encoded(batch)
        codes = (codes + noise * change).masked_fill(~batch.context[..., None], torch.nan)
        return Read(codes, (noise * factor).square() + misfit_variances, misfit_variances)

    def content(self, batch: Batch, read: Read) -> dist.TorchDistribution:
        """From the last frames given, each weighted by its precision, and the standard prior.

        The precision is measured, and not learned: a Bernoulli likelihood takes a grey pixel for a
        coin, and would make the content several times too vague.
        """
        assert batch.codes is not None
        seen = batch.codes[..., self.coding.size + 1 :].nan_to_num()
        is_recent = batch.context & (batch.context.flip(1).cumsum(1).flip(1) <= STRETCH)
        noise = like(self.coding.content_noise, seen)
        weights = is_recent[..., None] / (noise.square() + read.misfit_variances)
        precision = 1 + weights.sum(1)
        # Frames of one sequence share most of their error, so many are no surer than a few.
        variance = precision.reciprocal() + noise.square() / STRETCH**0.5
        mean = (weights * seen).sum(1) / precision
        return dist.Normal(mean, variance.sqrt(), validate_args=False).to_event(1)

    def _network(self, model: LatentModel) -> nn.Module | None:
        if model.plan.encoder == "codes":
            return None
        mean = torch.tensor(self.coding.scene.background, dtype=torch.get_default_dtype())
        return FrameEncoder(mean, self.coding.variance**0.5, self.coding.size).silenced()

    def _frames(self, y: Tensor, mask: Tensor) -> Tensor:
        """`(frame, colour, height, width)`, with the mean image where a pixel is missing."""
        mean = like(self.coding.scene.background, y)
        return torch.where(mask, y, mean.view(y.shape[1:])).view(-1, *mean.shape)

    def _encoded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The network's two outputs in the rows of the context, and 0 and 1 in the others."""
        assert self.network is not None
        frames = self._frames(batch.y[batch.context], batch.mask[batch.context])
        parts = zip(*map(self.network, frames.split(FRAMES_AT_ONCE)), strict=True)
        shape, rows = (*batch.t.shape, self.coding.size), (batch.context,)
        codes, factors = (torch.cat(part) for part in parts)
        return frames.new_zeros(shape).index_put(rows, codes), frames.new_ones(shape).index_put(
            rows, factors
        )


class NetworkReader(SceneReader):
    """The network alone reads the frames."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__(model)
        assert isinstance(model.decoder, Painted)
        self.redrawn = model.decoder.redrawn

    def forward(self, batch: Batch) -> Read:
        codes, factors = self._encoded(batch)
        misfit_variances = codes.new_zeros(*batch.t.shape, 1)
        if not batch.scored:  # in training, a frame that is badly redrawn is one to learn from
            misfit_variances[batch.context] = self._misfit_variances(batch, codes[batch.context])[
                :, None
            ]
        variance = (like(self.noise, codes) * factors).square() + misfit_variances
        return Read(
            codes.masked_fill(~batch.context[..., None], torch.nan), variance, misfit_variances
        )

    def content(self, batch: Batch, read: Read) -> dist.TorchDistribution:
        """The batch's picture, or else the last sound frame given. It is known, not inferred."""
        assert self.network is not None
        if batch.picture is None:
            is_sound = batch.context & (read.misfit_variances[..., 0] < SOUND)
            rank = (batch.context.int() + is_sound) * batch.t.shape[1] + batch.context.cumsum(1)
            index = torch.arange(len(batch)), rank.argmax(1)
            picture = self._frames(batch.y[index], batch.mask[index])
        else:
            picture = self._frames(batch.picture, ~batch.picture.isnan())
        changes = (picture - like(self.coding.scene.background, picture)).flatten(1)
        return dist.Delta(torch.cat([changes, self.network(picture)[0]], 1), event_dim=1)

    def _network(self, model: LatentModel) -> nn.Module:
        assert isinstance(self.coding.scene, Learned)
        return self.coding.scene.networks()[0]

    @torch.no_grad()
    def _misfit_variances(self, batch: Batch, codes: Tensor) -> Tensor:
        """Each frame given is redrawn from either neighbour, since one may be spoiled."""
        mask, owners = batch.mask[batch.context], batch.context.nonzero()[:, 0]
        frames, misfits = self._frames(batch.y[batch.context], mask), []
        own = torch.arange(len(frames), device=owners.device)
        for step in (-1, 1):
            near, opposite = ((own + k).clamp(0, len(own) - 1) for k in (step, -step))
            near = torch.where((owners[near] == owners) & (near != own), near, opposite)
            near = torch.where(owners[near] == owners, near, own)
            for some in own.split(FRAMES_AT_ONCE):
                drawn = self.redrawn(codes[some], frames[near[some]], codes[near[some]])
                misfits.append((drawn - frames[some]).square().mean((1, 2, 3)))
        misfit = torch.cat(misfits).view(2, -1).amin(0) / self.coding.variance
        missing = 1 - mask.flatten(1).to(misfit).mean(1)
        usual_misfit, usual_missing = self.coding.usual[:2]
        lost = (misfit - usual_misfit).clamp(min=0) + 2 * (missing - usual_missing).clamp(min=0)
        return (lost**MISFIT_POWER).clamp(max=MOST_MISFIT_VARIANCE)
