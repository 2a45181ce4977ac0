"""Damped Gauss-Newton steps on the weights and the noise, with the path integrated out.

The Kalman filter whitens the innovations to `r(w)`, and `J` is the slope of its predictions by the
weights. With the prior `w ~ N(0, S)`, a step of Levenberg (1944) and Marquardt (1963) is

    (J'J + S^-1 + damping diag(J'J)) step = J'r - S^-1 w.

At the mode, Laplace's approximation is `N(w, A^-1)` with `A = J'J + S^-1`, and its log evidence is

    log p(y | w) - w' S^-1 w / 2 - log det(S A) / 2                        (MacKay, 1992).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from pyro_gpode.fitting.laplace.noise import LEAST, Noise
from pyro_gpode.fitting.laplace.point import Point
from pyro_gpode.fitting.laplace.prior import Prior
from pyro_gpode.fitting.laplace.subsets import inverse_root
from pyro_gpode.runtime import progress

Array = np.ndarray

DAMPINGS = (0.0, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
"""Marquardt's factors on the diagonal of the curvature."""

NEW_STEP = 0.7
"""A step that promises more than this share of what a failed one did is much the same step."""

LONGEST_NOISE_STEP = 0.7
"""In logarithms. The system's noise has to fall gradually, for while it is large the likelihood
has few local optima."""

SETTLED, SETTLED_PER_VALUE = 0.03, 1e-4
"""A gain in the log posterior that ends the search."""

LARGEST_RESPONSE = 1.5
"""In posterior spreads of the weights. The quadratic form says nothing of a larger one."""

PROBES = 32

STUCK = 3.0
"""A search that ends where a full step still promises so much has not converged."""


@dataclass(frozen=True)
class Mode:
    """Where a search ended, with Laplace's approximation there."""

    point: Point
    weights_root: Array
    """Of the covariance of the flat weights, over their prior spreads."""
    noise_root: Array
    """Of that of the noise's free values."""
    log_evidence: float
    converged: bool
    unseen_process_noise: Array | None = None
    """`(output,)`: if no process noise was found, about the least that would have been."""
    quiet_lead: float = 0.0
    """By how much the fit without process noise is likelier. That is a limit of this model, which
    Laplace's Gaussian does not reach, so it belongs to the model's evidence."""
    bends: bool = False
    """Whether the weights follow the values of the program's sites, and not their free values."""

    def response(self, change: Array) -> Array:
        """How far this change of the noise moves the weights, over their prior spreads."""
        point = self.point
        above, below = (replace(point, noise=point.noise.moved(sign * change)) for sign in (1, -1))
        slope = point.prior.spreads * (above.gradient - below.gradient) / 2
        whitened = slope @ self.weights_root
        return self.weights_root @ whitened / max(1, np.linalg.norm(whitened) / LARGEST_RESPONSE)


def searched(point: Point, iterations: int, tunes: bool = True) -> Mode:
    """With `tunes`, the prior's variances and the noise of the measurements move too."""
    damping, gain, enough = 0, math.inf, SETTLED + SETTLED_PER_VALUE * len(point.measured.values)
    for done in range(iterations + 1):
        prior, flat = point.prior, point.weights
        tuned, log_mean = (
            prior.tuned(point.information, point.information_vector) if tunes else (prior, math.nan)
        )
        root = tuned.posterior(point.information, point.information_vector)[1]
        by_noise, added, curvature = noise_equations(point, tuned.spreads[:, None] * root)
        if gain < enough or done == iterations or (done and progress.is_late(progress.SEARCHING)):
            break
        noise_step = _noise_step(point.noise, by_noise, curvature, tunes)
        point, gain, damping = _with_better_weights(point, tuned, damping)
        point, noise_gain = _with_better_noise(point, noise_step, added)
        point, gain = point.looked_at_again(), gain + noise_gain
    free = point.noise.free
    noise_root = inverse_root(curvature[free][:, free])
    at_zero = point.log_likelihood - flat @ (point.gradient + point.information_vector) / 2
    # What further steps promise does not count, since far from the mode it may be anything.
    promised = np.square((tuned.spreads * point.gradient - flat / tuned.spreads) @ root).sum() / 2
    volume = np.log(noise_root.diagonal() / point.noise.prior[1][free]).sum()
    evidence = at_zero + log_mean - promised + point.noise.log_prior + volume
    if evidence > point.log_likelihood + STUCK:  # only rounding, far from the mode, can do this
        evidence = -math.inf
    root = point.prior.posterior(point.information, point.information_vector)[1]
    return Mode(point, root, noise_root, evidence, gain < enough and promised < STUCK)


def noise_equations(point: Point, root: Array) -> tuple[Array, Array, Array]:
    """For the noise's values: the gradient of the log evidence, the part of that which uncertainty
    about the weights adds, and the curvature. `root` is that of the weights' covariance.

    For the data's covariance `V`, and `P = V^-1` with the weights integrated out, the gradient by a
    value `i` is `(y' P V_i P y - tr(P V_i)) / 2`. The curvature is the average information of
    Gilmour et al. (1995), `(V_i P y)' P (V_j P y) / 2`, whose factors are the `working` variates.
    """
    noise, timeline, smoothed = point.noise, point.timeline, point.smoothed
    process_root, root_slopes = noise.process(smoothed.path.shape[1])
    variance_slopes = point.measured.slopes
    process_slopes = root_slopes @ process_root.T + process_root @ root_slopes.mT

    def by_values(by_process: Array, by_variances: Array) -> Array:
        return np.tensordot(process_slopes, by_process) + by_variances @ variance_slopes

    prediction_root = point.design @ _probed(root, len(point.design))
    added_by_process, added_by_variances, added_by_first = point.trace_gradients(prediction_root)
    added = by_values(added_by_process, added_by_variances)
    gradient = added + by_values(
        smoothed.by_process, (smoothed.smoothing_errors**2 - smoothed.precisions) / 2
    )
    firsts = None
    if point.first is not None and noise.free[noise.places[4]].any():
        first_slopes, adjoints = point.first.covariance_slopes(noise), smoothed.by_first
        by_first = (adjoints[:, :, None] * adjoints[:, None] - smoothed.first_information) / 2
        added = added + np.tensordot(added_by_first, first_slopes, 3)
        gradient += np.tensordot(added_by_first + by_first, first_slopes, 3)
        firsts = np.einsum("sijv,sj->siv", first_slopes, adjoints)

    # A larger noise acts like a push along the disturbances and the errors that the smoother found.
    slopes, early = point.steps.slopes, timeline.early_shares[:, None, None]
    by_starts = np.einsum("kji,kj->ki", slopes, smoothed.by_ends)
    gains = point.steps.noise_gains

    def pushed(adjoints: Array) -> Array:
        if gains is None:
            return np.tensordot(adjoints, process_slopes.T, 1)
        return gains @ np.tensordot((adjoints[:, None] @ gains)[:, 0], process_slopes.T, 1)

    pushes = early * slopes @ pushed(by_starts) + (1 - early) * pushed(smoothed.by_ends)
    offsets = smoothed.smoothing_errors[:, None] * variance_slopes
    working = point.columns(pushes[None], timeline.steps[None, :, None].copy(), offsets, firsts)
    explained = root.T @ (point.design.T @ working)
    curvature = (working.T @ working - explained.T @ explained) / 2

    # A variance is a square. Where the data would rather have less of it, that bends the
    # likelihood too, and so does the logarithm.
    variance_gradients, axes = np.linalg.eigh(smoothed.by_process + added_by_process)
    shrinking_axes = axes * np.sqrt((-variance_gradients).clip(0))
    of_square = (shrinking_axes.T @ root_slopes).reshape(len(gradient), -1)
    of_logarithm = (-gradient).clip(0) * _is_scale(noise) * (1 + variance_slopes.any(0))
    centre, spread = noise.prior
    curvature += 2 * of_square @ of_square.T + np.diag(of_logarithm + spread**-2)
    return gradient - (noise.values - centre) / spread**2, added, curvature


def _probed(root: Array, values: int) -> Array:
    """Fewer columns with about the same outer product (Hutchinson, 1989), where the variance that
    they carry is a small part of what so many values say of the noise."""
    if not 2 * PROBES < len(root) < values / 2:
        return root
    return root @ np.random.default_rng(0).choice([-1, 1], (len(root), PROBES)) / PROBES**0.5


def _noise_step(noise: Noise, gradient: Array, curvature: Array, tunes: bool) -> Array:
    is_at_floor = noise.is_logarithm & (noise.values <= math.log(LEAST)) & (gradient < 0)
    moving, step = noise.free & ~is_at_floor, np.zeros(len(gradient))
    if not tunes:
        moving[noise.places[0]] = moving[noise.places[4]] = False
    step[moving] = np.linalg.solve(curvature[moving][:, moving], gradient[moving])
    return step / max(1, abs(step * _is_scale(noise)).max() / LONGEST_NOISE_STEP)


def _is_scale(noise: Noise) -> Array:
    is_scale = np.ones(len(noise.values), bool)
    is_scale[noise.places[3]] = False
    return is_scale


def _with_better_noise(point: Point, step: Array, added: Array) -> tuple[Point, float]:
    """And the gain. `added` is the slope that the weights' covariance adds to the evidence."""
    before = point.log_likelihood + point.noise.log_prior
    for share in (1, 0.3, 0.1):
        trial = replace(point, noise=point.noise.moved(share * step))
        traces = added @ (trial.noise.values - point.noise.values)
        if (gain := trial.log_likelihood + trial.noise.log_prior + traces - before) > 0:
            return trial, gain
    return point, 0.0


def _with_better_weights(point: Point, prior: Prior, damping: int) -> tuple[Point, float, int]:
    """The first step that gains, from the least damped that may; its gain; and its damping."""
    spreads, flat = prior.spreads, point.weights
    information = point.information * np.outer(spreads, spreads)
    gradient = spreads * point.gradient - flat / spreads

    def score(at: Point) -> float:
        return at.fit - np.square(at.weights / spreads).sum() / 2

    before, failed = score(point), math.inf
    for level in range(max(damping - 1, 0), len(DAMPINGS)):
        root = inverse_root(information + np.diag(1 + DAMPINGS[level] * information.diagonal()))
        whitened = gradient @ root
        if whitened @ whitened > NEW_STEP * failed:
            continue
        step, failed = spreads * (root @ whitened), whitened @ whitened
        trial = replace(point.stepped(step), prior=prior)
        if (gain := score(trial) - before) > 0:
            return trial, gain, level
        if whitened @ whitened / 2 < SETTLED:
            break
    return replace(point, prior=prior), 0.0, damping
