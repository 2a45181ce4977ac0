"""A folder whose files change together or not at all, and that has one writer at a time.

New files are written to `.incoming`. One rename to `.ready` makes them the run, and they are then
moved into place. Until they all are, readers find the rest in `.ready`.
"""

from __future__ import annotations

import errno
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pyro_gpode.errors import UsageError
from pyro_gpode.files import new_file, sync_folder, writing

INCOMING, READY, LOCK = ".incoming", ".ready", ".lock"
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
"""What network drives answer if they cannot lock."""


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
        made, lock = not self.path.exists(), FileLock(self.path / LOCK, blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._acquire(lock)
        try:
            with writing(self.path):
                self._clean_up()
            yield
        finally:
            if made and all(entry.name == LOCK for entry in self.path.iterdir()):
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

    def _acquire(self, lock: FileLock) -> None:
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another fit is writing to {self.path}. Wait for it, or give another --out."
            ) from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            warnings.warn(
                f"The drive of {self.path} has no locks, so a second fit in that folder would not "
                "be noticed.",
                stacklevel=1,
            )

    def _clean_up(self) -> None:
        shutil.rmtree(self.path / INCOMING, ignore_errors=True)
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        if (ready := self.path / READY).exists():
            for file in sorted(ready.iterdir()):
                file.replace(self.path / file.name)
            ready.rmdir()
