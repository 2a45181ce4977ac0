"""The files of a run. `settings.json` names the other two, so a mixed folder is noticed."""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import pickle
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_gpode.data.files import guards_of, replacing, writing
from pyro_gpode.data.holdout import Holdout
from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import archives
from pyro_gpode.data.scaling import Scaling
from pyro_gpode.data.sequences import FlatRows, Sequences
from pyro_gpode.data.uneven import Cuts, Uneven
from pyro_gpode.errors import MAX_VALUES, UsageError, check_size
from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.choice.view import View
from pyro_gpode.models.images.scenes import as_arrays, from_arrays
from pyro_gpode.models.images.storing import flattened, rebuilt
from pyro_gpode.runs.directory import Directory
from pyro_gpode.runs.migrations import migrated
from pyro_gpode.runs.record import Record

FORMAT = 4
SETTINGS, DATA, CHECKPOINT, METRICS, FIGURES = (
    "settings.json",
    "run-data.npz",
    "checkpoint.pt",
    "metrics.json",
    "figures",
)
FIGURE_NAMES = (
    "forecast.png",
    "forecast.gif",
    "latent.png",
    "elbo.png",
    "horizon.png",
    "phase.png",
    "field.png",
    "backtest.png",
    "track.png",
    "portrait.png",
    "explain.html",
)
REPLACING = ".replacing"
"""This file is there from the start of a fit with `--overwrite` until its first checkpoint."""


class RunFolder(Directory):
    """Hold `locked` while writing."""

    @property
    def holds_run(self) -> bool:
        return self.file(SETTINGS).exists()

    @property
    def can_resume(self) -> bool:
        """Whether the last fit that began here has saved anything."""
        return self.holds_run and not (self.path / REPLACING).exists()

    def check_resumable(self) -> None:
        if not self.holds_run:
            raise UsageError(
                f"There is no run to resume in {self.path}. A fit that is stopped before its model "
                "is chosen leaves none, so start it again."
            )
        if not self.can_resume:
            (self.path / REPLACING).unlink(missing_ok=True)
            raise UsageError(
                f"There is no run to resume in {self.path}: the fit with --overwrite was stopped "
                "before it saved anything, so start it again. The earlier run is unchanged."
            )

    @contextmanager
    def being_replaced(self) -> Iterator[None]:
        """If a fit is killed in here, `--resume` will not take the earlier run for it."""
        mark = self.path / REPLACING
        if self.holds_run:
            with writing(self.path):
                mark.touch()
        try:
            yield
        except Exception:  # a fit that failed has said so, unlike one that was interrupted
            mark.unlink(missing_ok=True)
            raise

    def check_apart_from(self, data: Any) -> None:
        """Refuse to fit a file that the run would replace or delete."""
        sources = data if isinstance(data, list | tuple) else [data]
        given = {Path(path).resolve() for path in sources if isinstance(path, str | os.PathLike)}
        for path in [self.path / DATA, self.path / CHECKPOINT, *self._reports()]:
            if path.exists() and given & {path.resolve(), path.resolve().parent}:
                raise UsageError(
                    f"{path} is part of the data, and the run would replace it. Give another --out."
                )

    def check_free(self, overwrite: bool) -> None:
        """Refuse to write over a run, unless told to, and over anyone else's files in any case."""
        if self.holds_run:
            ours = self.file(DATA).exists() or b'"pyro_gpode"' in self.file(SETTINGS).read_bytes()
        else:
            taken = [self.path / DATA, self.path / CHECKPOINT, *self._reports()]
            ours = not any(path.exists() for path in taken)
        if not ours:
            raise UsageError(
                f"{self.path} holds other files with the names that a run uses. Give another --out."
            )
        if self.holds_run and not overwrite:
            raise UsageError(
                f"{self.path} already holds a run. Give --resume to go on, --overwrite to replace "
                "it (overwrite=True in Python), or another folder."
            )

    def create(self, records: list[Record], checkpoints: list[dict[str, Any]]) -> None:
        """Of each member of the pool, heaviest first. They share their data."""
        record = records[0]
        content, labels = _arrays(record.data), {"labels": record.data.labels.to_dict()}
        if held := record.holdout:
            content |= {f"held_{k}": v for k, v in _arrays(held.data).items()}
            content |= {} if held.context is None else {"held_context": held.context}
            labels["held_labels"] = held.data.labels.to_dict()
        scene = as_arrays(record.view.scene) if record.view.scene else {}
        content |= {f"scene_{name}": array for name, array in scene.items()}
        for place, member in enumerate(records):
            content |= flattened(member.coding, _coding_key(place))
        packed = io.BytesIO()
        np.savez_compressed(packed, allow_pickle=False, **content)
        # A checkpoint grows by Adam's moments and the fallback states, and is briefly there twice.
        sizes = [p.nbytes for one in checkpoints for p in one["parameters"].values()]
        needed = packed.tell() + 24 * sum(sizes)
        if shutil.disk_usage(self.path).free < needed:
            raise UsageError(
                f"The disk of {self.path} is too full: the run needs {needed / 1e6:.1f} MB."
            )
        run = uuid.uuid4().hex
        about = {
            "library": "pyro_gpode",
            "format": FORMAT,
            "run": run,
            "data_sha256": hashlib.sha256(packed.getbuffer()).hexdigest(),
            **_of_member(record),
            "members": [_of_member(other) for other in records[1:]],
            "cuts": asdict(record.view.cuts),
            "scene": list(scene),
            "own": record.own,
        }
        contents = {
            DATA: packed.getvalue(),
            CHECKPOINT: _packed(checkpoints, run),
            SETTINGS: _as_json(about | labels),
        }
        stale = [self.path / REPLACING, *self._reports()]
        self.replace_files(contents, stale, record.data.labels.guards)

    def save_checkpoints(self, checkpoints: list[dict[str, Any]]) -> None:
        run = self._read_settings().get("run")
        with replacing(self.file(CHECKPOINT)) as file:
            file.write(_packed(checkpoints, run))

    def save_json(self, name: str, content: dict[str, Any], guards: list[str]) -> None:
        with replacing(self.path / name, guards) as file:
            file.write(_as_json(content))

    def read(self) -> list[tuple[Record, dict[str, Any]]]:
        """Each member's record and checkpoint."""
        about = self._read_settings()
        with self.reading(DATA):
            names = {f"scene_{name}": name for name in about.get("scene", [])}
            content = archives.load(self.file(DATA))
            scene = {name: content[stored] for stored, name in names.items()}
            digest = hashlib.sha256(self.file(DATA).read_bytes()).hexdigest()
        checkpoint, *other_checkpoints = self._read_checkpoints()
        # Format 1 has neither mark.
        foreign = {
            DATA: about.get("data_sha256", digest) != digest,
            CHECKPOINT: about.get("run") != checkpoint["run"],
        }
        for name, differs in foreign.items():
            if differs:
                raise UsageError(
                    f"{self.path / name} belongs to another run than the {SETTINGS} beside it."
                )
        with self.reading(SETTINGS):
            about = migrated(about, checkpoint)
            guards = guards_of([self.file(DATA)])
            data, holdout = _sequences(content, about, "", guards), None
            if "held_y" in content:
                held = _sequences(content, about, "held_", guards)
                holdout = Holdout(held, content.get("held_context"))
            angles = Scaling.from_dict(about["scaling"]).angles
            view = View(Cuts(**about["cuts"]), from_arrays(scene) if scene else None, angles)
            records = [
                Record(
                    member["settings"],
                    member["reasons"],
                    about["own"],
                    Scaling.from_dict(member["scaling"]),
                    member["features"],
                    data,
                    holdout,
                    Choice.from_dict(member["choice"]),
                    view,
                    rebuilt(content, _coding_key(place)),
                )
                for place, member in enumerate([about, *about.get("members", [])])
            ]
            for record in records:
                record.check()
            return list(zip(records, [checkpoint, *other_checkpoints], strict=True))

    def _read_settings(self) -> dict[str, Any]:
        if not self.holds_run:
            raise UsageError(f"{self.path} is not a run folder: it has no {SETTINGS}.")
        with self.reading(SETTINGS):
            about = json.loads(self.file(SETTINGS).read_text(encoding="utf-8-sig"))
            if not isinstance(about, dict) or about.get("library") != "pyro_gpode":
                raise ValueError("another program wrote it")
            newer = about["format"] > FORMAT
        if newer:
            raise UsageError(
                f"{self.path} has run format {about['format']}, newer than this release's "
                f"{FORMAT}. Upgrade pyro-gpode."
            )
        return about

    def _read_checkpoints(self) -> list[dict[str, Any]]:
        with self.reading(CHECKPOINT):
            with zipfile.ZipFile(self.file(CHECKPOINT)) as archive:
                check_size(
                    sum(item.file_size for item in archive.infolist()),
                    "Its size",
                    "",
                    8 * MAX_VALUES,
                )
                if archive.testzip():
                    raise ValueError("its checksum is wrong")
            saved = torch.load(self.file(CHECKPOINT), map_location="cpu", weights_only=True)
            required = ("parameters", "history", "memory", "trainer", "chain")
            optional = {"divergent": None, "run": None, "pareto_k": None, "seconds": math.nan}
            optional |= dict.fromkeys(("dtype", "free_values", "signature", "frozen"))
            return [
                {key: one[key] for key in required}
                | {key: one.get(key, absent) for key, absent in optional.items()}
                for one in [saved, *saved.get("members", [])]
            ]

    @contextmanager
    def reading(self, name: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        """Name the file that a failure inside comes from."""
        try:
            yield
        except passing:
            raise
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            OSError,
            EOFError,
            RuntimeError,
            pickle.UnpicklingError,
            zipfile.BadZipFile,
        ) as error:
            why = (
                "it holds more than tensors and plain values"
                if isinstance(error, pickle.UnpicklingError)
                else error
            )
            raise UsageError(
                f"{self.path / name} is damaged, cut short or not from a pyro-gpode run: {why}"
            ) from None

    def _reports(self) -> list[Path]:
        figures = self.path / FIGURES
        return [
            self.path / METRICS,
            *(figures / name for name in FIGURE_NAMES if not figures.is_symlink()),
        ]


def _coding_key(member: int) -> str:
    return f"coding_{member}" if member else "coding"


def _of_member(record: Record) -> dict[str, Any]:
    return {
        "settings": record.settings,
        "reasons": record.reasons,
        "choice": asdict(record.choice),
        "features": record.features,
        "scaling": record.scaling.to_dict(),
    }


def _packed(checkpoints: list[dict[str, Any]], run: str | None) -> bytes:
    buffer = io.BytesIO()
    torch.save(checkpoints[0] | {"run": run, "members": checkpoints[1:]}, buffer)
    return buffer.getvalue()


def _as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def _sequences(
    content: dict[str, np.ndarray], about: dict[str, Any], prefix: str, guards: list[str]
) -> Sequences:
    labels = replace(Labels(**about[prefix + "labels"]), guards=guards)
    y, t, u = (content[prefix + name] for name in "ytu")
    if y.dtype == np.uint8:
        y = y / np.float32(255)
    if prefix + "lengths" in content:
        return Uneven(FlatRows(y, t, u, content[prefix + "lengths"]), labels)
    return Sequences(y, t, u, labels)


def _arrays(data: Sequences) -> dict[str, np.ndarray]:
    if isinstance(data, Uneven):
        return data.flat._asdict()
    return {"y": data.observation.compact(data.y), "t": data.t, "u": data.u}
