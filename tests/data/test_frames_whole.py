"""Frames keep their times, their depth and their transparency."""

from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like
from tests.data.test_images_in import GREY, disc

TICKS = np.array([0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 17, 18, 19, 20])
DEEP = (300 + 7 * np.arange(32) + 1500 * disc()).astype(np.uint16)
"""Steps of 7 in 12 bits, which the upper 8 of 16 would lose."""


def filmed(path, frames, form, codec="ffv1", stored=None, stamps=range(14)):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=25)
        stream.height, stream.width, stream.pix_fmt = 24, 32, stored or form
        for frame, stamp in zip(frames, stamps, strict=True):
            for packet in stream.encode(av.VideoFrame.from_ndarray(frame, format=form)):
                packet.time_base, packet.pts, packet.dts = Fraction(1, 25), int(stamp), int(stamp)
                file.mux(packet)
    return path


@pytest.mark.parametrize("wrong, copied", [(3, 2), (2, 3), (8, 7), (13, 12)])
def test_one_repeated_stamp_leaves_the_other_times(wrong, copied, tmp_path):
    stamps = TICKS.copy()
    stamps[wrong] = TICKS[copied]
    assert_allclose(pg.read(filmed(tmp_path / "a.mkv", GREY, "gray", stamps=stamps)).t[0], TICKS)


@pytest.mark.parametrize("unit, seconds", [("s", 1), ("ms", 1e-3), ("\u00b5s", 1e-6), ("min", 60)])
@pytest.mark.parametrize("channels", [1, 2])
def test_an_ome_stack_has_the_times_of_its_planes(unit, seconds, channels, tmp_path):
    taken = (5 + 2.0 * TICKS).repeat(channels).tolist()
    about = {"axes": "TCYX", "Plane": {"DeltaT": taken, "DeltaTUnit": [unit] * len(taken)}}
    tifffile.imwrite(tmp_path / "a.ome.tif", GREY[:, None].repeat(channels, 1), metadata=about)
    data = pg.read(tmp_path / "a.ome.tif", plane=1)
    assert_allclose(data.t[0], TICKS)
    assert data.labels.frame_interval == pytest.approx(2 * seconds)


@pytest.mark.parametrize("form", ["video", "colour video", "tiff", "planar lzw", "png"])
def test_all_the_bits_of_a_frame_are_kept(form, tmp_path):
    colour, path = DEEP[..., None].repeat(3, -1), tmp_path / "a.tif"
    if form == "video":
        path = filmed(tmp_path / "a.mkv", DEEP, "gray16le")
    elif form == "colour video":
        path = filmed(tmp_path / "a.mov", colour, "rgb48le", "png", "rgb48be")
    elif form == "tiff":
        tifffile.imwrite(path, colour)
    elif form == "planar lzw":
        planes = np.moveaxis(colour, -1, 1)
        tifffile.imwrite(
            path, planes, photometric="rgb", planarconfig="separate", compression="lzw"
        )
    else:
        for k, frame in enumerate(colour):
            (tmp_path / f"{k:02}.png").write_bytes(imagecodecs.png_encode(frame))
        path = tmp_path
    assert_allclose(pg.read(path).y[0], DEEP / 4095, atol=2e-4)


def test_a_run_of_8_bits_gets_a_deep_video_on_its_own_scale(tmp_path):
    trained = pg.read(filmed(tmp_path / "a.mkv", GREY // 8 + 8, "gray"), levels="0,255")
    deep = filmed(tmp_path / "b.mkv", (GREY // 8 + 8).astype(np.uint16) * 257, "gray16le")
    assert_allclose(read_like(deep, trained).y, trained.y, atol=0.01)


@pytest.mark.parametrize(
    "codec, stored, name", [("png", "rgba", "a.mov"), ("ffv1", "bgra", "a.mkv")]
)
@pytest.mark.parametrize("shade", [0, 255])
def test_a_ground_shows_through_a_transparent_video(codec, stored, name, shade, tmp_path):
    frames = np.full((*GREY.shape, 4), shade, np.uint8)
    frames[..., 3] = 255 * disc()
    found = pg.read(filmed(tmp_path / name, frames, "rgba", codec, stored)).y[0]
    assert_allclose(found, disc() if shade else ~disc(), atol=0.01)
