"""New data for a fitted model: read as its training data was, and matched to it by name."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyro_gpode.data import zones
from pyro_gpode.data.labels import infusion_of
from pyro_gpode.data.readers import in_zone, read_with
from pyro_gpode.data.readers.groups import regrouped
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import MissingColumn, UsageError
from pyro_gpode.settings import Reading


def read_like(source: Any, trained: Sequences, **options: Any) -> Sequences:
    """`options` take the place of the stored ones. Rows without times get the training spacing."""
    reading = Reading().given(**options)
    try:
        data = read_with(source, reading, trained)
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
    data = _on_the_runs_clock(data, trained, reading.timezone)
    data = data.with_labels(data.labels.guarded_by(trained.labels.guards))
    data = _with_the_runs_infusions(regrouped(data, trained.labels.groups), trained)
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
    y = data.observation.reordered(data.y, channels)
    return Sequences(y, data.t, data.u[..., inputs], labels)


def _with_the_runs_infusions(data: Sequences, trained: Sequences) -> Sequences:
    """A table with no column for infusions has none."""
    own, known = data.labels, trained.labels
    if bool(own.infusions) == bool(known.infusions) or not own.doses:
        return data
    first = len(own.held) - len(own.infusions)
    others, rates, doses = np.split(data.u, [first, len(own.held)], -1)
    if np.nan_to_num(rates).any():
        raise UsageError(
            "This data has infusions, and the run has no input for them. With equations, fit "
            "again on a table with a column RATE, which may be all 0."
        )
    names = [infusion_of(dose) for dose in own.doses] if known.infusions else []
    u = np.concatenate([others, np.zeros((*data.t.shape, len(names))), doses], -1)
    return Sequences(data.y, data.t, u, replace(own, inputs=own.held[:first] + names + own.doses))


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


def _on_the_runs_clock(data: Sequences, trained: Sequences, zone: str | None) -> Sequences:
    """`zone` is that of whichever dates state none: these, or the run's."""
    if data.labels.dates != trained.labels.dates:
        before, now = ("numbers", "dates") if data.labels.dates else ("dates", "numbers")
        raise UsageError(
            f"The run's times are {before}, but this data's are {now}. Give them as in training."
        )
    if trained.labels.timezone or not data.labels.timezone:
        return in_zone(data, trained.labels.timezone)
    if zone is None:
        raise UsageError(
            "These dates have a time zone, but the run's have none. Name the zone that the run's "
            "were in with --timezone, or take the zone off these: dates.dt.tz_localize(None)."
        )
    flat = data.flat._replace(t=zones.on_the_clock(data.flat.t, zone))
    return of_rows(flat, replace(data.labels, timezone=None))


def _check_inputs(data: Sequences) -> None:
    """Refuse an input that is written in each row, and stops before the rows to forecast do."""
    for u, t, observed in zip(data.u, data.t, data.observed, strict=True):
        ahead = np.isfinite(t) & (observed.cumsum() == observed.sum()) & ~observed
        for name, values in zip(data.labels.held, u.T, strict=False):
            written = values[np.isfinite(values)]
            only_at_changes = (
                np.diff(written).all() and np.isnan(values[observed]).sum() > observed.sum() / 2
            )
            run_out = ahead & (np.isfinite(values)[::-1].cumsum()[::-1] == 0)
            # The last row's input acts on nothing.
            if len(np.unique(written)) > 1 and run_out.sum() > 1 and not only_at_changes:
                raise UsageError(
                    f"Input {name} is empty in the last {run_out.sum()} rows. Give its values "
                    "there; to hold its last value, write that in the last row."
                )
