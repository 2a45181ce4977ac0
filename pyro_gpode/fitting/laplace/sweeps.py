"""Kalman's filter and de Jong's (1989) smoother for linearized steps, compiled.

`filtered` and `smoothed` integrate the path out. The two others carry whole columns of derivatives
through the same gains. That gives the Schur complement of the path in the Gauss-Newton matrix, in
a time that is linear in the rows, and also where there is no process noise.

`layout` is a `Timeline`'s steps, early shares, first nodes, and the measurements' nodes and rows.
A measurement sees its row times the state.
"""

from typing import Any

import numpy as np

from pyro_gpode.solvers.fused.runtime import entry, inner

Array = np.ndarray


@inner
def _product(left: Array, right: Array, out: Array) -> None:
    for i in range(left.shape[0]):
        for p in range(right.shape[1]):
            out[i, p] = 0
        for j in range(left.shape[1]):
            factor = left[i, j]
            for p in range(right.shape[1]):
                out[i, p] += factor * right[j, p]


@inner
def _add(source: Array, factor: float, target: Array) -> None:
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            target[i, j] += factor * source[i, j]


@inner
def _add_outer(left: Array, right: Array, factor: float, target: Array) -> None:
    for i in range(len(left)):
        scaled = factor * left[i]
        for j in range(len(right)):
            target[i, j] += scaled * right[j]


@inner
def _dot(left: Array, right: Array) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@entry
def filtered(
    layout: Any, steps: Any, first: Any, process_noise: Any, y: Array, noise: Array
) -> Any:
    """Each measurement's innovation, its variance and its gain, and the moments before each step.

    `first` holds the mean and the covariance with which each sequence begins. `process_noise` holds
    that noise's covariance, `(node or 1, state, state)`, whether the state jumps at each
    node, and the covariance of a jump.
    """
    processes, has_jump, jump = process_noise
    lengths, early, is_first, nodes, rows = layout
    path, ends, slopes = steps
    count, size = path.shape
    innovations, variances, gains = np.empty(len(y)), np.empty(len(y)), np.empty((len(y), size))
    means, covariances = np.zeros((count + 1, size)), np.zeros((count + 1, size, size))
    half, j, sequence = np.empty((size, size)), 0, 0
    for k in range(count):
        mean, covariance = means[k], covariances[k]
        if is_first[k]:
            for i in range(size):
                mean[i] = first[0][sequence, i]
            _add(first[1][sequence], 1.0, covariance)
            sequence += 1
        if has_jump[k]:
            _add(jump, 1.0, covariance)
        while j < len(y) and nodes[j] == k:
            for i in range(size):
                gains[j, i] = _dot(covariance[i], rows[j])
            innovations[j], variances[j] = (
                y[j] - _dot(rows[j], mean),
                _dot(rows[j], gains[j]) + noise[j],
            )
            for i in range(size):
                gains[j, i] /= variances[j]
                mean[i] += gains[j, i] * innovations[j]
            for i in range(size):
                for m in range(i + 1):
                    covariance[i, m] -= variances[j] * gains[j, i] * gains[j, m]
                    covariance[m, i] = covariance[i, m]
            j += 1
        if lengths[k] == 0:
            continue
        process = processes[min(k, len(processes) - 1)]
        _add(process, lengths[k] * early[k], covariance)
        _product(slopes[k], covariance, half)
        for i in range(size):
            means[k + 1, i] = ends[k, i] + _dot(slopes[k, i], mean) - _dot(slopes[k, i], path[k])
            for m in range(i + 1):
                entry = _dot(half[i], slopes[k, m]) + lengths[k] * (1 - early[k]) * process[i, m]
                covariances[k + 1, i, m] = covariances[k + 1, m, i] = entry
    return innovations, variances, gains, means, covariances


@entry
def smoothed(layout: Any, steps: Any, forward: Any, processes: int) -> Any:
    """The smoothed path, and the gradients of the log-likelihood.

    Those are by the ends, the slopes, the process covariances and the first means, and minus that
    by each value. Then comes each value's precision given all the others.

    The second part holds the information about each step's end, node's state and first mean.
    """
    lengths, early, is_first, nodes, rows = layout
    path, _, slopes = steps
    innovations, variances, gains, means, covariances = forward
    count, size = path.shape
    states, by_ends = np.empty((count, size)), np.zeros((count, size))
    by_slopes, by_processes = np.zeros((count, size, size)), np.zeros((processes, size, size))
    smoothing_errors, precisions = np.empty(len(innovations)), np.empty(len(innovations))
    adjoint, information, half = np.zeros(size), np.zeros((size, size)), np.empty((size, size))
    shared, about_ends, j = np.empty(size), np.zeros((count, size, size)), len(innovations) - 1
    by_nodes, sequence = np.zeros((count, size, size)), is_first.sum()
    by_first, first_information = np.zeros((sequence, size)), np.zeros((sequence, size, size))
    for k in range(count - 1, -1, -1):
        if lengths[k] == 0:
            adjoint[:], information[:] = 0, 0
        by_process = by_processes[min(k, processes - 1)]
        _add_outer(adjoint, adjoint, lengths[k] * (1 - early[k]) / 2, by_process)
        _add(information, -lengths[k] * (1 - early[k]) / 2, by_process)
        _add(information, 1.0, about_ends[k])
        _product(information, slopes[k], half)
        _product(half, covariances[k], by_slopes[k])
        for i in range(size):
            by_ends[k, i] = adjoint[i]
        for i in range(size):
            adjoint[i] = _dot(slopes[k, :, i], by_ends[k])
            for m in range(i + 1):
                information[i, m] = information[m, i] = _dot(slopes[k, :, i], half[:, m])
        _add_outer(adjoint, adjoint, lengths[k] * early[k] / 2, by_process)
        _add(information, -lengths[k] * early[k] / 2, by_process)
        _add(information, 1.0, by_nodes[k])
        for i in range(size):
            states[k, i] = means[k, i] + _dot(covariances[k, i], adjoint)
            for m in range(size):
                moved = by_ends[k, m] * (states[k, i] - path[k, i])
                by_slopes[k, m, i] = moved - by_slopes[k, m, i]
        while j >= 0 and nodes[j] == k:
            for i in range(size):
                shared[i] = _dot(information[i], gains[j])
            smoothing_errors[j] = innovations[j] / variances[j] - _dot(gains[j], adjoint)
            precisions[j] = 1 / variances[j] + _dot(gains[j], shared)
            for c in range(size):
                seen = rows[j, c]
                if seen != 0:
                    adjoint[c] += seen * smoothing_errors[j]
                    for i in range(size):
                        information[i, c] -= seen * shared[i]
                        information[c, i] += seen * (precisions[j] * rows[j, i] - shared[i])
            j -= 1
        if is_first[k]:
            sequence -= 1
            for i in range(size):
                by_first[sequence, i] = adjoint[i]
            _add(information, 1.0, first_information[sequence])
    informations = about_ends, by_nodes, first_information
    return (
        states,
        by_ends,
        by_slopes,
        by_processes,
        by_first,
        smoothing_errors,
        precisions,
    ), informations


@entry
def columns(
    layout: Any,
    slopes: Array,
    forward: Any,
    gains: Array,
    features: Array,
    offsets: Array,
    firsts: Array,
) -> Array:
    """The derivatives of each measurement's prediction, in units of its spread.

    Column `(o, m)` adds `gains[s, k, :, o] * features[s, k, m]`, summed over the stages, to the end
    of step `k`. If there are any, it also adds its `offsets` to the measurements, and its `firsts`
    to the sequences' first means.
    """
    lengths, _, is_first, nodes, rows = layout
    variances, updates = forward[1], forward[2]
    stages, count, size, outputs = gains.shape
    functions = features.shape[2]
    result = np.empty((len(nodes), outputs * functions))
    now, later = np.zeros((size, outputs * functions)), np.zeros((size, outputs * functions))
    j, sequence = 0, 0
    for k in range(count):
        if is_first[k] and len(firsts):
            _add(firsts[sequence], 1.0, now)
            sequence += 1
        while j < len(nodes) and nodes[j] == k:
            row, scale = result[j], variances[j] ** -0.5
            for p in range(len(row)):
                row[p] = 0
            for c in range(size):
                seen = scale * rows[j, c]
                if seen != 0:
                    for p in range(len(row)):
                        row[p] += seen * now[c, p]
            for p in range(offsets.shape[1]):
                row[p] += scale * offsets[j, p]
            _add_outer(updates[j], row, -1 / scale, now)
            j += 1
        if lengths[k] == 0:
            now[:] = 0
            continue
        _product(slopes[k], now, later)
        now, later = later, now
        for i in range(size):
            for o in range(outputs):
                part = now[i, o * functions : (o + 1) * functions]
                for s in range(stages):
                    gain, values = gains[s, k, i, o], features[s, k]
                    for m in range(functions):
                        part[m] += gain * values[m]
    return result


@entry
def trace_gradients(
    layout: Any, slopes: Array, forward: Any, innovations: Array, processes: int
) -> Any:
    """What further columns of standardized `innovations` add to the gradients by the two noises,
    and by each sequence's first covariance."""
    lengths, early, is_first, nodes, rows = layout
    sequence = is_first.sum()
    by_first = np.zeros((sequence, slopes.shape[1], slopes.shape[1]))
    variances, updates = forward[1], forward[2]
    count, size, _ = slopes.shape
    by_processes, by_noise = np.zeros((processes, size, size)), np.empty(len(nodes))
    now, earlier = np.zeros((size, innovations.shape[1])), np.zeros((size, innovations.shape[1]))
    adjoint, j = np.empty(innovations.shape[1]), len(nodes) - 1
    for k in range(count - 1, -1, -1):
        if lengths[k] == 0:
            now[:] = 0
        _product(slopes[k].T, now, earlier)
        by_process = by_processes[min(k, processes - 1)]
        for i in range(size):
            for m in range(size):
                late = (1 - early[k]) * _dot(now[i], now[m])
                by_process[i, m] += (
                    lengths[k] / 2 * (late + early[k] * _dot(earlier[i], earlier[m]))
                )
        now, earlier = earlier, now
        while j >= 0 and nodes[j] == k:
            scale = variances[j] ** -0.5
            for p in range(len(adjoint)):
                adjoint[p] = scale * innovations[j, p]
            for i in range(size):
                gain = updates[j, i]
                for p in range(len(adjoint)):
                    adjoint[p] -= gain * now[i, p]
            _add_outer(rows[j], adjoint, 1.0, now)
            by_noise[j] = _dot(adjoint, adjoint) / 2
            j -= 1
        if is_first[k]:
            sequence -= 1
            for i in range(size):
                for m in range(size):
                    by_first[sequence, i, m] = _dot(now[i], now[m]) / 2
    return by_processes, by_noise, by_first
