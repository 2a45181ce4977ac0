"""Following what moves in a film, against the places that it was drawn at."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import pyro_gpode as pg
from benchmarks import clips
from pyro_gpode.cli import main
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.finding import tracked_scenes
from pyro_gpode.models.images.scenes import Turning, as_arrays, from_arrays


def read(make, path, frames=None):
    rng = np.random.default_rng(100)
    clip = make(rng)
    return clip, clips.filmed(clips.Clip(clip.frames[:frames], [], 0), rng, path)


@pytest.mark.parametrize("make", [clips.shadow, clips.two_objects, clips.hidden])
def test_objects_are_found_within_half_a_pixel(make, tmp_path):
    clip, data = read(make, tmp_path / "clip.mp4", 60)
    scene = from_arrays(as_arrays(tracked_scenes(data, "objects")[0]))
    found = scene.places(scene.encode(Film.from_data(data, scene.background)))
    assert len(found) == len(clip.places)
    for truth in clip.places:
        misses = [np.nanmax(abs(places[:, ::-1] + 0.5 - truth[:60])) for places in found]
        assert min(misses) < 0.5


def test_a_wheel_becomes_an_angle_that_advances_smoothly(tmp_path):
    _, data = read(clips.wheel, tmp_path / "clip.mp4", 100)
    scene = tracked_scenes(data, "angle")[0]
    angles, t = scene.encode(Film.from_data(data))[:, 0], data.t[0]
    assert isinstance(scene, Turning) and angles[-1] > 20
    assert np.std(angles - np.polynomial.Polynomial.fit(t, angles, 3)(t)) < 0.02


def test_a_track_is_in_the_files_pixels_and_goes_through_an_occlusion(tmp_path):
    clip, data = read(clips.hidden, tmp_path / "clip.mp4", 70)
    pg.fit(data, out=tmp_path / "run", steps=20, progress=False)
    arguments = ["--until", "84", "--out", tmp_path / "t.csv", "--plot", tmp_path / "t.png"]
    assert main(["predict", *map(str, [tmp_path / "run", *arguments])]) == 0
    track = pd.read_csv(tmp_path / "t.csv")
    truth = clips.ZOOM * clip.places[0][: len(track)] - 0.5
    assert len(track) == 85 and 0 < track.seen[:70].mean() < 1 and not track.seen[70:].any()
    np.testing.assert_allclose(track[["x_mean", "y_mean"]], truth, atol=clips.ZOOM)


def test_a_track_whose_pool_has_a_linear_member_forecasts_frames():
    rng, places = np.random.default_rng(0), np.zeros((2, 70, 2))
    for k in range(1, 70):
        places[:, k] = places[:, k - 1] @ [[0.9, 0.3], [-0.3, 0.9]] + rng.normal(0, 0.25, (2, 2))
    down, across = (np.arange(24) - 12 - 3 * places[..., k, None] for k in range(2))
    film = pg.Sequences(np.exp(-(down[..., None] ** 2 + across[..., None, :] ** 2) / 4))
    result = pg.fit(film, follow="objects", likelihood="gaussian", steps=10, progress=False)
    assert len(result.members) > 1 and any(one.plan.is_plain_linear for _, one in result.members)
    errors = (result.predict(context=20).mean - film.y)[:, :20]
    assert np.square(errors).mean() < 0.3 * film.y.var()


def test_a_moving_camera_is_named():
    rng = np.random.default_rng(0)
    picture = clips.texture(rng, 1)[0, :64, :64]
    frames = [ndimage.shift(picture, (0, 3 * np.sin(k / 3)), mode="reflect") for k in range(30)]
    with pytest.warns(UserWarning, match="camera seems to move"):
        assert tracked_scenes(pg.Sequences(np.array(frames)[None]), "auto") == []


@pytest.mark.parametrize("kind", ["large blob", "noisy blob", "standing waves", "own grounds"])
def test_a_fixed_camera_is_not_said_to_move(kind):
    rng, (down, right), t = (
        np.random.default_rng(0),
        np.indices((32, 32)),
        np.arange(40)[:, None, None],
    )
    blob = np.exp(-((right - 16 - 6 * np.sin(t / 4)) ** 2 + (down - 16) ** 2) / 30)
    waves = (np.sin(k * right / 10) * np.sin(down / 10) * np.cos(k * t / 5) for k in (1, 2, 3))
    films = {
        "large blob": blob[None],
        "noisy blob": 0.1 + 0.8 * blob + 0.1 * rng.normal(size=(1, *blob.shape)),
        "standing waves": 0.5 + 0.15 * sum(waves)[None],
        "own grounds": np.maximum(blob, 0.5 * rng.random((5, 1, 32, 32))),
    }
    assert not Film.from_data(pg.Sequences(films[kind].clip(0, 1))).camera_moves


def test_a_run_that_follows_nothing_says_why(fitted_images):
    with pytest.raises(pg.UsageError, match=r"follows nothing: .* because of --width"):
        fitted_images.track()
