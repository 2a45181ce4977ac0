"""New data for a fitted model: read as its training data was, and matched to it by name."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from pyro_gpode.data.readers import kind_of, read
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import MissingColumn, UsageError


def read_like(source: Any, trained: Sequences, **options: Any) -> Sequences:
    """`options` take the place of the stored ones. Rows without times get the training spacing."""
    stored, kind = trained.labels.reading, kind_of(source)
    if kind != "table":
        stored = {"dt": stored.get("dt") or (None if trained.spacing == 1 else trained.spacing)}
    if kind == "frames" and trained.is_images:
        stored |= {"size": trained.y.shape[-2:], "colour": trained.y.ndim == 5}
    try:
        data = read(source, **(stored | {k: v for k, v in options.items() if v is not None}))
    except MissingColumn as error:
        if options.get(error.option) is not None:
            raise
        if error.option == "columns":
            raise UsageError(
                f"The data has no column {error.column}, which the run forecasts. A forecast needs "
                "the past rows too, with their values; or give --until."
            ) from None
        raise UsageError(
            f"{error} New data is read with the run's column options: add that column, or give "
            "the option another name."
        ) from None
    _check_times(data, trained)
    _check_inputs(data)
    own, known = data.labels, trained.labels
    if (own.channels, own.inputs) == (known.channels, known.inputs):
        return data
    channels, inputs = _order(own.channels, known.channels), _order(own.inputs, known.inputs)
    labels = replace(
        own,
        channels=[own.channels[i] for i in channels],
        inputs=[own.inputs[i] for i in inputs],
        doses=[own.inputs[i] for i in inputs[len(own.held) :]],
    )
    y = data.y if data.is_images else data.y[..., channels]
    return Sequences(y, data.t, data.u[..., inputs], labels)


def _order(names: list[str], known: list[str]) -> list[int]:
    """Where each of the run's columns is. New names stand in for the run's by their place."""
    if sorted(names) == sorted(known):
        return [names.index(name) for name in known]
    if any(name in known and known.index(name) != i for i, name in enumerate(names)):
        raise UsageError(
            f"The run has the columns {', '.join(known)}, but this data has {', '.join(names)}. "
            "Give the same ones."
        )
    return list(range(len(names)))


def _check_times(data: Sequences, trained: Sequences) -> None:
    if data.labels.dates != trained.labels.dates:
        before, now = ("numbers", "dates") if data.labels.dates else ("dates", "numbers")
        raise UsageError(
            f"The run's times are {before}, but this data's are {now}. Give them as in training."
        )
    if bool(data.labels.timezone) != bool(trained.labels.timezone):
        warnings.warn(
            "Only one of the run's data and this data has a time zone. The other is taken as UTC.",
            stacklevel=1,
        )


def _check_inputs(data: Sequences) -> None:
    for u, t, observed in zip(data.u, data.t, data.observed, strict=True):
        ahead = np.isfinite(t) & (observed.cumsum() == observed.sum()) & ~observed
        for name, values in zip(data.labels.held, u.T, strict=False):
            varies = len(np.unique(values[np.isfinite(values)])) > 1
            run_out = ahead & (np.isfinite(values)[::-1].cumsum()[::-1] == 0)
            if varies and run_out.sum() > 1:  # the last row's input acts on nothing
                warnings.warn(
                    f"Input {name} is empty in the last {run_out.sum()} rows, so its last value "
                    "is held.",
                    stacklevel=1,
                )
