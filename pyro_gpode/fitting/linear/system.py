"""`dz = (A z + B u + c) dt + L dB`, whose first coordinates are the channels. Time is in rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

NEW_DECAY, NEW_COUPLING = 0.3, 0.1
"""Per row, and as a share of each other coordinate's shock."""


@dataclass(frozen=True)
class LinearSystem:
    drift: np.ndarray
    """`A`."""
    forcing: np.ndarray
    """`B` and then `c`: `(state, input + 1)`."""
    root: np.ndarray
    """`L`, a lower triangle."""
    noise: np.ndarray
    """The standard deviation of each channel's observation noise."""

    @property
    def size(self) -> int:
        return len(self.drift)

    @property
    def fastest_rate(self) -> float:
        return float(abs(np.linalg.eigvals(self.drift)).max())

    @property
    def parameters(self) -> int:
        """How many numbers matter, once the basis of the hidden states is discounted."""
        channels = len(self.noise)
        return 2 * self.size * channels + channels * (channels + 1) // 2 + self.forcing.size

    def enlarged(self) -> LinearSystem:
        """With one more hidden state, which barely acts on the others yet."""
        drift, root = np.pad(self.drift, (0, 1)), np.pad(self.root, (0, 1))
        drift[-1, -1], root[-1, -1] = -NEW_DECAY, np.sqrt(2 * NEW_DECAY)
        drift[:-1, -1] = NEW_COUPLING * np.linalg.norm(self.root, axis=1)
        return LinearSystem(drift, np.pad(self.forcing, [(0, 1), (0, 0)]), root, self.noise)

    def whitened(self, states: np.ndarray) -> tuple[LinearSystem, np.ndarray]:
        """The same system and `(row, state)`, with hidden coordinates that are standardized and
        uncorrelated with the channels. The filter's prior and the GP's lengthscales assume that."""
        channels, centre = len(self.noise), states.mean(0)
        # The filter's means vary less than the states do, by about a row's noise.
        spread = (
            np.atleast_2d(np.cov(states.T)) + self.root @ self.root.T + 1e-10 * np.eye(self.size)
        )
        basis = np.linalg.inv(np.linalg.cholesky(spread))
        basis[:channels] = np.eye(channels, self.size)
        shift = -basis @ centre
        shift[:channels] = 0
        return self.transformed(basis, shift), states @ basis.T + shift

    def in_chain(self) -> LinearSystem:
        """With the hidden coordinates turned so that the rate of state `i` depends on no state past
        `i + channels`. Each rate but the last few then defines a hidden state, as a position's
        defines its velocity."""
        channels, system = len(self.noise), self
        for first in range(channels, self.size, channels):
            basis = np.eye(self.size)
            rates = system.drift[first - channels : first, first:]
            basis[first:, first:] = np.linalg.qr(rates.T, "complete").Q.T
            system = system.transformed(basis, np.zeros(self.size))
        return system

    def transformed(self, basis: np.ndarray, shift: np.ndarray) -> LinearSystem:
        """In the coordinates `basis @ z + shift`."""
        drift, forcing = basis @ self.drift @ np.linalg.inv(basis), basis @ self.forcing
        forcing[:, -1] -= drift @ shift
        return LinearSystem(drift, forcing, lower_root(basis @ self.root), self.noise)


def lower_root(factor: np.ndarray) -> np.ndarray:
    """A lower triangle with the same `factor @ factor.T`, even if that is singular."""
    return np.linalg.qr(factor.T).R.T
