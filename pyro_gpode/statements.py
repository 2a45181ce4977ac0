"""What users state about a system: each option's one form, from Python's objects or a flag's text.

It imports nothing heavy, and knows no data. The names are checked where the model is built.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pyro_gpode.errors import UsageError

EXAMPLES = {
    "per_capita": "prey,predators",
    "conserved": "S=1,I=1,R=1",
    "derivative": "x=v",
    "equilibrium": "x=0,v=0",
    "symmetry": "x=-1,v=-1",
    "signs": "T:power=1,T:T=-1",
}
"""Each option, as its flag takes it."""

FIRST_ORDER = "per_capita", "conserved", "derivative"
"""The statements about the channels' own rates, which an acceleration cannot obey."""

OF_THE_NOISE = *FIRST_ORDER, "symmetry"
"""The statements that bind an SDE's process noise too."""


def stated_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """The statements among these options."""
    return {name: options[name] for name in EXAMPLES if options.get(name)}


def in_one_form(option: str, value: Any) -> Any:
    """As JSON holds it, and None if it states nothing."""
    try:
        return _READERS[option](value) or None
    except (TypeError, ValueError, AttributeError) as error:
        raise UsageError(
            f"--{option.replace('_', '-')} is {value!r}: {error}. "
            f"Write it like {EXAMPLES[option]}, or in Python like "
            f"{_READERS[option](EXAMPLES[option])}."
        ) from None


def _names(value: Any) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    return list(dict.fromkeys(str(name).strip() for name in names))


def _pairs(value: Any) -> dict[str, Any]:
    if not isinstance(value, str):
        if not hasattr(value, "items"):
            raise TypeError("expected names, each with a value")
        return {str(name): item for name, item in value.items()}
    parts = [part.rpartition("=") for part in value.split(",")]
    if not all(name.strip() for name, _, _ in parts):
        raise ValueError("expected names, each with a value")
    return {name.strip(): item.strip() for name, _, item in parts}


def _several(value: Any, number: Callable[[Any], float]) -> list[dict[str, float]]:
    """One dict or a list of them. In text, semicolons part them."""
    items: Iterable[Any] = value
    if isinstance(value, str):
        items = value.split(";")
    elif hasattr(value, "items"):
        items = [value]
    found = ({name: number(item) for name, item in _pairs(one).items()} for one in items)
    return [one for one in found if one]


def _finite(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(f"{value} is not a finite number")
    return float(value)


def _sign(value: Any) -> int:
    if float(value) not in (1, -1):
        raise ValueError(f"{value} is neither 1 nor -1")
    return int(float(value))


def _signs(value: Any) -> dict[str, dict[str, int]]:
    by_rate: dict[str, Any] = {}
    for name, item in _pairs(value).items():
        if isinstance(value, str):
            rate, _, argument = name.partition(":")
            by_rate.setdefault(rate.strip(), {})[argument.strip()] = item
        else:
            by_rate[name] = _pairs(item)
    return {rate: {k: _sign(v) for k, v in own.items()} for rate, own in by_rate.items() if own}


_READERS: dict[str, Callable[[Any], Any]] = {
    "per_capita": _names,
    "conserved": lambda value: _several(value, _finite),
    "derivative": lambda value: {name: str(rate) for name, rate in _pairs(value).items()},
    "equilibrium": lambda value: _several(value, _finite),
    "symmetry": lambda value: _several(value, _sign),
    "signs": _signs,
}
