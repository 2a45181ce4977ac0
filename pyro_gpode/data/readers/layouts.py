"""Data that can be read as it stands, but was probably meant otherwise."""

import warnings

import numpy as np

from pyro_gpode.data.sequences import Sequences

MISSING_CODES = (-99999, -9999, -999.99, -999.9, -999, -99.99, -99.9, -99, 999, 999.9, 9999, 99999)

FEW_ROWS, MANY_MORE_CHANNELS = 12, 4
"""So few rows, with so many times as many channels, are probably the channels."""

LEAST_SIDE = 8


def warn_of_array(y: np.ndarray) -> None:
    """For an array that is about to be read as vectors."""
    if y.ndim not in (2, 3) or not y.size or y.dtype.kind not in "biuf":
        return
    rows, channels = y.shape[-2:]
    if y.ndim == 3 and min(rows, channels) >= LEAST_SIDE and _holds_pixels(y):
        warnings.warn(
            f"The array of shape {y.shape} is read as {len(y)} sequences of vectors. If it is one "
            "video, add a first axis: video[None].",
            stacklevel=1,
        )
    elif rows <= FEW_ROWS and channels >= MANY_MORE_CHANNELS * rows and channels > FEW_ROWS:
        warnings.warn(
            f"The array of shape {y.shape} is read as {rows} row(s) of {channels} channels. If the "
            "channels come first, transpose it so that time does: np.swapaxes(y, -1, -2).",
            stacklevel=1,
        )


def warn_of_codes(data: Sequences) -> None:
    """A code for a missing value lies further from all the others than they do from each other."""
    names = [*data.labels.channels, *data.labels.inputs]
    values = data.u[np.isfinite(data.t)] if data.is_images else np.hstack(data.flat[:3:2])
    for name, column in zip(names, values.T, strict=True):
        coded = np.isin(column.astype(np.float32), np.array(MISSING_CODES, np.float32))
        others = column[~coded & np.isfinite(column)]
        for code in np.unique(column[coded]) if len(others) > 1 else ():
            if abs(others - code).min() > np.ptp(others) / 2:
                warnings.warn(
                    f"{name} holds {code:g} in {np.sum(column == code)} row(s), far from its other "
                    "values. If that is a code for a missing value, empty those cells or use NaN.",
                    stacklevel=1,
                )


def _holds_pixels(y: np.ndarray) -> bool:
    if y.dtype in (np.uint8, bool):
        return True
    return min(y.shape[-2:]) >= 2 * LEAST_SIDE and not ((y < 0) | (y > 1)).any()
