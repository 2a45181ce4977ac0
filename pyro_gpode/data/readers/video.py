"""A video's own frames, each with the time until the next, by ffmpeg."""

import re
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from pyro_gpode.errors import UsageError

# A playlist that poses as a video must not make ffmpeg open anything else.
_CONTAINERS = ["-format_whitelist", "mov,avi,matroska"]
# Without this, ffmpeg repeats and drops frames to make their rate even.
_OWN_FRAMES = ["-fps_mode", "passthrough"]

_DAMAGE = re.compile("partial file|ended prematurely|corrupt|invalid data", re.I)


def frames(path: Path) -> Iterator[tuple[Image.Image, float]]:
    try:
        import imageio_ffmpeg
    except ImportError:
        raise UsageError(
            'Videos need the video extra: in the checkout, run pip install ".[video]".'
        ) from None
    try:
        stream = imageio_ffmpeg.read_frames(
            str(path.resolve()), input_params=_CONTAINERS, output_params=_OWN_FRAMES
        )
        size = next(stream)["size"]
        durations = _durations(imageio_ffmpeg.get_ffmpeg_exe(), path)
        for frame, duration in zip(stream, durations, strict=False):
            yield Image.frombytes("RGB", size, frame), duration
    except (OSError, RuntimeError):
        raise UsageError("It is cut short, or is no video that ffmpeg can decode.") from None


def _durations(ffmpeg: str, path: Path) -> list[float]:
    """From a first pass that keeps nothing of each frame but its time."""
    source = [*_CONTAINERS, "-i", str(path.resolve()), "-an", "-sn", "-vf", "scale=2:2"]
    listing = [*_OWN_FRAMES, "-enc_time_base", "1/90000", "-f", "framecrc", "-"]
    command = [ffmpeg, "-nostdin", "-v", "warning", *source, *listing]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    stamps = np.array(re.findall(r"(?m)^0, *-?\d+, *(-?\d+),", done.stdout), float)
    if _DAMAGE.search(done.stderr) or _is_short_of_its_header(path):
        warnings.warn(
            f"{path.name} is cut short or damaged. Only {len(stamps)} frame(s) could be read.",
            stacklevel=1,
        )
    gaps = np.diff(stamps)
    if not len(gaps) or (gaps <= 0).any():
        return [1.0] * len(stamps)
    return [*gaps, gaps[-1]]


def _is_short_of_its_header(path: Path) -> bool:
    """An AVI states its size, but ffmpeg says nothing if it ends between two frames."""
    with path.open("rb") as file:
        header = file.read(8)
    return header[:4] == b"RIFF" and int.from_bytes(header[4:], "little") > path.stat().st_size
