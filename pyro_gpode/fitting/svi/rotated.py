"""Adam for one matrix, along the principal axes of its gradients (SOAP; Vyas et al., 2024).

The data pins some combinations of inducing values thousands of times more tightly than others.
Plain Adam scales each entry alone, so it crawls along the loose ones. Along the gradients' own
axes, each combination gets a step of its own size, much as it would from a natural gradient.
"""

import torch
from torch import Tensor

MOMENTUM, SQUARES_DECAY, COVARIANCE_DECAY = 0.9, 0.99, 0.95

STEPS_PER_ROTATION = 10
"""The axes are found again so often, and in each of the first so many steps."""

LONGEST_SIDE = 70
"""A longer side of the matrix keeps its own axes, since finding others would cost too much."""

DAMPING = 1e-4
"""Of the largest usual gradient. Without it, rounding errors would be scaled up to whole steps."""


def no_moments(parameter: Tensor) -> dict[str, Tensor]:
    """The state before the first step. Axes after the first count as the matrix's columns."""
    matrix = parameter.detach().flatten(1)
    moments = {
        "count": matrix.new_zeros((), dtype=torch.long),
        "mean": torch.zeros_like(matrix),
        "rotated_squares": torch.zeros_like(matrix),
    }
    for side, size in zip(("rows", "columns"), matrix.shape, strict=True):
        if size <= LONGEST_SIDE:
            moments[f"{side}_covariance"] = matrix.new_zeros(size, size)
            moments[f"{side}_axes"] = torch.eye(size).to(matrix)
    return moments


def direction(gradient: Tensor, moments: dict[str, Tensor]) -> Tensor:
    """The step at a rate of 1, to be subtracted. This also updates `moments`."""
    matrix, count = gradient.flatten(1), int(moments["count"].add_(1))
    for side, lines in (("rows", matrix), ("columns", matrix.T)):
        if (covariance := moments.get(f"{side}_covariance")) is not None:
            covariance.addmm_(lines, lines.T, beta=COVARIANCE_DECAY, alpha=1 - COVARIANCE_DECAY)
            if count < STEPS_PER_ROTATION or count % STEPS_PER_ROTATION == 0:
                # They come sorted by variance, so each keeps about the squares that it had.
                moments[f"{side}_axes"].copy_(torch.linalg.eigh(covariance.double()).eigenvectors)
    rows, columns = moments.get("rows_axes"), moments.get("columns_axes")
    moments["mean"].lerp_(matrix, 1 - MOMENTUM)
    moments["rotated_squares"].lerp_(_onto(matrix, rows, columns).square(), 1 - SQUARES_DECAY)
    mean = _onto(moments["mean"], rows, columns) / (1 - MOMENTUM**count)
    usual = (moments["rotated_squares"] / (1 - SQUARES_DECAY**count)).sqrt_()
    usual += DAMPING * usual.max() + torch.finfo(usual.dtype).tiny
    # Just after the axes have turned, the squares can be too small for the new ones.
    return _back((mean / usual).clamp_(-1, 1), rows, columns).reshape(gradient.shape)


def _onto(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    matrix = matrix if rows is None else rows.T @ matrix
    return matrix if columns is None else matrix @ columns


def _back(matrix: Tensor, rows: Tensor | None, columns: Tensor | None) -> Tensor:
    matrix = matrix if rows is None else rows @ matrix
    return matrix if columns is None else matrix @ columns.T
