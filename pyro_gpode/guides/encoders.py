"""Encoders read a window of any length from 1, and describe the state at its first row.

An encoder is called with `values` `(sequence, row, *event)`, which are 0 where `mask` is false,
`times` `(sequence, row)` since the first row, and `inputs` `(sequence, row, input)`. It returns
the location and the scale of the state, each `(sequence, state)`.
"""

import math

import torch
from torch import Tensor, nn

from pyro_gpode.models.base import LatentModel


class ProjectionEncoder(nn.Module):
    """A line fitted through a few linear features, plus a learned correction.

    It starts as the map that gave the first guess of the states, so training starts there too.
    """

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        values, features = math.prod(model.scaling.modelled), model.features
        states, width = model.plan.latent_dim, min(model.plan.width, 64)
        inputs = len(model.scaling.input_scale)
        reads_whole_rows = model.observation.is_small
        self.projects = features < values or not reads_whole_rows
        self.projection = nn.Buffer(torch.zeros(values * self.projects, features))
        self.centre = nn.Buffer(torch.zeros(values))
        self.log_bandwidth = nn.Parameter(torch.zeros(()))
        self.lift = nn.Parameter(torch.zeros(2 * features, states))
        # Vectors may hold more about the state than their leading components do.
        self.sees = values if reads_whole_rows else features
        self.rows = nn.Sequential(nn.Linear(2 * self.sees + inputs + 1, width), nn.SiLU())
        self.hidden = nn.Sequential(nn.Linear(2 * width + 2 * features + 1, width), nn.SiLU())
        self.out = nn.Linear(width, 2 * states)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)
        if start := model.start:
            self.centre.copy_(start.centre)
            self.lift.data.copy_(start.lift)
            self.log_bandwidth.data.fill_(math.log(start.bandwidth))
            if start.projection is not None:
                self.projection.copy_(start.projection)

    def forward(
        self, values: Tensor, mask: Tensor, times: Tensor, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        present = mask.expand_as(values).flatten(2).to(values)
        real, times = present.amax(-1, keepdim=True), times[..., None]
        features = values = (values.flatten(2) - self.centre) * present
        weights = present
        if self.projects:
            share = present.mean(-1, keepdim=True)
            features, weights = values @ self.projection / share.clamp(min=0.2), share
            if self.sees < values.shape[-1]:
                values, present = features, share.expand_as(features)
        line = self._line(features, weights, times)
        rows = self.rows(torch.cat([values, present, inputs, times], -1)) * real
        count = real.sum(1).clamp(min=1)
        pooled = [rows.sum(1) / count, (rows * times).sum(1) / count, line, count.rsqrt()]
        shift, log_scale = self.out(self.hidden(torch.cat(pooled, -1))).chunk(2, -1)
        return line @ self.lift + shift, _scale(log_scale)

    def _line(self, features: Tensor, weights: Tensor, times: Tensor) -> Tensor:
        """Weighted least squares for the value and slope at time 0; one row gives slope 0."""
        bandwidth = self.log_bandwidth.exp()
        x = times / bandwidth
        weights = weights / (1 + x**4)
        moment = weights * x
        s0, s1, s2 = weights.sum(1) + 1e-3, moment.sum(1), (moment * x).sum(1) + 1e-2
        y0, y1 = (weights * features).sum(1), (moment * features).sum(1)
        determinant = s0 * s2 - s1 * s1
        return torch.cat(
            [(s2 * y0 - s1 * y1) / determinant, (s0 * y1 - s1 * y0) / determinant / bandwidth], -1
        )


class ConvEncoder(nn.Module):
    """The paper's pair: at order 2 the position comes from one frame, the velocity from all."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        plan = model.plan
        several = [plan.context > 1] if plan.order == 1 else [False, True]
        sizes = model.scaling.modelled, model.process.outputs, plan.width
        self.parts = nn.ModuleList(FrameReader(*sizes, reads) for reads in several)

    def forward(
        self, values: Tensor, mask: Tensor, times: Tensor, inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        real = mask.flatten(2).any(-1).to(values)
        loc, log_scale = torch.cat([part(values, real, times) for part in self.parts], -1).unbind(1)
        return loc, _scale(log_scale)


class FrameReader(nn.Module):
    def __init__(self, event: tuple[int, ...], outputs: int, width: int, several: bool) -> None:
        super().__init__()
        self.shape = depth, rows, columns = math.prod(event[:-2]), *event[-2:]
        layers: list[nn.Module] = []
        while not layers or max(rows, columns) > 4:
            after = max(8, min(width // 16 << len(layers) // 2, width // 4))
            layers += [
                nn.Conv2d(depth, after, 3 if layers else 5, 2, 1 if layers else 2),
                nn.SiLU(),
            ]
            depth, rows, columns = after, (rows + 1) // 2, (columns + 1) // 2
        self.trunk = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(depth * rows * columns, width), nn.SiLU()
        )
        self.pairs = nn.Sequential(nn.Linear(2 * width + 1, width), nn.SiLU()) if several else None
        self.out = nn.Linear(width, 2 * outputs)
        for layer in self.trunk:
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, values: Tensor, real: Tensor, times: Tensor) -> Tensor:
        if self.pairs is None:
            summary = self.trunk(values[:, 0].reshape(-1, *self.shape))
        else:
            frames = self.trunk(values.reshape(-1, *self.shape)).unflatten(0, real.shape)
            pairs = self.pairs(
                torch.cat([frames[:, :1].expand_as(frames), frames, times[..., None]], -1)
            )
            summary = frames[:, 0] + (pairs * real[..., None]).sum(1) / real.sum(
                1, keepdim=True
            ).clamp(min=1)
        return self.out(summary).unflatten(-1, (2, -1))


def _scale(raw: Tensor) -> Tensor:
    return torch.sigmoid(raw - 3.5) * 2 + 1e-4
