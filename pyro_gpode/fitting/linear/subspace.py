"""A first guess of a linear system, by canonical variates (Larimore, 1990).

The combinations of past rows that best predict the future ones are taken for the state.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg

from pyro_gpode.fitting.laplace.series import Series
from pyro_gpode.fitting.linear.system import LinearSystem, lower_root

MOST_LAGS, ROWS_PER_COLUMN = 24, 6
RIDGE = 1e-9

FASTEST_DECAY, FASTEST_TURN, SLOWEST_DECAY = 1.5, 2.5, 1e-4
"""Per row. The guess is kept stable, and within what two solver steps a row can follow."""


def first_guess(series: Series, size: int, lags: int) -> LinearSystem | None:
    """None if the data has too few unbroken runs of rows to show so many states."""
    channels, inputs = series.channels, series.u.shape[2]
    windows = _windows(series, 2 * lags + 1)
    if size > lags * channels or len(windows) < 2 * (size + windows.shape[2]):
        return None
    values, forcing = windows[..., :channels], windows[..., channels:]

    def past(first: int) -> np.ndarray:
        rows = slice(first, first + lags)
        # The clock's past adds nothing to its present, and the last row's inputs are yet to act.
        parts = (
            values[:, rows],
            forcing[:, rows, :inputs][:, :-1],
            forcing[:, rows.stop - 1 : rows.stop, inputs:],
        )
        return np.hstack([part.reshape(len(windows), -1) for part in parts])

    to_come = [forcing[:, lags - 1 : -2, :inputs], forcing[:, lags - 1 : lags, inputs:]]
    known = np.hstack(
        [part.reshape(len(windows), -1) for part in to_come] + [np.ones((len(windows), 1))]
    )
    future = values[:, lags:-1].reshape(len(windows), -1)
    weights = _canonical_weights(_residual(known, past(0)), _residual(known, future), size)
    now, later = past(0) @ weights, past(1) @ weights
    now, later = _with_channels_first(now, later, values[:, lags - 1], values[:, lags])
    return _continuous(now, later, forcing[:, lags - 1], channels)


def usual_lags(series: Series, size: int) -> int:
    """As many as the rows support, and at least enough for the state."""
    rows, columns = series.values / series.channels, series.channels + series.u.shape[2]
    longest = max(len(values) for values, _ in series.regular)
    lags = min(MOST_LAGS, int(rows / ROWS_PER_COLUMN / columns / 2), (longest - 1) // 4)
    return max(lags, -(-size // series.channels))


def plain_guess(series: Series, size: int) -> LinearSystem:
    """Slow decay and much noise, where the data is too short or broken to suggest more."""
    drift = -0.1 * np.eye(size) + 0.1 * (
        np.eye(size, k=series.channels) - np.eye(size, k=-series.channels)
    )
    forcing = np.zeros((size, series.inputs + 1))
    return LinearSystem(drift, forcing, 0.4 * np.eye(size), np.full(series.channels, 0.3))


def _windows(series: Series, length: int) -> np.ndarray:
    """`(window, row, channel + input)`."""
    tables = [np.hstack(sequence) for sequence in series.regular]
    runs = [
        sliding_window_view(table, length, 0).swapaxes(1, 2)
        for table in tables
        if len(table) >= length
    ]
    windows = np.concatenate([np.empty((0, length, tables[0].shape[1])), *runs])
    return windows[np.isfinite(windows).all((1, 2))]


def _residual(design: np.ndarray, target: np.ndarray) -> np.ndarray:
    return target - design @ np.linalg.lstsq(design, target, rcond=1e-8)[0]


def _canonical_weights(past: np.ndarray, future: np.ndarray, size: int) -> np.ndarray:
    def whitener(x: np.ndarray) -> np.ndarray:
        variances, axes = np.linalg.eigh(x.T @ x / len(x))
        return axes / np.sqrt(variances.clip(0) + RIDGE)

    left, right = whitener(past), whitener(future)
    return left @ np.linalg.svd((past @ left).T @ (future @ right))[0][:, :size]


def _with_channels_first(
    now: np.ndarray, later: np.ndarray, values: np.ndarray, later_values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    centre = now.mean(0)
    now, later = (np.hstack([x - centre, np.ones((len(x), 1))]) for x in (now, later))
    loadings = np.linalg.lstsq(now, values)[0]
    hidden = np.linalg.svd(loadings[:-1])[0][:, values.shape[1] :]
    # A little of each value itself keeps a channel that the variates miss from vanishing.
    return tuple(  # type: ignore[return-value]
        np.hstack([0.9 * x @ loadings + 0.1 * y, x[:, :-1] @ hidden])
        for x, y in ((now, values), (later, later_values))
    )


def _continuous(
    now: np.ndarray, later: np.ndarray, inputs: np.ndarray, channels: int
) -> LinearSystem:
    size, inputs = now.shape[1], np.hstack([inputs, np.ones((len(now), 1))])
    transition = np.linalg.lstsq(np.hstack([now, inputs]), later, rcond=1e-8)[0][:size].T
    multipliers, modes = np.linalg.eig(transition)
    # A mode that flips its sign each row has no continuous twin, and is left to decay.
    turns = np.where(multipliers.imag == 0, 0, np.angle(multipliers)).clip(
        -FASTEST_TURN, FASTEST_TURN
    )
    decays = np.log(abs(multipliers) + 1e-12).clip(-FASTEST_DECAY, -SLOWEST_DECAY)
    drift = ((modes * (decays + 1j * turns)) @ np.linalg.pinv(modes)).real
    both = linalg.expm(np.block([[drift, np.eye(size)], [np.zeros((size, 2 * size))]]))
    rates = np.linalg.solve(both[:size, size:], (later - now @ both[:size, :size].T).T).T
    forcing = np.linalg.lstsq(inputs, rates, rcond=1e-8)[0]
    shocks = (rates - inputs @ forcing) / np.sqrt(len(rates))
    spread = np.sqrt(np.square(shocks).sum(0)) + 1e-4
    root = lower_root(np.hstack([shocks.T, 0.1 * np.diag(spread)]))
    return LinearSystem(drift, forcing.T, root, 0.5 * spread[:channels])
