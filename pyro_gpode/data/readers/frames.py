"""Films in files: videos, GIFs, stacks of pages, and folders with a picture for each frame."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import tifffile
from PIL import Image, ImageOps

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import frame_times, pixels, video
from pyro_gpode.data.readers.pixels import Clips, Model
from pyro_gpode.errors import MAX_FRAME_PIXELS, UsageError, check_size
from pyro_gpode.settings import Reading

PICTURES = (
    ".png",
    ".apng",
    ".gif",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
)
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF"]
_DAMAGE = (OSError, EOFError, LookupError, TypeError, ValueError, SyntaxError, struct.error)
MOST_CHANNELS = 8
TICKS, OTHER_TICK = {".gif": 0.01, ".tif": 0.0, ".tiff": 0.0}, 0.001
"""In seconds: what animations round their frames' durations to."""


def read_film(path: Path, reading: Reading, like: Model | None) -> Clips:
    stamps: list[float] = []
    if path.suffix.lower() in video.VIDEOS:
        with video.opened(path) as film:
            frames = _collected(film.frames(reading.frames, stamps, _is_deep(like)), reading, like)
            resolution = film.resolution
    else:
        frames = _collected(_pages(path, reading, stamps, _is_deep(like)), reading, like)
        resolution = TICKS.get(path.suffix.lower(), OTHER_TICK)
    # A GIF stores a run of equal frames as one frame that lasts longer.
    return _timed(frames, *frame_times.in_usual_gaps(np.array(stamps), resolution), reading)


def read_stills(files: list[Path], reading: Reading, like: Model | None) -> Clips:
    """One film from files that each hold a frame."""
    files, ticks, interval = frame_times.by_name(files, evenly=bool(reading.dt))
    files, ticks = files[: reading.frames], ticks[: reading.frames]
    with _opened(files[0]) as first:
        pixels.check_declared(len(files), *first.size)

    def stills() -> Iterator[np.ndarray]:
        for file in files:
            for page, frame in enumerate(_pages(file, reading, [], _is_deep(like))):
                if page:
                    raise UsageError(
                        f"{file.name} holds several frames, and {files[0].name} one. Give each "
                        "film of single frames a folder of its own."
                    )
                yield frame

    return _timed(_collected(stills(), reading, like), ticks, interval, reading)


def is_still(path: Path) -> bool:
    if path.suffix.lower() not in PICTURES:
        return False
    with _opened(path) as file:
        return file.format == "MPO" or not getattr(file, "is_animated", False)


def _is_deep(like: Model | None) -> bool:
    """Whether colour keeps more than 8 bits. Not beside frames that have only those."""
    if isinstance(like, Clips):
        return like.pixel_type != "uint8"
    return like is None or list(like.labels.levels) != ["uint8"]


def _timed(frames: Clips, ticks: np.ndarray, interval: float | None, reading: Reading) -> Clips:
    labels = Labels(
        frame_size=frames.labels.frame_size, frame_interval=interval, reading=reading.chosen()
    )
    return Clips(frames.y, labels, frames.pixel_type, ticks=ticks, has_alpha=frames.has_alpha)


def _collected(frames: Iterable[np.ndarray], reading: Reading, like: Model | None) -> Clips:
    """Shrink frames of `(height, width, channel)` as they come."""
    kept: list[np.ndarray] = []
    for number, frame in enumerate(frames, 1):
        if number == 1:
            height, width, kind = *frame.shape[:2], pixel_type(frame)
            size = pixels.target_size(width, height, reading, like)
        if pixel_type(frame) != kind:
            raise UsageError(f"Frame {number} has another bit depth than the first.")
        if frame.shape[:2] != (height, width):
            raise UsageError(
                f"Frame {number} has size {frame.shape[1::-1]}, but the first has {width, height}."
            )
        pixels.check_declared(number, width, height)
        check_size(
            number * math.prod(size) * 3, "The number of pixels", "Lower --size or --frames."
        )
        kept.append(pixels.shrunk(np.moveaxis(frame, -1, 0), size))
    if not kept:
        raise UsageError("It holds no frames.")
    channels = max(map(len, kept))
    y = np.stack([_widened(frame, channels) for frame in kept])[None]
    return Clips(y, Labels(frame_size=[width, height]), kind, has_alpha=channels == 4)


def pixel_type(array: np.ndarray) -> str:
    if array.dtype.kind == "f":
        return "float"
    return "uint8" if array.dtype in (np.uint8, bool) else "integer"


def _widened(frame: np.ndarray, channels: int) -> np.ndarray:
    """Frames of one film may be saved as grey, as colour, or with transparency."""
    if len(frame) == 1 < channels:
        frame = frame.repeat(3, 0)
    if len(frame) < channels:
        frame = np.concatenate([frame, np.full_like(frame[:1], 255)])
    return frame


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Our own limit is the lower one, and says what to do.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(path, formats=_FORMATS)
        with file:
            pixels.check_declared(1, *file.size)
            yield file
    except Image.DecompressionBombError:
        raise UsageError(
            f"{path.name} declares frames past the limit of {MAX_FRAME_PIXELS:,} pixels."
        ) from None
    except UsageError:
        raise
    except _DAMAGE:
        raise UsageError(f"{path.name} is damaged, cut short, or no image.") from None


def _pages(
    path: Path, reading: Reading, stamps: list[float], is_deep: bool
) -> Iterator[np.ndarray]:
    """Each frame's time in seconds is added to `stamps`; 0 if the file does not say."""
    with _opened(path) as file:
        places = _places(path, file, reading)[: reading.frames]
        pixels.check_declared(len(places), *file.size)
        clock, stated = 0.0, _tiff_times(path, len(places)) if file.format == "TIFF" else None
        for number, place in enumerate(places):
            file.seek(place)
            pixels.check_declared(len(places), *file.size)  # a later frame may enlarge a GIF
            if is_deep and _has_deep_colour(file):
                frame = _deep_colour(path, file, place)
            else:
                frame = as_array(ImageOps.exif_transpose(file))
            stamps.append(clock if stated is None else stated[number])
            clock += (file.info.get("duration") or 0) / 1000
            yield frame


def _has_deep_colour(file: Image.Image) -> bool:
    """Pillow would keep only the upper 8 of its 16 bits."""
    is_whole = file.format == "TIFF" or not getattr(file, "is_animated", False)
    has_more_bits = any(";16" in str(tile.args) for tile in getattr(file, "tile", []))
    return is_whole and has_more_bits and file.mode in ("RGB", "RGBA")


def _deep_colour(path: Path, file: Image.Image, place: int) -> np.ndarray:
    if file.format != "TIFF":
        import imagecodecs  # few files need it

        frame = imagecodecs.png_decode(path.read_bytes())
        return frame[..., [0, 0, 0, 1]] if frame.shape[-1] == 2 else frame
    with tifffile.TiffFile(path) as stack:
        page = stack.pages[place].aspage()
        return np.moveaxis(page.asarray(), page.axes.index("S"), -1)[..., : len(file.mode)]


def _places(path: Path, file: Image.Image, reading: Reading) -> range | list[int]:
    """Which of the file's pages are the film's frames."""
    if file.format == "TIFF":
        return _tiff_places(path, getattr(file, "n_frames", 1), reading.plane)
    if file.format == "GIF" and not path.read_bytes().rstrip(b"\0").endswith(b";"):
        raise UsageError(f"{path.name} is cut short: it lacks the end of a GIF.")
    # A phone's JPEG may hold a depth map as a second page, and an animated PNG a poster as its
    # first.
    count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
    return range(int(bool(file.info.get("default_image"))), count)


def _tiff_places(path: Path, pages: int, plane: int | None) -> list[int]:
    """A microscope's stack may run through channels, slices or positions as well as time."""
    with tifffile.TiffFile(path) as stack:
        declared = (stack.imagej_metadata or {}).get("images", pages)
        series, page_axes = stack.series, stack.pages.first.axes
        axes = series[0].axes.removesuffix(page_axes)
        shape = series[0].shape[: len(axes)]
        if math.prod(shape) == 1:  # each page stands by itself
            axes, shape = "T", (pages,)
        elif len(series) > 1 and all(other.shape == series[0].shape for other in series):
            axes, shape = "R" + axes, (len(series), *shape)
    if max(declared, math.prod(shape)) > pages:
        raise UsageError(f"{path.name} is cut short: it holds only {pages} of its pages.")
    # ImageJ calls the pages of a plain stack slices, and tifffile calls them channels.
    time = next((axes.index(letter) for letter in "TZIQ" if letter in axes), None)
    if axes == "C" and plane is None and shape[0] > MOST_CHANNELS:
        time = 0
    grid = np.arange(math.prod(shape)).reshape(shape)
    planes = (
        grid.reshape(1, -1) if time is None else np.moveaxis(grid, time, 0).reshape(shape[time], -1)
    )
    count = planes.shape[1]
    if (plane is None and count > 1) or (plane or 1) > count:
        raise UsageError(
            f"{path.name} is a stack with {count} channel(s) or slice(s) at each time. Choose one "
            f"with --plane, from 1 to {count}."
        )
    return planes[:, (plane or 1) - 1].tolist()


def _tiff_times(path: Path, count: int) -> np.ndarray:
    """The seconds at which OME says that each frame was taken, or else even ones at the interval
    that OME or ImageJ state; or zeros."""
    with tifffile.TiffFile(path) as stack:
        imagej, ome = stack.imagej_metadata or {}, stack.ome_metadata
    about = ElementTree.fromstring(ome).find(".//{*}Pixels") if ome else None
    stated = {} if about is None else about.attrib
    taken = {
        int(plane.attrib["TheT"]): _seconds(plane.attrib["DeltaT"], plane.get("DeltaTUnit", "s"))
        for plane in ([] if about is None else reversed(about.findall("{*}Plane[@DeltaT]")))
    }
    if taken.keys() >= set(range(count)) and any(taken.values()):
        return np.array([taken[frame] for frame in range(count)])
    length = imagej.get("finterval") or stated.get("TimeIncrement", 0)
    unit = imagej.get("tunit") or stated.get("TimeIncrementUnit", "s")
    return _seconds(length, unit) * np.arange(count)


def _seconds(length: float | str, unit: str) -> float:
    one = pd.to_timedelta(f"1 {unit}", errors="coerce") / pd.Timedelta("1s")
    return float(length) * float(np.nan_to_num(one))


def as_array(image: Image.Image) -> np.ndarray:
    """`(height, width, channel)`: grey of any depth, colour, or colour with transparency."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L"))[..., None]
    return np.asarray(image.convert("RGB"))
