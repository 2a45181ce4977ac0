"""What RK4 steps do to a linear SDE, in closed form and with gradients."""

import numpy as np

Array = np.ndarray


class LinearSteps:
    """Of `dz = (drift z + forcing u) dt + root dB`, one for each of the `lengths`.

    A step's transition is the first five terms of the matrix exponential. `early_shares` says how
    much of each step's noise enters before it.
    """

    def __init__(
        self, lengths: Array, early_shares: Array, drift: Array, forcing: Array, root: Array
    ) -> None:
        self.forcing, self.root, identity = forcing, root, np.eye(len(drift))
        self.lengths = lengths[:, None, None]
        self.early = self.lengths * early_shares[:, None, None]
        self.scaled = self.lengths * drift
        self.horner = [identity / 24]
        for coefficient in (1 / 6, 1 / 2, 1, 1):
            self.horner.append(coefficient * identity + self.scaled @ self.horner[-1])
        self.held, self.transitions = self.horner[-2:]
        self.responses = self.lengths * self.held @ forcing
        self.carried = self.transitions @ root
        late = (self.lengths - self.early) * (root @ root.T)
        self.noises = self.early * self.carried @ self.carried.mT + late

    def pull_back(
        self, by_transitions: Array, by_responses: Array, by_noises: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients by the drift, the forcing and the root."""
        by_carried = 2 * self.early * by_noises @ self.carried
        by_root = 2 * (self.lengths - self.early) * by_noises @ self.root
        by_root += self.transitions.mT @ by_carried
        by_term = by_transitions + by_carried @ self.root.T
        by_scaled = np.zeros_like(self.scaled)
        for inner in reversed(self.horner[:-1]):
            by_scaled += by_term @ inner.mT
            by_term = self.scaled.mT @ by_term
            if inner is self.held:
                by_term += self.lengths * by_responses @ self.forcing.T
        by_forcing = self.lengths * self.held.mT @ by_responses
        return (self.lengths * by_scaled).sum(0), by_forcing.sum(0), by_root.sum(0)
