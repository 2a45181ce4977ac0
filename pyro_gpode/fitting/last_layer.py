"""Fit a dense decoder by regression, where gradient steps would take long to find its bends.

The hidden units bend at random rows, and stay as they are. The last layer is a ridge regression on
them. Stretches of rows that are kept back choose the sharpness of the bends, and the ridge.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyro_gpode.models.decoders import MLP

SHARPNESSES = 0.5, 1.0, 2.0, 4.0, 8.0
"""Typical slopes of the first layer, in standardized positions."""

RIDGES = 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2

STRETCHES, KEPT_BACK = 20, 4
"""Of so many stretches, every so many judge the others. Single rows would not do, since their
neighbours in time give them away."""

EVIDENCE_ROUNDS = 20


def judges(rows: int) -> Tensor:
    return torch.arange(rows) * STRETCHES // rows % KEPT_BACK == 1


@torch.no_grad()
def start_at_examples(decoder: MLP, positions: Tensor, values: Tensor) -> None:
    """Rows in the order of time. The positions may lack the last few coordinates."""
    first, second, like = decoder.hidden[0], decoder.hidden[2], decoder.out.weight
    assert isinstance(first, nn.Linear) and isinstance(second, nn.Linear)
    pairs, lacking = len(first.weight) // 2, decoder.positions - positions.shape[1]
    slopes = pad(torch.randn(pairs, positions.shape[1]), (0, lacking)).to(like)
    positions, values = pad(positions, (0, lacking)).to(like), values.to(like)
    bends = positions[torch.randint(len(positions), (pairs,))]
    for linear in decoder.skip.parameters() if decoder.skip else ():
        linear.zero_()
    # The difference of two units that bend a little apart levels off, and so then does the decoder.
    mixing = torch.randn(len(second.weight), pairs) / pairs**0.5
    second.weight.zero_()[:, : 2 * pairs] = torch.cat([mixing, -mixing], 1)

    def misfit_at(sharpness: float) -> float:
        offsets = -sharpness * (slopes * bends).sum(1)
        first.weight[: 2 * pairs] = sharpness * slopes.repeat(2, 1)
        first.bias[: 2 * pairs] = torch.cat([offsets + 1, offsets - 1])
        second.bias.zero_().sub_(decoder.hidden[:3](positions).mean(0))
        return solve(decoder, positions[None], values)

    misfit_at(min(SHARPNESSES, key=misfit_at))
    decoder.is_regressed = True


@torch.no_grad()
def solve(decoder: MLP, positions: Tensor, values: Tensor) -> float:
    """For `(draw, row, position)` and `(row, channel)`. Returns the misfit of the judges."""
    judging = judges(len(values)).repeat(len(positions)).to(values.device)
    values, positions = values.repeat(len(positions), 1), positions.flatten(0, 1)
    values = torch.where(values.isnan(), decoder(positions), values)
    design = pad(decoder.hidden(positions), (0, 1), value=1).double()
    targets = values.double()

    def weights(rows: Tensor, ridges: tuple[float, ...]) -> list[Tensor]:
        x, identity = design[rows], torch.eye(design.shape[1]).to(design)
        gram, cross = x.T @ x / len(x), x.T @ targets[rows] / len(x)
        return [torch.linalg.solve(gram + ridge * identity, cross) for ridge in ridges]

    def misfit(tried: Tensor) -> float:
        residuals = design[judging] @ tried - targets[judging]
        return float(residuals.square().mean(1).log().mean())  # some rows lie beyond all others

    least, ridge = min(zip(map(misfit, weights(~judging, RIDGES)), RIDGES, strict=True))
    (found,) = weights(torch.ones_like(judging), (ridge,))
    decoder.out.weight.copy_(found[:-1].T)
    decoder.out.bias.copy_(found[-1])
    return least


@torch.no_grad()
def posterior_root(decoder: MLP, positions: Tensor, noise: Tensor) -> Tensor:
    """A root of `(H'H + ridge I)^-1`, for the hidden units `H` at these rows. Times a channel's
    noise variance, that is the covariance of its weights. The ridge is the one that the evidence
    wants, by the fixed point of MacKay (1992), "Bayesian interpolation"."""
    hidden = decoder.hidden(positions.to(noise)).double()
    sizes, axes = torch.linalg.eigh(hidden.T @ hidden)
    sizes, ridge = sizes.clamp(min=0), torch.ones(())
    squared_length = (decoder.out.weight / noise[:, None]).square().sum(1).mean()
    for _ in range(EVIDENCE_ROUNDS):
        well_determined = (sizes / (sizes + ridge)).sum()
        ridge = well_determined / squared_length
    return axes / (sizes + ridge).sqrt()
