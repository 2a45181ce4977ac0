"""The end of a fit: `metrics.json`, the figures and a short summary."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_gpode import plots
from pyro_gpode.analysis.summary import description
from pyro_gpode.data.digits import FRAMES_PER_TURN, errors_by_turn, rotating_digits
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.metrics import Scores
from pyro_gpode.forecasting.verdict import BASELINES
from pyro_gpode.models.plan import ASKED, SAVED
from pyro_gpode.plots.style import save
from pyro_gpode.result import Result
from pyro_gpode.runs.folder import FIGURES, METRICS, RunFolder

MOST_ROWS, MOST_PIXELS = 4000, 200_000
"""Vectors are scored on so many rows at most, and training images on so many pixels or three
sequences."""

MOST_ROWS_EACH, MOST_PAST = 2000, 500
SAMPLED_ROWS = 200_000
"""The default number of samples times the rows scored is no more than this."""


def write(result: Result, folder: RunFolder, samples: int | None, started: float) -> str:
    """Returns the summary."""
    metrics: dict[str, Any] = {"scored_on": "held-out data" if result.holdout else "training data"}
    data, context = _sample(result)
    if not data.is_images:
        metrics["rows"] = len(data.flat.t)
        samples = samples or min(result.model.observation.samples, SAMPLED_ROWS // metrics["rows"])
    lines = [
        "Fitted "
        + ", ".join(f"{name} {value}" for name, value in description(result).items())
        + "."
    ]
    if (reason := result.plan.reasons["model"]) not in (ASKED, SAVED):
        lines.append(f"Why this model: {reason}.")
    if result.data.is_images:
        lines.append(f"What stands for the frames: {result.plan.reasons['follow']}.")
    if (delay := result.model.scaling.delay).any():
        unit = "s" if result.data.labels.dates else ""
        lines.append(
            "Input delays: "
            + ", ".join(
                f"{k} {v:.10g}{unit}" for k, v in zip(result.data.labels.inputs, delay, strict=True)
            )
        )
    save(plots.elbo(result), folder.path / FIGURES / "elbo.png", result.data.labels)
    try:
        scores = result._scores(data, context, num_samples=samples, seed=result.plan.seed)
        metrics |= scores.summary | _turns(result, scores) | {"mse_by_horizon": scores.by_horizon()}
        lines += _verdict(metrics, scores)
        if "rows" in metrics and metrics["rows"] < len((result.holdout or result).data.flat.t):
            lines.append(
                f"These scores are of {metrics['rows']:,} of the rows; evaluate takes all."
            )
        _draw(result, scores, metrics, folder)
    except (DivergenceError, UsageError) as error:
        warnings.warn(
            f"The run is saved, but its scores or figures are incomplete. {error}", stacklevel=1
        )
        metrics["incomplete"] = str(error)
    metrics["seconds"] = round(time.monotonic() - started, 1)
    folder.save_json(METRICS, metrics, result.data.labels.guards)
    return "\n".join(
        [
            *lines,
            f"Took {metrics['seconds']:.0f} s. Run: {folder.path}  Figures: "
            f"{folder.path / FIGURES}",
        ]
    )


def _sample(result: Result) -> tuple[Sequences, np.ndarray | None]:
    """A bounded part of the data to score, with its context if that is not the usual one."""
    trained = result.data if result.data.is_images else result._record.modelled
    data = result.holdout.data if result.holdout else trained
    context = result.holdout.context if result.holdout else None
    if data.is_images:
        return (data if result.holdout else data[: max(3, MOST_PIXELS // data.y[0].size)]), context
    flat = data.flat
    passed = np.zeros(len(data), int) if context is None else (context - MOST_PAST).clip(0)
    counts = np.bincount(flat.owners[flat.observed], minlength=len(data))
    if result.model.starts_at_first_row:
        passed[:] = 0  # a subject starts at its first row
    start = np.where(passed, flat.places[flat.observed][counts.cumsum() - counts + passed], 0)
    stop = np.minimum(flat.lengths, start + MOST_ROWS_EACH)
    some = np.flatnonzero((stop - start).cumsum() <= MOST_ROWS)
    sample = stretches(data, some, start[some], stop[some])
    return sample, None if context is None else (context - passed)[some]


def trivial_rows(scores: dict[str, Any]) -> dict[str, Any]:
    return {BASELINES[name]: other for name, other in scores["trivial"].items()}


def trained_span(result: Result) -> float:
    t = result._record.modelled.t
    return float(np.max(np.nanmax(t, 1) - t[:, 0]))


def _turns(result: Result, scores: Scores) -> dict[str, float]:
    """For the built-in digits, the papers' measure: whole turns, the given frames included."""
    predicted = scores.forecast
    if (
        predicted.data.y.shape != (40, 10 * FRAMES_PER_TURN, 28, 28)
        or result.data.fingerprint != rotating_digits().fingerprint
    ):
        return {}
    errors = errors_by_turn(predicted.mean, predicted.data.y)
    return {f"mse_turn_{turn}": float(errors[turn - 1]) for turn in (1, 2, 10)}


def _verdict(metrics: dict[str, Any], scores: Scores) -> list[str]:
    trivial, given = trivial_rows(metrics), scores.forecast.given.sum(1)
    table = pd.DataFrame.from_dict({"model": metrics} | trivial, orient="index")
    lines = [
        f"Forecast of the {metrics['scored_on']}, given "
        f"{'up to ' if np.ptp(given) else ''}{given.max()} row(s):",
        table.filter(["mse", "nll", "crps", "coverage90"]).to_string(float_format="{:.4g}".format),
    ]
    if "mse_turn_1" in metrics:
        turns = (f"turn {k}: {metrics[f'mse_turn_{k}']:.4f}" for k in (1, 2, 10))
        lines.append("MSE over " + ", ".join(turns))
    lines += scores.shortcomings(were_fitted=metrics["scored_on"] == "training data")
    if metrics["scored_on"] == "training data":
        lines.append("Training saw these rows. --holdout 0.2 gives a fair test.")
    return lines


def shown_forecast(result: Result, scored: Forecast | None = None) -> Forecast:
    """That of the held-out rows or, if there are none, the forecast past the data's end."""
    if result.holdout or result.data.labels.inputs:
        if scored is not None:
            return scored
        data, context = _sample(result)
        context = None if context is None else context[:3]
        return result._scores(data[:3], context, data.observation.figure_samples).forecast
    few, images, span = result.data[:3], result.data.is_images, trained_span(result)
    if not result.model.starts_at_first_row:
        stop = few.flat.lengths
        few = stretches(few, np.arange(len(few)), (stop - MOST_PAST).clip(0), stop)
    until = np.nanmax(few.t) + min(span if images else span / 2, 500 * few.spacing)
    return result.predict(
        few.extended(until, few.spacing),
        context=result.plan.context if images and len(few) > 1 else None,
        num_samples=few.observation.figure_samples,
    )


def _draw(result: Result, scores: Scores, metrics: dict[str, Any], folder: RunFolder) -> None:
    span, place = trained_span(result), folder.path / FIGURES

    def keep(figure: Figure, name: str) -> None:
        save(figure, place / name, result.data.labels)

    keep(plots.horizon({"model": metrics}), "horizon.png")
    predicted = shown_forecast(result, scores.forecast)
    keep(plots.forecast(predicted, span), "forecast.png")
    keep(plots.latent(predicted, span), "latent.png")
    if result.data.is_images:
        plots.animate(predicted, place / "forecast.gif")
        if result._record.followed:
            shown = predicted.data[0]
            track = result.track(shown, context=int(predicted.given[0].sum()))
            keep(plots.track(track, shown), "track.png")
    else:
        keep(plots.phase(predicted), "phase.png")
        structured = all(term.kernel.square for term in result.model.process.terms)
        if not result.plan.wander:
            keep(
                plots.field(result, structured or bool(result.plan.physics), predicted), "field.png"
            )
        if result.plan.physics and result.model.process.terms:
            keep(plots.missing_terms(result), "missing_terms.png")
