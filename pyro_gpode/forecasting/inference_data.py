"""A posterior as ArviZ's `InferenceData`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.contexts.base import Pieces
from pyro_gpode.forecasting.forecast import Forecast
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.forecasting.questions import Question, replays


@torch.inference_mode(False)
@torch.no_grad()
def along_paths(
    posterior: Posterior, question: Question, count: int, seed: int
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """Along the paths that `forecast` draws: for vectors the log-likelihood of each given value,
    `(draw, sequence, time, channel)` and NaN for the others; and the user's deterministic sites."""
    batch, model = question.batch, posterior.model
    is_scored = model.observation.is_small and question.given.any()
    scores = batch.y.new_zeros(count if is_scored else 0, *batch.y.shape)
    sites: dict[str, Tensor] = {}
    for draws, pieces, run in replays(posterior, question, count, seed):
        inside, outside = pieces.places()
        if is_scored:
            truth = torch.zeros_like(pieces.batch.y)
            truth[inside] = batch.y[outside]
            scores[draws, *outside] = run.emission.distribution.log_prob(truth)[:, *inside]
        for name, message in run.deterministic.items():
            value = message["value"] if model.takes_draws_together else message["value"][None]
            is_own = any(frame.name == "sequences" for frame in message["cond_indep_stack"])
            index, value, axes = _placed(value, draws.stop - draws.start, pieces, is_own)
            shape = count, *batch.t.shape[:axes], *value.shape[1 + bool(axes) :]
            sites.setdefault(name, batch.y.new_full(shape, torch.nan))[draws, *index] = value.to(
                batch.y
            )
    found = {name: values.cpu().numpy() for name, values in sites.items()}
    if not is_scored:
        return None, found
    pointwise = scores.double().cpu().numpy() + model.likelihood.log_jacobian(batch.y.cpu().numpy())
    pointwise[:, ~batch.unobserved().mask.cpu().numpy()] = np.nan
    return model.scaling.with_constants(pointwise, np.nan), found


def _placed(value: Tensor, draws: int, pieces: Pieces, is_own: bool) -> tuple[Any, Tensor, int]:
    """Where a site's values go among the sequences and times, those values, and how many of the
    two axes they have. A site in the plate has sequences, and rows if it follows the path."""
    if value.shape[:1] != (draws,):
        value = value.expand(draws, *value.shape)
    inside, outside = pieces.places()
    if value.shape[1:3] == pieces.batch.t.shape:
        return outside, value[:, *inside], 2
    if is_own and value.shape[1:2] == (len(pieces.batch),):
        return (pieces.sequences,), value, 1
    return (), value.squeeze(1) if value.dim() > 1 else value, 0


def to_arviz(
    forecast: Forecast,
    draws: dict[str, np.ndarray],
    pointwise: np.ndarray | None,
    chains: Chains | None,
    prior: bool,
) -> Any:
    try:
        import arviz
    except ImportError:
        raise UsageError(
            'This needs the arviz extra: in the checkout, run pip install ".[arviz]".'
        ) from None
    labels = forecast.data.labels
    event = ["channel"] if labels.channels else []
    divergent = chains.divergent if chains else None

    def by_chain(values: np.ndarray) -> np.ndarray:
        return values.reshape(chains.count if chains else 1, -1, *values.shape[1:])

    kind, latent = "prior" if prior else "posterior", draws | {"path": forecast.latent}
    groups = {
        kind: {name: by_chain(values) for name, values in latent.items()},
        f"{kind}_predictive": {"obs": by_chain(forecast.samples)},
        "observed_data": {"obs": forecast.data.y},
        "constant_data": {"t": forecast.t},
    }
    if pointwise is not None and not np.isnan(pointwise).any():
        groups["log_likelihood"] = {"obs": by_chain(pointwise)}
    elif pointwise is not None:  # ArviZ's scores take no gaps, so they get a list of the values
        is_scored = ~np.isnan(pointwise).all(0)
        groups["log_likelihood"] = {"measurements": by_chain(pointwise[:, is_scored])}
        groups[f"{kind}_predictive"]["measurements"] = by_chain(forecast.samples[:, is_scored])
        groups["observed_data"]["measurements"] = forecast.data.y[is_scored]
    if divergent is not None:
        groups["sample_stats"] = {"diverging": divergent.numpy()}
    axes: dict[str, dict[str, Any]] = {
        "coords": {"sequence": labels.ids} | dict.fromkeys(event, labels.channels),
        "dims": {
            "obs": ["sequence", "row", *event],
            "path": ["sequence", "row", "state"],
            "t": ["sequence", "row"],
        },
    }
    if forecast.state_names:
        axes["coords"]["state"] = list(forecast.state_names)
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **axes)
    return arviz.from_dict(groups, **axes)
