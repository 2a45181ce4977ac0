"""Known physics as the GP's mean function."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.distributions import Distribution

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.drawn import LEAST_STATE, Function
from pyro_gpode.units import FieldUnits


@dataclass(frozen=True)
class Physics:
    """The part of the equations that is known, in the user's units of state and time.

    `function(state, inputs, **parameters)` maps `(..., state)` and `(..., input)` to the rate of
    change of the state or, at order 2, to the acceleration. `parameters` maps the name of each
    unknown scalar to its prior; it arrives in a shape that broadcasts with `state[..., 0]`.

    Without `states`, the state is the channels, or under `log` and counts their logarithms, and
    then hidden coordinates. The other arguments need `states`.
    """

    function: Callable[..., Tensor]
    parameters: dict[str, Distribution] = field(default_factory=dict)
    states: dict[str, float | Distribution] = field(default_factory=dict)
    """Each state's name, in order, with its value at a sequence's first row, or a prior on it."""
    positive: bool = False
    observe: Callable[..., Tensor] | None = None
    """Called like `function`, it gives the channels. Otherwise each is the state of its name."""
    varying: Collection[str] = ()
    """Parameters with a value for each sequence. A dict also gives the prior of each spread."""
    learn: Collection[str] | None = None
    """The states whose rates get a GP. By default, all."""
    doses: dict[str, str] = field(default_factory=dict)
    """The state that each dose column adds to."""

    def __post_init__(self) -> None:
        for name in ("states", "doses"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, {})
            if not isinstance(getattr(self, name), Mapping):
                raise UsageError(f"Physics takes {name} as a dict, with names as its keys.")
        for name in ("varying", "learn"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, [getattr(self, name)])
        object.__setattr__(self, "varying", self.varying or ())
        for name in ("positive", "observe", "varying", "learn", "doses"):
            if getattr(self, name) and not self.states:
                raise UsageError(f"Physics needs named states for {name}. Give states={{...}}.")
        _require_among("varying", self.varying, "parameters", self.parameters)
        _require_among("learn", self.learn or (), "states", self.states)
        _require_among("doses", self.doses.values(), "states", self.states)
        for name, start in self.states.items():
            self._check_start(name, start)
        if self.states:
            used = {*_taken(self.function, self.parameters), *_taken(self.observe, self.parameters)}
            for name in sorted(self.parameters.keys() - used):
                raise UsageError(f"No function of the physics takes the parameter {name!r}.")

    def part(self, sites: dict[str, Tensor], units: FieldUnits) -> Function:
        """The known field, in the model's units, at `(draw,)` or `(draw, row)` parameters."""
        values = {
            name: sites[name].reshape(len(sites[name]), -1)
            for name in _taken(self.function, self.parameters)
        }
        states = len(units.state)
        outputs = states // units.order
        to_model = units.time / units.state.scale[-outputs:]

        def rate(x: Tensor) -> Tensor:
            state = units.state.to_user(x[..., :states])
            if self.positive:  # a stage of the solver may overshoot
                state = state.clamp(min=LEAST_STATE)
            inputs = units.inputs_to_user(x[..., states + units.effects :])
            # The SDE's moments ask at several points for each subject.
            own = {
                name: value.repeat_interleave(x.shape[1] // value.shape[1], 1)
                if value.shape[1] > 1
                else value
                for name, value in values.items()
            }
            known = self.function(state, inputs, **own)
            expected = (*x.shape[:-1], outputs)
            if getattr(known, "shape", None) != expected:
                raise UsageError(
                    f"The physics returned {_described(known)}; expected {expected}. "
                    "Stack one rate for each state, or each position at order 2, on the last axis."
                )
            return (known * to_model.to(x)).to(x)

        return Function(rate)

    def observed(
        self, state: Tensor, inputs: Tensor, parameters: dict[str, Tensor], channels: int
    ) -> Tensor:
        """What `observe` makes of `(..., state)`: `(..., channel)`."""
        assert self.observe is not None
        values = {name: parameters[name] for name in _taken(self.observe, self.parameters)}
        seen, expected = self.observe(state, inputs, **values), (*state.shape[:-1], channels)
        if channels == 1 and getattr(seen, "shape", None) == expected[:-1]:
            seen = seen[..., None]
        if getattr(seen, "shape", None) != expected:
            raise UsageError(
                f"observe returned {_described(seen)}; expected {expected}. Stack one value for "
                "each channel on the last axis."
            )
        return seen.to(state)

    def _check_start(self, name: str, start: object) -> None:
        if isinstance(start, Distribution) and not start.batch_shape + start.event_shape:
            least = float(getattr(start.support, "lower_bound", -math.inf))
        elif isinstance(start, numbers.Real) and math.isfinite(start):
            least = float(start)
        else:
            raise UsageError(f"The state {name!r} needs a number or a scalar prior to start from.")
        if self.positive and least < 0:
            raise UsageError(
                f"The state {name!r} is to stay positive, but may start below 0. Give a number "
                "from 0 up, or a prior such as a LogNormal."
            )


def _require_among(what: str, names: Collection[str], kind: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{what} names {name!r}, but the {kind} are: {', '.join(known)}.")


def _taken(function: Callable[..., Tensor] | None, names: Collection[str]) -> list[str]:
    """The parameters that a function asks for."""
    if function is None:
        return []
    arguments = inspect.signature(function).parameters
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return [name for name in names if takes_all or name in arguments]


def _described(value: object) -> str:
    return (
        f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    )
