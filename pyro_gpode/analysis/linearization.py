"""The linear model around an operating point: matrices, gains, poles and step responses."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import linalg
from torch import Tensor

from pyro_gpode.analysis.equilibria import resting_points
from pyro_gpode.analysis.simulation import starts_at
from pyro_gpode.analysis.space import Space
from pyro_gpode.data.labels import Labels
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.guides.refit import typical_effects
from pyro_gpode.models.replay import replay
from pyro_gpode.runtime.randomness import Stream, seeded
from pyro_gpode.solvers.belief import Belief

Array = np.ndarray


class Matrices(NamedTuple):
    """Each is `(draw, row, column)`."""

    A: Array
    B: Array
    C: Array
    D: Array


@dataclass(frozen=True, repr=False)
class LinearModel:
    """`dx/dt = A x + B u(t - delay)` and `y = C x + D u`, for departures from the operating point.

    All is in the user's units. With dates, time is in seconds.
    """

    A: Array
    B: Array
    C: Array
    D: Array
    """Of the mean field."""
    delay: Array
    """`(input,)`: the dead times."""
    state: dict[str, float]
    inputs: dict[str, float]
    outputs: dict[str, float]
    """The operating point, in the order of the matrices."""
    draws: Matrices
    labels: Labels

    @property
    def gain(self) -> Array:
        """`(draw, output, input)`: the lasting change for a unit step of each input."""
        a, b, c, d = self.draws
        return d - c @ np.linalg.pinv(a, 0) @ b

    @property
    def poles(self) -> Array:
        """`(draw, state)`: complex rates, the slowest first. A time constant is `-1 / real`."""
        return -np.sort_complex(-np.linalg.eigvals(self.draws.A))

    def step(self, times: Any) -> Array:
        """`(draw, time, output, input)`: the change so long after a unit step of each input."""
        a, b, c, d = self.draws
        if np.ndim(times) != 1:
            raise UsageError("times must be a list of lengths of time after the step.")
        is_number = np.asarray(times).dtype.kind in "iuf"
        t = np.array(times if is_number else [self.labels.duration(k, "times") for k in times])
        size, response = a.shape[1], np.zeros((len(a), len(t), *d.shape[1:]))
        for k, delay in enumerate(self.delay):
            # The input is one more state, which never moves.
            joint = np.pad(np.concatenate([a, b[..., k, None]], 2), ((0, 0), (0, 1), (0, 0)))
            moved = linalg.expm(joint[:, None] * (t - delay).clip(0)[:, None, None])
            response[..., k] = (
                moved[..., :size, -1] @ c.mT + (t >= delay)[:, None] * d[:, None, :, k]
            )
        return response

    def table(self) -> pd.DataFrame:
        """Each gain, dead time and time constant: its median, and its 90% interval."""
        gain = self.gain
        rows: dict[str, Array] = {}
        for i, output in enumerate(self.outputs):
            rows |= {
                f"gain {name} -> {output}": gain[:, i, k] for k, name in enumerate(self.inputs)
            }
        rows |= {f"delay {name}": self.delay[[k]] for k, name in enumerate(self.inputs)}
        with np.errstate(divide="ignore"):
            rows |= {f"time constant {k}": -1 / p.real for k, p in enumerate(self.poles.T, 1)}
        summaries = {name: np.quantile(draws, [0.5, 0.05, 0.95]) for name, draws in rows.items()}
        return pd.DataFrame(summaries, ["median", "q05", "q95"]).T

    def __repr__(self) -> str:
        point = ", ".join(f"{k} = {v:.4g}" for k, v in (self.inputs | self.outputs).items())
        return f"Linear model at {point}\n{self.table().to_string(float_format='{:.4g}'.format)}"

    def to_control(self, pade: int = 3) -> Any:
        """A `StateSpace` of python-control, which has no dead times. Each becomes a Pade
        approximation of this order, with states of its own; 0 leaves them out."""
        try:
            import control
        except ImportError:
            raise UsageError(
                'This needs the control extra: in the checkout, run pip install ".[control]".'
            ) from None
        b, d, names = self.B, self.D, list(self.inputs)
        if not names and 1 in (len(b), len(d)):  # python-control takes no 1 by 0 matrix
            b, d, names = np.zeros((len(b), 1)), np.zeros((len(d), 1)), ["none"]
        system = control.ss(self.A, b, self.C, d)
        if pade and self.delay.any():
            lags = (control.ss(control.tf(*control.pade(delay, pade))) for delay in self.delay)
            system = system * control.append(*lags)
        inputs, outputs = (
            [name.replace(".", "_") for name in part] for part in (names, self.outputs)
        )
        return control.ss(system, inputs=inputs, outputs=outputs)


@torch.inference_mode(False)
@torch.no_grad()
def linearize(space: Space, inputs: Tensor, state: Any, count: int, seed: int) -> LinearModel:
    model, labels = space.posterior.model, space.data.labels
    if state is None:
        points = _stable_rest(space, inputs, count, seed)
        centre = np.median(points, 0)
    else:
        centre = starts_at(space, state, count, seed).mean(0)
        points = np.tile(centre, (count, 1))
    own, shared, values = [], [], []
    for draws, sites in space.posterior.site_chunks(count, seed):
        own.append(_matrices(space, sites, points[draws], inputs)[0])
        matrices, outputs = _matrices(space, sites, centre[None], inputs)
        shared.append(matrices)
        values.append(outputs)
    mean = Matrices(*(np.concatenate(parts).mean(0) for parts in zip(*shared, strict=True)))
    steady = model.process.units.inputs_to_user(inputs)[0].tolist()
    return LinearModel(
        *mean,
        delay=model.scaling.delay[model.scaling.held],
        state=dict(zip(space.names, space.units.to_user(centre).tolist(), strict=True)),
        inputs=dict(zip(labels.held, steady, strict=True)),
        outputs=dict(
            zip(labels.channels or space.names, np.vstack(values).mean(0).tolist(), strict=True)
        ),
        draws=Matrices(*(np.concatenate(parts) for parts in zip(*own, strict=True))),
        labels=labels,
    )


def _stable_rest(space: Space, inputs: Tensor, count: int, seed: int) -> Array:
    """`(draw, state)`. A draw that lacks the equilibrium takes the median of the others."""
    found = resting_points(space, None, inputs, count, seed)
    stable = [one for one in found if (one.modes.real < 0).all(1).mean() > 0.5]
    if not stable:
        raise UsageError(
            "Under these inputs the model has no stable equilibrium near the data. Give other "
            "inputs, or the state to linearize at."
        )

    def distance(one: Any) -> float:
        return np.square((space.states - np.median(one.places, 0)) / space.spread).sum(1).min()

    best = min(stable, key=distance)
    if len(stable) > 1:
        warnings.warn(
            "There are several stable equilibria, and the one nearest to the data is taken. "
            "`equilibria` lists them, and `state` picks one.",
            stacklevel=1,
        )
    points = np.tile(np.median(best.places, 0), (count, 1))
    points[best.draws] = best.places
    return points


@torch.enable_grad()
def _matrices(space: Space, sites: Sites, points: Array, seen: Tensor) -> tuple[Matrices, Array]:
    """At `(draw or 1, state)`, with the outputs there."""
    posterior, draws = space.posterior, count_draws(sites)
    model = posterior.model.under_prior()
    scaling, size = model.scaling, points.shape[1]
    held = len(scaling.input_scale[scaling.held])
    field = posterior.dynamics(sites, model).system.field
    point = torch.cat([torch.tensor(points).to(seen), seen[:, :held].expand(len(points), -1)], 1)
    point = point.expand(draws, -1)[:, None].clone().requires_grad_()
    state, own_inputs = point[..., :size], point[..., size:]
    clock = seen[:, held:].expand(draws, 1, -1)
    rates = _slopes(field(state, torch.cat([own_inputs, clock], -1))[:, 0], point)

    by_state = np.exp(space.units.log_slope(points))[..., None]
    if not model.observation.is_small:  # the state stands in for the pixels
        outputs = space.units.to_user(points)
        readings = by_state * np.eye(size, size + held) * np.ones((draws, 1, 1))
    else:
        outputs, readings = _readings(space, sites, state, seen[:, :held], point)
    inputs = np.broadcast_to(scaling.input_scale[:held], (len(points), held))
    per_unit = 1 / np.hstack([by_state[..., 0], inputs])[:, None]
    rates, readings = by_state * rates * per_unit / model.process.units.time, readings * per_unit
    parts = rates[..., :size], rates[..., size:], readings[..., :size], readings[..., size:]
    return Matrices(*parts), outputs


def _readings(
    space: Space, sites: Sites, state: Tensor, inputs: Tensor, point: Tensor
) -> tuple[Array, Array]:
    """The channels of a typical sequence, and their slopes in the point."""
    posterior = space.posterior
    model, blank = posterior.model, posterior.blank
    u = torch.nn.functional.pad(inputs, (0, blank.u.shape[-1] - inputs.shape[-1]))[None]
    belief = Belief(state, time=blank.t[:, 0], parameters=typical_effects(model))
    with posterior.fitted.scope(), seeded(0, Stream.FIRST_CALL):
        run = replay(model, replace(blank, u=u), model.global_sites(sites), belief, drift_only=True)
    location = run.emission.standardized()[:, 0, 0]
    if model.scaling.season_weights:
        location = location - model.scaling.season(blank.t)[0].to(location)
    values = model.likelihood.location_units.to_user(location)
    slopes = model.scaling.with_constants(_slopes(values, point).mT, 0).mT
    return model.scaling.with_constants(values.detach().double().cpu().numpy()), slopes


def _slopes(values: Tensor, point: Tensor) -> Array:
    """`(draw, value, coordinate)` of `(draw, value)`."""
    rows = [torch.autograd.grad(one.sum(), point, retain_graph=True)[0] for one in values.T]
    return torch.cat(rows, 1).double().cpu().numpy()
