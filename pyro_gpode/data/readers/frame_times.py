"""When each frame was taken, from its file's clock or from its name."""

from __future__ import annotations

import re
from itertools import combinations_with_replacement
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from natsort import natsorted, ns

from pyro_gpode.data import dates
from pyro_gpode.data.calendar import DAY
from pyro_gpode.errors import UsageError

JITTER = 0.34
"""Of the usual gap. A frame that comes less early or late than this is taken to be on time."""

RARE = 0.2

SHORT_FORMATS = ((4, "%H%M"), (8, "%d%m%Y"), (8, "%m%d%Y"))
"""Digits that a counter could have too. They are times only if that spaces them more evenly."""

LAST_PHOTO = 9999
"""A camera's counter goes on at 1 from here."""


def in_usual_gaps(stamps: np.ndarray, resolution: float) -> tuple[np.ndarray, float | None]:
    """The times from the first in usual gaps, and that gap. Stamps are rounded to `resolution`."""
    gaps = np.diff(stamps)
    if not len(gaps) or (gaps <= 0).mean() >= 0.5:  # the file has no clock
        return np.arange(len(stamps), dtype=float), None
    gaps = _mended(gaps)
    median = np.quantile(gaps, 0.5, method="lower")
    # At an even rate that the clock cannot hold, the gaps take two neighbouring lengths in turn.
    usual = abs(gaps - median) <= max(1.01 * resolution, JITTER * median / 2)
    if median < 1.5 * resolution and np.mean(gaps[usual] > 1.5 * resolution) < RARE:
        usual = gaps < 1.5 * resolution  # the clock counts frames, and a few were dropped
    gap = float(gaps[usual].mean())
    counts = gaps / gap
    whole = counts.round().clip(1)
    counts = np.where(usual, 1, np.where(abs(counts - whole) <= JITTER, whole, counts))
    return np.concatenate([[0], counts.cumsum()]), gap


def _mended(gaps: np.ndarray) -> np.ndarray:
    """A frame whose stamp repeats, or goes back, comes one usual gap after the last. If the stamp
    alone was wrong, a gap beside it is too long by as much."""
    gaps, usual = gaps.copy(), np.quantile(gaps[gaps > 0], 0.5, method="lower")
    for place in np.flatnonzero(gaps <= 0):
        owed, gaps[place] = usual - gaps[place], usual
        for beside in (place + 1, place - 1):
            if 0 <= beside < len(gaps) and gaps[beside] - owed > (1 - JITTER) * usual:
                gaps[beside] -= owed
                break
    return gaps


class Numbering(NamedTuple):
    numbers: np.ndarray
    are_seconds: bool = False


def by_name(files: list[Path], evenly: bool) -> tuple[list[Path], np.ndarray, float | None]:
    """The files in order, their times in usual gaps, and that gap in seconds if the names say it.

    If the names do not say when the frames were taken, `evenly` allows taking them as even.
    """
    stems, count = pd.Series([file.stem for file in files], dtype=object), len(files)
    in_turn = np.arange(count, dtype=float)
    if count < 2 or not stems.str.contains(r"\d").any():
        return files, in_turn, None
    readings = [found for found in _numberings(stems) if len(np.unique(found.numbers)) == count]
    if not readings:
        if evenly:
            return natsorted(files, lambda file: file.stem, alg=ns.IGNORECASE), in_turn, None
        raise UsageError(
            f"No one number in names such as {files[0].name} and {files[-1].name} counts the "
            "frames. Give each film its own folder, or --dt if they are one film, evenly spaced."
        )
    numbers, are_seconds = min(readings, key=lambda found: _unevenness(found.numbers))
    order = np.argsort(numbers)
    ticks, gap = in_usual_gaps(numbers[order], 0)
    return [files[place] for place in order], ticks, gap if are_seconds else None


def _numberings(stems: pd.Series) -> list[Numbering]:
    """Each way to take one number from every name. Of two that are as even, the first counts."""
    dated, plain, possible = [], [], []
    durations = stems.str.extract(r"(\d+)d(\d+)h(\d+)m").astype(float)
    if durations.notna().all(axis=None):
        dated.append(durations.to_numpy() @ [DAY, 3600, 60])
    for pattern in (r"\d+", r"(?:(?<![A-Za-z\d])-(?=\d+\.))?\d+(?:\.\d+)?"):
        fields = pd.DataFrame([re.findall(pattern, stem) for stem in stems], dtype=object)
        whole = [fields[place] for place in fields if fields[place].notna().all()]
        counts = [field.to_numpy(float) for field in whole]
        plain += counts
        plain += [
            np.where(k < LAST_PHOTO / 2, k + LAST_PHOTO, k) for k in counts if k.max() == LAST_PHOTO
        ]
        # A date may be spread over several fields, as in 2021-03-01_12-00-59.
        for first, last in combinations_with_replacement(range(len(whole)), 2):
            digits = sum(whole[first + 1 : last + 1], whole[first]).astype(object)
            if form := dates.compact_format(digits):
                dated.append(dates.seconds(dates.parse(digits, form)[0]))
            for length, form in SHORT_FORMATS:
                times = pd.to_datetime(digits, format=form, errors="coerce")
                if (digits.str.len() == length).all() and times.notna().all():
                    possible.append(dates.seconds(times))
    kinds = (dated, True), (plain, False), (possible, True)
    return [Numbering(numbers, are_seconds) for found, are_seconds in kinds for numbers in found]


def _unevenness(numbers: np.ndarray) -> float:
    """How far the gaps are from all being the shortest."""
    gaps = np.diff(np.sort(numbers))
    return round(float(gaps.mean() / gaps.min()), 6)
