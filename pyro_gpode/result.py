"""A fitted model, and all that can be asked of it."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_gpode.analysis.control.live import Live, residuals
from pyro_gpode.analysis.cycles import cycles, with_cycle
from pyro_gpode.analysis.diagnostics import Diagnostics, diagnosed, log_evidence
from pyro_gpode.analysis.equations import equations, residual_shares
from pyro_gpode.analysis.equilibria import equilibria, steady_inputs
from pyro_gpode.analysis.linearization import LinearModel, linearize
from pyro_gpode.analysis.simulation import simulate, stated_start
from pyro_gpode.analysis.space import Space
from pyro_gpode.analysis.summary import summary
from pyro_gpode.data.merging import merged
from pyro_gpode.data.readers.new_data import read_like
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError, UsageError
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.nuts import NutsOptions, run_nuts
from pyro_gpode.fitting.updating import pool_of_codes, updated
from pyro_gpode.forecasting import summaries, tracks
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.inference_data import along_paths, to_arviz
from pyro_gpode.forecasting.pooling import answers, pooled_moments
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import from_context, from_prior
from pyro_gpode.forecasting.tuning import tune_refit_rows
from pyro_gpode.forecasting.widening import widen_laplace_autoguides
from pyro_gpode.models import GPSDE
from pyro_gpode.models.base import HOOKS
from pyro_gpode.runs.checkpoint import checkpoint, reopened
from pyro_gpode.runs.folder import RunFolder
from pyro_gpode.runs.forecaster import Forecaster
from pyro_gpode.runs.record import Record
from pyro_gpode.runtime.progress import tracking
from pyro_gpode.settings import number


@dataclass(frozen=True, repr=False, eq=False)
class Result(Forecaster):
    """What `fit` and `load` return: forecasts, the field and the parameters behind them."""

    def __str__(self) -> str:
        return self.summary()

    def summary(self) -> str:
        """One screen: the data, the model and why, noise, parameters, a backtest and warnings."""
        return str(summary(self, self._space))

    def simulate(
        self, start: Any, times: Any, inputs: Any = None, num_samples: int = 200, seed: int = 0
    ) -> Forecast:
        """Paths from `start`, a dict of states by name, which holds at the first of the `times`.

        Args:
            start: In the user's units. States that are left out are drawn given the others.
            times: Numbers in the data's unit, or dates.
            inputs: Each input or dose by name, as one number or one for each time.
            num_samples: How many paths to draw.
            seed: Scenarios with one seed share their draws.

        Example:
            >>> result.simulate({"angle": 1.0}, np.linspace(0, 10, 50), {"torque": 0.2}).mean
        """
        count, seed, _ = self._draws(num_samples, seed, None)
        start, channels = stated_start(self._space, start), set(self.data.labels.channels)
        drawn = self._pooled(
            # A hidden state means something only to the member that has it.
            self.members if start.keys() <= channels else self.members[:1],
            count,
            lambda one, some: simulate(one._space, start, times, inputs, some, seed),
        )
        return self._checked_for_region(drawn, np.isfinite(drawn.t))

    def equilibria(self, inputs: Any = None, num_samples: int = 96, seed: int = 0) -> pd.DataFrame:
        """Where the system rests under steady `inputs`, with the `period` of small swings there.

        `found` is the share of drawn fields that have it, and `stable` the share of those in which
        it attracts. `supported` says whether data lies near it. The one nearest to the data's
        centre also has the columns of `cycles`, as `cycle_found`, `cycle_period` and so on.

        Args:
            inputs: The steady inputs by name, in their own units. By default their training means.
            num_samples, seed: How many draws of the posterior to take, and their seed.

        Returns:
            A table with a row for each, and each coordinate's mean and 90% interval.
        """
        count, seed, _ = self._draws(num_samples, seed, None)
        space, steady = self._space, steady_inputs(self._space, inputs)
        table = equilibria(space, steady, count, seed)
        return with_cycle(space, table, cycles(space, steady, count, seed))

    def linearize(
        self, inputs: Any = None, state: Any = None, num_samples: int = 200, seed: int = 0
    ) -> LinearModel:
        """The linear model around an operating point, in the user's units.

        Args:
            inputs: The steady inputs by name. Those left out are at their training means.
            state: Some coordinates by name. By default each draw's stable equilibrium.
            num_samples: How many draws `gain`, `poles` and `step` have.
            seed: Questions with one seed share their draws.

        Returns:
            `A`, `B`, `C`, `D` and `delay` of the mean field, with `to_control()` and `table()`.
        """
        count, seed, _ = self._draws(num_samples, seed, None)
        return linearize(self._space, steady_inputs(self._space, inputs), state, count, seed)

    def filter(self, history: Any = None, seed: int = 0) -> Live:
        """A filter to `update` row by row, which can `predict` and `optimize_inputs` at any time.

        Args:
            history: Earlier rows of one sequence, as anything that `read` takes. By default none.
            seed: Of its draws of the field.
        """
        seed = self._draws(None, seed, None)[1]
        return Live(self, None if history is None else self._asked(history, None), seed)

    def residuals(self, data: Any = None, seed: int = 0) -> pd.DataFrame:
        """A table of the time and each channel's `NAME_z`: its error, in standard deviations, of
        what the rows before it predicted. A right model's are independent, with unit spread.

        Args:
            data: Anything that `read` takes. By default the held-out or the training data.
            seed: Of the draws of the field.
        """
        seed = self._draws(None, seed, None)[1]
        return residuals(self, self._asked(data, None), seed)

    def cycles(self, inputs: Any = None, num_samples: int = 96, seed: int = 0) -> pd.DataFrame:
        """The limit cycle that the data leads to, if any: its period, and each half range.

        Args:
            inputs: The steady inputs by name, in their own units. By default their training means.
            num_samples, seed: How many draws of the posterior to take, and their seed.

        Returns:
            A table with one row for the cycle, or none. Its period is in the data's unit of time.
        """
        steady = steady_inputs(self._space, inputs)
        return cycles(self._space, steady, *self._draws(num_samples, seed, None)[:2])

    def equations(self, degree: int = 3, num_samples: int = 200, seed: int = 0) -> pd.DataFrame:
        """A few polynomial terms for each rate, with the share of it that they have `explained`.

        A rate that no short equation fits has no rows, and a warning says so.

        Args:
            degree: The highest degree of a term.
            num_samples, seed: How many draws of the posterior to take, and their seed.

        Returns:
            A table with a row for each term, and its coefficient in the user's units.
        """
        count, seed, _ = self._draws(num_samples, seed, None)
        return equations(self._space, number("degree", degree, int, 1, 9), count, seed)

    def residual_shares(self, num_samples: int = 32, seed: int = 0) -> dict[str, float]:
        """For each state, the share of its rate that the GP gives and the physics does not.

        Args:
            num_samples, seed: How many draws of the posterior to take, and their seed.
        """
        if not self.plan.physics:
            raise UsageError("This run has no physics, so its GP is all of each rate.")
        return residual_shares(self._space, *self._draws(num_samples, seed, None)[:2])

    def update(self, data: Any, progress: bool = False, revised: bool = False) -> Result:
        """A new result that has gone on to train on these rows too. They may include the old ones.

        Only for images is the model chosen again. Held-out rows are now trained on too. A row
        at a known time replaces the old one. If most of a sequence changes by much, it could also
        be another sequence, and is taken as a correction only with `revised=True`.

        Args:
            data: Anything that `read` takes.
            progress: Show a progress bar.
            revised: Take rows that differ much from the known ones as corrections.
        """
        self._require_finished()
        known = merged(self.data, self.holdout.data) if self.holdout else self.data
        rows = merged(known, read_like(data, self.data), revised)
        with tracking(progress):
            if self.model.coding is not None:
                pool = pool_of_codes(self._posterior, self._record.view.of(rows))
                return pool_of([self._on(rows, *member) for member in pool])
            members = [self._updated(rows, may_choose=True)]
        for member in self._lighter:
            with suppress(NumericalError, UsageError):  # the new rows have ruled it out
                members.append(member._updated(rows, may_choose=False))
        return pool_of(members)

    def _updated(self, rows: Sequences, may_choose: bool) -> Result:
        record = replace(self._record, data=rows, holdout=None)
        posterior, history, choice = updated(
            self._posterior, record.modelled, record.choice, may_choose
        )
        return self._on(rows, posterior, history, replace(choice, weight=record.choice.weight))

    def _on(self, rows: Sequences, posterior: Posterior, history: Tensor, choice: Choice) -> Result:
        fresh = Record.from_model(posterior.model, rows, None, choice, self._record.view)
        return Result(replace(fresh, own=self._record.own), posterior, history)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        """Whether the fit `converged`, its guide's `pareto_k`, and the `solver_error`."""
        self._require_finished()
        return diagnosed(self._posterior, self.choice, self.history)

    def log_evidence(self) -> float:
        """The log marginal likelihood of the training rows, in the user's units.

        Of two fits to the same rows, the one with the higher value explains them better, on
        whichever scales they were modelled. A difference of 3 stands for odds of 20 to 1.
        """
        self._require_finished()
        return log_evidence(self._posterior, self.choice)

    def moments(
        self,
        data: Any = None,
        *,
        context: int | np.ndarray | None = None,
        until: Any = None,
        method: str | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The moments of the SDE's state, without sampling, at the field's posterior mean.

        The mean is `(sequence, time, state)` and the covariance `(sequence, time, state, state)`.

        Args:
            data, context, until: As for `predict`.
            method: `"linearized"` or `"cubature"`. By default that of training.
        """
        self._require_finished()
        if not isinstance(self.model, GPSDE) or method not in (None, "linearized", "cubature"):
            raise UsageError("Moments need --model sde, and a method of linearized or cubature.")
        asked, scene = self._asked(data, until), self._record.view.scene
        if scene is not None:
            asked, context = tracks.encoded(scene, asked.first(context)), None
        members = [
            (weight, one)
            for weight, one in self.members
            if one.plan.decoder == self.plan.decoder == "identity"
            and one.plan.seasons == self.plan.seasons  # a state leaves out its own pattern
        ]
        found = answers(
            members or self.members[:1],
            lambda one: summaries.moments(one._posterior, asked, context, method),
        )
        return pooled_moments(found, self.model.features) if len(found) > 1 else found[0][1]

    def field(
        self,
        states: ArrayLike,
        inputs: ArrayLike | None = None,
        *,
        time: Any = None,
        term: str | None = None,
        num_samples: int = 100,
        seed: int = 0,
        prior: bool = False,
    ) -> np.ndarray:
        """Draws of `d state / dt`, in the user's units. Under the SDE it is the expected rate.

        Args:
            states: `(..., state)`, in the order of `state_names`. If only the leading coordinates
                are given, the others take their expectation, and the answer is for those given.
            inputs: `(..., input)`. By default their training means.
            time: A time or a date, for a field that changes with time.
            term: The name of one term of the prior. By default their sum.
            num_samples, seed: How many draws of the posterior to take, and their seed.
            prior: Draw from the prior instead.

        Returns:
            `(sample, ..., state)`.
        """
        when = None if time is None else self.data.labels.instant(time, "time")
        count, seed, _ = self._draws(num_samples, seed, None)
        self._warn_if_fitted(prior)
        if self.plan.wander:
            raise UsageError(
                "This run's model is a level that wanders, whose field is assumed and not learned. "
                "To learn one, fit with wander=False."
            )
        return summaries.field(self._posterior, states, inputs, when, term, count, seed, prior)

    def diffusion(
        self, states: ArrayLike, inputs: ArrayLike | None = None, *, time: Any = None
    ) -> np.ndarray:
        """The SDE's `L L^T`: the covariance that its noise adds in a unit of time.

        Args:
            states: `(..., state)`, in the user's units and in the order of `state_names`.
            inputs: `(..., input)`. By default their training means.
            time: A time or a date, for a field that changes with time.

        Returns:
            `(..., state, state)`, in the user's units.
        """
        self._require_finished()
        if not isinstance(self.model, GPSDE):
            raise UsageError("Only runs of --model sde have a diffusion.")
        when = None if time is None else self.data.labels.instant(time, "time")
        return summaries.diffusion(self._posterior, states, inputs, when)

    def parameters(self, num_samples: int = 200, seed: int = 0) -> dict[str, np.ndarray]:
        """Draws of each channel's `noise`, and of all that has a prior but initial states.

        Args:
            num_samples, seed: How many draws of the posterior to take, and their seed.

        Returns:
            By name, arrays with the draws on their first axis. `noise` and the parameters of
            physics are in the user's units.
        """
        return summaries.parameters(self._posterior, *self._draws(num_samples, seed, None)[:2])

    def to_arviz(
        self, data: Any = None, *, num_samples: int | None = None, seed: int = 0, **options: Any
    ) -> Any:
        """An `InferenceData` of parameters, paths, predictions and pointwise log-likelihoods.

        Args:
            data: Anything that `read` takes. By default the training data, as `arviz.loo` needs.
            seed: As for `predict`.
            num_samples: After `nuts`, at most so many of each chain's draws, once and in order.
            **options: Others of `predict`.
        """
        prior = bool(options.get("prior"))
        source, chains = self.members[0][1], None if prior else self._posterior.chains
        if chains is not None and chains.pareto_k is not None:
            chains = None  # resampled draws have no order to keep
        if chains is not None:
            chains = chains.ordered(self._draws(num_samples or chains.length, seed, None)[0])
            source = replace(source, _posterior=replace(self._posterior, chains=chains))
            num_samples = chains.count * chains.length
        predicted = source.predict(
            self.data if data is None else data, num_samples=num_samples, seed=seed, **options
        )
        posterior, count, pointwise = source._posterior, len(predicted.samples), None
        draws = summaries.parameters(posterior, count, seed, prior)
        is_needed = (self.data.observation.is_small and not prior) or self.model.edits(*HOOKS)
        if is_needed and self._record.view.scene is None and (prior or predicted.given.any()):
            if prior:
                question = from_prior(posterior, predicted.data)
            else:
                question = from_context(posterior, predicted.data, predicted.given.sum(1))
            pointwise, deterministic = along_paths(posterior, question, count, seed)
            draws |= deterministic
        return to_arviz(predicted, draws, pointwise, chains, prior)

    def nuts(
        self,
        num_samples: int = 200,
        warmup: int = 200,
        max_tree_depth: int = 7,
        seed: int = 0,
        progress: bool = True,
        num_chains: int = 2,
    ) -> Result:
        """The same fit with draws by NUTS in place of the guide's. For small problems.

        Args:
            num_samples, warmup: The draws that each chain keeps, and those that it takes before.
            max_tree_depth: A draw takes at most 2 to this power gradients.
            seed: Of the chains.
            progress: Show a progress bar.
            num_chains: It warns if they have not mixed.
        """
        self._require_finished()
        options = NutsOptions(
            number("num_chains", num_chains, int, 1, 1000),
            number("samples", num_samples, int, 1, 10**6),
            number("warmup", warmup, int, 0, 10**6),
            max_tree_depth,
            seed,
            progress,
        )
        chains = run_nuts(self._posterior, self._record.modelled, options)
        if caution := chains.caution(ignored=self.model.process.noise_shapes):
            warnings.warn(caution, stacklevel=2)
        posterior = replace(self._posterior, chains=chains)
        return replace(self, _posterior=posterior, _lighter=())

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a run folder that `load` and the command line open.

        Args:
            path: A new or empty folder. It gets a copy of the training data.
            overwrite: Replace a run that is there.
        """
        self._require_finished()
        folder = RunFolder(Path(path))
        with folder.locked():
            folder.check_free(overwrite)
            self._write(folder)

    def _write(self, folder: RunFolder) -> None:
        members = self, *self._lighter
        folder.create([one._record for one in members], [one._checkpoint() for one in members])

    @cached_property
    def _space(self) -> Space:
        return Space(self._posterior)

    def _checkpoint(self) -> dict[str, Any]:
        posterior = self._posterior
        saved = checkpoint(posterior, self.history, self._signature)
        saved["memory"] = posterior.estimator.refit_rows
        saved["seconds"] = self.seconds
        if posterior.chains:
            chains = posterior.chains
            saved |= {
                "chain": chains.draws,
                "divergent": chains.divergent,
                "pareto_k": chains.pareto_k,
            }
        return saved


def pool_of(members: list[Result]) -> Result:
    return replace(members[0], _lighter=tuple(members[1:]))


@torch.inference_mode(False)
def load(
    path: str | os.PathLike[str], device: str = "cpu", unfinished: bool = False, **parts: Any
) -> Result:
    """Open a run folder. Parts of your own, such as `model=` or `guide=`, are given again.

    Args:
        path: The folder that `fit(out=)` or `save` wrote.
        device: `"cpu"` or `"cuda"`, whichever the run was trained on.
        unfinished: Let a run whose training was stopped early give answers.
        **parts: Your own objects or files, under the options that they were given as. `backend`
            and `solver` may differ from those of training.
    """
    folder = RunFolder(Path(path))
    members = []
    for record, saved in folder.read():
        posterior = reopened(folder, record, saved, device, **parts)
        stopped_early = saved["trainer"] is not None
        if stopped_early and unfinished:
            posterior = tune_refit_rows(posterior)
            widen_laplace_autoguides(posterior)
        is_barred = stopped_early and not unfinished
        members.append(Result(record, posterior, saved["history"], is_barred, saved["seconds"]))
    return pool_of(members)
