"""When each frame was taken, from its file's clock or from its name."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd
from natsort import natsorted, ns

from pyro_gpode.data import dates
from pyro_gpode.errors import UsageError

JITTER = 0.34
"""Of the usual gap. A frame that comes less early or late than this is taken to be on time."""

RARE = 0.2


def in_usual_gaps(stamps: np.ndarray, resolution: float) -> tuple[np.ndarray, float | None]:
    """The times from the first in usual gaps, and that gap. Stamps are rounded to `resolution`."""
    gaps = np.diff(stamps)
    if not len(gaps) or (gaps <= 0).any():
        return np.arange(len(stamps), dtype=float), None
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


def by_name(files: list[Path], evenly: bool) -> tuple[list[Path], np.ndarray]:
    """The files in order, with their times in usual gaps.

    If the names do not say when the frames were taken, `evenly` allows taking them as even.
    """
    stems, count = pd.Series([file.stem for file in files], dtype=object), len(files)
    if count < 2 or not stems.str.contains(r"\d").any():
        return files, np.arange(count, dtype=float)
    readings = [numbers for numbers in _numberings(stems) if len(np.unique(numbers)) == count]
    if not readings:
        if evenly:
            return natsorted(files, lambda file: file.stem, alg=ns.IGNORECASE), np.arange(
                count, dtype=float
            )
        raise UsageError(
            f"No one number in names such as {files[0].name} and {files[-1].name} counts the "
            "frames. Give each film its own folder, or --dt if they are one film, evenly spaced."
        )
    numbers = min(readings, key=lambda numbers: _unevenness(numbers))
    order = np.argsort(numbers)
    return [files[place] for place in order], in_usual_gaps(numbers[order], 0)[0]


def _numberings(stems: pd.Series) -> list[np.ndarray]:
    """Each way to take one number from every name: a whole one, a decimal, or a date."""
    numberings = []
    for pattern in (r"\d+", r"(?:(?<![A-Za-z\d])-(?=\d+\.))?\d+(?:\.\d+)?"):
        fields = pd.DataFrame([re.findall(pattern, stem) for stem in stems], dtype=object)
        whole = [fields[place] for place in fields if fields[place].notna().all()]
        numberings += [field.to_numpy(float) for field in whole]
        # A date may be spread over several fields, as in 2021-03-01_12-00-59.
        for first in range(len(whole)):
            for last in range(first, len(whole)):
                digits = sum(whole[first + 1 : last + 1], whole[first]).astype(object)
                if form := dates.compact_format(digits):
                    numberings.append(dates.seconds(dates.parse(digits, form)[0]))
    return numberings


def _unevenness(numbers: np.ndarray) -> float:
    """How far the gaps are from all being the shortest."""
    gaps = np.diff(np.sort(numbers))
    return round(float(gaps.mean() / gaps.min()), 6)
