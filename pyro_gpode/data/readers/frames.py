"""Folders of images, GIFs and videos. Time counts usual gaps between frames, times `dt`."""

import re
import struct
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps, ImageSequence

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.readers import video
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
VIDEOS = (".gif", ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
LONGEST_SIDE = 64
JITTER = 0.34
TIFF_DESCRIPTION = 270
_STILLS = (*IMAGES, ".gif")
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF"]


def entries(folder: Path) -> list[Path]:
    """What is neither hidden nor Office's lock, in natural order: frame2 before frame10."""
    return natsorted(
        (p for p in folder.iterdir() if not p.name.startswith((".", "~$"))),
        key=lambda p: p.stem,
        alg=ns.IGNORECASE,
    )


def listed(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in IMAGES]


def sequences(path: Path, reading: Reading) -> Sequences:
    source = (
        _folder if path.is_dir() else _pages if path.suffix.lower() in _STILLS else video.frames
    )
    pixels: list[np.ndarray] = []
    durations, original, size = [], None, reading.size
    try:
        for image, duration in source(path):
            original = original or image.size
            if pixels and (pixels[0].dtype == np.uint8) == image.mode.startswith("I"):
                raise UsageError(f"Frame {len(pixels) + 1} has another bit depth than the first.")
            if image.size != original:
                raise UsageError(
                    f"Frame {len(pixels) + 1} has size {image.size}, but the first has {original}."
                )
            if not isinstance(size, list | tuple):
                factor = (size or min(LONGEST_SIDE, max(original))) / max(original)
                size = [max(1, round(side * factor)) for side in original[::-1]]
            check_size(
                (len(pixels) + 1) * size[0] * size[1] * 3,
                "The number of pixels",
                "Lower --size, or cut the video.",
            )
            pixels.append(_pixels(image, size, reading.colour))
            durations.append(duration)
    except Image.DecompressionBombError as error:
        raise UsageError(str(error)) from None
    if not pixels:
        raise UsageError("It holds no frames.")
    # A GIF stores a run of equal frames as one frame that lasts longer.
    ticks = np.array(durations) / np.quantile(durations, 0.5, method="lower")
    # Files round their times to 1 or 10 ms, which makes even frames look uneven.
    ticks = np.where(abs(ticks - ticks.round().clip(1)) <= JITTER, ticks.round().clip(1), ticks)
    t = (ticks.cumsum() - ticks) * (reading.dt or 1)
    labels = Labels(
        time="time" if reading.dt else "frame",
        reading=replace(reading, size=size).chosen(),
        frame_size=list(original or ()),
    )
    data = Sequences(np.stack(pixels)[None], t, labels=labels)
    if 0 < (used := np.ptp(data.y)) < 0.1:
        warnings.warn(
            f"The frames of {path.name} use {used:.1%} of the range of their pixels, which is too "
            "faint to learn from. Stretch them to [0, 1] and save them as .npz.",
            stacklevel=1,
        )
    return data


def _pixels(image: Image.Image, size: list[int] | tuple[int, ...], colour: bool) -> np.ndarray:
    if image.mode.startswith("I"):
        deep = Image.fromarray((np.asarray(image) / 65535).astype(np.float32))
        grey = np.asarray(deep.resize((size[1], size[0]), Image.Resampling.BOX))
        return np.stack([grey] * 3) if colour else grey
    if image.mode == "F":
        raise UsageError(
            "The frames hold floating-point pixels of unknown range. Scale them to [0, 1] and "
            "save them as .npz."
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    array = np.asarray(
        image.convert("RGB" if colour else "L").resize((size[1], size[0]), Image.Resampling.BOX)
    )
    return np.moveaxis(array, -1, 0) if colour else array


def _folder(path: Path) -> Iterator[tuple[Image.Image, float]]:
    files, numbers = _in_order(listed(path))
    if len(uneven := np.flatnonzero(np.diff(numbers, 2).round(9))):
        warnings.warn(
            f"The frames' numbers are uneven at {files[uneven[0] + 2].name}, but the frames are "
            "taken as evenly spaced. If some are missing, give y and t in an .npz file.",
            stacklevel=1,
        )
    for file in files:
        for page, (image, _) in enumerate(_pages(file)):
            if page:
                raise UsageError(
                    f"{file.name} holds several frames. Name such files one by one, as sequences."
                )
            yield image, 1


def _in_order(files: list[Path]) -> tuple[list[Path], list[float]]:
    """The files with their last numbers. In `t_0.25`, the last digits may be decimals."""
    whole = [float(found[-1]) for file in files if (found := re.findall(r"\d+", file.stem))]
    if len(whole) < len(files):
        return files, []
    by_value = natsorted(files, key=lambda file: file.stem, alg=ns.IGNORECASE | ns.FLOAT | ns.NOEXP)
    values = [float(re.findall(r"\d+(?:\.\d+)?", file.stem)[-1]) for file in by_value]
    if by_value == files:
        return files, min(
            whole, values, key=lambda numbers: np.count_nonzero(np.diff(numbers, 2).round(9))
        )
    for order, numbers in ((files, whole), (by_value, values)):
        if np.diff(numbers).all() and not np.diff(numbers, 2).round(9).any():
            return order, numbers
    raise UsageError(
        f"The order of the frames depends on whether names such as {files[-1].name} hold decimals. "
        "Number them with whole numbers."
    )


def _pages(path: Path) -> Iterator[tuple[Image.Image, float]]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            _check_stack(path, file)
            # A phone's JPEG may hold a depth map as a second page.
            for frame in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
                yield ImageOps.exif_transpose(frame), frame.info.get("duration") or 100
    except UsageError:
        raise
    except (OSError, EOFError, LookupError, TypeError, ValueError, SyntaxError, struct.error):
        raise UsageError(f"{path.name} is damaged, cut short, or no image.") from None


def _check_stack(path: Path, file: Image.Image) -> None:
    if file.format == "GIF" and not path.read_bytes().rstrip(b"\0").endswith(b";"):
        raise UsageError(f"{path.name} is cut short: it lacks the end of a GIF.")
    about = str(getattr(file, "tag_v2", {}).get(TIFF_DESCRIPTION, ""))
    axes = {name: int(size) for name, size in re.findall(r"(channels|slices|frames)=(\d+)", about)}
    if about.startswith("ImageJ") and (
        axes.get("channels", 1) > 1 or min(axes.get("slices", 1), axes.get("frames", 1)) > 1
    ):
        raise UsageError(
            f"{path.name} is an ImageJ stack whose pages run through channels or slices as well as "
            "time. Split it, and give one of them."
        )
    declared = re.search(r"images=(\d+)", about)
    if declared and int(declared[1]) > getattr(file, "n_frames", 1):
        raise UsageError(f"{path.name} is cut short: it should hold {declared[1]} frames.")
