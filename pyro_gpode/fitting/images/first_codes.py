"""The ways of reading frames as codes that are worth a trial: those that redraw the frames well."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fitting.defaults.features import of_images
from pyro_gpode.fitting.defaults.refusals import codes_asked
from pyro_gpode.fitting.images.first_networks import LONG_STEPS, STEPS, learned_scene
from pyro_gpode.models.images.alike import Alike, Finder
from pyro_gpode.models.images.base import Scene, bridged, some_of
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.models.images.film import Film
from pyro_gpode.models.images.finding import tracked_scenes
from pyro_gpode.models.images.learned import LearnedCoding
from pyro_gpode.models.images.projected import Projected, slowest_features
from pyro_gpode.models.images.rails import on_its_curve
from pyro_gpode.models.images.spinning import Spinning
from pyro_gpode.models.own_modules import evaluating
from pyro_gpode.runtime import progress
from pyro_gpode.settings import Settings

SURVEYED_FRAMES, DRAWN_FRAMES, MOST_FRAMES = 500, 4000, 10_000
"""Variants of a scene are compared on so many frames, its pictures come from so many, and its
features from so many."""

MOST_FEATURES = 4

WORTH_MORE_CODES, MISFIT_PER_CODE = 1.4, 0.008
"""The field of more codes is harder to learn. So they have to divide the misfit by the first, and
are only tried while it is above the second times their present number."""

LEARNED_SIZES = 3, 6, 12
"""More codes than a system needs do less harm than too few, which fold a circle onto itself."""

OWN_ZEROS = 0.25
"""A share of a code's variance that lies between the sequences."""

CLOSE = 0.02
"""Of the mean image's error. Scenes that differ by less redraw the frames equally well."""

USELESS = 0.7

BEHIND = 0.15
"""A scene whose misfit is so far behind the best cannot make that up by its forecasts."""

MANY_SEQUENCES = 16
"""The tracker is slow, so with more it is tried only if no other scene comes close."""

Way = tuple[Scene | None, Callable[[Sequences], Scene | None]]
"""A scene, and the function that fits its like to other frames."""


@dataclass(frozen=True, eq=False)
class FirstGuess:
    coding: Coding
    misfit: float
    refit: Callable[[Sequences], Scene | None]
    """The same kind of scene, for more frames."""
    is_trained_long: bool = False


def first_guesses(data: Sequences, unseen: Sequences, settings: Settings) -> list[FirstGuess]:
    """Fitted to `data`, and ordered by how well they redraw the `unseen` frames."""
    data = _about(data, MOST_FRAMES)
    if not np.nanmax(np.fmax.reduce(data.y, (0, 1)) - np.fmin.reduce(data.y, (0, 1))) > 0:
        return []
    follow, unseen, guesses = settings.follow, _about(unseen, SURVEYED_FRAMES), []

    def consider(found: Iterator[Way]) -> None:
        for scene, refit in found:
            if scene is not None:
                coding = Coding.from_scene(scene, data, settings.content)
                guesses.append(FirstGuess(coding, coding.misfit(unseen), refit))

    if follow in ("auto", "objects"):
        consider(_alike(data, settings.content))
    if follow in ("auto", "angle") and settings.content not in (0, 1):  # a plane takes two
        spinning = partial(_spinning, most_appearance=settings.content)
        consider(iter([(spinning(data), spinning)]))
    if follow in ("auto", "features"):
        consider(_projected(data))
    is_unmatched = min((guess.misfit for guess in guesses), default=1) > BEHIND
    is_wanted = follow != "features" and (len(data) < MANY_SEQUENCES or is_unmatched)
    if is_wanted and (is_unmatched or not progress.is_late(progress.PROPOSING)):
        scenes = tracked_scenes(data, follow)
        consider((scene, partial(_tracked, follow=follow, kind=type(scene))) for scene in scenes)
    guesses.sort(key=lambda guess: guess.misfit)
    return [guess for guess in guesses if guess.misfit < guesses[0].misfit + BEHIND]


def learned_guesses(data: Sequences, unseen: Sequences, settings: Settings) -> list[FirstGuess]:
    """With ever more codes, for as long as the error of redrawing is large and halves.

    Codes that the motion does not need take up how a sequence looks. So if the first few redraw
    well and have other zeros in each sequence, a single one is tried too.
    """

    def trained(size: int, turn: int) -> FirstGuess:
        with progress.step(1 - 0.5**turn, 1 - 0.5 ** (turn + 1)):  # any may be the last
            return _of_networks(data, unseen, size, STEPS, settings)

    guesses: list[FirstGuess] = []
    for turn, size in enumerate(sizes := _sizes(data, settings)):
        guess = trained(size, turn)
        gain = guesses[-1].misfit / max(guess.misfit, 1e-12) if guesses else math.inf
        if gain > WORTH_MORE_CODES:
            guesses = [*guesses, guess] if gain < WORTH_MORE_CODES**2 else [guess]
        is_enough = guess.misfit < size * MISFIT_PER_CODE
        if is_enough and size == sizes[0] < sizes[-1] and has_own_zeros(guess.coding, data):
            single = trained(1, turn + 1)
            return [single if single.misfit < WORTH_MORE_CODES * guess.misfit else guess]
        if is_enough or gain < WORTH_MORE_CODES**2 or progress.is_late(progress.PROPOSING):
            break
    return guesses


def long_trained_guess(
    data: Sequences, unseen: Sequences, size: int, settings: Settings
) -> FirstGuess:
    return replace(_of_networks(data, unseen, size, LONG_STEPS, settings), is_trained_long=True)


def _of_networks(
    data: Sequences, unseen: Sequences, size: int, steps: int, settings: Settings
) -> FirstGuess:
    scene = learned_scene(data, size, steps, settings)
    coding = LearnedCoding.from_scene(scene, data, None)
    misfit = coding.misfit(_about(unseen, SURVEYED_FRAMES))
    progress.tell(f"  networks with {size} codes miss {misfit:.1%} of what changes in the frames")
    return FirstGuess(coding, misfit, partial(_same, scene))


def has_own_zeros(coding: Coding, data: Sequences) -> bool:
    """Whether some code swings around another value in each sequence."""
    codes = coding.read(_about(data, 3 * SURVEYED_FRAMES)).codes
    return bool((np.nanmean(codes, 1).var(0) > OWN_ZEROS * np.nanvar(codes, (0, 1))).any())


def _sizes(data: Sequences, settings: Settings) -> tuple[int, ...]:
    size = codes_asked(settings)
    if not isinstance(settings.encoder, nn.Module):
        return (size,) if size else LEARNED_SIZES
    frames = Film.from_data(_about(data, SURVEYED_FRAMES)).frames[:2]
    with torch.no_grad(), evaluating(settings.encoder):
        like = next(settings.encoder.parameters(), torch.zeros(()))
        width = settings.encoder(torch.tensor(frames).to(like))[0].shape[-1]
    if size and size > width:
        raise UsageError(
            f"--latent-dim {settings.latent_dim} asks for {size} codes, but the encoder gives "
            f"{width}. Leave --latent-dim out."
        )
    return (size or width,)


def _same(scene: Scene, data: Sequences) -> Scene:
    return scene


def _alike(data: Sequences, most_appearance: int | None) -> Iterator[Way]:
    """Of those that redraw about best, the one with the fewest objects and the smoothest codes."""
    film, trials = Film.from_data(_about(data, SURVEYED_FRAMES)), []
    for finder in Finder.all_for(Film.from_data(data)):
        places = finder.places(film)
        # Third differences are mostly noise.
        moves, jerks = (
            abs(np.diff(places, k, axis=0))[film.owners[k:] == film.owners[:-k]] for k in (1, 3)
        )
        roughness = float(np.nansum(jerks) / max(np.nansum(moves), 1e-9))
        for by_sprite in (True, False):
            if scene := Alike.from_film(film, finder, places, by_sprite, most_appearance):
                misfit = _misfit(scene, film, places.reshape(len(places), -1))
                trials.append((misfit, finder.count, roughness, finder, by_sprite))
    least = min((trial[0] for trial in trials), default=1)
    if least > USELESS:
        return
    close = (trial for trial in trials if trial[0] < least + CLOSE)
    finder, by_sprite = min(close, key=lambda trial: (*trial[1:3], trial[0]))[3:]

    def fit(frames: Sequences) -> Scene | None:
        film = Film.from_data(_about(frames, DRAWN_FRAMES), finder.background)
        return Alike.from_film(film, finder, finder.places(film), by_sprite, most_appearance)

    def on_rail(frames: Sequences, free: Scene | None = None) -> Scene | None:
        free = free or fit(frames)
        return free and on_its_curve(free, Film.from_data(frames, free.background))

    yield (fitted := fit(data)), fit
    if fitted is not None and finder.count == 1:
        yield on_rail(data, fitted), on_rail


def _spinning(data: Sequences, most_appearance: int | None) -> Scene | None:
    film = Film.from_data(data)
    return (
        Spinning.from_film(film, most_appearance)
        if (np.diff(film.owners) == 0).sum() >= 8
        else None
    )


def _projected(data: Sequences) -> Iterator[Way]:
    """The fewest slow features that redraw about best, and the components of blurred frames."""
    film = Film.from_data(data)
    surveyed, slowest = Film.from_data(_about(data, 3 * SURVEYED_FRAMES)), slowest_features(film)
    sizes = range(1, min(MOST_FEATURES, slowest.shape[1]) + 1)
    scenes = (Projected.from_film(surveyed, slowest[:, :k]) for k in sizes)
    misfits = [_misfit(scene, surveyed, scene.encode(surveyed)) for scene in scenes]
    count = 1 + int(np.argmax(np.less(misfits, min(misfits) + CLOSE)))

    def slow(more: Sequences) -> Scene:
        return Projected.from_film(Film.from_data(more), slowest[:, :count])

    yield slow(data), slow
    blurred = of_images(surveyed.frames[None], None)
    if blurred.complete and (projection := blurred.projection) is not None:

        def wide(more: Sequences) -> Scene:
            return Projected.from_film(Film.from_data(more), projection.astype(np.float32))

        yield wide(data), wide


def _tracked(data: Sequences, follow: str, kind: type) -> Scene | None:
    return next((scene for scene in tracked_scenes(data, follow) if type(scene) is kind), None)


def _misfit(scene: Scene, film: Film, codes: np.ndarray) -> float:
    filled = bridged(codes)
    left = film.frames - scene.decode(filled, film.by_stretch(scene.appearance(film, filled))).clip(
        0, 1
    )
    left -= film.by_stretch(left)  # the content will hold what stays put
    return float(np.square(left).mean() / film.frames.var(0).mean().clip(1e-12))


def _about(data: Sequences, frames: int) -> Sequences:
    """About so many frames: whole sequences from all over the data, or the end of a long one."""
    some = data[some_of(len(data), -(-frames * len(data) // data.observed.sum()))]
    return some.packed(some.observed & (some.observed[:, ::-1].cumsum(1)[:, ::-1] <= frames))
