"""When the paths of a forecast first pass a threshold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_gpode.data.labels import Labels


def last_given(given: np.ndarray) -> np.ndarray:
    """`(sequence, 1)`: the row, or the first if none is given."""
    return (given * np.arange(given.shape[1])).max(1, keepdims=True)


@dataclass(frozen=True)
class Crossing:
    """What `Forecast.first_crossing` returns."""

    times: np.ndarray
    """`(sample, sequence)`; inf for a path that never crosses. Dates are seconds since 1970."""
    labels: Labels

    @classmethod
    def from_excess(
        cls, excess: np.ndarray, t: np.ndarray, given: np.ndarray, labels: Labels
    ) -> Crossing:
        """Where `excess`, `(sample, sequence, time)`, first exceeds 0, from the last given row on.
        Between rows a path runs straight."""
        first = last_given(given)
        is_past = (excess > 0) & (np.arange(t.shape[1]) >= first)
        after = is_past.argmax(-1)[..., None]
        before = np.maximum(after - 1, first)
        low, high = (np.take_along_axis(excess, rows, -1) for rows in (before, after))
        start, end = (np.take_along_axis(t[None], rows, -1) for rows in (before, after))
        share = np.divide(
            -low, high - low, out=np.zeros(low.shape), where=(after > before) & np.isfinite(low)
        )
        share[np.isinf(high)] = 1  # all that is known is that it was gone by then
        times = (start + share * (end - start))[..., 0]
        return cls(np.where(is_past.any(-1), times, np.inf), labels)

    @property
    def never(self) -> np.ndarray:
        """`(sequence,)`: the share of the paths that do not cross within the forecast."""
        return np.isinf(self.times).mean(0)

    def probability(self, by: Any) -> np.ndarray:
        """`(sequence,)`: that it has crossed by this time or date; for a list, a row for each."""
        if np.ndim(by):
            return np.array([self.probability(one) for one in by])
        has_crossed = (self.times <= self.labels.instant(by, "by")) & np.isfinite(self.times)
        return has_crossed.mean(0)

    def quantile(self, levels: float | list[float]) -> np.ndarray:
        """`(level, sequence)`, or `(sequence,)` for one level; inf where too few paths cross."""
        return np.quantile(self.times, levels, axis=0, method="inverted_cdf")
