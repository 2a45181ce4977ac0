"""How the live filter takes in a row and reports on it: named sensors, or a camera."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pyro_gpode.analysis.control.rows import by_name
from pyro_gpode.errors import UsageError
from pyro_gpode.runs.forecaster import Forecaster

FRAME = "frame"

IMPOSSIBLE = 1000.0
"""A value is a fault of the sensor if it lies so many spreads from its prediction, and as many of
the training data's from that data's mean."""


def sensors_of(result: Forecaster) -> Instruments | Camera:
    return Camera(result) if result.data.is_images else Instruments(result)


class Instruments:
    def __init__(self, result: Forecaster) -> None:
        self.names, rows = result.data.labels.channels, result.data.flat.y
        self.centre, self.spread = np.nanmean(rows, 0), np.nanstd(rows, 0)

    def row(self, values: Any) -> np.ndarray:
        return by_name(values, self.names, "channel", np.full(len(self.names), np.nan))

    def named(self, row: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.names, row.tolist(), strict=True))

    def columns(self, z: np.ndarray) -> np.ndarray:
        """`(row, name)` of the standardized innovations."""
        return z

    def refuse_impossible(self, y: np.ndarray, z: np.ndarray) -> None:
        is_far = (abs(y - self.centre) > IMPOSSIBLE * self.spread) & (self.spread > 0)
        for place in np.flatnonzero(is_far & ~(abs(z) < IMPOSSIBLE)):
            raise UsageError(
                f"{self.names[place]} is {y[place]:g}, which the system cannot have reached. If "
                "that is a code for a missing value, give None."
            )


class Camera:
    def __init__(self, result: Forecaster) -> None:
        self.names, self.result = [FRAME], result

    def row(self, values: Any) -> np.ndarray:
        frame = values.get(FRAME) if isinstance(values, Mapping) else values
        return np.asarray(self.result._asked(np.asarray(frame)[None, None], None).y[0, 0])

    def named(self, row: np.ndarray) -> dict[str, Any]:
        return {FRAME: row}

    def columns(self, z: np.ndarray) -> np.ndarray:
        """The root mean square over each frame's pixels."""
        return np.asarray(np.sqrt(np.square(z).reshape(len(z), -1).mean(1, keepdims=True)))

    def refuse_impossible(self, y: np.ndarray, z: np.ndarray) -> None:
        """Reading a frame has checked its range already."""
