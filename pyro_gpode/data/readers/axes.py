"""What the axes of an array stand for: N sequence, T time, C channel, H height, W width.

The shape proposes an order, and the values have to agree with it. Where they do not, or where two
orders are as likely, the array is refused.
"""

from __future__ import annotations

import numpy as np

from pyro_gpode.errors import UsageError

VECTOR_AXES, IMAGE_AXES = "NTC", "NTCHW"
COLOURS = (1, 3, 4)
"""Grey; red, green and blue; and those with transparency."""

LEAST_SIDE = 8
"""Anything narrower is not taken for a picture without being told."""

FEW_ROWS, MANY_MORE_CHANNELS = 12, 4
"""So few rows, with so many times as many channels, are probably the channels."""

SMOOTH, DISORDERED, FAINT_ORDER = 0.6, 0.85, 0.97
"""Bounds on `_roughness`."""

MOST_SAMPLED = 48
"""Entries of each axis that the evidence is taken from."""


def arranged(array: np.ndarray, axes: str) -> np.ndarray:
    """As `(N, T, C)` or `(N, T, C, H, W)`, with axes of length 1 for those that it lacks."""
    order = IMAGE_AXES if "H" in axes or "W" in axes else VECTOR_AXES
    is_known = len(set(axes)) == len(axes) and set(axes) <= set(order)
    if not is_known or len(axes) != array.ndim or ("H" in axes) != ("W" in axes):
        raise UsageError(
            f"--axes is {axes!r}, and the array has shape {array.shape}. Give one letter for each "
            "axis: N sequence, T time, C channel, H height, W width."
        )
    absent = [letter for letter in order if letter not in axes]
    array, letters = array.reshape(array.shape + (1,) * len(absent)), [*axes, *absent]
    return array.transpose([letters.index(letter) for letter in order])


def infer_axes(array: np.ndarray, event: tuple[int, ...] | None, time_axes: list[int]) -> str:
    """`event` is the shape of an observation of the run that the array is for, if there is one.
    `time_axes` are the axes that are as long as the times given with it."""
    if not 1 <= array.ndim <= len(IMAGE_AXES) or not array.size:
        raise UsageError(
            f"The array has shape {array.shape}; expected one to five axes, none of them empty."
        )
    if array.ndim == 1:
        return "T"
    infer = (_two_axes, _three_axes, _four_axes, _five_axes)[array.ndim - 2]
    orders = infer(array, event)
    timed = [axes for axes in orders if "T" in axes and axes.index("T") in time_axes]
    if len(orders := timed or orders) > 1:
        options = " or ".join(f"--axes {axes}" for axes in orders)
        raise UsageError(
            f"The order of the axes is not clear in an array of shape {array.shape}. Give "
            f"{options} "
            '(axes="..." in pg.read), where N is the sequence, T time, C the channel or colour, H '
            "height and W width."
        )
    return orders[0]


def _two_axes(array: np.ndarray, event: tuple[int, ...] | None) -> list[str]:
    if event is not None:
        return ["HW" if len(event) > 1 else "TC"]
    rows, columns = array.shape
    runs_across = columns >= MANY_MORE_CHANNELS * rows > FEW_ROWS and _is_time(
        array, 1, rather_than=0
    )
    return ["CT", "NT", "TC"] if runs_across or _looks_transposed(rows, columns) else ["TC"]


def _three_axes(array: np.ndarray, event: tuple[int, ...] | None) -> list[str]:
    first, rows, columns = array.shape
    if event is not None and len(event) == 1:
        return ["NTC"]
    if event is not None:  # perhaps a single colour frame
        if columns in COLOURS and min(first, rows) >= LEAST_SIDE:
            return ["HWC"]
        return ["CHW" if len(event) == 3 and first == event[0] else "THW"]
    is_bytes = array.dtype in (np.uint8, bool)
    if min(rows, columns) >= (LEAST_SIDE if is_bytes else 2 * LEAST_SIDE):
        is_picture = _roughness(array, 1) < SMOOTH and _roughness(array, 2) < SMOOTH
        films = _with_time_last(array, "THW")
        if is_bytes and is_picture:
            return films
        if is_bytes or is_picture or _holds_pixels(array) or _is_noisy_film(array):
            return [*films, "NTC"]
    is_short_film = min(first, rows) >= 2 * LEAST_SIDE > columns > max(COLOURS) and _holds_pixels(
        array
    )
    if is_short_film and max(_roughness(array, 0), _roughness(array, 1)) < SMOOTH:
        return ["HWT", "NTC"] if _roughness(array, 2) < DISORDERED else ["NTC"]
    if first >= 2 * LEAST_SIDE and rows > 1 and _is_time(array, 0, rather_than=1):
        return ["TNC", "NTC"]  # as ODE solvers return a batch of paths
    return ["NCT", "NTC"] if _looks_transposed(rows, columns) else ["NTC"]


def _four_axes(array: np.ndarray, event: tuple[int, ...] | None) -> list[str]:
    first, second, rows, columns = array.shape
    if columns in COLOURS and min(second, rows) > max(COLOURS):
        is_narrow_run = event is not None and event[-2:] == (rows, columns)
        return ["NTHW" if is_narrow_run else "THWC"]
    if event is not None and len(event) == 3 and second == event[0]:
        return ["TCHW"]
    if columns == 2 and min(second, rows) >= LEAST_SIDE:
        return ["THWC"]
    if second == 2 and first > max(COLOURS) and event is None:
        return ["TCHW", "NTHW"]
    if rows == 3 and min(first, second) >= LEAST_SIDE:
        return ["HWCT", "NTHW"]
    if second in (1, 3) and first > max(COLOURS):
        if _roughness(array, 0) < DISORDERED and (second == 1 or _move_together(array, 1, 0)):
            return ["TCHW"]
        if event is None:  # nothing could be learned from sequences of so few frames
            return ["TCHW"] if second == 1 else ["TCHW", "NTHW"]
    if first == 3 and second > max(COLOURS) and _move_together(array, 0, 1):
        return ["CTHW", "NTHW"]
    return _with_time_first(array, "NTHW") + _with_time_last(array, "NTHW")[1:]


def _five_axes(array: np.ndarray, event: tuple[int, ...] | None) -> list[str]:
    _, second, third, _, last = array.shape
    if last in COLOURS and third > max(COLOURS):
        return _with_time_first(array, "NTHWC")
    is_run_shape = event is not None and len(event) == 3 and third == event[0]
    if second in (1, 3) and third not in (1, 3) and not is_run_shape:
        return ["NCTHW"] if third > max(COLOURS) else ["NCTHW", "NTCHW"]
    return _with_time_first(array, "NTCHW")


def _with_time_first(array: np.ndarray, axes: str) -> list[str]:
    """Frames resemble their neighbours in time, and sequences come in no order."""
    if len(array) < 3 or array.shape[1] < 2:
        return [axes]
    along_first, along_second = _roughness(array, 0), _roughness(array, 1)
    is_swapped = along_second > SMOOTH and along_first < DISORDERED * min(along_second, 1)
    return ["TN" + axes[2:], axes] if is_swapped else [axes]


def _with_time_last(array: np.ndarray, axes: str) -> list[str]:
    """MATLAB puts time last. A frame's brightness changes far less than a row's or a column's."""
    sides = array.shape[-3:]
    if min(sides) < LEAST_SIDE or sides[1] == sides[2]:
        return [axes]
    film = np.nan_to_num(array[(0,) * (array.ndim - 3)].astype(np.float32))
    first, middle, last = (film.mean(others).std() for others in ((1, 2), (0, 2), (0, 1)))
    is_last = 3 * last < min(first, middle) or (sides[0] == sides[1] and last < first)
    return [axes, axes.replace("THW", "HWT")] if is_last else [axes]


def _is_time(array: np.ndarray, axis: int, rather_than: int) -> bool:
    return _roughness(array, axis) < SMOOTH / 2 and _roughness(array, rather_than) > SMOOTH


def _is_noisy_film(array: np.ndarray) -> bool:
    """Under noise little order is left, but it is as much down a picture as across it."""
    time, down, across = (_roughness(array, axis) for axis in range(3))
    return (
        len(array) >= LEAST_SIDE
        and max(time, down, across) < FAINT_ORDER
        and abs(down - across) < 0.1
    )


def _looks_transposed(rows: int, channels: int) -> bool:
    return rows <= FEW_ROWS < channels and channels >= MANY_MORE_CHANNELS * rows


def _holds_pixels(array: np.ndarray) -> bool:
    values = _sample(array)
    if ((values < 0) | (values > 255)).any():
        return array.dtype == np.uint16
    return bool(values.max() <= 1 or (values.max() > 127 and not (values % 1).any()))


def _sample(array: np.ndarray, whole: tuple[int, ...] = ()) -> np.ndarray:
    """Entries spread over each axis; on the axes in `whole`, neighbours from the middle."""
    index = []
    for axis, length in enumerate(array.shape):
        if axis in whole:
            start = max(0, length // 2 - 2 * MOST_SAMPLED)
            index.append(slice(start, start + 4 * MOST_SAMPLED))
        else:
            index.append(slice(None, None, length // MOST_SAMPLED + 1))
    return np.nan_to_num(array[tuple(index)].astype(np.float32))


def _roughness(array: np.ndarray, axis: int) -> float:
    """The squared change between neighbours over that between any two: 1 if there is no order."""
    if array.shape[axis] < 2:
        return 1.0
    values = _sample(array, (axis,))
    anywhere = 2 * values.var(axis, ddof=1).mean()
    return float(np.square(np.diff(values, axis=axis)).mean() / anywhere) if anywhere else 1.0


def _move_together(array: np.ndarray, axis: int, time: int) -> bool:
    """Whether the planes along `axis` change in the same places at once, as colours do."""
    changes = abs(np.diff(_sample(array, (axis, time)), axis=time))
    planes = np.moveaxis(changes, axis, 0).reshape(array.shape[axis], -1)
    planes = planes[planes.std(1) > 0]
    return len(planes) < 2 or bool(np.corrcoef(planes)[0, 1:].max() > 0.7)
