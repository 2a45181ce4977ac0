"""A video's own frames and their times, by ffmpeg's libraries through PyAV."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyro_gpode.data.readers.pixels import check_declared
from pyro_gpode.errors import UsageError

VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".mts", ".m2ts", ".ts"),
    *(".mpg", ".mpeg", ".vob", ".wmv", ".asf", ".flv", ".ogv", ".dv", ".mxf"),
)
# A playlist that poses as a video must not make ffmpeg open anything else.
_CONTAINERS = {"format_whitelist": "mov,avi,matroska,mpegts,mpeg,mpegvideo,asf,flv,ogg,dv,mxf"}

SLACK = 3
"""Frames by which a whole video may fall short of the length that it declares."""


@contextmanager
def opened(path: Path) -> Iterator[Video]:
    try:
        import av
    except ImportError:
        raise UsageError(
            'Videos need the video extra: in the checkout, run pip install ".[video]".'
        ) from None
    try:
        with av.open(str(path.resolve()), options=_CONTAINERS, metadata_errors="ignore") as file:
            if not file.streams.video:
                raise UsageError("It holds no pictures.")
            yield Video(file, file.streams.video[0], av.FFmpegError)
    except av.FFmpegError:
        raise UsageError("It is cut short, or is no video that ffmpeg can decode.") from None


@dataclass(frozen=True)
class Video:
    container: Any
    stream: Any
    decoding_error: type[Exception]

    @property
    def resolution(self) -> float:
        """The seconds to which the file rounds its times."""
        return float(self.stream.time_base)

    def frames(self, most: int | None, stamps: list[float], is_deep: bool) -> Iterator[np.ndarray]:
        """Upright frames, `(height, width, 3 or 4)`, with all their bits if `is_deep`.

        Each one's time in seconds is added to `stamps`.
        """
        stream, declared = self.stream, self._declared_seconds()
        count = round(declared * (stream.guessed_rate or 0))
        check_declared(min(count, most or count), stream.width, stream.height)
        start, end = (self.container.start_time or 0) / 1e6, 0.0
        in_turn: deque[float] = deque()
        # Sound may go on after the last frame, so the end is that of any stream.
        for packet in self.container.demux():
            if packet.pts is not None or packet.dts is not None:
                ticks = (packet.dts if packet.pts is None else packet.pts) + (packet.duration or 0)
                end = max(end, float(ticks * packet.time_base))
            if packet.stream is not stream:
                continue
            if packet.size and self._is_avi:  # it times its packets, and not the frames in them
                in_turn.append(float(packet.dts * packet.time_base))
            try:
                decoded = packet.decode()
            except self.decoding_error:
                raise _cut_short(len(stamps)) from None
            if packet.is_corrupt:
                raise _cut_short(len(stamps))
            for frame in decoded:
                stamps.append(in_turn.popleft() if in_turn else frame.time or 0.0)
                yield np.rot90(_pixels(frame, is_deep), round(frame.rotation / 90))
                if len(stamps) == most:
                    return
        gap = np.diff(stamps).max() if len(stamps) > 1 else declared
        if end - min(start, 0) < declared - SLACK * gap:
            raise _cut_short(len(stamps))

    @property
    def _is_avi(self) -> bool:
        return self.container.format.name == "avi"

    def _declared_seconds(self) -> float:
        seconds = (self.container.duration or 0) / 1e6
        if self._is_avi:  # ffmpeg scales its duration to the file's size
            return float(self.stream.frames * self.stream.time_base)
        return seconds


def _pixels(frame: Any, is_deep: bool) -> np.ndarray:
    parts = frame.format.components
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in parts)
    if is_deep and max(part.bits for part in parts) > 8:
        return frame.to_ndarray(format="rgba64le" if has_alpha else "rgb48le")
    return frame.to_ndarray(format="rgba" if has_alpha else "rgb24")


def _cut_short(count: int) -> UsageError:
    remedy = f" --frames {count} reads those." if count else ""
    return UsageError(f"It is cut short or damaged after {count} frame(s).{remedy}")
