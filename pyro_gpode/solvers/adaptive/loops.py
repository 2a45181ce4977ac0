"""Compiled steps through a graph, and their exact reverse pass.

Both methods are diagonally implicit Runge-Kutta methods, of which the explicit one has a diagonal
of 0, so one piece of code serves both. The graph's first leaves are the state, the time, the time
since the leg began, and that leg's `held` values. The parameters follow.
"""

from typing import Any

import numpy as np

from pyro_gpode.solvers.adaptive.rules import Op
from pyro_gpode.solvers.adaptive.tableaux import (
    COMMON_FLOOR,
    ESCAPE,
    GROW,
    LEAST_SCALE,
    OWN_FLOOR,
    SAFETY,
    SHRINK,
)
from pyro_gpode.solvers.fused.runtime import allocating, entry, inner

Array = np.ndarray

MOST_STEPS, MOST_STEPS_PER_INTERVAL = 5000, 100
"""A path that needs more than the first, plus the second for each interval, counts as blown up."""

STABLE_STEP, STIFF_STEPS = 3.0, 12
"""The explicit method is stable up to about the first, over the fastest rate. After so many steps
that are held there, with many more to come, the path goes on by the implicit method."""

NEWTON_STEPS, NEWTON_SHARE = 7, 0.02
"""Of the tolerance."""

STAGES = 7


@inner
def _evaluate(nodes: Array, values: Array, first: int, stop: int) -> None:
    for k in range(first, stop):
        op, a, b = nodes[k, 0], values[nodes[k, 1]], values[nodes[k, 2]]
        if op == Op.MUL:
            values[k] = a * b
        elif op == Op.ADD:
            values[k] = a + b
        elif op == Op.SUB:
            values[k] = a - b
        elif op == Op.DIV:
            values[k] = a / b
        elif op == Op.MAXIMUM:
            values[k] = b if b > a else a
        elif op == Op.MINIMUM:
            values[k] = b if b < a else a
        elif op == Op.EXP:
            values[k] = np.exp(a)
        elif op == Op.COS:
            values[k] = np.cos(a)
        elif op == Op.POW:
            values[k] = a**b
        elif op == Op.GT:
            values[k] = 1.0 if a > b else 0.0
        elif op == Op.GATE:
            values[k] = b if a != 0 else 0.0
        elif op == Op.FLOOR:
            values[k] = np.floor(a)
        elif op == Op.LOG:
            values[k] = np.log(a)
        elif op == Op.SQRT:
            values[k] = np.sqrt(a)
        elif op == Op.SIN:
            values[k] = np.sin(a)
        elif op == Op.TANH:
            values[k] = np.tanh(a)
        else:
            values[k] = np.arctan(a)


@inner
def _pull_back(nodes: Array, values: Array, adjoints: Array, first: int, stop: int) -> None:
    """Hand the pulls on these nodes down to their operands, and clear them."""
    for k in range(stop - 1, first - 1, -1):
        adjoint, adjoints[k] = adjoints[k], 0.0
        if adjoint == 0:
            continue
        op, i, j = nodes[k, 0], nodes[k, 1], nodes[k, 2]
        a, b, by_a, by_b = values[i], values[j], 0.0, 0.0
        if op == Op.MUL:
            by_a, by_b = b, a
        elif op == Op.ADD:
            by_a, by_b = 1.0, 1.0
        elif op == Op.SUB:
            by_a, by_b = 1.0, -1.0
        elif op == Op.DIV:
            by_a, by_b = 1 / b, -values[k] / b
        elif op in (Op.MAXIMUM, Op.MINIMUM):
            by_a, by_b = (1.0, 0.0) if values[k] == a else (0.0, 1.0)
        elif op == Op.EXP:
            by_a = values[k]
        elif op == Op.COS:
            by_a = -np.sin(a)
        elif op == Op.POW and a != 0:
            by_a, by_b = b * values[k] / a, values[k] * np.log(abs(a))
        elif op == Op.GATE and a != 0:
            by_b = 1.0
        elif op == Op.LOG:
            by_a = 1 / a
        elif op == Op.SQRT and a > 0:
            by_a = 0.5 / values[k]
        elif op == Op.SIN:
            by_a = np.cos(a)
        elif op == Op.TANH:
            by_a = 1 - values[k] ** 2
        elif op == Op.ATAN:
            by_a = 1 / (1 + a * a)
        adjoints[i] += adjoint * by_a
        adjoints[j] += adjoint * by_b


@inner
def _rate(graph: Any, values: Array, state: Array, begin: float, since: float, rate: Array) -> None:
    size = len(state)
    for i in range(size):
        values[i] = state[i]
    values[size], values[size + 1] = begin + since, since
    _evaluate(graph.nodes, values, graph.first_varying, len(values))
    for i in range(size):
        rate[i] = values[graph.outputs[i]]


@inner
def _factor(
    graph: Any, values: Array, step: float, scratch: Array, lu: Array, swaps: Array
) -> None:
    """The LU factors of `1 - step * Jacobian`, where the graph was last evaluated."""
    size = len(lu)
    for i in range(size):
        for j in range(size):
            scratch[j] = 0
        scratch[graph.outputs[i]] = 1
        _pull_back(graph.nodes, values, scratch, graph.first_varying, len(values))
        for j in range(size):
            lu[i, j] = (i == j) - step * scratch[j]
    for k in range(size):
        swaps[k] = k
        for i in range(k + 1, size):
            if abs(lu[i, k]) > abs(lu[swaps[k], k]):
                swaps[k] = i
        for j in range(size):
            lu[k, j], lu[swaps[k], j] = lu[swaps[k], j], lu[k, j]
        for i in range(k + 1, size):
            lu[i, k] /= lu[k, k]
            for j in range(k + 1, size):
                lu[i, j] -= lu[i, k] * lu[k, j]


@inner
def _solve(lu: Array, swaps: Array, x: Array) -> None:
    for i in range(len(x)):
        x[i], x[swaps[i]] = x[swaps[i]], x[i]
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lu[i, j] * x[j]
    for i in range(len(x) - 1, -1, -1):
        for j in range(i + 1, len(x)):
            x[i] -= lu[i, j] * x[j]
        x[i] /= lu[i, i]


@inner
def _solve_transposed(lu: Array, swaps: Array, x: Array) -> None:
    for i in range(len(x)):
        for j in range(i):
            x[i] -= lu[j, i] * x[j]
        x[i] /= lu[i, i]
    for i in range(len(x) - 1, -1, -1):
        for j in range(i + 1, len(x)):
            x[i] -= lu[j, i] * x[j]
    for i in range(len(x) - 1, -1, -1):
        x[i], x[swaps[i]] = x[swaps[i]], x[i]


@inner
def _size(change: Array, start: Array, end: Array, floors: Array) -> float:
    """The largest change relative to its state. It is infinite after a blow-up."""
    largest = common = 0.0
    for i in range(len(change)):
        common = max(common, abs(end[i]))
    for i in range(len(change)):
        scale = max(abs(start[i]), abs(end[i])) + floors[i] + COMMON_FLOOR * common + LEAST_SCALE
        share = abs(change[i]) / scale
        largest = max(largest, share) if share < np.inf else np.inf
    return largest


@inner
def _step(
    graph: Any, tableau: Any, work: Any, state: Array, when: Any, h: float, tolerance: float
) -> float:
    """Fill the stages, and return the error as a share of the tolerance."""
    values, scratch, stages, slopes, known, change, floors, lu, swaps = work
    (begin, since), count, size = when, len(tableau.times), len(state)
    diagonal = h * tableau.weights[-1, -1]
    if diagonal:
        _rate(graph, values, state, begin, since, change)
        _factor(graph, values, diagonal, scratch, lu, swaps)
    for s in range(count):
        stage, slope, at = stages[s], slopes[s], since + tableau.times[s] * h
        for i in range(size):
            known[i] = state[i]
            for r in range(s):
                known[i] += h * tableau.weights[s, r] * slopes[r, i]
            stage[i] = known[i] + diagonal * slopes[s - 1, i] if s and diagonal else known[i]
        _rate(graph, values, stage, begin, at, slope)
        for done in range(NEWTON_STEPS + 1 if diagonal else 0):
            if done == NEWTON_STEPS:
                return np.inf
            for i in range(size):
                change[i] = known[i] + diagonal * slope[i] - stage[i]
            _solve(lu, swaps, change)
            for i in range(size):
                stage[i] += change[i]
                slope[i] = (stage[i] - known[i]) / diagonal
            if _size(change, state, stage, floors) < NEWTON_SHARE * tolerance:
                break
            _rate(graph, values, stage, begin, at, slope)
    for i in range(size):
        change[i] = 0
        for s in range(count):
            change[i] += h * tableau.errors[s] * slopes[s, i]
    if diagonal:  # or the estimate would be large in fast directions that have long settled
        _solve(lu, swaps, change)
    return _size(change, state, stages[count - 1], floors) / tolerance


@inner
def _is_held_back(stages: Array, slopes: Array, h: float) -> bool:
    """The explicit method's last two stages are at one time, and so show the fastest rate."""
    apart = change = 0.0
    for i in range(stages.shape[1]):
        apart += (stages[-1, i] - stages[-2, i]) ** 2
        change += (slopes[-1, i] - slopes[-2, i]) ** 2
    return h * h * change > STABLE_STEP**2 * apart


@inner
def _forward(problem: Any, work: Any, draw: int, row: int, path: Array, tape: Array) -> int:
    """Fill the path, and return the number of steps, or -1 after a blow-up.

    If the `tape` has rows, each step leaves its interval, method, time, length and stages there.
    """
    graph, methods, (tolerance, max_step, is_positive) = problem[:3]
    start, kicks, parameters = problem[5:]
    values, stages, slopes, floors = work[0], work[2], work[3], work[6]
    t, held = problem[3][draw, row], problem[4][draw, row]
    size, first = start.shape[2], start.shape[2] + 2 + held.shape[1]
    for p in range(parameters.shape[2]):
        values[first + p] = parameters[draw, row, p]
    _evaluate(graph.nodes, values, graph.first_fixed, graph.first_varying)
    for i in range(size):
        path[0, i], floors[i] = start[draw, row, i], 0.0
    wanted, method, held_back, steps, tries = max_step, 0, 0, 0, 0
    allowed = float(MOST_STEPS)
    for k in range(len(t) - 1):
        state, begin, gap, since = path[k + 1], t[k], t[k + 1] - t[k], 0.0
        for i in range(size):
            state[i] = path[k, i] + (kicks[draw, row, k, i] if len(kicks) else 0.0)
        for j in range(held.shape[1]):
            values[size + 2 + j] = held[k, j]
        allowed += MOST_STEPS_PER_INTERVAL + abs(gap) / max_step
        while since != gap:
            for i in range(size):
                floors[i] = max(floors[i], OWN_FLOOR * abs(state[i]))
            left, tableau, tries = abs(gap - since), methods[method], tries + 1
            h = np.sign(gap) * min(wanted, left)
            error = _step(graph, tableau, work, state, (begin, since), h, tolerance)
            better = abs(h) * min(GROW, max(SHRINK, SAFETY * error**-tableau.exponent))
            if tries > allowed:
                _rate(graph, values, state, begin, since, slopes[0])
                for i in range(size):
                    has_escaped = slopes[0, i] * gap * np.sign(state[i]) > ESCAPE
                    limit = state[i] * np.inf if has_escaped else np.nan
                    for later in range(k + 1, len(path)):
                        path[later, i] = limit
                return -1
            if not error <= 1:
                wanted = better
                continue
            if steps < len(tape):
                tape[steps, 0], tape[steps, 1], tape[steps, 2], tape[steps, 3] = k, method, since, h
                for s in range(STAGES):
                    for i in range(size):
                        tape[steps, 4 + s * size + i] = stages[s, i]
            for i in range(size):
                state[i] = stages[len(tableau.times) - 1, i]
                if is_positive and state[i] < 0:
                    state[i] = 0
            steps, since = steps + 1, gap if wanted >= left else since + h
            # A step that the interval's end cut short says little of the next one.
            wanted = min(max_step, max(better, wanted) if wanted > left else better)
            if method == 0 and left > STIFF_STEPS * abs(h) and _is_held_back(stages, slopes, h):
                held_back += 1
                method = int(held_back >= STIFF_STEPS)
    return steps


@allocating
def _work(graph: Any, size: int) -> Any:
    values, vectors = graph.constants.copy(), np.zeros((3, size))
    stages, slopes = np.zeros((STAGES, size)), np.zeros((STAGES, size))
    lu, swaps = np.zeros((size, size)), np.zeros(size, np.int64)
    return (
        values,
        np.zeros(len(values)),
        stages,
        slopes,
        vectors[0],
        vectors[1],
        vectors[2],
        lu,
        swaps,
    )


@entry
def forward(problem: Any, paths: Array, steps: Array, worker: int, workers: int) -> None:
    """`paths` is `(draw, row, time, state)`, and `steps` gets each path's number."""
    work, no_tape = _work(problem[0], paths.shape[3]), np.zeros((0, 0))
    for number in range(worker, steps.size, workers):
        draw, row = divmod(number, steps.shape[1])
        steps[draw, row] = _forward(problem, work, draw, row, paths[draw, row], no_tape)


@inner
def _step_back(
    problem: Any, work: Any, taped: Array, begin: float, adjoints: Array, by_state: Array
) -> None:
    """Turn the gradient by a step's end into that by its start, and add to the leaves' own."""
    graph, methods, (_, _, is_positive) = problem[:3]
    values, scratch, by_stages, _, adjoint, rate, _, lu, swaps = work
    tableau, since, h, size = methods[int(taped[1])], taped[2], taped[3], len(by_state)
    weights, last = tableau.weights, len(tableau.times) - 1
    for i in range(size):
        if is_positive and taped[4 + last * size + i] < 0:
            by_state[i] = 0
    for s in range(last, -1, -1):
        for i in range(size):
            adjoints[i], adjoint[i] = 0, h * weights[last, s] * by_state[i]
            for r in range(s + 1, last + 1):
                adjoint[i] += h * weights[r, s] * by_stages[r, i]
        stage = taped[4 + s * size : 4 + (s + 1) * size]
        _rate(graph, values, stage, begin, since + tableau.times[s] * h, rate)
        if weights[s, s]:
            _factor(graph, values, h * weights[s, s], scratch, lu, swaps)
            _solve_transposed(lu, swaps, adjoint)
        for i in range(size):
            adjoints[graph.outputs[i]] += adjoint[i]
        _pull_back(graph.nodes, values, adjoints, graph.first_varying, len(values))
        for i in range(size):
            by_stages[s, i] = adjoints[i]
    for s in range(last + 1):
        for i in range(size):
            by_state[i] += by_stages[s, i]


@entry
def backward(
    problem: Any, by_paths: Array, steps: Array, out: Any, worker: int, workers: int
) -> None:
    """The gradient of the steps that were taken. `out` holds zeros for that by the state just after
    each time, by the held values, and by the parameters."""
    graph, (by_states, by_held, by_parameters) = problem[0], out
    size, path = by_paths.shape[3], np.zeros(by_paths.shape[2:])
    work = _work(graph, size)
    values = work[0]
    for number in range(worker, steps.size, workers):
        draw, row = divmod(number, steps.shape[1])
        if steps[draw, row] < 0:
            continue
        tape, adjoints = np.zeros((steps[draw, row], 4 + STAGES * size)), np.zeros(len(values))
        step, by_state = _forward(problem, work, draw, row, path, tape) - 1, np.zeros(size)
        t, held = problem[3][draw, row], problem[4][draw, row]
        for k in range(len(t) - 2, -1, -1):
            for i in range(size):
                by_state[i] += by_paths[draw, row, k + 1, i]
            for j in range(held.shape[1]):
                values[size + 2 + j], adjoints[size + 2 + j] = held[k, j], 0.0
            while step >= 0 and tape[step, 0] == k:
                _step_back(problem, work, tape[step], t[k], adjoints, by_state)
                step -= 1
            for i in range(size):
                by_states[draw, row, k, i] = by_state[i]
            for j in range(held.shape[1]):
                by_held[draw, row, k, j] = adjoints[size + 2 + j]
        _pull_back(graph.nodes, values, adjoints, graph.first_fixed, graph.first_varying)
        for p in range(by_parameters.shape[2]):
            by_parameters[draw, row, p] = adjoints[size + 2 + held.shape[1] + p]
