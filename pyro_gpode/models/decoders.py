"""Decoders map positions, `(row, position)`, to the likelihood's input, `(row, *event)`."""

import math
from typing import TypeGuard

import torch
from torch import Tensor, nn


class Decoder(nn.Module):
    def __init__(self, positions: int, event: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.positions, self.event = positions, event

    def start_at(self, bias: Tensor, loadings: Tensor | None) -> None:
        """Start as the linear map `position @ loadings + bias`, both over the flat event."""

    def affine(self) -> tuple[Tensor, Tensor] | None:
        """The matrix `(channel, position)` and the bias, if the decoder is no more than that."""
        return None


class Identity(Decoder):
    """The channels are the first coordinates of the state."""

    def __init__(self, positions: int, event: tuple[int, ...], width: int) -> None:
        super().__init__(positions, event, width)
        self.matrix = nn.Buffer(torch.eye(event[0], positions), persistent=False)

    def forward(self, position: Tensor) -> Tensor:
        return position[:, : self.event[0]]

    def affine(self) -> tuple[Tensor, Tensor]:
        return self.matrix, self.matrix.new_zeros(self.event)


class Linear(Decoder):
    def __init__(self, positions: int, event: tuple[int, ...], width: int) -> None:
        super().__init__(positions, event, width)
        self.linear = nn.Linear(positions, math.prod(event))

    def forward(self, position: Tensor) -> Tensor:
        return self.linear(position).unflatten(1, self.event)

    def start_at(self, bias: Tensor, loadings: Tensor | None) -> None:
        self.linear.bias.data.copy_(bias)
        if loadings is not None:
            self.linear.weight.data.zero_()[:, : len(loadings)] = loadings.T

    def affine(self) -> tuple[Tensor, Tensor] | None:
        return self.linear.weight, self.linear.bias


class MLP(Decoder):
    """Two hidden layers. For vectors they correct a linear map, which extrapolates."""

    is_regressed = False
    """Whether the Laplace fit solves for the last layer, and leaves the others as they are."""

    def __init__(self, positions: int, event: tuple[int, ...], width: int) -> None:
        super().__init__(positions, event, width)
        self.hidden = nn.Sequential(
            nn.Linear(positions, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        )
        self.out = nn.Linear(width, math.prod(event))
        self.skip = Linear(positions, event, width) if len(event) == 1 else None

    def forward(self, position: Tensor) -> Tensor:
        decoded = self.out(self.hidden(position)).unflatten(1, self.event)
        return decoded if self.skip is None else decoded + self.skip(position)

    def start_at(self, bias: Tensor, loadings: Tensor | None) -> None:
        self.is_regressed = False
        self.out.bias.data.copy_(bias)
        if self.skip is not None:
            self.skip.start_at(torch.zeros_like(bias), loadings)
            self.out.weight.data.mul_(0.1)


class LastLayerPosterior(nn.Module):
    """The Gaussian posterior of an MLP's last layer around its estimate, as in Bayesian linear
    regression on the hidden units. The channels share a covariance, up to a scale for each."""

    def __init__(self, decoder: MLP) -> None:
        super().__init__()
        channels, units = decoder.out.weight.shape
        self.root = nn.Buffer(torch.zeros(units, units))
        self.scales = nn.Buffer(torch.zeros(channels))

    def covers(self, decoder: nn.Module) -> TypeGuard[MLP]:
        """It does not, if the user has put another network in the decoder's place."""
        shape = len(self.scales), len(self.root)
        return isinstance(decoder, MLP) and decoder.out.weight.shape == shape

    def forward(self, hidden: Tensor, draws: Tensor) -> Tensor:
        """What standard normal `draws`, `(..., unit, channel)`, add to the decoder's output."""
        return hidden @ (self.root @ draws * self.scales)


class Conv(Decoder):
    """A coarse map from a hidden layer, doubled by transposed convolutions to any image size."""

    def __init__(self, positions: int, event: tuple[int, ...], width: int) -> None:
        super().__init__(positions, event, width)
        doublings = max(1, math.ceil(math.log2(max(event[-2:]) / 8)))
        coarse = [math.ceil(side / 2**doublings) for side in event[-2:]]
        depths = [max(8, width // 8 >> level) for level in range(doublings)]
        layers: list[nn.Module] = [
            nn.Linear(positions, width),
            nn.SiLU(),
            nn.Linear(width, depths[0] * math.prod(coarse)),
            nn.Unflatten(1, (depths[0], *coarse)),
        ]
        for before, after in zip(depths, [*depths[1:], math.prod(event[:-2])], strict=True):
            layers += [nn.SiLU(), nn.ConvTranspose2d(before, after, 4, stride=2, padding=1)]
        self.layers = nn.Sequential(*layers)
        self.bias = nn.Parameter(torch.zeros(event))

    def forward(self, position: Tensor) -> Tensor:
        images = self.layers(position)[..., : self.event[-2], : self.event[-1]]
        return images.reshape(-1, *self.event) + self.bias

    def start_at(self, bias: Tensor, loadings: Tensor | None) -> None:
        self.bias.data.copy_(bias.reshape(self.event))
