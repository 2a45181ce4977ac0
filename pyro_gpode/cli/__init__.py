"""The command line: a thin layer over `fit`, `load` and the result's methods."""

import gc
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyro_gpode.cli.options import parse
from pyro_gpode.errors import NumericalError, UsageError


def main(argv: list[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 if the numbers fail, 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe or a file takes cp1252, which lacks letters that names may hold.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        with _without_collections():
            from pyro_gpode.cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(commands, options.pop("command"))(options)
    except (UsageError, NumericalError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError as error:
        print(f"error: Out of memory. {error} Ask for less at a time.", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(f"Interrupted. {interruption}".strip(), file=sys.stderr)
        return 130
    return 0


@contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make many objects and no garbage. Searching for it takes a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
