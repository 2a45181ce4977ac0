"""Writes that either happen whole or leave the old file as it was."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pyro_gpode.errors import FileInUse, UsageError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, once it is whole on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with new_file(partial, like=path) as file:
                yield file
            try:
                partial.replace(path)
            except PermissionError:  # Windows cannot replace a file that is open elsewhere
                raise FileInUse(f"Cannot replace {path}: another program has it open.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def new_file(path: Path, like: Path) -> Iterator[BinaryIO]:
    """It has the permissions of `like`, if that exists, and is on the disk at the end."""
    with path.open("xb") as file:
        if like.exists():
            shutil.copymode(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """For writes that change nothing if they fail."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is unchanged."
        ) from None
