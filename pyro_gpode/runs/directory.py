"""A folder whose files change together or not at all, and that has one writer at a time.

New files are written to `.incoming`. One rename to `.ready` makes them the run, and they are then
moved into place. Until they all are, readers find the rest in `.ready`.
"""

from __future__ import annotations

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from pyro_gpode.data.files import new_file, sync_folder, writing
from pyro_gpode.errors import UsageError

INCOMING, READY, LOCK, MARKER = ".incoming", ".ready", ".lock", ".writer"
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
"""What network drives answer if they cannot lock."""

RECLAIMING = 0.5
"""In seconds. A first try removes the marker of a dead process, and a later one succeeds."""


@dataclass(frozen=True)
class Directory:
    path: Path

    def file(self, name: str) -> Path:
        """Where the present version of a file is."""
        ready = self.path / READY / name
        return ready if ready.exists() else self.path / name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Write in here. The system frees the lock when its process ends, however it ends."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. A run needs a folder.")
        made = not self.path.exists()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._acquired()
        try:
            with writing(self.path):
                self._clean_up()
            yield
        finally:
            if made and all(entry.name in (LOCK, MARKER) for entry in self.path.iterdir()):
                shutil.rmtree(self.path, ignore_errors=True)  # the fit was refused
            lock.release()

    def replace_files(
        self, contents: dict[str, bytes], stale: list[Path], guards: list[str]
    ) -> None:
        """All these files take the old ones' place, and the `stale` ones go."""
        incoming = self.path / INCOMING
        try:
            with writing(self.path):
                incoming.mkdir()
                for name, content in contents.items():
                    with new_file(incoming / name, self.path / name, guards) as file:
                        file.write(content)
                sync_folder(incoming)
                incoming.replace(self.path / READY)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)
        # The new run is whole from here on. What cannot be moved now is moved by the next writer.
        with suppress(OSError):
            sync_folder(self.path)
            for path in stale:
                path.unlink(missing_ok=True)
            self._clean_up()
            sync_folder(self.path.absolute().parent)

    def _acquired(self) -> BaseFileLock:
        """On a drive without locks, a file that names the writer's process stands in for one."""
        remedy = "Wait for it, or give another --out."
        try:
            try:
                lock: BaseFileLock = FileLock(self.path / LOCK, fallback_to_soft=False)
                lock.acquire(blocking=False)
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                remedy += f" If it has died on another machine, delete {self.path / MARKER}."
                lock = SoftFileLock(self.path / MARKER)
                lock.acquire(timeout=RECLAIMING)
        except Timeout:
            raise UsageError(f"Another fit is writing to {self.path}. {remedy}") from None
        return lock

    def _clean_up(self) -> None:
        shutil.rmtree(self.path / INCOMING, ignore_errors=True)
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        if (ready := self.path / READY).exists():
            for file in sorted(ready.iterdir()):
                file.replace(self.path / file.name)
            ready.rmdir()
