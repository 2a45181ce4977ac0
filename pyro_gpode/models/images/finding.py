"""Fit the scenes of a camera's film, each to what redraws frames that were kept back best."""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import torch

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.data.uneven import stretches
from pyro_gpode.models.images.arms import Arm
from pyro_gpode.models.images.base import Scene, bridged
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.following import Look, distances
from pyro_gpode.models.images.rails import Rail
from pyro_gpode.models.images.scenes import Objects, Thing, Turning, without
from pyro_gpode.models.images.sprites import Sprite

SURVEYED_FRAMES, LEAST_FRAMES, KEPT_BACK = 300, 16, 4
"""Scenes are compared on the first frames, of which every fourth is kept back."""

MOST_OBJECTS, LARGEST = 3, 0.25
"""The second is a radius, as a share of the frame's longer side."""

CLEAR_GAIN = 0.7
"""A further object must cut the error to this share."""

MISSED = 0.9
"""A first object that leaves more is none, and no further one is looked for."""

NOTHING_TO_FOLLOW = "Nothing can be followed in these frames. Leave --follow out, or raise --size."

EXTREME = 0.1
"""A bright object leaves this low quantile of a pixel alone, even where it often rests."""


def tracked_scenes(data: Sequences, follow: str) -> list[Scene]:
    """Those that `follow` allows and that can be fitted, from the one that redraws best."""
    lengths = np.isfinite(data.t).sum(1).clip(max=SURVEYED_FRAMES)
    owners = np.flatnonzero(lengths.cumsum() <= SURVEYED_FRAMES)
    surveyed = stretches(data[owners], owners, 0 * owners, lengths[owners])
    if surveyed.observed.sum() < LEAST_FRAMES:
        return []
    film = Film.from_data(surveyed)
    if not np.ptp(film.frames, axis=0).any():
        return []
    if film.camera_moves:
        warnings.warn(
            "The camera seems to move, so no object can be followed, and forecasts will be poor. "
            "Film from a stand, or stabilize the clip first.",
            stacklevel=1,
        )
        return []
    fitted = np.arange(len(film.t)) % KEPT_BACK != KEPT_BACK // 2
    scenes = [
        None if follow == "angle" else _best_objects(film, fitted),
        Arm.from_film(film, fitted),
        None if follow == "objects" else Turning.from_film(film, fitted),
    ]
    ranked = sorted(filter(None, scenes), key=lambda scene: _error(scene, film, fitted))
    return [_refitted(scene, Film.from_data(data, scene.background)) for scene in ranked]


def _best_objects(film: Film, fitted: np.ndarray) -> Objects | None:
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
    return best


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
        look = Look.from_changes(changes, sign)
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
        rails.append(Rail.through(found[-1]))
    paths = [
        rail.places(torch.tensor(bridged(rail.coordinates(places))[fitted])).numpy()
        for rail, places in zip(rails, found, strict=True)
    ]
    unexplained = unexplained[fitted]
    sprites: dict[int, Sprite] = {}
    # Each picture is fitted to what the others leave, and at first to all that is far from them.
    for k in [*range(len(looks))] * min(2, len(looks)):
        target = unexplained
        for other, look in enumerate(looks):
            if other != k and other in sprites:
                path = torch.tensor(paths[other], dtype=torch.float32)
                target = target - sprites[other].changes(path, background).numpy()
            elif other != k:
                target = without(target, paths[other], look)
        whole = np.isfinite(found[k][fitted, 0])
        sprites[k] = Sprite.fitted(target, background, paths[k], whole, looks[k].radius)
    return Objects(background, list(map(Thing, looks, rails, sprites.values())))


def _refitted(scene: Scene, film: Film) -> Scene:
    everything = np.ones(len(film.t), bool)
    if isinstance(scene, Turning):
        return Turning.from_film(film, everything)
    if isinstance(scene, Arm):
        return Arm.from_film(film, everything) or scene
    assert isinstance(scene, Objects)
    looks = [thing.look for thing in scene.things]
    return _drawn(scene.background, looks, film, everything) or scene


def _error(scene: Scene, film: Film, fitted: np.ndarray) -> float:
    return _relative(scene.decode(bridged(scene.encode(film))[~fitted]), film, fitted)


def _relative(redrawn: np.ndarray, film: Film, fitted: np.ndarray) -> float:
    """Without the worst tenth of the frames, in which a hand may be letting the thing go."""
    truth = film.frames[~fitted]
    error, by_mean = (
        np.square(guess - truth).mean((1, 2, 3)) for guess in (redrawn, film.frames[fitted].mean(0))
    )
    usual = error <= np.quantile(error, 0.9)
    return float(error[usual].sum() / max(by_mean[usual].sum(), 1e-12))
