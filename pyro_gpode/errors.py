"""The errors that the library raises on purpose, and the size limits behind some of them."""

MAX_VALUES = 1_000_000_000
"""Most numbers in one data set, or in the samples of one forecast."""

MAX_FRAMES, MAX_FRAME_PIXELS, MAX_FILM_PIXELS = 200_000, 40_000_000, 20_000_000_000
"""What one film may declare: frames, pixels in a frame, and pixels in all of them."""

MAX_SOLVER_STEPS = 2_000_000
"""Most solver steps along one sequence."""


class UsageError(ValueError):
    """Bad data or options. The message says what arrived and what to change."""


class MissingColumn(UsageError):
    """An option names a column that the table does not have."""

    def __init__(self, message: str, option: str = "", column: str = "") -> None:
        super().__init__(message)
        self.option, self.column = option, column


class FileInUse(UsageError):
    """A file cannot be replaced just now."""


class LaplaceObstacle(Exception):
    """What keeps a program from the Laplace fit, as a clause."""


class FilterObstacle(UsageError):
    """The model does something that the SDE's filter cannot integrate out."""


class NumericalError(ArithmeticError):
    """A computation left the finite numbers."""


class DivergenceError(NumericalError):
    """A rollout blew up. `row` and `column` index the first bad sequence and time, if known."""

    ran_away = 0.0
    """The share of a forecast's paths that did so after the rows given."""

    def __init__(self, message: str, row: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.row, self.column = row, column


def check_size(count: float, what: str, remedy: str, limit: int = MAX_VALUES) -> None:
    """Refuse work that is past a limit, before anything is allocated for it."""
    if not count <= limit:
        raise UsageError(f"{what} would be {count:,.0f}, past the limit of {limit:,}. {remedy}")


def check_memory(size: float, what: str, remedy: str) -> None:
    """Refuse work that needs more bytes than this process can get."""
    import psutil

    process, free = psutil.Process(), psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, cap - process.memory_info().vms)
    if size > free:
        raise UsageError(
            f"{what} would need {size / 1e9:.1f} GB of memory, but {free / 1e9:.1f} GB is free. "
            + remedy
        )
