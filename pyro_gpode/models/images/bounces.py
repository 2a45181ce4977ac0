"""Find walls and collisions from the sudden changes in objects' speeds."""

from __future__ import annotations

import numpy as np

from pyro_gpode.fields.contacts import Contacts

SUDDEN, LEAST_KICK = 6.0, 0.08
"""A change of speed is sudden at so many times the usual one, and at this share of the speed."""

DIRECTIONS, ALIGNED = 72, 0.99
"""So many normals are tried, and a kick belongs to one if their cosine exceeds the second."""

LEAST_BOUNCES, LEAST_SHARE = 3, 0.015
"""A wall has to explain so many kicks, and this share of all of them."""

MOST_LASTING = 0.4
"""Of the kicks, those that two more follow at once."""

DURATION = 0.5
"""Of a bounce, in the usual time between frames."""


def find_contacts(places: np.ndarray, t: np.ndarray) -> tuple[Contacts, np.ndarray] | None:
    """The contacts, if there are any, and `(sequence, time, object)`: the rows beside a kick.

    `places` is `(sequence, time, object, 2)`, with NaN where unknown.
    """
    gaps = np.diff(t)[..., None, None]
    gaps = np.where(gaps > 0, gaps, np.nan)
    speeds, spans = np.diff(places, axis=1) / gaps, (gaps[:, 1:] + gaps[:, :-1]) / 2
    changes = np.diff(speeds, axis=1)
    if np.isfinite(changes).sum() < 10 * LEAST_BOUNCES:
        return None
    steady = np.nanmedian(changes / spans, (0, 1, 2))  # such as gravity
    kicks = changes - steady * spans
    sizes, speed = np.linalg.norm(kicks, axis=-1), np.nanmean(np.linalg.norm(speeds, axis=-1))
    is_kicked = sizes > max(SUDDEN * np.nanmedian(sizes), LEAST_KICK * speed)
    # A bounce shows in two rows at most. Longer runs come from a force that lasts.
    lasting = is_kicked[:, :-2] & is_kicked[:, 1:-1] & is_kicked[:, 2:]
    if is_kicked.sum() < max(LEAST_BOUNCES, lasting.sum() / MOST_LASTING):
        return None
    duration = DURATION * float(np.nanmedian(gaps))
    inner, kick = places[:, 1:-1], kicks[is_kicked]
    within = np.linalg.norm(kick, axis=1) * np.broadcast_to(spans[..., 0], sizes.shape)[is_kicked]
    within += 0.2 * speed * duration  # an object is no further than this from what kicked it
    known = places[np.isfinite(places).all(-1)]
    normals, edges, by_wall = _walls(known, inner[is_kicked], kick, within)
    reach = _reach(inner, is_kicked, kick, within)
    if not (len(edges) or reach):
        return None
    restitution, pace = 1.0, speed / 2
    if len(edges):
        rows = np.argwhere(is_kicked)[by_wall >= 0]
        free = speeds - steady * (t[:, 1:] + t[:, :-1])[..., None, None] / 2
        at = steady * t[rows[:, 0], rows[:, 1] + 1, None]
        restitution, pace = _rebound(free, at, rows, normals[by_wall[by_wall >= 0]]) or (1.0, pace)
    # A spring gives way, so it begins before the place at which a hard bounce would turn.
    early = pace * duration / 2
    contacts = Contacts(
        normals, edges - early, reach and reach + 1.4 * early, duration, restitution
    )
    return contacts, np.pad(is_kicked, [(0, 0), (1, 1), (0, 0)])


def _walls(
    everywhere: np.ndarray, places: np.ndarray, kicks: np.ndarray, within: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One by one, the lines around all places that explain most kicks; and each kick's, or -1."""
    angles = 2 * np.pi * np.arange(DIRECTIONS) / DIRECTIONS
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    edges = np.quantile(everywhere @ normals.T, 1 - 2e-4, axis=0)
    cosines = -(kicks @ normals.T) / np.linalg.norm(kicks, axis=1, keepdims=True)
    merits = (cosines - ALIGNED).clip(0) * (edges - places @ normals.T < within[:, None])
    chosen: list[int] = []
    owners = np.full(len(kicks), -1)
    while True:
        best = merits[owners < 0].sum(0).argmax()
        explained = (merits[:, best] > 0) & (owners < 0)
        if explained.sum() < max(LEAST_BOUNCES, LEAST_SHARE * len(kicks)):
            return normals[chosen], edges[chosen], owners
        owners[explained] = len(chosen)
        chosen.append(best)


def _reach(
    places: np.ndarray, is_kicked: np.ndarray, kicks: np.ndarray, within: np.ndarray
) -> float:
    """The least distance between objects, if they are kicked apart there, and otherwise 0."""
    apart = places[:, :, :, None] - places[:, :, None]
    distances = np.linalg.norm(apart, axis=-1)
    distances[~(distances > 0)] = np.inf
    if np.isinf(distances).all():
        return 0.0
    least = np.quantile(distances[np.isfinite(distances)], 1e-3)
    along = np.vecdot(apart[is_kicked], kicks[:, None]) / np.linalg.norm(kicks, axis=1)[:, None]
    is_near = distances[is_kicked] < least + 2 * within[:, None]
    explained = (is_near & (along > 0.9 * distances[is_kicked])).any(1).sum()
    return float(least) if explained >= max(LEAST_BOUNCES, 3 * LEAST_SHARE * len(kicks)) else 0.0


def _rebound(
    free: np.ndarray, at: np.ndarray, rows: np.ndarray, normals: np.ndarray
) -> tuple[float, float] | None:
    """The restitution, and the mean speed into a wall, from the speeds either side of the kicks.

    `free` are the speeds less what the steady force has added, and `at` is that at the kicks.
    """
    sequence, row, which = rows.T
    padded = np.pad(free, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    before, after = (np.vecdot(padded[sequence, row + k, which] + at, normals) for k in (0, 3))
    bounced = (before > 0) & (after < 0)
    if not bounced.any():
        return None
    restitution = np.median(-after[bounced] / before[bounced]).clip(0.05, 1)
    return float(restitution), float(before[bounced].mean())
