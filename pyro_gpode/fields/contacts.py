"""Walls, and collisions between like objects: a known part of the field, made of stiff springs.

A bounce takes less time than lies between two frames. A GP that is fitted to the frames rounds it
off, and lets paths through the wall.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

STEPS_PER_CONTACT = 4
"""Solver steps in the time that one bounce takes."""


@dataclass(frozen=True)
class Contacts:
    """In the model's units. A place `x` touches a wall where `normal . x` passes its edge."""

    normals: np.ndarray
    """`(wall, 2)`."""
    edges: np.ndarray
    reach: float
    """The distance at which two objects touch, or 0 if they pass each other."""
    duration: float
    """Of a bounce."""
    restitution: float
    """The share of its speed that an object keeps."""

    @property
    def slack(self) -> float:
        """The uncertainty about where a contact lies. A fast object sinks deeper into a spring than
        a slow one, and so turns at another place, by about this much."""
        return self.duration / 5

    def acceleration(self, places: Tensor, speeds: Tensor, shifts: Tensor) -> Tensor:
        """It and the first two are `(..., object, 2)`. `shifts`, `(..., 1, wall + 1)`, move each
        wall and then the reach by so many times the `slack`."""
        normals, edges = (torch.as_tensor(part).to(places) for part in (self.normals, self.edges))
        edges, reach = (
            edges + self.slack * shifts[..., :-1],
            self.reach + self.slack * shifts[..., -1:],
        )
        total = -self._push(places @ normals.T - edges, speeds @ normals.T) @ normals
        if not self.reach:
            return total
        # One row for each pair, with 1 at its first object and -1 at its second.
        identity = torch.eye(places.shape[-2]).to(places)
        first, second = identity[torch.triu_indices(len(identity), len(identity), 1)]
        pairs = first - second
        apart = pairs @ places
        distance = (apart.square().sum(-1, keepdim=True) + 1e-12).sqrt()
        closing = -(apart * (pairs @ speeds)).sum(-1, keepdim=True) / distance
        return total + pairs.T @ (self._push(reach - distance, closing) * apart / distance) / 2

    def _push(self, depth: Tensor, closing: Tensor) -> Tensor:
        """A damped spring that swings for half a period."""
        damping = -math.log(self.restitution) / self.duration
        stiffness = (math.pi / self.duration) ** 2 + damping**2
        return (stiffness * depth + 2 * damping * closing) * (depth > 0)
