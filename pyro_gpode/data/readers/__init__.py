"""From users' files, tables and arrays to `Sequences`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyro_gpode.data import zones
from pyro_gpode.data.files import guards_of
from pyro_gpode.data.readers import pixels
from pyro_gpode.data.readers.codes import without_codes
from pyro_gpode.data.readers.groups import joint_levels, regrouped
from pyro_gpode.data.readers.pixels import Clips
from pyro_gpode.data.readers.sources import Reader
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import of_rows
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading


def read(source: Any, **options: Any) -> Sequences:
    """Read a table, an array or a film, or several of one kind.

    Args:
        source: A file, a folder, a DataFrame, an array or tensor, a dict of arrays, a list of rows
            or of frames, or a list of any of these.
        **options: The fields of `Reading`, which `pyro-gpode fit --help` describes. Tables take
            `time`, `sequence`, `columns`, `inputs`, `doses` and `dt`, and frames `size`, `colour`
            and `dt`. Where the source could mean two things, the error names the option to give.

    Returns:
        The sequences. `print(data)` says what was read, and what was left out.

    Example:
        >>> data = pg.read("visits.csv", time="date", sequence="patient")
    """
    return read_with(source, Reading().given(**options), None)


def read_with(source: Any, reading: Reading, trained: Sequences | None) -> Sequences:
    """With `trained`, the options that it was read with fill in those left open."""
    if isinstance(source, Sequences):
        return source
    reader = Reader(reading, trained)
    reader.add(source, Path())
    clips = [part for part in reader.parts if isinstance(part, Clips)]
    if clips:
        if trained is not None:
            trained.observation.require_frames()
        films = iter(pixels.as_sequences(clips, reading, trained))
    parts = [next(films) if isinstance(part, Clips) else part for part in reader.parts]
    parts = [in_zone(part, reading.timezone) for part in parts]
    levels = joint_levels(parts)
    parts = [regrouped(part, levels) for part in parts]
    data = parts[0] if len(parts) == 1 else _joined(parts, _shortest_names(reader.names))
    if len(data) == 1 and len(reader.files) and trained is not None and len(trained) > 1:
        data = _named_as_in(trained, data, reader.names[0])
    data = without_codes(data, data.labels.reading.get("missing"), trained)
    return data.with_labels(data.labels.guarded_by(guards_of(reader.files)))


def in_zone(data: Sequences, zone: str | None) -> Sequences:
    """With dates that state no zone taken as clock times in this one."""
    if not zone or not data.labels.dates or data.labels.timezone:
        return data
    flat = data.flat
    t = zones.localized(flat.t, flat.owners, zone)
    return of_rows(flat._replace(t=t), replace(data.labels, timezone=zone))


def _named_as_in(trained: Sequences, data: Sequences, path: Path) -> Sequences:
    """A lone file keeps its name where the run's sequences are named by their files."""
    if trained.labels.sequence or data.labels.sequence:
        return data
    whole = "/" + path.with_name(path.stem or "0").as_posix()
    known = [name for name in trained.labels.ids if whole.endswith("/" + name)]
    return data.with_labels(replace(data.labels, ids=[max(known, key=len, default=path.stem)]))


def _shortest_names(paths: list[Path]) -> list[str]:
    """Each path's stem, with no more of the folders above it than tells the paths apart."""
    for endings in ([path.with_name(path.stem or "0") for path in paths], paths):
        upwards = [path.parts[::-1] for path in endings]
        names = [parts[:1] for parts in upwards]
        for depth in range(1, max(map(len, upwards))):
            longer = [
                name + parts[depth : depth + 1] for name, parts in zip(names, upwards, strict=True)
            ]
            if len(set(longer)) > len(set(names)):
                names = longer
        if len(set(names)) == len(names):
            return ["/".join(name[::-1]) for name in names]
    raise UsageError("The same file is given twice.")


def _joined(parts: list[Sequences], names: list[str]) -> Sequences:
    def layout(part: Sequences) -> tuple[object, ...]:
        return part.y.shape[2:], part.u.shape[2], part.labels.dates

    first, longest = parts[0], max(part.t.shape[1] for part in parts)
    for name, part in zip(names, parts, strict=True):
        if layout(part) != layout(first):
            raise UsageError(
                f"{name} differs from {names[0]} in its channels, image size, inputs or kind of "
                "time."
            )
        if bool(part.labels.timezone) != bool(first.labels.timezone):
            raise UsageError(
                f"Only one of {names[0]} and {name} states a time zone. Name the other's with "
                "--timezone."
            )
    count = sum(map(len, parts)) * longest * first.y[0, 0].size
    check_size(count, "The number of values", "Read fewer files.")
    padded = [part.padded(longest) for part in parts]
    y, t, u = (np.concatenate([getattr(part, name) for part in padded]) for name in "ytu")
    ids = [
        name if len(part) == 1 else f"{name}/{own}"
        for name, part in zip(names, parts, strict=True)
        for own in part.labels.ids
    ]
    left_out = {name: why for part in parts for name, why in part.labels.left_out.items()}
    labels = first.labels.guarded_by(guard for part in parts for guard in part.labels.guards)
    return Sequences(y, t, u, replace(labels, ids=ids, left_out=left_out))
