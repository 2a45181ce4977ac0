"""What is known of each sequence at one time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyro_gpode.solvers.moments import factor
from pyro_gpode.solvers.schedule import Schedule


@dataclass(frozen=True)
class Belief:
    """A Gaussian or a point for the state under each draw, and the sequence's own parameters.

    `Belief()` knows nothing, and stands for the model's own prior.
    """

    mean: Tensor | None = None
    """`(draw or 1, sequence, state)`. Without it, the model's own initial state stands."""
    covariance: Tensor | None = None
    """`(draw or 1, sequence, state, state)`. Without it, the state is known under each draw."""
    time: Tensor | None = None
    """`(sequence,)`. Without it, the belief holds where a path begins."""
    parameters: dict[str, Tensor] = field(default_factory=dict)
    """By name, each `(draw or 1, sequence or 1, *event)`."""
    last_row: Schedule | None = None
    """If it comes from earlier rows, the last of them. Its inputs and doses act from `time`."""

    @property
    def state(self) -> Tensor:
        """The mean, of a belief that has one."""
        assert self.mean is not None
        return self.mean

    def moments(self, draws: int) -> tuple[Tensor, Tensor]:
        """The mean and the covariance, for at least so many draws."""
        mean = self.state.expand(max(draws, len(self.state)), -1, -1)
        if self.covariance is None:
            return mean, torch.zeros_like(mean).diag_embed()
        return mean, self.covariance.expand(*mean.shape, -1)

    def sample(self, draws: int) -> Tensor:
        """One state for each of at least so many draws."""
        mean = self.state.expand(max(draws, len(self.state)), -1, -1)
        if self.covariance is None:
            return mean
        return mean + (factor(self.covariance) @ torch.randn_like(mean)[..., None])[..., 0]

    def select(self, sequences: Tensor | slice, draws: Tensor | slice = slice(None)) -> Belief:
        def some(values: Tensor) -> Tensor:
            values = values[draws] if len(values) > 1 else values
            return values[:, sequences]

        row = self.last_row
        if row is not None:
            doses = None if row.doses is None else row.doses[sequences]
            row = replace(row, t=row.t[sequences], inputs=row.inputs[sequences], doses=doses)
        return Belief(
            None if self.mean is None else some(self.mean),
            None if self.covariance is None else some(self.covariance),
            None if self.time is None else self.time[sequences],
            {name: some(values) for name, values in self.parameters.items()},
            row,
        )
