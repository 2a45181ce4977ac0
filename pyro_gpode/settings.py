"""Every option of `fit` and `read`. It imports nothing heavy, so `--help` stays quick."""

from __future__ import annotations

import datetime
import difflib
import math
import numbers
import os
import re
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from pyro_gpode import statements, tables
from pyro_gpode.errors import MAX_FRAMES, UsageError

Duration = float | str | datetime.timedelta
"""A number in the data's unit of time or, for dates, a length such as `24h`."""

Part = str | Any
"""The name of a built-in part, or an object of the user's own. Its classes need torch."""


def _option(
    group: str,
    help: str,
    default: Any = None,
    *,
    kind: type | None = str,
    choices: Collection[Any] = (),
    bounds: tuple[float, float] | None = None,
) -> Any:
    """`kind` is the type on the command line; an option without one is for Python alone."""
    about = {"group": group, "help": help, "kind": kind, "choices": choices, "bounds": bounds}
    return field(default=default, metadata=about)


def _count(group: str, help: str, most: int, default: int | None = None, least: int = 1) -> Any:
    return _option(group, help, default, kind=int, bounds=(least, most))


def _positive(group: str, help: str) -> Any:
    return _option(group, help, kind=float, bounds=(1e-300, 1e300))


def _statement(name: str, help: str) -> Any:
    return _option("what you know", f"{help}, as {statements.EXAMPLES[name]}")


@dataclass(frozen=True)
class _Options:
    """A table of options that checks its values."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value, about = getattr(self, option.name), option.metadata
            if isinstance(value, os.PathLike):
                object.__setattr__(self, option.name, value := os.fspath(value))
            if value is None:
                object.__setattr__(self, option.name, option.default)
            elif option.name in statements.EXAMPLES:
                object.__setattr__(self, option.name, statements.in_one_form(option.name, value))
            elif about["bounds"]:
                object.__setattr__(
                    self, option.name, number(option.name, value, about["kind"], *about["bounds"])
                )
            elif about["kind"] is bool:
                object.__setattr__(self, option.name, bool(value))
            elif (
                about["choices"]
                and value not in (*about["choices"], option.default)
                and not _is_part(option.name, value)
            ):
                choices = ", ".join(map(str, about["choices"]))
                raise UsageError(f"{flag(option.name)} is {value!r}; choose from {choices}.")

    def given(self, **options: Any) -> Self:
        """With these options in place of the present ones. None leaves an option as it is."""
        known = [option.name for option in fields(self)]
        for name in options.keys() - known:
            if name in {option.name for option in fields(Reading)}:
                raise UsageError(f"{name!r} says how to read the data. Give it to pg.read.")
            close = difflib.get_close_matches(name, known, 1)
            raise UsageError(
                f"There is no option {name!r}." + "".join(f" Did you mean {c!r}?" for c in close)
            )
        return replace(self, **{k: v for k, v in options.items() if v is not None})

    def otherwise(self, **defaults: Any) -> Self:
        """With these values for the options that are still open."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


@dataclass(frozen=True, kw_only=True)
class Settings(_Options):
    """What the user asks of `fit` and `build`. None leaves an option to the `Plan`."""

    model: Part = _option(
        "model",
        "auto chooses by forecasts; or a .py file with build_model(data)",
        "auto",
        choices=tables.MODELS,
    )
    guide: Part = _option(
        "model",
        "for initial states; or a .py file with build_guide(model, data)",
        "amortized",
        choices=tables.GUIDES,
    )
    inducing_guide: Part = _option(
        "model", "for inducing values", "mean-field", choices=tables.INDUCING_GUIDES
    )
    prior: Part | None = _option(
        "model",
        "a kernel such as rbf, matern32, matern52, divergence-free, curl-free, hamiltonian, "
        "dissipative, linear, polynomial, rotation, gyroscopic or pairwise, or a sum such as "
        "rbf+linear; none leaves the physics alone",
    )
    order: int | None = _option(
        "model", "2 makes the field an acceleration", kind=int, choices=(1, 2)
    )
    likelihood: Part | None = _option("model", "the observation noise", choices=tables.LIKELIHOODS)
    decoder: Part | None = _option("model", "from position to observation", choices=tables.DECODERS)
    encoder: Part | None = _option(
        "model", "what the amortized guide runs", choices=tables.ENCODERS
    )
    solver: str | None = _option(
        "model",
        "for the ODE; auto controls the error, and is the default with physics",
        choices=tables.SOLVERS,
    )
    moments: str = _option("model", "for the SDE", "cubature", choices=("linearized", "cubature"))
    diffusion: str | None = _option(
        "model",
        "the SDE's GP covariance: given the inducing values, or over them as in the paper",
        choices=("conditional", "marginal"),
    )
    inference: str = _option(
        "model", "how a context gives the state", "auto", choices=tables.INFERENCE
    )
    start: str | None = _option(
        "model",
        "the SDE's first field: a linear model, with or without a GP, or a fit to slopes",
        choices=("linear", "linear-only", "slopes"),
    )
    guide_start: str | None = _option(
        "model",
        "Laplace's approximation, which fit takes where it can, or a rough first guess",
        choices=("laplace", "guess"),
    )
    follow: str = _option(
        "model",
        "what stands for a film's frames: objects' places, an angle, linear features, or codes "
        "that networks learn",
        "auto",
        choices=("objects", "angle", "features", "learned"),
    )
    effects: int | None = _count(
        "model", "learned numbers for each sequence, which the field sees", 16, least=0
    )
    content: int | None = _count(
        "model", "for images, at most so many numbers for how each sequence looks", 4096, least=0
    )
    physics: Any = _option("model", "known equations, as the GP's mean", kind=None)
    state_prior: Any = _option("model", "a distribution for the initial position", kind=None)

    per_capita: Any = _statement("per_capita", "those whose rate is a multiple of their level")
    conserved: Any = _statement("conserved", "weighted sums that never change, parted by ;")
    derivative: Any = _statement("derivative", "channels whose rate is another channel")
    equilibrium: Any = _statement("equilibrium", "states and inputs where all rests, parted by ;")
    symmetry: Any = _statement("symmetry", "changes of sign that the dynamics survive, parted by ;")
    signs: Any = _statement("signs", "whether a rate rises (1) or falls (-1) with a variable")

    log: bool = _option("data", "model the logarithm of positive quantities", False, kind=bool)
    same_units: bool = _option(
        "data", "give all channels one scale and noise level", False, kind=bool
    )
    time_input: bool = _option("data", "let the field change with time", False, kind=bool)
    period: Duration | Sequence[Duration] | None = _option(
        "data", "the lengths of the seasons, as 12 or 24h,7D; the field sees their phases"
    )
    seasons: Duration | Sequence[Duration] | None = _option(
        "data",
        "add a pattern that repeats with these periods to the channels, or none (default: those "
        "of --period or of the dates, if that fits better)",
    )
    wander: bool | None = _option(
        "data", "take each channel for a level and a damped trend that wander", kind=bool
    )
    jumps: bool | None = _option(
        "data", "let the SDE's state jump now and then, if the evidence wants that", kind=bool
    )
    scale: str | None = _option(
        "data", "the scale on which channels are modelled", choices=("plain", "sqrt", "log")
    )
    between_rows: str | None = _option(
        "data", "how inputs go from row to row", choices=("hold", "linear")
    )
    harmonics: int | None = _count(
        "data", "multiples of the period's phase that the field sees", 24
    )
    delay: Duration | None = _option("data", "how long inputs take to act (default: estimated)")

    latent_dim: int | None = _count("sizes", "the whole state, velocity included", 256)
    num_inducing: int | None = _count("sizes", "inducing points for each kernel", 2048)
    num_features: int | None = _count("sizes", "Fourier features for each kernel", 65536)
    width: int | None = _count("sizes", "hidden units of the networks", 8192)
    lengthscale: float | None = _positive("sizes", "starting lengthscale, in standardized units")
    variance: float | None = _positive("sizes", "starting kernel variance, in standardized units")
    max_step: Duration | None = _option("sizes", "the longest solver step, in the data's time unit")
    context: int | None = _count(
        "sizes", "rows that the encoder reads and that evaluation is given", 10**6
    )
    window: int | None = _count("sizes", "rows in the longest training window", 10**7, least=2)
    segment: int | None = _count("sizes", "rows in a segment of the shooting guide", 10**7)
    stride: int | None = _count("sizes", "training windows take every so many rows", 10**6)

    steps: int | None = _count("training", "optimizer steps", 10**8)
    batch_size: int | None = _count("training", "windows or sequences in a step", 10**6)
    learning_rate: float | None = _positive(
        "training", "Adam's peak rate for the GP; networks get a fifth"
    )
    particles: int | None = _count("training", "draws for each gradient", 1024)
    restarts: int | None = _count("training", "short trials, of which the best goes on", 100)
    seed: int = _count("training", "for every random choice", 2**32 - 1, default=0, least=0)
    forecast_share: float | None = _option(
        "training",
        "of the filter's windows, those scored as forecasts and not row by row",
        kind=float,
        bounds=(0, 1),
    )
    horizon: int | str | None = _option(
        "training", "how far ahead you care about: rows, or for dates a duration"
    )
    backend: str = _option("training", "for rollouts", "auto", choices=("auto", "torch", "fused"))
    device: str = _option("training", "cpu or cuda", "cpu")


@dataclass(frozen=True, kw_only=True)
class Reading(_Options):
    """The options of `read`."""

    time: Any = _option("tables", "the column of times; or several, as DATE,TIME")
    sequence: Any = _option(
        "tables", "the columns that say which sequence a row belongs to, as A,B"
    )
    columns: Any = _option("tables", "the channels, as A,B (default: all that look like data)")
    inputs: Any = _option("tables", "controls and covariates, as U,V")
    dt: float | None = _positive(
        "tables", "the time between rows or frames, where the data has no times"
    )
    separator: str | None = _option("tables", "one character, tab or space (default: detected)")
    decimal: str | None = _option(
        "tables", "the decimal mark (default: detected)", choices=(".", ",")
    )
    date_format: str | None = _option("tables", "as for strptime, where day and month are in doubt")
    skip_rows: int | None = _count("tables", "lines to pass over at the top", 10**9, least=0)
    sheet: str | None = _option(
        "tables", "the name of the workbook's sheet, if several hold numbers"
    )
    encoding: str | None = _option(
        "tables", "of a text file, such as cp1252 or utf-16 (default: utf-8)"
    )
    doses: Any = _option("tables", "amounts that are added at an instant, as AMT")
    ignore: str | list[str] | None = _option("tables", "columns to leave out, as A,B")
    missing: str | list[str] | None = _option(
        "tables", "codes for a missing value, as --missing=-999,ND; or none"
    )
    repeats: str | None = _option(
        "tables",
        "where the time starts again: repeated measurements, or a new sequence",
        choices=("pool", "split"),
    )
    timezone: str | None = _option("tables", "of the dates that state none, as Europe/Berlin")

    axes: str | None = _option(
        "arrays", "their order, as NTC or THWC: N sequence, T time, C channel, H height, W width"
    )
    size: int | list[int] | tuple[int, int] | None = _option(
        "frames", "pixels along the longer side (default: at most 64)", kind=int
    )
    colour: bool = _option("frames", "keep colour, also where grey would do", False, kind=bool)
    levels: str | list[str] | None = _option(
        "frames", "the pixel values of black and white, as 0,4095"
    )
    frames: int | None = _count("frames", "read only so many frames of a film", MAX_FRAMES)
    plane: int | None = _count("frames", "which channel or slice of a TIFF stack, from 1", 10**6)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("ignore", "missing", "levels"):  # a run stores them, so they are plain text
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, names_in(value))
        if self.timezone is not None:
            object.__setattr__(self, "timezone", str(self.timezone))
        if self.size is not None:
            for side in self.size if isinstance(self.size, list | tuple) else [self.size]:
                number("size", side, int, 1, 4096)

    def chosen(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if getattr(self, f.name) is not f.default
        }


PARTS = (
    "model",
    "guide",
    "inducing_guide",
    "prior",
    "likelihood",
    "decoder",
    "encoder",
    "physics",
    "state_prior",
)
"""The options that take an object of the user's own."""


def without_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Without the options that only spell out their default, and so ask for nothing.

    A model of the user's own has its own values, which these options would replace.
    """
    model = options.get("model")
    is_own = not (model is None or isinstance(model, type) or model in ("auto", *tables.MODELS))
    defaults = {} if is_own else vars(Settings())
    return {
        name: value
        for name, value in options.items()
        if value is not None
        and not (isinstance(value, str | int) and value == defaults.get(name))
        and not (name in statements.EXAMPLES and statements.in_one_form(name, value) is None)
    }


def is_portable(options: dict[str, Any]) -> bool:
    """Whether another process could build the same model: on the CPU, and of none of the user's
    own objects."""
    has_own = any(not isinstance(options.get(name), str | None) for name in PARTS)
    return not has_own and options.get("device", "cpu") == "cpu"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_in(option: Any, whole_names: Container[str] = ()) -> list[str]:
    """The items of an option that is a list, or text with commas outside any brackets."""
    if option is None or (isinstance(option, str) and not option):
        return []
    if isinstance(option, str):
        option = [option] if option in whole_names else re.split(r",(?![^(\[]*[)\]])", option)
    return [str(name).strip() for name in (option if isinstance(option, Iterable) else [option])]


def number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    """The value as a plain number, if it is one within the bounds."""
    family = numbers.Integral if kind is int else numbers.Real
    if isinstance(value, family) and math.isfinite(value) and least <= kind(value) <= most:
        return kind(value)
    if kind is int:
        expected = f"a whole number from {least:,} to {most:,}"
    else:
        expected = "a positive number" if least else f"a number from 0 to {most:g}"
    raise UsageError(f"{flag(name)} is {value!r}; expected {expected}.")


def _is_part(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return name in ("model", "guide") and value.endswith(".py")
    return name in PARTS and not isinstance(value, numbers.Number)
