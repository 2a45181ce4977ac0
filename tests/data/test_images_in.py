"""Image sequences read the same however they are kept, or the message names what settles them."""

import io
import subprocess

import imageio.v3 as iio
import imageio_ffmpeg
import numpy as np
import pandas as pd
import pytest
import scipy.io
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import pyro_gpode as pg
from pyro_gpode.data.readers.new_data import read_like


def disc(count=14, height=24, width=32, start=0.0):
    """Where a circling disc is, as booleans."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    phase = start + np.arange(count)[:, None, None] / 3
    return np.hypot(x - 0.5 * np.cos(phase), y - 0.5 * np.sin(phase)) < 0.35


def painted(mask, inside=(250, 200, 40), outside=(20, 20, 90)):
    return np.where(mask[..., None], inside, outside).astype(np.uint8)


COLOUR = painted(disc())
GREY = COLOUR[..., 0]


def save_pages(frames, path, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def save_stills(frames, folder, names):
    folder.mkdir()
    for frame, name in zip(frames, names, strict=True):
        if name.endswith(".npy"):
            np.save(folder / name, frame)
        else:
            Image.fromarray(frame).save(folder / name)
    return folder


def ffmpeg(*arguments):
    subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *arguments], check=True)


def save_video(frames, path, *options, rate=25):
    iio.imwrite(path.with_name("source.mp4"), frames, fps=rate, quality=10, macro_block_size=2)
    ffmpeg("-y", "-i", path.with_name("source.mp4"), *options, path)
    return path


ORDERS = ["THW", "THWC", "TCHW", "CTHW", "HWT", "HWCT", "NTHW", "TNHW", "NTHWC", "NTCHW", "NCTHW"]
TYPES = {
    "uint8": lambda a: a,
    "int64": lambda a: a.astype(np.int64),
    "12 bits": lambda a: (a * (4095 / 255)).round().astype(np.uint16),
    "unit floats": lambda a: a / 255,
    "byte floats": lambda a: a.astype(np.float32),
    "bfloat16": lambda a: torch.tensor(a / 255).bfloat16(),
}


@pytest.mark.parametrize("seed", range(66))
def test_a_drawn_array_reads_back_or_names_its_axes(seed):
    rng, axes = np.random.default_rng(seed), ORDERS[seed % len(ORDERS)]
    count, sides = rng.integers(9, 30), rng.integers(16, 40, 2)
    films = np.stack([painted(disc(count, *sides, start)) for start in rng.uniform(0, 6.28, 12)])
    films = np.moveaxis(films, -1, 2)[: None if "N" in axes else 1, :, : None if "C" in axes else 1]
    kept = [letter for letter in "NTCHW" if letter in axes]
    array = films.squeeze(tuple(k for k, letter in enumerate("NTCHW") if letter not in axes))
    array = list(TYPES.values())[seed // len(ORDERS)](
        array.transpose([kept.index(a) for a in axes])
    )
    try:
        data = pg.read(array)
    except pg.UsageError as error:
        assert f"--axes {axes}" in str(error)
        data = pg.read(array, axes=axes)
    assert_allclose(data.y, (films if "C" in axes else films[:, :, 0]) / 255, atol=0.004)


def saved_by(save, name, content):
    return lambda folder: (save(content, folder / name), folder / name)[1]


def through_matlab(folder):
    scipy.io.savemat(folder / "a.mat", {"y": GREY, "t": np.arange(14)})
    return scipy.io.loadmat(folder / "a.mat")


KEPT_AS = {
    "array": lambda _: GREY,
    "list of arrays": lambda _: list(GREY),
    "list of pictures": lambda _: [Image.fromarray(frame) for frame in GREY],
    "list of tensors": lambda _: list(torch.tensor(GREY)),
    "tensor file": saved_by(torch.save, "a.pt", torch.tensor(GREY)),
    "dict of tensors": saved_by(torch.save, "a.pt", {"frames": torch.tensor(GREY)}),
    "loadmat": through_matlab,
    "folder of arrays": lambda f: save_stills(GREY, f / "a", [f"f{k}.npy" for k in range(14)]),
    "folder of GIFs": lambda f: save_stills(GREY, f / "a", [f"{k}.gif" for k in range(14)]),
    "folder of PNGs": lambda f: save_stills(
        GREY, f / "a", [f"cam2_{5 * k}.png" for k in range(14)]
    ),
    "decimal names": lambda f: save_stills(GREY, f / "a", [f"t_{k / 4:g}.png" for k in range(14)]),
    "dated names": lambda f: save_stills(
        GREY, f / "a", [f"2021-03-01_12-{k // 6:02}-{k % 6}0.png" for k in range(14)]
    ),
    "clock names": lambda f: save_stills(
        GREY, f / "a", [f"cam_{11 + k // 6}{k % 6}0.png" for k in range(14)]
    ),
    "day first": lambda f: save_stills(
        GREY, f / "a", pd.date_range("2021-01-25", periods=14).strftime("%d-%m-%Y.png")
    ),
    "elapsed names": lambda f: save_stills(
        GREY, f / "a", [f"A1_{k // 6:02}d{k % 6 * 4:02}h00m.png" for k in range(14)]
    ),
    "a counter that wraps": lambda f: save_stills(
        GREY, f / "a", [f"IMG_{(9992 + k) % 9999 + 1:04}.png" for k in range(14)]
    ),
    "OME without axes": saved_by(lambda a, path: tifffile.imwrite(path, a), "a.ome.tif", GREY),
    "GIF": lambda f: save_pages(GREY, f / "a.gif", duration=40),
    "GIF at 60 a second": lambda f: save_pages(GREY, f / "a.gif", duration=([20, 10, 20] * 5)[:14]),
    "APNG": lambda f: save_pages(GREY, f / "a.apng", duration=40),
    "APNG with a poster": lambda f: save_pages(
        [0 * GREY[0], *GREY], f / "a.png", default_image=True
    ),
    "TIFF": lambda f: save_pages(GREY, f / "a.tif"),
    "TIFF of 12 bits": lambda f: save_pages(TYPES["12 bits"](GREY), f / "a.tif"),
    "ImageJ": saved_by(
        lambda a, path: tifffile.imwrite(path, a, imagej=True, metadata={"axes": "TYX"}),
        "a.tif",
        GREY,
    ),
}


@pytest.mark.parametrize("name", KEPT_AS)
def test_a_film_reads_the_same_however_it_is_kept(name, tmp_path):
    data = pg.read(KEPT_AS[name](tmp_path))
    assert_allclose(data.y, GREY[None] / 255, atol=1e-3)
    assert_array_equal(data.t, [np.arange(14)])


def test_a_folder_of_films_is_several_sequences(tmp_path):
    for name in "ab":
        np.savez(tmp_path / f"{name}.npz", y=GREY[None])
    save_pages(GREY, tmp_path / "c.gif")
    data = pg.read(tmp_path)
    assert data.labels.ids == list("abc") and data.y.shape == (3, *GREY.shape)


def test_objects_in_a_tensor_file_are_not_unpickled(tmp_path):
    for content in (io.StringIO(), [str(tmp_path / "other.csv")]):
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(pg.UsageError, match="other objects than tensors"):
            pg.read(tmp_path / "a.pt")


def test_a_list_of_rows_is_one_sequence():
    rows = np.random.default_rng(0).normal(size=(30, 2))
    assert_array_equal(pg.read(rows.tolist()).y, rows[None])
    assert np.isnan(pg.read([None, *rows[1:]]).y[0, 0]).all()
    assert pg.read(list(rows.T)).y.shape == (2, 30, 1)


def archive(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def stack(folder, axes, **options):
    planes = np.stack([255 - GREY, GREY], 1)
    tifffile.imwrite(folder / "a.tif", planes, metadata={"axes": axes}, **options)
    return folder / "a.tif"


ROWS = np.sin(np.arange(60) / 3).reshape(30, 2)
PHASES = np.random.default_rng(0).uniform(0, 6.28, 40)
LONG = np.sin(np.arange(200)[:, None] / 5 + PHASES)
BATCH = LONG.reshape(200, 20, 2)
REFUSED = {
    "channels first": (lambda _: ROWS.T, {"axes": "CT"}, ROWS),
    "time first": (lambda _: BATCH, {"axes": "TNC"}, BATCH[:, 0]),
    "many channels first": (lambda _: LONG.T, {"axes": "CT"}, LONG),
    "two channels": (
        lambda _: np.stack([GREY] * 2, 1),
        {"axes": "TCHW"},
        np.stack([GREY] * 2, 1) / 255,
    ),
    "wide rows": (lambda _: np.tile(ROWS, 4).tolist(), {"axes": "TC"}, np.tile(ROWS, 4)),
    "another name": (lambda f: archive(f, a=ROWS, b=ROWS), {"columns": "a"}, ROWS),
    "a rising array": (lambda f: archive(f, y=ROWS, secs=np.arange(30)), {"time": "secs"}, ROWS),
    "a code": (
        lambda _: np.where(ROWS > 0.99, -999, ROWS),
        {"missing": -999},
        np.where(ROWS > 0.99, np.nan, ROWS),
    ),
    "unknown range": (lambda _: GREY[None] / 127.5 - 1, {"levels": "-1,1"}, GREY / 255),
    "OME channels": (lambda f: stack(f, "TCYX", ome=True), {"plane": 2}, GREY / 255),
    "ImageJ slices": (lambda f: stack(f, "TZYX", imagej=True), {"plane": 2}, GREY / 255),
    "two numbers": (
        lambda f: save_stills(GREY, f / "a", [f"{k // 7}_{k % 7}.png" for k in range(14)]),
        {"dt": 1},
        GREY / 255,
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_named_option_settles_a_refusal(name, tmp_path):
    make, remedy, expected = REFUSED[name]
    source, (option,) = make(tmp_path), remedy
    with pytest.raises(pg.UsageError, match=f"--{option}|{option}="):
        pg.read(source)
    data = pg.read(source, **remedy)
    assert_allclose(data.y[0], expected, atol=1e-6)
    assert option == "dt" or read_like(source, data).fingerprint == data.fingerprint


def test_a_noisy_film_is_not_taken_for_vectors():
    film = 1000 + 100 * disc(30) + np.random.default_rng(0).normal(0, 50, (30, 24, 32))
    with pytest.raises(pg.UsageError, match="--axes THW"):
        pg.read(film)
    assert pg.read(film, axes="THW", levels=(800, 1300)).is_images


def test_a_fourth_channel_is_opacity_only_where_it_can_be():
    padded = np.concatenate([COLOUR, 0 * COLOUR[..., :1]], -1)
    batches = list(torch.tensor(COLOUR).permute(0, 3, 1, 2)[:, None])
    for same in (padded, batches):
        assert_array_equal(pg.read(same).y, pg.read(COLOUR).y)
    for count in (2, 4):
        assert pg.read(np.stack([GREY] * count, -1).astype(np.uint16) * 16).y.shape[2] == count


def test_new_frames_are_put_on_a_faint_runs_scale_or_refused():
    faint = (100 + 20 * disc()).astype(np.uint8)
    trained = pg.read(faint)
    for same in (faint / 255, trained.y):
        assert_allclose(read_like(same, trained).y, trained.y, atol=1e-5)
    with pytest.raises(pg.UsageError, match="--levels=125,145"):
        read_like(faint + 25, trained)
    assert_array_equal(read_like(faint + 25, trained, levels="125,145").y, trained.y)


def test_stacks_and_dated_stills_come_to_the_runs_rate(tmp_path):
    def imagej(gap):
        metadata = {"axes": "TYX", "finterval": gap, "tunit": "min"}
        tifffile.imwrite(tmp_path / "a.tif", GREY, imagej=True, metadata=metadata)
        return tmp_path / "a.tif"

    def ome(gap):
        tifffile.imwrite(
            tmp_path / "a.ome.tif", GREY, metadata={"axes": "TYX", "TimeIncrement": 60 * gap}
        )
        return tmp_path / "a.ome.tif"

    def stills(gap):
        return save_stills(
            GREY, tmp_path / "a", [f"2021020112{gap * k:02}00.png" for k in range(14)]
        )

    trained = pg.read(imagej(1))
    for source in (imagej, ome, stills):
        assert_allclose(read_like(source(2), trained).t, 2 * trained.t)


def test_single_values_are_no_times_and_dicts_can_be_rows():
    assert pg.read({"y": ROWS, "date": "2021-01-01", "epoch": 3}).y.shape == (1, 30, 2)
    with pytest.raises(pg.UsageError, match="--dt"):
        pg.read({"y": ROWS, "t": 0.1})
    assert_array_equal(
        pg.read([{"t": k, "a": a, "b": b} for k, (a, b) in enumerate(ROWS)]).y[0], ROWS
    )


def test_a_pair_of_times_and_values_is_not_two_sequences():
    t, y = np.arange(30) / 4, ROWS[:, 0]
    with pytest.raises(pg.UsageError, match="times and values"):
        pg.read((t, y))
    assert len(pg.read({"t": t, "y": y})) == 1 and len(pg.read([t, y])) == 2


def test_dt_beside_times_is_refused(tmp_path):
    with pytest.raises(pg.UsageError, match="--dt is for data with no times"):
        pg.read(archive(tmp_path, y=ROWS, t=np.arange(30)), dt=2)


@pytest.mark.parametrize("pattern", ["f{:03}.png", "t{}_cam1.png", "{}.npy"])
def test_missing_files_leave_gaps_in_time(pattern, tmp_path):
    kept = [3, 4, 5, 9, 10, 12]
    folder = save_stills(GREY[kept], tmp_path / "a", [pattern.format(k) for k in kept])
    assert_array_equal(pg.read(folder, dt=0.5).t[0], (np.array(kept) - 3) / 2)


def test_mixed_folders_and_lists_of_stills_are_refused(tmp_path):
    folder = save_stills(GREY[:2], tmp_path / "a", ["0.png", "1.png"])
    with pytest.raises(pg.UsageError, match="Give their folder"):
        pg.read(list(folder.iterdir()))
    for name in "ab":
        (folder / f"{name}.csv").write_text("t,v\n0,1\n1,2\n")
    with pytest.raises(pg.UsageError, match="holds both"):
        pg.read(folder)


@pytest.mark.parametrize(
    "frames",
    [
        painted(disc(), (220, 40, 40), (40, 132, 40)),
        painted(disc(), (255, 255, 255, 255), (0, 0, 0, 0)),
        painted(disc(), (0, 0, 0, 255), (0, 0, 0, 0)),
        disc().astype(np.uint8),
        (100 + 9 * disc()).astype(np.uint8),
        (3000 + 200 * disc()).astype(np.uint16),
    ],
)
def test_what_moves_stays_visible_and_new_frames_are_treated_alike(frames, tmp_path):
    folder = save_stills(frames, tmp_path / "a", [f"{k}.png" for k in range(14)])
    for source, first in ((folder, folder / "0.png"), (frames[None], frames[None, :1])):
        data = pg.read(source)
        assert np.ptp(data.y, axis=1).max() > 0.5
        assert_array_equal(read_like(first, data).y[0, 0], data.y[0, 0])


def test_an_array_is_scaled_as_a_file_is(tmp_path):
    large = painted(disc(6, 96, 128))[..., 0]
    assert_array_equal(pg.read(large).y, pg.read(save_pages(large, tmp_path / "a.tif")).y)
    assert (
        pg.read(large).y.shape == (1, 6, 48, 64) and pg.read(large, size=128).y.size == large.size
    )


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.mp4", 30, []),
        ("a.mov", 240, ["-c:v", "mjpeg", "-q:v", "2", "-video_track_timescale", "600"]),
        ("a.mkv", 60, []),
        ("a.mts", 25, ["-c:v", "libx264", "-f", "mpegts"]),
        ("a.wmv", 25, ["-q:v", "2"]),
    ],
)
def test_a_video_at_an_even_rate_has_even_times(name, rate, options, tmp_path):
    data = pg.read(save_video(COLOUR, tmp_path / name, *options, rate=rate), colour=True)
    assert_array_equal(data.t, [np.arange(14)])
    assert abs(data.y[0] - np.moveaxis(COLOUR, -1, 1) / 255).mean() < 0.05


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
def test_a_video_keeps_the_gaps_of_dropped_frames(name, tmp_path):
    dropping = ["-vf", "select='not(between(n,5,6)+eq(n,10))'", "-fps_mode", "passthrough"]
    times = pg.read(save_video(COLOUR, tmp_path / name, *dropping)).t[0]
    assert_array_equal(times, np.setdiff1d(range(14), [5, 6, 10]))


def test_a_phones_video_is_turned_upright(tmp_path):
    plain = save_video(COLOUR, tmp_path / "a.mp4")
    ffmpeg("-display_rotation", "90", "-i", plain, "-c", "copy", tmp_path / "b.mp4")
    assert_array_equal(pg.read(tmp_path / "b.mp4").y, np.rot90(pg.read(plain).y, axes=(2, 3)))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "gif", "tif"])
def test_half_a_film_is_refused_and_a_videos_beginning_can_be_read(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    noise = np.random.default_rng(0).integers(0, 255, (40, 32, 32, 3), np.uint8)
    if suffix in ("gif", "tif"):
        save_pages(noise, path)
    else:
        save_video(noise, path, "-c", "copy", "-movflags", "faststart")
    whole = pg.read(path)
    assert whole.t.tolist() == [list(range(40))]
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(pg.UsageError, match="cut short"):
        pg.read(path)
    if suffix not in ("gif", "tif"):
        assert_array_equal(pg.read(path, frames=10).y, whole.y[:, :10])


def test_new_frames_come_to_the_runs_rate_size_and_colour_or_are_refused(tmp_path):
    trained = pg.read(save_pages(GREY, tmp_path / "a.gif", duration=40))
    finer = save_pages(painted(disc(14, 48, 64)), tmp_path / "b.gif", duration=20)
    new = read_like(finer, trained)
    assert new.y.shape == trained.y.shape and (new.t == trained.t / 2).all()
    assert_array_equal(pg.read([tmp_path / "a.gif", finer]).t, [trained.t[0], new.t[0]])
    assert read_like(tmp_path / "a.gif", pg.Sequences(GREY[None, :, None])).y.shape[2] == 1
    with pytest.raises(pg.UsageError, match="distort"):
        read_like(GREY[..., :24], trained)
    with pytest.raises(pg.UsageError, match="these are grey"):
        read_like(GREY, pg.read(COLOUR))


@pytest.mark.parametrize(("side", "count"), [(13_000, 1), (30_000, 1), (6000, 2000)])
def test_a_film_past_the_limits_is_refused_before_it_is_decoded(side, count, tmp_path, monkeypatch):
    dots = [np.full((1, 1), 255 * (k % 2), np.uint8) for k in range(count)]
    content = bytearray(save_pages(dots, tmp_path / "a.gif").read_bytes())
    content[6:10] = 2 * side.to_bytes(2, "little")  # the size of the canvas
    (tmp_path / "a.gif").write_bytes(content)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(pg.UsageError, match="past the limit"):
        pg.read(tmp_path / "a.gif")
