"""Which rows of new data are rows that a run has seen, also after rounding, cutting or revision.

A row is known by its sequence and its time. Names do not settle the sequence, since arrays have
none and a second study numbers its subjects from 1 again. So the values have a say too.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from pyro_gpode.data.sequences import FlatRows, Sequences

NEAR = 0.25
"""Of the gap to the next time. A rounded time lies nearer than this to the true one."""

ROUNDING = 0.005
"""Of a channel's spread: what a copy may differ by, even if its digits do not show rounding."""

LEAST_COARSE_COPY = 4
"""So many rows have to agree before times that are further off count as rounded."""

MOST_DECIMALS, FEATURES, PROBES = 8, 8, 16


@dataclass(frozen=True)
class Match:
    """Pairs of rows at the same time, by their places in an old sequence and in a new one."""

    old: np.ndarray
    new: np.ndarray
    measured: np.ndarray
    """Whether both rows hold a value of some channel."""
    agrees: np.ndarray
    """Whether they do, and these values are the same within rounding."""
    chance: float
    """The share that would agree in unrelated rows, as counts that are mostly 0 do."""

    @property
    def is_copy(self) -> bool:
        compared = self.measured.sum()
        return bool(compared and self.agrees.sum() >= compared * (1 + self.chance) / 2)


def known_name(name: str, known: Collection[str]) -> str:
    """Spreadsheets turn the name `001` into `1`, and pandas turns that into `1.0`."""
    if name in known:
        return name
    alike = [other for other in known if _as_number(other) == _as_number(name)]
    return alike[0] if len(alike) == 1 else name


def _as_number(name: str) -> str:
    return re.sub(r"(?<![^/])0*(\d+)(\.0+)?(?![^/])", r"\1", name)


def joined_rows(sequences: Iterable[FlatRows]) -> FlatRows:
    """The inverse of `split_rows`."""
    return FlatRows(*(np.concatenate(parts) for parts in zip(*sequences, strict=True)))


def split_rows(data: Sequences) -> list[FlatRows]:
    """Each sequence's rows."""
    flat = data.flat
    parts = (np.split(array, flat.lengths.cumsum()[:-1]) for array in flat[:3])
    return [FlatRows(y, t, u, np.array([len(t)])) for y, t, u in zip(*parts, strict=True)]


def tolerances(old: Sequences, new: Sequences) -> np.ndarray:
    """For each of `_features`, the most by which a copy differs from its original."""
    before, after = (_features(data.flat.y) for data in (old, new))
    steps = np.maximum(_last_digit(before), _last_digit(after))
    with np.errstate(invalid="ignore"):
        spread = np.nan_to_num(np.ma.masked_invalid(before).std(0).filled(0))
    # Values that are whole on both sides differ by 1 at least, and then they do differ.
    return np.maximum(0.75 * steps, ROUNDING * spread).clip(1e-300)


def match_rows(old: FlatRows, new: FlatRows, tolerance: np.ndarray, doses: int = 0) -> Match:
    """A sample, and a dose of each kind, are different rows even at one time."""
    match = _match_at(_snapped(new.t, old.t), old, new, tolerance, doses)
    coarse = (_match_at(t, old, new, tolerance, doses) for t in _before_rounding(new.t, old.t))
    copies = [match] if match.is_copy else []
    copies += [m for m in coarse if m.is_copy and m.agrees.sum() >= LEAST_COARSE_COPY]
    if copies:
        return max(copies, key=lambda copy: copy.agrees.sum())
    # Otherwise a time that is only near an old one is a new time.
    exact = np.isclose(old.t[match.old], new.t[match.new], rtol=1e-13, atol=0) | match.agrees
    return Match(
        match.old[exact], match.new[exact], match.measured[exact], match.agrees[exact], match.chance
    )


def _match_at(
    times: np.ndarray, old: FlatRows, new: FlatRows, tolerance: np.ndarray, doses: int
) -> Match:
    """With the new rows taken to be at these times."""
    places = {key: place for place, key in enumerate(_keys(old.t, old, doses))}
    pairs = [(places[key], k) for k, key in enumerate(_keys(times, new, doses)) if key in places]
    in_old, in_new = np.array(pairs, int).reshape(-1, 2).T
    before, after = _features(old.y[in_old]), _features(new.y[in_new])
    measured, agrees = _compared(before, after, tolerance)
    shifted = _compared(np.roll(before, len(before) // 2, 0), after, tolerance)[1]
    chance = float(shifted.sum() / measured.sum()) if measured.sum() > 2 else 0.0
    return Match(in_old, in_new, measured, agrees, chance)


def rows_seen(data: Sequences, trained: Sequences) -> np.ndarray:
    """For each sequence, how many rows with a value come up to the last one that training saw."""
    seen = np.zeros(len(data), int)
    if data.flat.y.shape[1:] != trained.flat.y.shape[1:]:
        return seen
    tolerance, originals = tolerances(trained, data), split_rows(trained)
    candidates = _likely_originals(data, trained, tolerance)
    for sequence, rows in enumerate(split_rows(data)):
        for candidate in candidates[sequence]:
            match = match_rows(originals[candidate], rows, tolerance)
            if match.is_copy:
                last = match.new[match.measured].max()
                seen[sequence] = max(seen[sequence], rows.observed[: last + 1].sum())
    return seen


def _likely_originals(data: Sequences, trained: Sequences, tolerance: np.ndarray) -> list[set[int]]:
    """For each sequence, the trained one of its name, and those with rows like some of its own."""
    known, asked = trained.flat, data.flat
    spacing = trained.spacing if np.isfinite(trained.spacing) else 1.0

    def points(rows: FlatRows, which: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(_features(rows.y[which]) / tolerance)[:, :FEATURES]
        return np.column_stack([rows.t[which] / spacing, values.clip(-1e15, 1e15)])

    by_name = {name: place for place, name in enumerate(trained.labels.ids)}
    candidates = [{by_name[name]} if name in by_name else set() for name in data.labels.ids]
    stride = (asked.lengths // PROBES + 1)[asked.owners]
    probes = asked.observed & ((asked.places % stride == 0) | (asked.places < PROBES))
    tree, owners = KDTree(points(known, known.observed)), known.owners[known.observed]
    distances, nearest = tree.query(points(asked, probes), p=np.inf, distance_upper_bound=1.01)
    is_near = np.isfinite(distances)
    for sequence, row in zip(asked.owners[probes][is_near], nearest[is_near], strict=True):
        candidates[sequence].add(int(owners[row]))
    return candidates


def _features(y: np.ndarray) -> np.ndarray:
    """`(row, feature)`: the channels, or for an image a few fixed sums of its pixels."""
    if y.ndim == 2:
        return y
    pixels = y.reshape(len(y), int(np.prod(y.shape[1:])))
    weights = np.random.default_rng(0).normal(size=(pixels.shape[1], FEATURES))
    is_missing = np.isnan(pixels).all(1, keepdims=True)
    return np.where(is_missing, np.nan, np.nan_to_num(pixels) @ weights.astype(np.float32))


def _last_digit(values: np.ndarray) -> np.ndarray:
    """For each column, the power of ten that it is rounded to, or 0."""
    values, steps = np.nan_to_num(values[:: len(values) // 1000 + 1]), np.zeros(values.shape[1])
    for decimals in range(MOST_DECIMALS, -1, -1):
        is_rounded = np.isclose(values.round(decimals), values, rtol=1e-12, atol=0).all(0)
        steps[is_rounded & values.any(0)] = 10.0**-decimals
    return steps


def _snapped(times: np.ndarray, known: np.ndarray) -> np.ndarray:
    """With each time that is near a known one, and nearer than the others, replaced by it."""
    grid, own = np.unique(known), np.unique(times)
    nearest = KDTree(grid[:, None]).query(times[:, None])[1]
    room = np.minimum(_room(grid)[nearest], _room(own)[np.searchsorted(own, times)])
    is_near = abs(grid[nearest] - times) < NEAR * room
    return np.where(is_near, grid[nearest], times)


def _before_rounding(times: np.ndarray, known: np.ndarray) -> list[np.ndarray]:
    """The known times that these would be if they were rounded, or cut, by up to a whole gap."""
    grid = np.unique(known)
    if len(grid) < 2 or np.isin(times[times <= grid[-1]], grid).all():
        return []
    gap = np.median(np.diff(grid))
    nearest = grid[KDTree(grid[:, None]).query(times[:, None])[1]]
    following = grid[np.searchsorted(grid, times).clip(max=len(grid) - 1)]
    return [
        np.where(abs(nearest - times) <= gap / 2, nearest, times),
        np.where((times <= following) & (following < times + gap), following, times),
    ]


def _room(times: np.ndarray) -> np.ndarray:
    """The distance from each of these rising times to its nearer neighbour."""
    gaps = np.diff(times, prepend=-np.inf, append=np.inf)
    return np.minimum(gaps[:-1], gaps[1:])


def _keys(times: np.ndarray, rows: FlatRows, doses: int) -> list[tuple[float, bytes, int]]:
    """A row's time, its kinds of dose, and its turn among the rows that share both."""
    dosed = rows.u[:, rows.u.shape[1] - doses :] != 0
    turns: dict[tuple[float, bytes], int] = {}
    keys = []
    for time, marks in zip(times.tolist(), dosed, strict=True):
        kind = time, marks.tobytes()
        turns[kind] = turns.get(kind, 0) + 1
        keys.append((*kind, turns[kind]))
    return keys


def _compared(
    before: np.ndarray, after: np.ndarray, tolerance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    gaps = abs(before - after)
    measured = ~np.isnan(gaps).all(1)
    return measured, measured & ~(gaps > tolerance).any(1)
