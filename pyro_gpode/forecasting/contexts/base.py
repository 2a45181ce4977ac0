"""Estimators learn the sequences' states and own parameters from rows, under draws of the field."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyro_gpode import tables
from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.forecasting.contexts.windows import TrainingRows
from pyro_gpode.guides import Guide
from pyro_gpode.guides.refit import SequenceFit, typical_effects
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import replay
from pyro_gpode.runtime.randomness import seeded
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.engine import belief_at
from pyro_gpode.solvers.steppers import Path

Key = tuple[int, ...]
"""What seeds the random numbers of one piece of work."""


@dataclass(frozen=True)
class Pieces:
    """Stretches of sequences, each with the belief that it is run from."""

    batch: Batch
    belief: Belief
    sequences: Tensor
    """`(piece,)`: the sequence of the original batch that each piece comes from."""
    first_rows: Tensor
    """`(piece,)`: the row of that sequence at which the piece begins."""
    key: Key

    @classmethod
    def whole(cls, batch: Batch, belief: Belief, key: Key) -> Pieces:
        everyone = torch.arange(len(batch), device=batch.t.device)
        return cls(batch, belief, everyone, torch.zeros_like(everyone), key)

    def select(self, which: slice, draws: slice) -> Pieces:
        """Some of the pieces under some of the draws, with random numbers of their own."""
        key = (*self.key, which.start, draws.start) if which.start or draws.start else self.key
        places = self.sequences[which], self.first_rows[which]
        return Pieces(self.batch.select(which), self.belief.select(which, draws), *places, key)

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


@dataclass(frozen=True, eq=False)
class Estimator:
    """A subclass gives `suits` and `training_batch` and, if the state is a site, `initial_states`.

    `sites` are always draws of the global sites, with those that the guide holds for the training
    sequences. Call the methods in the scope of the model's parameters.
    """

    model: LatentModel
    guide: Callable[..., Any]
    data: Sequences
    refit_rows: int = 0
    """The observed rows in a segment of the context, for the methods that refit states."""

    needs = ""
    """What `suits` asks for, in words."""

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

    def initial_states(self, sites: Sites, batch: Batch, key: Key) -> list[Pieces]:
        """Pieces that cover the batch, each with its state's sites inferred from its context."""
        return [Pieces.whole(batch, Belief(), (*key, 0))]

    def condition(self, sites: Sites, batch: Batch, key: Key) -> list[Pieces]:
        """Pieces that cover the batch. Run from their beliefs, they pass through its context."""
        model, shared = self.model, self.model.global_sites(sites)
        if (held := sites.keys() - shared.keys()) and self.rows.holds(batch):
            own = {site: sites[site][:, batch.indices] for site in held}
        elif model.sequence_sites:
            own = self.weighted_draws(shared, batch, key)[0]
        else:
            return self.initial_states(shared, batch, key)
        return [Pieces.whole(batch, Belief(parameters=own), (*key, 0))]

    def weighted_draws(self, sites: Sites, batch: Batch, key: Key) -> tuple[Sites, Tensor]:
        """Of all that each sequence has of its own, by Laplace's method, with log weights."""
        # A sequence's own sites hold along all of it, so its context stays in one piece.
        in_one = self.with_refit_rows(batch.t.shape[1])
        (first,) = in_one.initial_states(sites | typical_effects(self.model), batch, key)
        unbroken = self.model.with_plan(replace(self.model.plan, segment=None))
        with seeded(*key, 2):
            return SequenceFit(unbroken.unchecked(), sites).drawn_sites(first.belief.mean, batch)

    def assimilate(
        self, sites: Sites, belief: Belief, rows: Batch, key: Key
    ) -> tuple[Belief, Tensor]:
        """The belief at the last of these rows, and their log-likelihood, `(draw, sequence)`.

        `belief` comes from earlier rows, or is `Belief()`. Here a belief is one state for each
        draw. The likelihood is that of the path from the earlier belief or, with none, of the
        paths that were fitted to these rows. A sequence's own sites stay as its first rows left
        them, and later rows only weigh them.
        """
        if belief.time is None:
            return self._followed(sites, self.condition(sites, rows, key), rows)
        carried, log_likelihood = self._followed(sites, [Pieces.whole(rows, belief, key)], rows)
        if self.model.state_sites and not belief.parameters and rows.context.any(1).all():
            carried = self.assimilate(sites, Belief(), rows, key)[0]
        return carried, log_likelihood

    def present(self, sites: Sites, rows: Batch, key: Key) -> Belief:
        """The belief at the last row. A subclass may spare the work on rows that lie far back."""
        return self.assimilate(sites, Belief(), rows, key)[0]

    def refit_rows_to_try(self) -> list[int]:
        """Values of `refit_rows`, of which the best is chosen after training."""
        return [0]

    def with_refit_rows(self, count: int) -> Estimator:
        other = replace(self, refit_rows=count)
        vars(other).update(vars(self) | {"refit_rows": count})  # with what it has cached
        return other

    @property
    def stored_sites(self) -> tuple[str, ...]:
        """The sites that the guide holds for each whole training sequence."""
        return tuple(self.model.sequence_sites)

    @property
    def takes_whole_sequences(self) -> bool:
        """Whether training goes on from a Laplace fit, on the rows that gave it."""
        return self.model.plan.from_laplace and self.model.plan.window >= self.rows.longest

    @cached_property
    def rows(self) -> TrainingRows:
        """The training data. A guide that is not a `Guide` can only take all of it at once."""
        return TrainingRows(
            replace(self.model.batch(self.data), divisible=isinstance(self.guide, Guide))
        )

    def example(self) -> Batch:
        """The smallest batch that the guide takes."""
        everything = self.rows.all
        return everything.select(slice(2)) if everything.divisible else everything

    def _rows_with_values(self) -> TrainingRows:
        """Windows count rows that hold a value. The others matter only if they carry inputs."""
        data = self.data if self.data.u.shape[2] else self.data.packed(self.data.observed)
        return TrainingRows(self.model.batch(data))

    def _followed(self, sites: Sites, groups: list[Pieces], rows: Batch) -> tuple[Belief, Tensor]:
        """Run the pieces of these rows from their beliefs. A path that blows up has no
        likelihood, and a forecast from its state gives way to the other draws."""
        model, shared = self.model.unchecked(), self.model.global_sites(sites)
        shape = count_draws(shared), len(rows)
        log_likelihood = rows.y.new_zeros(shape)
        states = rows.y.new_zeros(*shape, rows.t.shape[1], self.model.plan.latent_dim)
        for pieces in groups:
            batch = pieces.batch if pieces.belief.time is None else pieces.batch.blind()
            with seeded(*pieces.key):
                run = replay(model, replace(batch, scored=False), shared, pieces.belief)
            scores = torch.where(batch.mask, run.emission.distribution.log_prob(batch.y), 0)
            scores = scores.masked_fill(scores.isnan(), -torch.inf)
            log_likelihood.index_add_(1, pieces.sequences, scores.flatten(2).sum(-1))
            inside, outside = pieces.places()
            states[:, *outside] = run.states[:, *inside]
        parameters = groups[-1].belief.parameters
        own = {
            name: value for name, value in parameters.items() if name in self.model.sequence_sites
        }
        schedule = self.model.forcing.schedule(rows.t, rows.u)
        return belief_at(Path(states), schedule, rows.lengths - 1, own), log_likelihood


class WholeSubjects(Estimator):
    """All that a sequence has of its own is a site in the plate, so no state is left to infer."""

    needs = "named states, doses or effects"

    @classmethod
    def suits(cls, model: LatentModel, guide: Callable[..., Any]) -> bool:
        return model.starts_at_first_row

    def training_batch(self, progress: float) -> Batch:
        return self.rows.growing_prefixes(self.model.plan, 1.0)


def estimator_for(model: LatentModel, guide: Callable[..., Any], data: Sequences) -> Estimator:
    """The method that the plan names or, failing that, the first usual one that suits."""
    name = model.plan.inference
    if name != "auto" and not model.filters:  # a model that filters does so for subjects too
        method = tables.member(tables.INFERENCE, name)
        if method.suits(model, guide):
            return method(model, guide, data)
        if model.plan.was_asked("inference"):
            raise UsageError(f"--inference {name} needs {method.needs}. Leave it out.")
    for name in tables.INFERENCE:
        method = tables.member(tables.INFERENCE, name)
        if method.suits(model, guide) and method.is_usual(model):
            if model.plan.inference == "auto" or not model.filters:
                model = model.with_plan(
                    model.plan.because(f"the fit has {method.needs}", inference=name)
                )
            return method(model, guide, data)
    raise UsageError("No inference method suits this model and guide.")
