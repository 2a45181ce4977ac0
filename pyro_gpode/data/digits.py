"""The built-in data set: MNIST threes that turn clockwise. See `threes.LICENSE` for the credit."""

from importlib.resources import files

import numpy as np
from scipy.ndimage import rotate

from pyro_gpode.data.sequences import Sequences

FRAMES_PER_TURN = 16


def threes() -> np.ndarray:
    """The 500 upright digits, `(500, 28, 28)` uint8, in a fixed shuffled order."""
    with (files("pyro_gpode.data") / "threes.npz").open("rb") as file:
        return np.random.default_rng(0).permutation(np.load(file)["images"])


def turning(images: np.ndarray, turns: int = 1, upright: bool = False, seed: int = 0) -> Sequences:
    """Turn each uint8 image clockwise, frame k at time k, from a random one of the 16 angles."""
    angles = -360 / FRAMES_PER_TURN * np.arange(FRAMES_PER_TURN)
    views = np.stack([rotate(images, a, axes=(1, 2), reshape=False, order=1) for a in angles], 1)
    count = len(images)
    start = np.random.default_rng(seed).integers(1 if upright else FRAMES_PER_TURN, size=(count, 1))
    frames = (start + np.arange(turns * FRAMES_PER_TURN)) % FRAMES_PER_TURN
    return Sequences(views[np.arange(count)[:, None], frames])


def rotating_digits(split: str = "train", turns: int = 1, upright: bool = False) -> Sequences:
    """The 360 `train`, 40 `test` or 100 `validation` sequences, which share no digit.

    Args:
        split: `"train"`, `"test"` or `"validation"`.
        turns: How many whole turns of 16 frames each sequence has.
        upright: Begin each with the digit upright, and not at a random angle.
    """
    start, stop = {"train": (0, 360), "test": (360, 400), "validation": (400, 500)}[split]
    return turning(threes()[start:stop], turns, upright, seed=start)


def errors_by_turn(mean: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The papers' measure: the squared error over each whole turn, given frames included."""
    return ((mean - truth) ** 2).mean((0, 2, 3)).reshape(-1, FRAMES_PER_TURN).mean(1)
