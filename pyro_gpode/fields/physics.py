"""Known physics as the user states it: equations, their parameters, and the states' starts."""

from __future__ import annotations

import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_gpode.errors import UsageError
from pyro_gpode.fields import in_numpy
from pyro_gpode.fields.watching import leaves_torch

TIME = "t"

Equation = Callable[..., Tensor]

IN_TORCH = (
    "It gets tensors that hold many states and times at once. So write `a if c else b` as "
    "`torch.where(c, a, b)`, `max(a, b)` as `torch.maximum(a, b)` or `a.clamp(min=b)`, "
    "`math.sin(t)` as `torch.sin(t)`, the first state as `state[..., 0]`, and a constant matrix "
    "as `matrix.to(state)`."
)


@dataclass(frozen=True, eq=False)
class Physics:
    """The part of the equations that is known, in the user's units of state and time.

    Args:
        function: `function(state, inputs, **parameters)` maps `(..., state)` and `(..., input)` to
            the rate of change of the state or, at order 2, to the acceleration. It gets the
            parameters that it names, and likewise the time `t` and any input. Each of those
            broadcasts with `state[..., 0]`.
        parameters: For each name a scalar prior, or a number if it is known.
        states: Each state's name, in order, with its value at a sequence's first row: a number, a
            prior, or a function of the parameters and inputs that it names. Without `states`, the
            state is the channels and then hidden coordinates. The other arguments need them.
        positive: Keep the states from falling below 0.
        observe: Called like `function`, it gives the channels. Otherwise each channel is the state
            of its name.
        varying: Parameters with a value for each sequence. A dict also gives each spread's prior.
        learn: The states whose rates get a GP. By default, all.
        doses: The state that each dose column adds to.

    Example:
        >>> pg.Physics(lambda x, u, k: -k[..., None] * x, {"k": dist.LogNormal(0.0, 1.0)})
    """

    function: Equation
    parameters: dict[str, Distribution | float] = field(default_factory=dict)
    states: dict[str, float | Distribution | Equation] = field(default_factory=dict)
    positive: bool = False
    observe: Equation | None = None
    varying: Collection[str] = ()
    learn: Collection[str] | None = None
    doses: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("parameters", "states", "doses"):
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
        for name, value in self.parameters.items():
            if not (isinstance(value, Distribution) or _is_number(value)):
                raise UsageError(f"The parameter {name!r} needs a scalar prior or a finite number.")
        _require_among("varying", self.varying, "parameters with a prior", self.priors)
        _require_among("learn", self.learn or (), "states", self.states)
        _require_among("doses", self.doses.values(), "states", self.states)
        for name, start in self.states.items():
            self._check_start(name, start)
        used = {name for signature in self._signatures.values() for name in signature.names}
        for name in sorted(self.priors.keys() - used) if self.states else ():
            raise UsageError(f"No function of the physics takes the parameter {name!r}.")

    @cached_property
    def priors(self) -> dict[str, Distribution]:
        """Of the parameters that are unknown."""
        return {k: v for k, v in self.parameters.items() if isinstance(v, Distribution)}

    @property
    def rates_need_time(self) -> bool:
        return TIME in self.names_in(self.function) and TIME not in self.parameters

    def names_in(self, equation: Equation) -> tuple[str, ...]:
        """The arguments that one of its functions takes by name."""
        return self._signatures[equation].names

    def call(
        self, equation: Equation, known: Mapping[str, Tensor], like: Tensor, *leading: Tensor
    ) -> Tensor:
        """One of its functions, with the `known` values and fixed numbers that it names."""
        values = {}
        for name in self.names_in(equation):
            if name in self.parameters and name not in self.priors:
                values[name] = like.new_tensor(float(self.parameters[name]))  # type: ignore[arg-type]
            elif name in known:
                values[name] = known[name]
        try:
            if equation not in self._calls_numpy:
                trial = partial(in_numpy.evaluated, equation, list(leading), values)
                self._calls_numpy[equation] = leaves_torch(trial)
            if self._calls_numpy[equation]:
                clock = {TIME} - self.parameters.keys()
                return in_numpy.differentiable(equation, list(leading), values, clock)
            return equation(*leading, **values)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            place = traceback.extract_tb(error.__traceback__)
            code = getattr(equation, "__code__", None)
            lines = [f" at `{f.line}`" for f in place if code and f.filename == code.co_filename]
            raise UsageError(
                f"A function of the physics failed{''.join(lines[-1:])}: {error}. {IN_TORCH}"
            ) from error

    def require_arguments(self, inputs: Collection[str]) -> None:
        """Refuse a function that needs something which neither the physics nor the data has."""
        offered = [*self.parameters, *inputs, TIME]
        for signature in self._signatures.values():
            for name in sorted(set(signature.required) - set(offered)):
                raise UsageError(
                    f"A function of the physics takes {name!r}, which is none of the parameters, "
                    f"the inputs and the time: {', '.join(offered)}."
                )

    @cached_property
    def _calls_numpy(self) -> dict[Equation, bool]:
        """For each function, from its first call on."""
        return {}

    @cached_property
    def _signatures(self) -> dict[Equation, _Signature]:
        starts = [start for start in self.states.values() if is_equation(start)]
        leading = [(self.function, 2), (self.observe, 2), *((start, 0) for start in starts)]
        return {
            f: _Signature.from_function(f, count, self.parameters)
            for f, count in leading
            if callable(f)
        }

    def _check_start(self, name: str, start: object) -> None:
        if isinstance(start, Distribution) and not start.batch_shape + start.event_shape:
            least = float(getattr(start.support, "lower_bound", -math.inf))
        elif _is_number(start):
            least = float(start)  # type: ignore[arg-type]
        elif is_equation(start):
            return
        else:
            raise UsageError(
                f"The state {name!r} needs a number, a scalar prior or a function to start from."
            )
        if self.positive and least < 0:
            raise UsageError(
                f"The state {name!r} is to stay positive, but may start below 0. Give a number "
                "from 0 up, or a prior such as a LogNormal."
            )


@dataclass(frozen=True)
class _Signature:
    names: tuple[str, ...]
    required: tuple[str, ...]

    @classmethod
    def from_function(
        cls, equation: Equation, leading: int, parameters: Collection[str]
    ) -> _Signature:
        """The `leading` arguments are given by place. `**others` takes every parameter."""
        arguments = list(inspect.signature(equation).parameters.values())
        by_name = [
            a for a in arguments[leading:] if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
        ]
        takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
        names = [*(argument.name for argument in by_name), *(parameters if takes_all else ())]
        required = (argument.name for argument in by_name if argument.default is argument.empty)
        return cls(tuple(dict.fromkeys(names)), tuple(required))


def is_equation(start: object) -> bool:
    return callable(start) and not isinstance(start, Distribution)  # Pyro's are callable too


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.dim() and bool(torch.isfinite(value))
    return isinstance(value, numbers.Real) and math.isfinite(value)


def _require_among(what: str, names: Collection[str], kind: str, known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{what} names {name!r}, but the {kind} are: {', '.join(known)}.")
