"""How long each input takes to act."""

import numpy as np

_ORDER = 4
_MOST_LAGS = 40

_GAIN, _GAIN_PER_ROW = 20, 0.02
"""What a lag must gain in deviance: far beyond chance among 40 lags, and 2% of the variance."""

_GAIN_OF_ONSET = 8
"""The same for one earlier row, which is a single test. Chance gains this once in 200 times."""


def estimate_delays(values: np.ndarray, u: np.ndarray) -> np.ndarray:
    """The dead time of each input, in rows, from a linear model of each row given those before.

    An input's lag is the one that helps that model most. It counts only if it beats no lag by far
    more than chance would, so a slow response is left for the dynamics to explain. A response
    that begins gently helps most some rows after its onset, so the lag then moves back to that.
    """
    lags = np.zeros(u.shape[-1], int)
    most = min(_MOST_LAGS, values.shape[1] // 4)
    rows = np.arange(most + _ORDER, values.shape[1])
    past = np.concatenate([values[:, rows - k] for k in range(1, _ORDER + 1)], -1)
    usable = np.isfinite(past).all(-1) & np.isfinite(values[:, rows]).all(-1)
    if most < 1 or usable.sum() < 5 * (past.shape[-1] + 2 * u.shape[-1]):
        return lags
    target = values[:, rows][usable]

    def misfit(trial: np.ndarray, *more: np.ndarray) -> float:
        acting = [u[:, rows - lag - k, i][usable] for i, lag in enumerate(trial) for k in (1, 2)]
        acting += more
        design = np.column_stack([past[usable], *acting, np.ones(len(target))])
        residual = target - design @ np.linalg.lstsq(design, target)[0]
        return float(len(target) * np.log(residual.var(0) + 1e-12).sum())

    for column in np.flatnonzero(np.ptp(u, axis=1).any(0)):
        trials = np.tile(lags, (most + 1, 1))
        trials[:, column] = np.arange(most + 1)
        misfits = np.array([misfit(trial) for trial in trials])
        if misfits[:2].min() - misfits.min() > _GAIN + _GAIN_PER_ROW * len(target):
            lags[column] = misfits.argmin()
    best = lags.copy()
    for column in np.flatnonzero(best):
        # Older inputs help to see through the noise of past rows. Without them in the model, a
        # newer one would stand in for them, and pass for the onset.
        more = [u[:, rows - best[column] - k, column][usable] for k in range(3, _ORDER + 1)]
        while lags[column]:
            before = misfit(best, *more)
            more.append(u[:, rows - lags[column], column][usable])
            if before - misfit(best, *more) < _GAIN_OF_ONSET:
                break
            lags[column] -= 1
    return lags
