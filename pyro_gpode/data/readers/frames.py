"""Folders of images, GIFs and videos. Frame k is at time k, or `k * dt`."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image, ImageOps, ImageSequence

from pyro_gpode.data.labels import Labels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError, check_size
from pyro_gpode.settings import Reading

IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
VIDEOS = (".gif", ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
LONGEST_SIDE = 64
_STILLS = (*IMAGES, ".gif")
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "GIF"]


def entries(folder: Path) -> list[Path]:
    """What is not hidden, in natural order: frame2 before frame10."""
    return natsorted(
        (p for p in folder.iterdir() if not p.name.startswith(".")),
        key=lambda p: p.stem,
        alg=ns.IGNORECASE,
    )


def listed(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() in IMAGES]


def sequences(path: Path, reading: Reading) -> Sequences:
    source = _folder if path.is_dir() else _pages if path.suffix.lower() in _STILLS else _video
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
    ticks = np.round(np.array(durations) / np.median(durations)).clip(1)
    t = (ticks.cumsum() - ticks) * (reading.dt or 1)
    labels = Labels(
        time="time" if reading.dt else "frame", reading=replace(reading, size=size).chosen()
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
    files = listed(path)
    numbers = [int(found[-1]) for file in files if (found := re.findall(r"\d+", file.stem))]
    if len(numbers) == len(files) and len(uneven := np.flatnonzero(np.diff(numbers, 2))):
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


def _pages(path: Path) -> Iterator[tuple[Image.Image, float]]:
    try:
        with Image.open(path, formats=_FORMATS) as file:
            # A phone's JPEG may hold a depth map as a second page.
            for frame in [file] if file.format == "MPO" else ImageSequence.Iterator(file):
                yield ImageOps.exif_transpose(frame), frame.info.get("duration") or 100
    except OSError:
        raise UsageError(f"{path.name} is damaged, or is no image.") from None


def _video(path: Path) -> Iterator[tuple[Image.Image, float]]:
    try:
        from imageio_ffmpeg import read_frames
    except ImportError:
        raise UsageError(
            'Videos need the video extra: in the checkout, run pip install ".[video]".'
        ) from None
    try:
        # A playlist that poses as a video must not make ffmpeg open anything else.
        stream = read_frames(
            str(path.resolve()), input_params=["-format_whitelist", "mov,avi,matroska"]
        )
        size = next(stream)["size"]
        for frame in stream:
            yield Image.frombytes("RGB", size, frame), 1
    except (OSError, RuntimeError):
        raise UsageError("It is cut short, or is no video that ffmpeg can decode.") from None
