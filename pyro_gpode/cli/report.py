"""The end of a fit: `metrics.json`, the figures and a short summary."""

import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_gpode import plots
from pyro_gpode.analysis.summary import description
from pyro_gpode.cli.showing import showing
from pyro_gpode.data.digits import FRAMES_PER_TURN, errors_by_turn, rotating_digits
from pyro_gpode.errors import DivergenceError, UsageError
from pyro_gpode.forecasting.scores import Scores
from pyro_gpode.forecasting.verdict import BASELINES
from pyro_gpode.models.plan import ASKED, SAVED
from pyro_gpode.plots.style import save
from pyro_gpode.result import Result
from pyro_gpode.runs.folder import FIGURES, METRICS, RunFolder


def write(result: Result, folder: RunFolder, samples: int | None, started: float) -> str:
    """Returns the summary."""
    metrics: dict[str, Any] = {"scored_on": "held-out data" if result.holdout else "training data"}
    shown = showing(result)
    data, context = shown.sample()
    metrics |= shown.counts(data)
    samples = samples or shown.samples_for(data)
    lines = [
        "Fitted "
        + ", ".join(f"{name} {value}" for name, value in description(result).items())
        + "."
    ]
    if (reason := result.plan.reasons["model"]) not in (ASKED, SAVED):
        lines.append(f"Why this model: {reason}.")
    lines += shown.remarks()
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


def trivial_rows(scores: dict[str, Any]) -> dict[str, Any]:
    return {BASELINES[name]: other for name, other in scores["trivial"].items()}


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


def _draw(result: Result, scores: Scores, metrics: dict[str, Any], folder: RunFolder) -> None:
    shown, place = showing(result), folder.path / FIGURES

    def keep(figure: Figure, name: str) -> None:
        save(figure, place / name, result.data.labels)

    keep(plots.horizon({"model": metrics}), "horizon.png")
    predicted = shown.forecast(scores.forecast)
    keep(plots.forecast(predicted, shown.trained_span), "forecast.png")
    keep(plots.latent(predicted, shown.trained_span), "latent.png")
    for name, figure in shown.figures(predicted, place):
        keep(figure, name)
