"""What a posterior can be asked to run. Questions differ only in the beliefs they start from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.data.batch import Batch
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.fields.process import Sites
from pyro_gpode.forecasting.contexts.base import Key, Pieces
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.surprise import noise_floors, noisier
from pyro_gpode.models.plan import Plan
from pyro_gpode.models.replay import Replay
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief
from pyro_gpode.solvers.runaways import MOST_LOST

SEQUENCES_AT_ONCE = 64

MOST_REDRAWS = 8
"""Of a few draws that are run together, if they all run away."""


@dataclass(frozen=True)
class Question:
    data: Sequences
    """The rows to answer for."""
    batch: Batch
    """The same rows as tensors."""
    begin: Callable[[Sites, slice, Tensor, Key], list[Pieces]]
    """From some draws of the sites, their numbers and some sequences, to the pieces to run."""
    given: np.ndarray
    """`(sequence, time)`: those of the rows that the answer may know."""
    prior: bool = False
    noise_floors: Tensor | None = None
    """`(sequence, output)`: the least process noise that each one's last rows allow."""
    told: np.ndarray | None = None
    """`(row, channel)`: the values that it starts from, in the user's units."""


def from_context(
    posterior: Posterior, data: Sequences, context: int | np.ndarray | None
) -> Question:
    """All rows, given the first `context` that hold a value."""
    whole, given = posterior.model.batch(data, context=context), data.context_rows(context)

    def begin(sites: Sites, _: slice, sequences: Tensor, key: Key) -> list[Pieces]:
        return posterior.condition(sites, whole.select(sequences).unobserved(), key)

    told = data.observation.channels(data.y, 2)[given]
    return Question(data, whole, begin, given, False, noise_floors(posterior, whole), told)


def after_context(
    posterior: Posterior, data: Sequences, context: int | np.ndarray | None
) -> Question:
    """The rows after the context, from the belief at its end. Each sequence needs a context."""
    everything = from_context(posterior, data, context)
    whole, last = everything.batch, everything.batch.last_context_row
    future = whole.between(last + 1, whole.lengths).blind()

    @torch.no_grad()
    def begin(sites: Sites, _: slice, sequences: Tensor, key: Key) -> list[Pieces]:
        past = whole.select(sequences).up_to(last[sequences]).unobserved()
        with posterior.fitted.scope():
            belief = posterior.estimator.present(sites, past, key)
        return [Pieces.whole(future.select(sequences), belief, (*key, 3))]

    later = data.packed(rows_after(everything.given, data))
    nothing = np.zeros(later.t.shape, bool)
    return replace(everything, data=later, batch=future, begin=begin, given=nothing)


def from_prior(posterior: Posterior, data: Sequences) -> Question:
    """All rows, under the prior of the field and of the initial state."""
    whole = posterior.model.batch(data)

    def begin(_: Sites, __: slice, sequences: Tensor, key: Key) -> list[Pieces]:
        return [Pieces.whole(whole.select(sequences).blind(), Belief(), key)]

    nothing = np.zeros(data.t.shape, bool)
    return Question(data, whole, begin, nothing, prior=True)


def from_state(
    posterior: Posterior, data: Sequences, states: Tensor | None, inputs: Tensor
) -> Question:
    """The rows of `data` from `states` at the first, under `inputs` in place of the data's own.

    `states` is `(draw or 1, sequence, state)` in the model's units, or None for the model's own
    initial state. `inputs` is `(sequence, time, input)` in the user's units.
    """
    model = posterior.model
    batch = model.as_tensors(data).blind()
    batch = replace(batch, u=model.scaling.scaled_inputs(batch.t, inputs.to(batch.t)).to(batch.y))
    belief = Belief() if states is None else Belief(states.to(batch.y), time=batch.t[:, 0])

    def begin(_: Sites, draws: slice, sequences: Tensor, key: Key) -> list[Pieces]:
        return [Pieces.whole(batch.select(sequences), belief.select(sequences, draws), key)]

    return Question(data, batch, begin, np.zeros(data.t.shape, bool))


def rows_after(given: np.ndarray, data: Sequences) -> np.ndarray:
    """`(sequence, time)`: the rows that come after the last given one."""
    later = (given[:, ::-1].cumsum(1)[:, ::-1] == 0) & np.isfinite(data.t)
    for sequence in np.flatnonzero(~later.any(1)):
        raise UsageError(
            f"Sequence {data.labels.ids[sequence]} has no row after those given, so only_future "
            "leaves nothing. Give --until or --context, or add rows with no values."
        )
    return later


def replays(
    posterior: Posterior, question: Question, count: int, seed: int, moments: str | None = None
) -> Iterator[tuple[slice, Pieces, Replay]]:
    """The model's runs, each with the numbers of its draws and with its place among the rows.

    At their end it raises, if too many paths were lost. The prior's own paths are held to no share,
    since staying bounded is a part of that prior.
    """
    model = posterior.model.drawing_by(moments)
    model = model.under_prior() if question.prior else model

    def runs(
        drawn: Sites, draws: slice, sequences: Tensor, floor: Tensor | None, seed: int
    ) -> Iterator[tuple[slice, Pieces, Replay]]:
        key, sites = (seed, Stream.FORECAST, draws.start, int(sequences[0])), noisier(drawn, floor)
        groups = question.begin(sites, draws, sequences, key)
        groups = [replace(pieces, sequences=sequences[pieces.sequences]) for pieces in groups]
        return posterior.replays(model, sites, groups)

    losses = _Losses(question, count, model.plan)
    for draws, drawn in posterior.site_chunks(count, seed, question.prior):
        for alike in _alike(question):
            for place, (some, pieces, run) in enumerate(runs(drawn, draws, *alike, seed)):
                losses.add(pieces, run)
                lost = 0 if run.runaways is None else int(run.runaways.lost[..., -1].sum())
                for attempt in range(1, MOST_REDRAWS + 1):
                    if _is_usable(run) or losses.are_too_many:
                        break
                    with seeded(seed, Stream.REDRAWS, draws.start, attempt):
                        first = draws.start + attempt * count
                        again = posterior.sites(draws.stop - draws.start, question.prior, first)
                    run = next(islice(runs(again, draws, *alike, seed + attempt), place, None))[2]
                    run = replace(run, lost_before=lost)
                if _is_usable(run):
                    yield slice(draws.start + some.start, draws.start + some.stop), pieces, run
                else:
                    losses.add(pieces, run, is_final=True)
    losses.check()


def _is_usable(run: Replay) -> bool:
    return run.runaways is None or run.runaways.has_stand_ins


class _Losses:
    """Counts the paths that were lost by each row, `(sequence, time)`."""

    def __init__(self, question: Question, count: int, plan: Plan) -> None:
        self.question, self.count, self.plan = question, count, plan
        # Among very few samples, one that is lost shows no share.
        self.most = count if question.prior else max(MOST_LOST * count, 1)
        self.lost = torch.zeros_like(question.batch.t)
        self.unsolved = torch.zeros_like(self.lost, dtype=torch.bool)

    def add(self, pieces: Pieces, run: Replay, is_final: bool = False) -> None:
        """`is_final` if no draw is left to stand in."""
        if run.runaways is None or not run.runaways.lost.any():
            return
        inside, outside = pieces.places()
        lost = run.runaways.lost
        if is_final and self.are_too_many:
            return
        self.lost[outside] += (lost.all(0) * (self.most + 1) if is_final else lost.sum(0))[inside]
        if not self.question.prior:
            self.unsolved[outside] |= run.runaways.unsolved.any(0)[inside]

    @property
    def are_too_many(self) -> bool:
        return bool(((self.lost > self.most) | self.unsolved).any())

    def check(self) -> None:
        if self.are_too_many:
            column, row = ((self.lost > self.most) | self.unsolved).T.nonzero()[0].tolist()
            data = self.question.data
            if self.question.given[row, column:].any() and not self.plan.physics:
                raise DivergenceError(
                    "More than a fifth of the draws diverge on the rows given of sequence "
                    f"{data.labels.ids[row]}, so there is no forecast after them. The rows may "
                    "lie far from the training data, or the fit may need more --steps.",
                    row,
                    column,
                )
            error = located(DivergenceError("Paths were lost.", row, column), data, self.plan)
            error.ran_away = min(1.0, float(self.lost.max()) / self.count)
            raise error


def _alike(question: Question) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A few sequences at a time, with the floor on their process noise."""
    everyone, floors = (
        torch.arange(len(question.batch)).to(question.batch.lengths),
        question.noise_floors,
    )
    for floor in [None] if floors is None else floors.unique(dim=0):
        alike = everyone if floor is None else everyone[(floors == floor).all(1)]
        for sequences in alike.split(SEQUENCES_AT_ONCE):
            yield sequences, floor


class Paths(NamedTuple):
    states: Tensor
    """`(draw, sequence, time, state)`, in the model's units."""
    values: Tensor | None
    """`(draw, sequence, time, channel)`: the modelled channels of vectors, before measurement noise
    and in the user's units."""


def sample_paths(posterior: Posterior, question: Question, count: int, seed: int) -> Paths:
    """As tensors. An ODE's are differentiable in the states and inputs of `from_state`."""
    differentiable = torch.is_grad_enabled()  # leaving inference mode would switch it on
    with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
        return _sample_paths(posterior, question, count, seed)


def _sample_paths(posterior: Posterior, question: Question, count: int, seed: int) -> Paths:
    model, batch = posterior.model, question.batch
    states = batch.y.new_zeros(count, *batch.t.shape, model.plan.latent_dim)
    values = batch.y.new_zeros(count, *batch.y.shape) if model.observation.is_small else None
    for draws, pieces, run in replays(posterior, question, count, seed):
        inside, outside = pieces.places()
        states[draws, *outside] = run.path[:, *inside]
        if values is not None:
            location = run.emission.standardized()[:, *inside]
            values[draws, *outside] = model.likelihood.location_units.to_user(location)
    return Paths(states, values)


def located(error: DivergenceError, data: Sequences, plan: Plan) -> DivergenceError:
    """The error in the user's terms."""
    if error.row is None or error.column is None:
        return error
    times = data.t[error.row, : error.column + 1]
    time = data.labels.shown(times[np.isfinite(times)][-1:])[0]
    cause = (
        "there more than a fifth of the drawn fields carry the state far away. Earlier times can "
        "be forecast. A prior that stays bounded, such as rbf, or a lower --max-step may help."
    )
    if plan.physics:
        cause = (
            "there the equations cannot be solved under some draws. Earlier times can be forecast. "
            "If they take a root or a logarithm of a state that reaches 0, give positive=True. "
        ) + plan.solver_remedy
    return DivergenceError(
        f"The forecast of sequence {data.labels.ids[error.row]} diverges at time {time}: {cause}",
        error.row,
        error.column,
    )
