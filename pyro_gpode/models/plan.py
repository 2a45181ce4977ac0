"""What was settled: a value for every option, and the reason for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

from torch import nn
from torch.distributions import Distribution

from pyro_gpode.fields.physics import Physics
from pyro_gpode.kernels import Kernel
from pyro_gpode.settings import Settings
from pyro_gpode.statements import stated_in

ASKED = "asked for"
USUAL = "the default"
SAVED = "saved with the run"
LEFT_TO_SVI = "the Laplace fit could not take all of the program, so SVI has to learn the rest"


def lengths_in(option: float | Sequence[float] | None) -> tuple[float, ...]:
    """Of an option that may hold several."""
    return () if option is None else tuple(option) if isinstance(option, Sequence) else (option,)


@dataclass(frozen=True)
class Budget:
    """How much one round of training does."""

    steps: int
    learning_rate: float
    restarts: int = 1
    grows_windows: bool = True
    """False for a model that is fitted already, and needs no short windows to begin with."""


@dataclass(frozen=True)
class Plan:
    """`Settings` with nothing left open. None means that the model has no such thing.

    Durations are numbers in the data's time unit.
    """

    model: str
    guide: str | Callable[..., object]
    inducing_guide: str | Callable[..., nn.Module]
    prior: str | Kernel
    order: int
    likelihood: str | Callable[..., nn.Module]
    decoder: str | nn.Module
    encoder: str | nn.Module
    solver: str
    moments: str
    diffusion: str | None
    physics: Physics | None
    state_prior: Distribution | None
    inference: str
    """It depends on the guide, and is `auto` until the model has one."""
    start: str
    guide_start: str
    follow: str
    effects: int
    content: int | None

    per_capita: list[str] | None
    conserved: list[dict[str, float]] | None
    derivative: dict[str, str] | None
    equilibrium: list[dict[str, float]] | None
    symmetry: list[dict[str, int]] | None
    signs: dict[str, dict[str, int]] | None

    log: bool
    scale: str
    between_rows: str
    harmonics: int
    same_units: bool
    time_input: bool
    period: float | Sequence[float] | None
    seasons: Sequence[float] | None
    wander: bool | None
    jumps: bool | None
    delay: float | None
    """One delay for all inputs. Without it, the scaling holds an estimate for each."""

    latent_dim: int
    num_inducing: int
    num_features: int
    width: int
    lengthscale: float | None
    variance: float | None
    """This and `lengthscale` start all terms alike. Without them each term has its own start."""
    max_step: float
    context: int
    window: int
    segment: int | None
    stride: int

    horizon: int
    steps: int
    batch_size: int
    learning_rate: float
    forecast_share: float
    particles: int
    restarts: int
    seed: int
    backend: str
    device: str

    reasons: Mapping[str, str]
    """Why each option has its value."""

    @classmethod
    def from_settings(cls, settings: Settings, reasons: Mapping[str, str] | None = None) -> Plan:
        """The plan that complete settings stand for. An option with no reason has its default."""
        values = vars(settings)
        return cls(**values, reasons={name: (reasons or {}).get(name, USUAL) for name in values})

    @property
    def settings(self) -> Settings:
        return Settings(**{option.name: getattr(self, option.name) for option in fields(Settings)})

    @property
    def budget(self) -> Budget:
        return Budget(self.steps, self.learning_rate, 1 if self.from_laplace else self.restarts)

    @property
    def statements(self) -> dict[str, Any]:
        """What is stated about the system, by option."""
        return stated_in(vars(self))

    @property
    def starts_linear(self) -> bool:
        return self.start in ("linear", "linear-only")

    @property
    def is_plain_linear(self) -> bool:
        """Whether it is linear in the user's units, and so the same far from the data as near."""
        return self.start == "linear-only" and self.scale == "plain"

    @property
    def from_laplace(self) -> bool:
        return self.guide_start == "laplace"

    @property
    def lets_noise_grow(self) -> bool:
        """With the level of a channel. A curved scale does that already."""
        is_plain = self.scale == "plain" and not (self.log or self.same_units or self.seasons)
        return self.from_laplace and is_plain

    @property
    def solver_remedy(self) -> str:
        """A sentence for a user whose equations were not solved well."""
        if self.model == "sde":
            return "Lower --max-step. Stiff equations need --model ode."
        if self.solver != "auto":
            return "Use --solver auto, which controls its error and takes stiff equations."
        if self.backend == "torch" or self.device != "cpu":
            return "Stiff equations need the compiled solver: leave out --backend and --device."
        return "Check the equations' signs and units. If they are stiff, they must run compiled."

    def because(self, reason: str, **options: object) -> Plan:
        """With these options changed, for this reason. None leaves an option as it is."""
        given = [name for name, value in options.items() if value is not None]
        reasons = {**self.reasons, **dict.fromkeys(given, reason)}
        return Plan.from_settings(self.settings.given(**options), reasons)

    def was_asked(self, name: str) -> bool:
        return self.reasons[name].endswith(ASKED)


class Draft:
    """Settings on their way to a plan. The first rule to fill an option decides it."""

    def __init__(self, settings: Settings, asked: Iterable[str]) -> None:
        self.settings = settings
        self.reasons = dict.fromkeys(asked, ASKED)

    @property
    def filled(self) -> Plan:
        """The settings with a plan's types, for reading the options that are decided already."""
        return cast(Plan, self.settings)

    def default(self, reason: str, **values: Any) -> None:
        """Give these values to the options that are still open."""
        for name, value in values.items():
            if getattr(self.settings, name) is None and value is not None:
                self.settings = replace(self.settings, **{name: value})
                self.reasons[name] = reason

    def plan(self) -> Plan:
        return Plan.from_settings(self.settings, self.reasons)
