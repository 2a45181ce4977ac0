"""The options of `simulate`, as the times and inputs that the method takes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import MAX_SOLVER_STEPS, UsageError, check_size


def numbers_by_name(text: str, option: str) -> dict[str, float]:
    """From `A=1,B=2`."""
    return {name: _number(value, option) for name, value in _pairs(text, option)}


def schedule(trained: Sequences, options: dict[str, Any]) -> tuple[Any, dict[str, Any] | None]:
    """Even times, with those of the doses among them, and the inputs at those times."""
    labels = trained.labels
    first = labels.instant(options["from"], "--from") if "from" in options else trained.flat.t.min()
    last = labels.instant(options["until"], "--until")
    step = labels.duration(options["every"], "--every") if "every" in options else trained.spacing
    if not last > first or not step:
        raise UsageError("--until must be later than the start, and --every longer than 0.")
    count = np.floor((last - first) / step + 1e-4)
    check_size(count, "The number of times", "Raise --every.", MAX_SOLVER_STEPS)
    doses = []
    for name, text in _pairs(options["doses"] or "", "--doses"):
        amount, _, when = text.partition("@")
        doses.append(
            (name, _number(amount, "--doses"), labels.instant(when, "--doses") if when else first)
        )
        if not first <= doses[-1][2] <= last:
            raise UsageError(f"The dose {name}={text} lies outside the simulated times.")
    times = np.union1d(first + step * np.arange(count + 1), [when for _, _, when in doses])
    inputs: dict[str, Any] = {
        name: text if name in labels.groups else _number(text, "--inputs")
        for name, text in _pairs(options["inputs"] or "", "--inputs")
    }
    for name, size, time in doses:
        inputs[name] = inputs.get(name, 0) + size * (times == time)
    return labels.shown(times), inputs or None


def _pairs(text: str, option: str) -> list[tuple[str, str]]:
    parts = [part.rpartition("=") for part in text.split(",") if part]
    if not all(name for name, _, _ in parts):
        raise UsageError(f"{option} is {text!r}; expected NAME=VALUE, with commas between them.")
    return [(name.strip(), value) for name, _, value in parts]


def _number(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"{option} has {text!r}; expected a number.") from None
