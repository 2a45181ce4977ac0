"""Writes that either happen whole or leave the old file as it was, and keep private data private.

A guard is a file or a folder that shuts other users out of some data. A copy of that data which
lies outside the guard is readable by its owner alone.
"""

import errno
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pyro_gpode.errors import FileInUse, UsageError

READ_AND_WRITE, OWNER_ONLY = 0o666, 0o700
NO_FOLDER_SYNC = (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EBADF, errno.EOPNOTSUPP)
"""What Windows and some network drives answer, since they cannot sync a folder."""


def guards_of(paths: Iterable[Path]) -> list[str]:
    """For each file that not every user may read, the innermost thing that keeps them out."""
    guards = set()
    for path in map(Path.resolve, paths):
        needs = [(path, stat.S_IROTH), *((folder, stat.S_IXOTH) for folder in path.parents)]
        closed = (place for place, permission in needs if not place.stat().st_mode & permission)
        guards.add(next(closed, None))
    return sorted(str(guard) for guard in guards if guard is not None)


def needs_closing(path: Path, guards: Iterable[str]) -> bool:
    """Whether a copy at `path` would be more open than the data behind these guards."""
    folders = path.absolute().parent.resolve(), *path.absolute().parent.resolve().parents
    return any(Path(guard) not in folders for guard in guards)


@contextmanager
def replacing(path: Path, guards: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, once it is whole on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with new_file(partial, like=path, guards=guards) as file:
                yield file
            try:
                partial.replace(path)
            except PermissionError:  # Windows cannot replace a file that is open elsewhere
                raise FileInUse(f"Cannot replace {path}: another program has it open.") from None
        with suppress(OSError):  # the new file is in place, so the write has not failed
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def new_file(path: Path, like: Path, guards: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """It has the permissions of `like`, if that exists, and is on the disk at the end."""
    mode = stat.S_IMODE(like.stat().st_mode) if like.exists() else READ_AND_WRITE
    if needs_closing(like, guards):
        mode &= OWNER_ONLY
    # The mode holds from the first moment, or another user could open the file before it is set.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if like.exists():
            path.chmod(mode)  # the umask may have taken some of it away
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is on the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in NO_FOLDER_SYNC:
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For writes that change nothing if they fail."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is unchanged."
        ) from None
