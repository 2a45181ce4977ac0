"""Whether a curved field keeps its paths in bounds. Evidence and backtests see only the data's."""

import numpy as np
import torch

from pyro_gpode.building.survey import Survey
from pyro_gpode.data.scaling import held_inputs
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import NumericalError
from pyro_gpode.prediction.forecast import forecast
from pyro_gpode.prediction.posterior import Posterior
from pyro_gpode.prediction.questions import from_context, from_state, sample_paths
from pyro_gpode.solvers.runaways import MOST_LOST

SEQUENCES, ROWS, DRAWS = 8, 200, 32

FEW = MOST_LOST / 4
"""The share of its paths that a candidate may lose. Trials are short and have few draws, so one
that came close to the limit would have its longer forecasts refused."""

PUSH, TOO_FAR = 1.3, 3.0
"""Paths start at the first multiple of the fitted states, and are lost past the second multiple of
the channels' extent."""


def keeps_moving_on(survey: Survey | None) -> bool:
    """Whether in some channel most of the last third lies outside nearly all of the first half."""
    assert survey is not None
    values = survey.features.values
    is_measured = np.isfinite(values).any(-1)
    progress = is_measured.cumsum(1) / is_measured.sum(1, keepdims=True).clip(1)
    early, late = (
        values[is_measured & (progress <= 1 / 2)],
        values[is_measured & (progress > 2 / 3)],
    )
    if not (np.isfinite(early).any(0) & np.isfinite(late).any(0)).all():
        return False
    low, high = np.nanquantile(early, [0.05, 0.95], axis=0)
    return bool((((late < low) | (late > high)).sum(0) > np.isfinite(late).sum(0) / 2).any())


def runs_away(posterior: Posterior) -> bool:
    """Whether forecasts of the training rows, from their beginnings, lose too many paths."""
    data, plan = posterior.estimator.data[:SEQUENCES], posterior.model.plan
    data = data.packed(np.isfinite(data.t) & (data.observed.cumsum(1) <= ROWS))
    question = from_context(posterior, data, np.minimum(plan.context, data.observed.sum(1)))
    try:
        return forecast(posterior, question, DRAWS, plan.seed).ran_away > FEW
    except NumericalError:
        return True


@torch.no_grad()
def strays_when_pushed(posterior: Posterior, path: np.ndarray, windows: Sequences) -> bool:
    """Whether paths from a little outside the fitted `path`, `(point, state)`, go far outside it.

    They run through the times and inputs of some of the windows.
    """
    model = posterior.model
    windows = windows[np.unique(np.linspace(0, len(windows) - 1, SEQUENCES).round().astype(int))]
    picks = np.random.default_rng(model.plan.seed).integers(len(path), size=(DRAWS, len(windows)))
    channels, inputs = slice(model.features), torch.tensor(held_inputs(windows))

    def strays(push: float) -> np.ndarray:
        question = from_state(posterior, windows, torch.tensor(push * path[picks]), inputs)
        states = sample_paths(posterior, question, DRAWS, model.plan.seed).states.cpu().numpy()
        return (abs(states[..., channels]) > TOO_FAR * abs(path[:, channels]).max(0)).any((2, 3))

    try:
        is_lost = strays(PUSH)
        if is_lost.mean() <= FEW:
            return False
        # Inputs that were meant for another state may lead far out by themselves.
        return bool((is_lost & ~strays(1.0)).mean() > FEW)
    except NumericalError:
        return True
