"""What all scenes have in common. A scene is a first guess of how frames and codes correspond."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pyro_gpode.models.images.film import Film

FRAMES_AT_ONCE = 2048


class Scene:
    """It reads a few codes from each frame, and draws the frame again from those.

    A subclass is a frozen dataclass of arrays, and gives `names`, `encode` and `draw`.
    """

    background: np.ndarray
    """`(colour, height, width)`."""

    @property
    def names(self) -> list[str]:
        """Of the codes."""
        raise NotImplementedError

    @property
    def description(self) -> str:
        raise NotImplementedError

    @property
    def like_objects(self) -> int:
        """If the codes are the places of objects that cannot be told apart, how many."""
        return 0

    @property
    def is_phase(self) -> bool:
        """Whether the code is an angle that counts from anywhere, so only its changes matter."""
        return False

    @property
    def is_loop(self) -> bool:
        """Whether the code is an angle in radians, which looks the same after a whole turn."""
        return False

    @property
    def followed(self) -> list[tuple[int, float]]:
        """For each object that has a place, its first code and how far it strays from that."""
        return []

    def encode(self, film: Film) -> np.ndarray:
        """`(frame, code)`, NaN where an object is hidden."""
        raise NotImplementedError

    def appearance(self, film: Film, codes: np.ndarray) -> np.ndarray:
        """`(frame, look)`: what each frame says of how its sequence looks."""
        return np.zeros((len(codes), 0), np.float32)

    def draw(self, codes: Tensor, appearance: Tensor) -> Tensor:
        """`(frame, colour, height, width)`."""
        raise NotImplementedError

    def places(self, codes: np.ndarray) -> list[np.ndarray]:
        """The row and column, `(..., 2)`, of each object that is `followed`."""
        return []

    def decode(self, codes: np.ndarray, appearance: np.ndarray | None = None) -> np.ndarray:
        """As `draw`, in NumPy."""
        appearance = np.zeros((len(codes), 0)) if appearance is None else appearance
        parts = (
            torch.tensor(a, dtype=torch.float32).split(FRAMES_AT_ONCE) for a in (codes, appearance)
        )
        return torch.cat([self.draw(*some) for some in zip(*parts, strict=True)]).numpy()


def like(array: np.ndarray, tensor: Tensor) -> Tensor:
    """A scene's array, with the type and the device of the tensor."""
    return torch.as_tensor(array).to(tensor)


def principal_axes(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` axes of the rows, `(axis, column)`, and the root mean square along each."""
    count = min(count, *rows.shape)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sought = min(count + 10, *rows.shape)
        _, sizes, axes = torch.svd_lowrank(torch.from_numpy(rows), sought, niter=6)
    return axes.T[:count].contiguous().numpy(), sizes[:count].numpy() / len(rows) ** 0.5


def some_of(count: int, most: int) -> np.ndarray:
    """The numbers of at most so many of `count` things, from all over them."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def bridged(codes: np.ndarray) -> np.ndarray:
    """`(frame, code)`, with straight lines across the frames in which an object is hidden."""
    frames, filled = np.arange(len(codes)), np.zeros_like(codes)
    for k, values in enumerate(codes.T):
        if (seen := np.isfinite(values)).any():
            filled[:, k] = np.interp(frames, frames[seen], values[seen])
    return filled
