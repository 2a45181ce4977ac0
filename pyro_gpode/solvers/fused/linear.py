"""The Kalman likelihood of a linear model and its gradient, in one compiled call.

It is the filter of `filter.py` for a linear field, about ten times as fast, since each length of
step has its matrices worked out beforehand.
"""

from typing import Any

import numpy as np

from pyro_gpode.solvers.fused.gaussian import Array, copy_into, update, update_back
from pyro_gpode.solvers.fused.runtime import entry, inner


@entry
def likelihood_and_gradients(
    model: tuple[Array, Array, Array, Array],
    gradients: tuple[Array, Array, Array, Array],
    steps: tuple[Array, Array, Array],
    y: Array,
    family: int,
    means: Array,
) -> float:
    """Returns the log-likelihood, adds to `gradients`, and writes the filtered `means`.

    `model` holds, for each kind of step, the transition, the response to the inputs and the
    noise that it adds; and then the table that `update` reads. `steps` holds each step's kind and
    inputs, and each sequence's number of steps. `y` has a row before the first step and after each.
    """
    total = 0.0
    for n in range(len(y)):
        count = steps[2][n]
        sequence = steps[0][n, :count], steps[1][n, :count], y[n, : count + 1]
        before = np.zeros((count + 1, means.shape[2] + 1, means.shape[2]))
        total += _forward(model, sequence, family, before, means[n])
        _backward(model, gradients, sequence, family, before)
    return total


@inner
def _forward(model: Any, sequence: Any, family: int, before: Array, means: Array) -> float:
    """`before` gets the mean above the covariance, before each row's update."""
    transitions, responses, noises, table = model
    kinds, inputs, y = sequence
    size, total = means.shape[1], 0.0
    now, carried, notes = np.zeros((size + 1, size)), np.zeros((size, size)), np.zeros(table.shape)
    for i in range(size):
        before[0, 1 + i, i] = 1
    for k in range(len(y)):
        copy_into(before[k], now)
        total += update(now[0], now[1:], y[k], table, family, notes)
        for i in range(size):
            means[k, i] = now[0, i]
        if k == len(kinds):
            break
        transition, ahead = transitions[kinds[k]], before[k + 1]
        _product(transition, now[1:], carried)
        for i in range(size):
            for j in range(inputs.shape[1]):
                ahead[0, i] += responses[kinds[k], i, j] * inputs[k, j]
            for j in range(size):
                ahead[0, i] += transition[i, j] * now[0, j]
            for j in range(i + 1):
                value = noises[kinds[k], i, j]
                for m in range(size):
                    value += carried[i, m] * transition[j, m]
                ahead[1 + i, j] = ahead[1 + j, i] = value
    return total


@inner
def _backward(model: Any, gradients: Any, sequence: Any, family: int, before: Array) -> None:
    transitions, table = model[0], model[3]
    by_transitions, by_responses, by_noises, by_table = gradients
    kinds, inputs, y = sequence
    size = before.shape[2]
    now, by, by_later = np.zeros((size + 1, size)), np.zeros((size + 1, size)), np.zeros(size)
    pulled, notes = np.zeros((size, size)), np.zeros(table.shape)
    for k in range(len(y) - 1, -1, -1):
        copy_into(before[k], now)
        update(now[0], now[1:], y[k], table, family, notes)
        if k < len(kinds):
            kind = kinds[k]
            _product(by[1:], transitions[kind], pulled)
            for i in range(size):
                by_later[i] = by[0, i]
                for j in range(inputs.shape[1]):
                    by_responses[kind, i, j] += by[0, i] * inputs[k, j]
                for j in range(size):
                    by_noises[kind, i, j] += by[1 + i, j]
                    value = by[0, i] * now[0, j]
                    for m in range(size):
                        value += 2 * pulled[i, m] * now[1 + j, m]
                    by_transitions[kind, i, j] += value
            _product(transitions[kind].T, pulled, by[1:])
            for i in range(size):
                by[0, i] = 0
                for j in range(size):
                    by[0, i] += transitions[kind, j, i] * by_later[j]
        update_back(
            now[0], now[1:], y[k], table, family, notes, 1.0, by[0], by[1:], by_table, by_later
        )


@inner
def _product(left: Array, right: Array, out: Array) -> None:
    for i in range(len(out)):
        for j in range(len(out)):
            value = 0.0
            for m in range(len(out)):
                value += left[i, m] * right[m, j]
            out[i, j] = value
