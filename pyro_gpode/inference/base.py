"""What every inference method gives, and how one is chosen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.fields.process import Sites
from pyro_gpode.guides import Guide
from pyro_gpode.inference.windows import Rows
from pyro_gpode.models import LatentModel
from pyro_gpode.models.base import State

Key = tuple[int, ...]
"""What seeds the random numbers of one piece of work."""


@dataclass(frozen=True)
class Pieces:
    """Stretches of sequences, each with what is known at its first context row."""

    batch: Batch
    state: State | None
    """None where the model integrates the state out."""
    sequences: Tensor
    """`(piece,)`: the sequence of the original batch that each piece comes from."""
    first_rows: Tensor
    """`(piece,)`: the row of that sequence at which the piece begins."""
    key: Key
    effects: Sites = field(default_factory=dict)
    """Draws of other sites in the plate, `(draw, piece, *event)`."""

    @classmethod
    def whole(cls, batch: Batch, state: State | None, key: Key) -> Pieces:
        everyone = torch.arange(len(batch), device=batch.t.device)
        return cls(batch, state, everyone, torch.zeros_like(everyone), key)

    def select(self, which: slice, draws: slice) -> Pieces:
        """Some of the pieces under some of the draws, with random numbers of their own."""
        state = None
        if self.state is not None:
            loc, scale = (part[draws] if len(part) > 1 else part for part in self.state)
            state = loc[:, which], scale[:, which]
        key = (*self.key, which.start, draws.start) if which.start or draws.start else self.key
        parts = self.sequences[which], self.first_rows[which]
        effects = {site: values[draws, which] for site, values in self.effects.items()}
        return Pieces(self.batch.select(which), state, *parts, key, effects)

    def located(self, error: DivergenceError) -> DivergenceError:
        """The error, with its place in the original batch."""
        if error.row is None or error.column is None:
            return error
        row, column = self.sequences[error.row], self.first_rows[error.row] + error.column
        return DivergenceError(str(error), int(row), int(column))

    def places(self) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """An index of the pieces' real rows, and one of the same rows in the original batch."""
        rows = torch.arange(self.batch.t.shape[1], device=self.sequences.device)
        piece, row = (rows < self.batch.lengths[:, None]).nonzero().T
        return (piece, row), (self.sequences[piece], self.first_rows[piece] + row)


class Inference:
    """A subclass gives `suits`, `training_batch` and `condition`."""

    needs: str
    """What `suits` asks for, in words."""

    def __init__(self, model: LatentModel, guide: Callable[..., Any], data: Sequences) -> None:
        self.model, self.guide, self.data = model, guide, data

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        """Whether it can work with this model and guide."""
        raise NotImplementedError

    @classmethod
    def is_usual(cls, model: LatentModel) -> bool:
        """Whether it is taken without being asked for, where it suits."""
        return True

    def training_batch(self, progress: float) -> Batch:
        """What a step sees, from torch's random state. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def condition(self, sites: Sites, batch: Batch, key: Key, refit_rows: int) -> list[Pieces]:
        """Pieces that cover the batch, given its context and draws of the global sites."""
        raise NotImplementedError

    def refit_rows_to_try(self) -> list[int]:
        """Values for `condition`'s `refit_rows`, of which the best is chosen after training."""
        return [0]

    @property
    def stored_sites(self) -> tuple[str, ...]:
        """The sites that the guide holds for each whole training sequence."""
        return tuple(self.model.sequence_sites)

    @cached_property
    def rows(self) -> Rows:
        """The training data. A guide that is not a `Guide` can only take all of it at once."""
        return Rows(replace(self.model.batch(self.data), divisible=isinstance(self.guide, Guide)))

    def example(self) -> Batch:
        """The smallest batch that the guide takes."""
        everything = self.rows.all
        return everything.select(slice(2)) if everything.divisible else everything

    def _rows_with_values(self) -> Rows:
        """Windows count rows that hold a value. The others matter only if they carry inputs."""
        data = self.data if self.data.u.shape[2] else self.data.packed(self.data.observed)
        return Rows(self.model.batch(data))


def inference_for(model: LatentModel, guide: Callable[..., Any], data: Sequences) -> Inference:
    """The method that the plan names or, failing that, the first usual one that suits."""
    name = model.plan.inference
    if name != "auto":
        method = tables.member(tables.INFERENCE, name)
        if method.suits(model, guide):
            return method(model, guide, data)
        if model.plan.was_asked("inference"):
            raise UsageError(f"--inference {name} needs {method.needs}. Leave it out.")
    for name in tables.INFERENCE:
        method = tables.member(tables.INFERENCE, name)
        if method.suits(model, guide) and method.is_usual(model):
            model.plan = model.plan.because(f"the fit has {method.needs}", inference=name)
            return method(model, guide, data)
    raise UsageError("No inference method suits this model and guide.")
