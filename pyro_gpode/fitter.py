"""`fit`: from data and options to a result, with a run folder kept whole along the way."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.analysis.summary import contradictions
from pyro_gpode.data.digits import rotating_digits
from pyro_gpode.data.holdout import Holdout, split
from pyro_gpode.data.outliers import warn_of_wild_values
from pyro_gpode.data.readers import read
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import FileInUse, UsageError
from pyro_gpode.fitting.choice.auto import pool_for
from pyro_gpode.fitting.choice.variants import likelihoods_to_try
from pyro_gpode.fitting.choice.view import view_of
from pyro_gpode.fitting.construction import kind_of_subclass
from pyro_gpode.fitting.defaults.settling import in_numbers
from pyro_gpode.fitting.svi.trainer import Trainer
from pyro_gpode.fitting.updating import solved_accurately
from pyro_gpode.forecasting.correction import corrected
from pyro_gpode.forecasting.posterior import Posterior, prepared
from pyro_gpode.forecasting.tuning import tune_refit_rows
from pyro_gpode.models.plan import ASKED, SAVED
from pyro_gpode.result import Result, load, pool_of
from pyro_gpode.runs.checkpoint import checkpoint, reopened
from pyro_gpode.runs.folder import RunFolder
from pyro_gpode.runs.record import Record, plain
from pyro_gpode.runs.signature import signature_of
from pyro_gpode.runtime import parallel
from pyro_gpode.runtime.progress import Deadline, deadline, reach, step, tell, tracking
from pyro_gpode.runtime.ranks import any_rank, join, ranks
from pyro_gpode.runtime.threads import one_blas_thread, one_torch_thread
from pyro_gpode.settings import Settings, flag, number, without_defaults
from pyro_gpode.solvers.fused.runtime import announcing_compilation

CHOOSING = 0.8
"""About the share of a fit's time that passes before SVI."""

SECONDS_TO_REFINE = 0.5


@torch.inference_mode(False)
@one_blas_thread()
def fit(
    data: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    holdout: float | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    jobs: int | None = None,
    time_limit: float | None = None,
    **options: Any,
) -> Result:
    """Fit a model to `Sequences`, to anything that `read` takes, or to the built-in digits.

    Args:
        data: The sequences or their source. With none, the rotating digits.
        out: A folder for the run, which gets checkpoints along the way.
        holdout: What to keep out of training, as a share or a count: `0.2`, `"tail:50"` or
            `"sequences:3"`.
        resume: Go on from the last checkpoint in `out`.
        overwrite: Replace the run in `out`.
        progress: Print what is read and chosen, and a progress bar.
        jobs: How many processes fit candidates at a time; by default one for each core. The result
            is the same. Under `joblib.parallel_config(backend="dask")` they run on the cluster.
        time_limit: Seconds, after which the best so far is returned. What has begun still ends, so
            it may take a few more.
        **options: The fields of `Settings`, which `pyro-gpode fit --help` describes. The data
            decides those that are left out. The usual ones are `model` (`"ode"`, `"sde"`, a class
            or a file), `guide`, `prior`, `physics`, `likelihood`, `latent_dim`, `period` and
            `horizon`, `steps` and `seed`. Lengths of time are in the data's unit.

    Returns:
        A `Result`. Print it for a summary; `result.plan.reasons` explains each setting.

    Example:
        >>> result = pg.fit("pendulum.csv", holdout=0.2, prior="hamiltonian")
    """
    started = time.monotonic()
    options = {name: value for name, value in options.items() if value is not None}
    settings = Settings().given(**options)
    folder = None if out is None else RunFolder(Path(out))
    if resume and (folder is None or overwrite):
        raise UsageError(
            "--resume needs the run's folder as --out, and does not go with --overwrite."
        )
    if folder:
        folder.check_apart_from(data)
    options["device"] = join(str(settings.device))
    first_rank = ranks()[0] == 0
    writes, progress = folder if first_rank else None, progress and first_rank
    jobs = None if jobs is None else number("jobs", jobs, int, 1, 10**4)
    with (
        writes.locked() if writes else nullcontext(),
        tracking(progress, _deadline(time_limit)),
        announcing_compilation(),
        parallel.using(jobs),
    ):
        if folder and resume and data is None:
            folder.check_resumable()
        if folder and resume and folder.holds_run:
            stored = folder.read()
            _check_same(stored[0][0], data, holdout, options)
            if stored[0][1]["trainer"] is None:
                tell(f"There is nothing to resume: {out} has finished.")
                return load(folder.path, options["device"], **_own(stored[0][0], options))
            members = [
                (
                    record,
                    reopened(folder, record, saved, options["device"], **_own(record, options)),
                )
                for record, saved in stored
            ]
            return _train(members, [saved for _, saved in stored], writes, math.nan)
        if writes:
            writes.check_free(overwrite)
        with writes.being_replaced() if writes else nullcontext():
            with step(0, CHOOSING):
                members = _begun(data, holdout, without_defaults(options))
            with step(CHOOSING, 1):
                return _train(members, [], writes, started)


def _deadline(time_limit: float | None) -> Deadline:
    if time_limit is None:
        return Deadline()
    if ranks()[1] > 1:
        raise UsageError("--time-limit does not go with torchrun, whose ranks must stop together.")
    return Deadline(number("time_limit", time_limit, float, 1e-300, 1e300))


def _own(record: Record, options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.get(name) for name in record.own}


def _begun(
    data: Any, holdout: float | str | None, options: dict[str, Any]
) -> list[tuple[Record, Posterior]]:
    """Read the data and choose the members of the pool."""
    if data is not None and not isinstance(data, Sequences):
        data = read(data)
        tell(f"Read {data.describe()}.")
    trained, held = _divided(data, holdout)
    view, why = view_of(trained, options)
    if view.scene:
        tell(f"Following what moves: {why}.")
    modelled = view.of(trained)
    members = []
    for model, guide, choice in pool_for(modelled, options):
        if why and model.coding is None:
            model = model.with_plan(model.plan.because(why, follow=options.get("follow", "auto")))
        if model.mode and model.mode.rival:
            warnings.warn(model.mode.rival, stacklevel=1)
            choice = replace(choice, rival=model.mode.rival)
        for sentence in contradictions(choice, model.plan):
            warnings.warn(sentence, stacklevel=1)
        posterior = prepared(model, guide, modelled)
        members.append((Record.from_model(posterior.model, trained, held, choice, view), posterior))
    model = members[0][1].model
    if model.plan.likelihood == "gaussian" and trained.labels.channels:
        has_contest = model.plan.from_laplace and not model.supplied
        if not (has_contest and "student-t" in likelihoods_to_try(modelled, options)):
            warn_of_wild_values(modelled)
    return members


def _train(
    members: list[tuple[Record, Posterior]],
    saved: list[dict[str, Any]],
    folder: RunFolder | None,
    started: float,
) -> Result:
    """One member after another. Each checkpoint holds them all."""
    records = [record for record, _ in members]
    trainers = [Trainer(one.fitted, one.estimator, one.model.plan.budget) for _, one in members]
    tell(members[0][1].back_end())

    def current() -> list[dict[str, Any]]:
        return [
            checkpoint(posterior, trainer.history, signature_of(posterior) if record.own else None)
            | {"trainer": trainer.state()}
            for (record, posterior), trainer in zip(members, trainers, strict=True)
        ]

    with _interruption(folder is not None or ranks()[1] > 1) as interrupted:
        if saved:
            for trainer, state in zip(trainers, saved, strict=True):
                trainer.restore(state["trainer"], state["history"])
        elif folder:
            for trainer in trainers:
                trainer.rehearse()
            folder.create(records, current())
        if not saved:
            _refine_side_by_side([posterior for _, posterior in members], trainers)
        for k, trainer in enumerate(trainers):
            is_quick = trainer.ends_by_itself  # as in a worker, so that the numbers are the same
            threads = one_torch_thread(torch.get_num_threads()) if is_quick else nullcontext()
            with step(k / len(trainers), (k + 1) / len(trainers)), threads:
                trainer.run(lambda: _save(folder, current()) if folder else None, interrupted)
    finished = [
        _finished(record, posterior, trainer.history)
        for (record, posterior), trainer in zip(members, trainers, strict=True)
    ]
    result = replace(pool_of(finished), seconds=time.monotonic() - started)
    if folder and any(one._record is not old for one, old in zip(finished, records, strict=True)):
        result._write(folder)
    elif folder:
        _save(folder, [one._checkpoint() for one in (result, *finished[1:])])
    return result


def _refine_side_by_side(posteriors: list[Posterior], trainers: list[Trainer]) -> None:
    """A pool's members that SVI only refines take about a second each, and need no checkpoints."""
    quick = [k for k, trainer in enumerate(trainers) if trainer.ends_by_itself]
    is_portable = all(one.model.is_portable for one in posteriors)
    count = parallel.workers(SECONDS_TO_REFINE * len(quick), is_portable and ranks()[1] == 1)
    if count > 1 and len(quick) > 1:
        found = parallel.side_by_side(_refined, [posteriors[k] for k in quick], count)
        for k, (parameters, state, history) in zip(quick, found, strict=True):
            posteriors[k].fitted.restore(parameters)
            trainers[k].restore(state, history)


def _refined(posterior: Posterior) -> tuple[dict[str, Tensor], dict[str, Any], Tensor]:
    trainer = Trainer(posterior.fitted, posterior.estimator, posterior.model.plan.budget)
    trainer.run()
    return posterior.fitted.state(), trainer.state(), trainer.history


def _finished(record: Record, posterior: Posterior, history: Tensor) -> Result:
    accurate = corrected(solved_accurately(tune_refit_rows(posterior)))
    if accurate.fitted is not posterior.fitted:
        record = replace(
            record,
            settings=record.settings | {"max_step": accurate.model.plan.max_step},
            reasons=dict(accurate.model.plan.reasons),
        )
    if deadline().has_cut:
        reach(1, "it ends early, at the time limit")
        record = replace(record, choice=replace(record.choice, time_limit=deadline().seconds))
    return Result(record, accurate, history)


def _save(folder: RunFolder, checkpoints: list[dict[str, Any]]) -> None:
    try:
        folder.save_checkpoints(checkpoints)
    except FileInUse as error:
        is_last = checkpoints[0]["trainer"] is None
        later = "--resume finishes it" if is_last else "The next checkpoint tries again"
        warnings.warn(f"{error} The run keeps its last checkpoint. {later}.", stacklevel=1)


def _divided(data: Any, holdout: float | str | None) -> tuple[Sequences, Holdout | None]:
    if data is None and holdout is None:
        return rotating_digits(), Holdout(rotating_digits("test", turns=10))
    return split(rotating_digits() if data is None else _with_samples(read(data)), holdout)


def _with_samples(data: Sequences) -> Sequences:
    """A subject who was dosed and never measured says nothing about the model."""
    if not data.labels.doses or (measured := data.observed.any(1)).all() or not measured.any():
        return data
    names = ", ".join(np.array(data.labels.ids)[~measured][:5])
    warnings.warn(
        f"{(~measured).sum()} subject(s) have no sample and are left out: {names}.", stacklevel=1
    )
    return data[measured]


def _check_same(
    record: Record, data: Any, holdout: float | str | None, options: dict[str, Any]
) -> None:
    """What is given must be what the run has. What is left out is taken from the run."""
    if data is not None or holdout is not None:
        trained, held = _divided(data, holdout)
        stored = record.holdout
        if holdout is None and stored and len(trained) >= len(stored.data):
            # The data is given whole, as it was at first.
            tail = stored.context is not None
            held = Holdout(trained if tail else trained[-len(stored.data) :])
            trained = (
                record.data
                if tail or len(trained) == len(stored.data)
                else trained[: -len(stored.data)]
            )
        prints = [
            (a.fingerprint, b and b.data.fingerprint)
            for a, b in ((trained, held), (record.data, stored))
        ]
        if prints[0] != prints[1]:
            raise UsageError(
                "--resume needs the run's own data and --holdout, and these are different. Leave "
                "them out, or give a new --out."
            )
    given = in_numbers(record.data, Settings().given(**options))
    for name in sorted(options.keys() - {"device", *record.own}):
        is_default = name not in without_defaults({name: options[name]})
        if options[name] == "auto" or (
            is_default and record.reasons.get(name, ASKED) not in (ASKED, SAVED)
        ):
            continue  # the run keeps what was chosen
        now, before = plain(name, getattr(given, name)), record.settings[name]
        if name == "prior" and record.coding and set(str(now).split("+")) <= set(before.split("+")):
            continue  # the evidence added the others
        if name == "model":
            now = kind_of_subclass(given.model) or now
        if not (
            now == before
            or (
                isinstance(now, float)
                and isinstance(before, float)
                and np.isclose(now, before, 1e-12, 0)
            )
        ):
            raise UsageError(
                f"--resume cannot change settings: {flag(name)} is {before} in the run, not "
                f"{options[name]}. Leave it out, or give a new --out."
            )


@contextmanager
def _interruption(wanted: bool) -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks for a stop after this step. A second one does not wait."""
    asked = False

    def ask(*_: Any) -> None:
        nonlocal asked
        if asked:
            raise KeyboardInterrupt
        asked = True

    handles = wanted and threading.current_thread() is threading.main_thread()
    before = {kind: signal.signal(kind, ask) for kind in (signal.SIGINT, signal.SIGTERM) if handles}
    try:
        yield lambda: any_rank(asked)
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
