"""Find the scene that redraws frames which were kept back best, if any beats linear features."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from pyro_gpode.building.features import of_images
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.video.arms import Arm
from pyro_gpode.video.film import Film
from pyro_gpode.video.following import Look, distances
from pyro_gpode.video.rails import Rail
from pyro_gpode.video.scenes import Objects, Scene, Thing, Turning, without
from pyro_gpode.video.sprites import Sprite

SURVEYED_FRAMES, LEAST_FRAMES, KEPT_BACK = 300, 16, 4
"""Scenes are compared on the first frames, of which every fourth is kept back."""

MOST_OBJECTS, LARGEST = 3, 0.25
"""The second is a radius, as a share of the frame's longer side."""

CLEAR_GAIN = 0.7
"""A further object, or an angle in place of objects, must cut the error to this share."""

USEFUL = 0.6
"""Of the mean image's error. A scene that leaves more has missed what moves."""

MISSED = 0.9
"""A first object that leaves more is none, and no further one is looked for."""

HANDICAP = 0.05
"""Linear features redraw near neighbours well even where they fold back and so forecast badly."""

EXTREME = 0.1
"""A bright object leaves this low quantile of a pixel alone, even where it often rests."""


def find_scene(data: Sequences, follow: str) -> tuple[Scene | None, str]:
    """The scene, or None to use linear features or convolutions; and why."""
    lengths = np.isfinite(data.t).sum(1).clip(max=SURVEYED_FRAMES)
    owners = np.flatnonzero(lengths.cumsum() <= SURVEYED_FRAMES)
    surveyed = stretches(data[owners], owners, 0 * owners, lengths[owners])
    if surveyed.observed.sum() < LEAST_FRAMES:
        return None, f"there are fewer than {LEAST_FRAMES} frames"
    film = Film.of(surveyed)
    if not np.ptp(film.frames, axis=0).any():
        return None, "nothing moves"
    if film.camera_moves:
        warnings.warn(
            "The camera seems to move, so no object can be followed, and forecasts will be poor. "
            "Film from a stand, or stabilize the clip first.",
            stacklevel=1,
        )
        return None, "the camera moves"
    fitted = np.arange(len(film.t)) % KEPT_BACK != KEPT_BACK // 2
    scene: Scene | None = None
    error = np.inf
    if follow != "angle":
        scene, error = _best_objects(film, fitted)
    rivals = [Arm.of(film, fitted), None if follow == "objects" else Turning.of(film, fitted)]
    for rival in filter(None, rivals):
        to_beat = error if error > USEFUL else CLEAR_GAIN * error
        if (rival_error := _error(rival, film, fitted)) < to_beat:
            scene, error = rival, rival_error
    if scene is None:
        return None, "no small object stands out from the background"
    what = "an arm on a pivot" if isinstance(scene, Arm) else "an angle"
    if isinstance(scene, Objects):
        what = f"{len(scene.things)} object(s)"
    reason = f"with {what}, frames kept back are redrawn with {error:.2f} of the mean image's error"
    if follow == "auto":
        if error > USEFUL:
            return None, reason
        linear = _linear_error(film, fitted)
        reason += f", against {linear:.2f} from linear features"
        if error > linear + HANDICAP:
            return None, reason
    return _refitted(scene, Film.of(data, scene.background)), reason


def _best_objects(film: Film, fitted: np.ndarray) -> tuple[Objects | None, float]:
    """Objects are added one by one, each as whichever of brighter, darker or either does best."""
    best, least = None, np.inf
    for _ in range(MOST_OBJECTS):
        trials = [
            scene for sign in (1, -1, 0) if (scene := _with_another(best, sign, film, fitted))
        ]
        errors = [_error(scene, film, fitted) for scene in trials]
        if not trials or min(errors) > min(CLEAR_GAIN * least, MISSED):
            break
        best, least = trials[int(np.argmin(errors))], min(errors)
    return best, least


def _with_another(
    scene: Objects | None, sign: int, film: Film, fitted: np.ndarray
) -> Objects | None:
    things = scene.things if scene else []
    if scene is None:
        level = 0.5 - sign * (0.5 - EXTREME)
        scene = Objects(np.quantile(film.frames, level, axis=0).astype(np.float32), [])
    earlier = list(zip((thing.look for thing in things), scene.seen(film), strict=True))
    background = scene.background
    for _ in range(2):  # once the object is known, the background can be seen without it
        changes = film.frames - background
        for other, places in earlier:
            changes = without(changes, places, other)
        look = Look.of(changes, sign)
        if look is None or look.radius > LARGEST * max(background.shape[-2:]):
            return None
        places, areas = look.places(changes, film)
        look = replace(look, area=float(np.quantile(areas, 0.6)))
        background = _background(film, [*earlier, (look, places)])
    assert look is not None
    return _drawn(background, [*(thing.look for thing in things), look], film, fitted)


def _background(film: Film, objects: list[tuple[Look, np.ndarray]]) -> np.ndarray:
    """Each pixel's median over the frames in which no object is near it."""
    near = np.zeros(film.frames.shape, bool)
    for look, places in objects:
        near |= (distances(places, near.shape[-2:]) < look.reach)[:, None]
    near &= ~near.all(0)
    ordered = np.sort(np.where(near, np.inf, film.frames), 0)
    return np.take_along_axis(ordered, (~near).sum(0, keepdims=True) // 2, 0)[0]


def _drawn(
    background: np.ndarray, looks: list[Look], film: Film, fitted: np.ndarray
) -> Objects | None:
    """The objects with these looks, with their rails and pictures. None if one is seldom seen."""
    changes = unexplained = film.frames - background
    rails, found = [], []
    for look in looks:
        found.append(look.seen(changes, film))
        if np.isfinite(found[-1][fitted, 0]).sum() < max(LEAST_FRAMES // 2, fitted.sum() / 3):
            return None
        changes = without(changes, found[-1], look)
        rails.append(Rail.of(found[-1]))
    paths = [
        rail.places(_bridged(rail.coordinates(places), film))[fitted]
        for rail, places in zip(rails, found, strict=True)
    ]
    unexplained = unexplained[fitted]
    sprites: dict[int, Sprite] = {}
    # Each picture is fitted to what the others leave, and at first to all that is far from them.
    for k in [*range(len(looks))] * min(2, len(looks)):
        target = unexplained
        for other, look in enumerate(looks):
            if other != k and other in sprites:
                target = target - sprites[other].changes(paths[other], background)
            elif other != k:
                target = without(target, paths[other], look)
        whole = np.isfinite(found[k][fitted, 0])
        sprites[k] = Sprite.of(target, background, paths[k], whole, looks[k].radius)
    return Objects(background, list(map(Thing, looks, rails, sprites.values())))


def _refitted(scene: Scene, film: Film) -> Scene:
    everything = np.ones(len(film.t), bool)
    if isinstance(scene, Turning):
        return Turning.of(film, everything)
    if isinstance(scene, Arm):
        return Arm.of(film, everything) or scene
    looks = [thing.look for thing in scene.things]
    return _drawn(scene.background, looks, film, everything) or scene


def _bridged(coordinates: np.ndarray, film: Film) -> np.ndarray:
    """With straight lines across the frames in which a thing is hidden."""
    frames, bridged = np.arange(len(film.t)), np.zeros_like(coordinates)
    for k, values in enumerate(coordinates.T):
        if (seen := np.isfinite(values)).any():
            bridged[:, k] = np.interp(frames, frames[seen], values[seen])
    return bridged


def _error(scene: Scene, film: Film, fitted: np.ndarray) -> float:
    return _relative(scene.decode(_bridged(scene.encode(film), film)[~fitted]), film, fitted)


def _linear_error(film: Film, fitted: np.ndarray) -> float:
    """Of the mean of the two frames that are nearest in the linear features."""
    features = of_images(film.frames[None], None).values[0]
    nearest = KDTree(features[fitted]).query(features[~fitted], 2)[1]
    return _relative(film.frames[fitted][nearest].mean(1), film, fitted)


def _relative(redrawn: np.ndarray, film: Film, fitted: np.ndarray) -> float:
    """Without the worst tenth of the frames, in which a hand may be letting the thing go."""
    truth = film.frames[~fitted]
    error, by_mean = (
        np.square(guess - truth).mean((1, 2, 3)) for guess in (redrawn, film.frames[fitted].mean(0))
    )
    usual = error <= np.quantile(error, 0.9)
    return float(error[usual].sum() / max(by_mean[usual].sum(), 1e-12))
