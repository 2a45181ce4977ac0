"""Options that would run and be wrong, refused by name."""

import inspect

from torch import nn
from torch.distributions import Distribution

from pyro_gpode import kernels
from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.fields.terms import SMOOTHNESS
from pyro_gpode.fitting.linear.wandering import STATES as WANDERING_STATES
from pyro_gpode.kernels.of_codes import CodesKernel
from pyro_gpode.models.base import HOOKS, LatentModel
from pyro_gpode.settings import Settings, flag
from pyro_gpode.statements import FIRST_ORDER, OF_THE_NOISE, stated_in
from pyro_gpode.tables import COUNTS, GUIDES, MODELS

_NOT_FOR_IMAGES = {
    ("likelihood", "poisson"): "--likelihood poisson is for counts, not images. Use bernoulli.",
    ("likelihood", "negative-binomial"): "This --likelihood is for counts. Use bernoulli.",
    ("log", True): "--log is for positive quantities, not images. Leave it out.",
    ("decoder", "identity"): "--decoder identity is for vectors. Use mlp or conv.",
}
_NOT_FOR_VECTORS = {
    ("likelihood", "bernoulli"): (
        "--likelihood bernoulli is for images. Use gaussian, student-t or poisson."
    ),
    ("decoder", "conv"): "--decoder conv is for images. Use identity, linear or mlp.",
    ("encoder", "conv"): "--encoder conv is for images. Use projection.",
}

_ONLY_WITH_CODES = "{} is for images that fit reads as codes, which does not go with {}."
PAPERS_MODEL = "the paper's model of images"

MOST_WANDERING = 4
"""Channels. Each has three states."""

_NOT_WITH_CODES = (
    *("width", "physics", "state_prior", "log", "scale"),
    *("start", "stride", "restarts", "delay", "seasons", "wander"),
)


def refuse_mismatches(data: Sequences, settings: Settings, with_codes: bool = False) -> None:
    """`with_codes` says that the model reads images as codes."""
    for (name, value), message in (_NOT_FOR_IMAGES if data.is_images else _NOT_FOR_VECTORS).items():
        if getattr(settings, name) == value:
            raise UsageError(message)
    if data.is_images:
        _refuse_for_images(data, settings, with_codes)
    else:
        _refuse_for_table(data, settings)
    if settings.delay and not data.u.shape[2]:
        raise UsageError("--delay needs inputs. Name them with --inputs.")
    if settings.between_rows == "linear" and (settings.stride or 1) > 1:
        raise UsageError("--between-rows linear needs every row. Leave --stride out.")
    if settings.between_rows == "linear" and data.labels.infusions:
        raise UsageError("An infusion's rate holds between rows. Leave --between-rows out.")
    if (settings.harmonics or 1) > 1 and not settings.period:
        raise UsageError("--harmonics needs --period.")
    if settings.segment and settings.guide != "shooting" and isinstance(settings.guide, str):
        raise UsageError("--segment needs --guide shooting.")
    if settings.model == "sde":
        if settings.guide == "shooting":
            raise UsageError("The SDE's own noise does what shooting would. Use another --guide.")
        if settings.solver not in (None, "rk4"):
            raise UsageError(
                "The SDE's moments take fixed steps. Use --solver rk4, and --max-step for accuracy."
            )
    elif settings.diffusion:
        raise UsageError("--diffusion needs --model sde.")
    elif settings.moments != "cubature":
        raise UsageError("--moments needs --model sde.")
    if settings.order == 2 and (settings.latent_dim or 0) % 2:
        raise UsageError(
            "At --order 2 the state is a position and a velocity. Give an even --latent-dim."
        )


def _refuse_for_table(data: Sequences, settings: Settings) -> None:
    if option := option_of_codes(settings, has_effects=False):
        raise UsageError(_ONLY_WITH_CODES.format(option, "a table"))
    if cause := population_cause(data, settings):
        _refuse_for_population(data, settings, cause)
    for option in stated_in(vars(settings)):
        if obstacle := statement_obstacle(settings, option):
            raise UsageError(f"{flag(option)} does not go with {obstacle}.")
    is_curved = settings.log or settings.physics or settings.likelihood in COUNTS
    if settings.scale not in (None, "plain") and is_curved:
        raise UsageError("--scale does not go with --log, counts or physics. Leave it out.")
    if settings.start not in (None, "slopes") and (obstacle := linear_obstacle(data, settings)):
        raise UsageError(f"--start {settings.start} does not go with {obstacle}. Leave it out.")
    for name, stands in (("seasons", settings.seasons), ("wander", settings.wander)):
        if stands and (obstacle := structure_obstacle(data, settings, name)):
            raise UsageError(f"{flag(name)} does not go with {obstacle}. Leave it out.")
    if settings.jumps and (settings.model != "sde" or cause):
        raise UsageError("--jumps is for the SDE of a table with no subjects. Leave it out.")


def _refuse_for_images(data: Sequences, settings: Settings, with_codes: bool) -> None:
    if not with_codes:
        if option := option_of_codes(settings):
            obstacle = codes_obstacle(settings) or "so few frames"
            raise UsageError(_ONLY_WITH_CODES.format(option, obstacle))
        if cause := population_cause(data, settings):
            raise UsageError(f"A model with {cause} does not take images.")
        if settings.guide_start == "laplace":
            raise UsageError(
                f"--guide-start laplace does not go with {PAPERS_MODEL}. Leave it out."
            )
    for option in stated_in(vars(settings)):
        raise UsageError(
            f"{flag(option)} does not go with images, whose state has no names. Give a --prior, "
            "such as dissipative."
        )
    for_tables = {
        "--scale": settings.scale not in (None, "plain"),
        f"--start {settings.start}": settings.start not in (None, "slopes"),
        **{flag(name): getattr(settings, name) for name in ("seasons", "wander", "jumps")},
    }
    for option in (option for option, is_given in for_tables.items() if is_given):
        raise UsageError(f"{option} does not go with images. Leave it out.")


def statement_obstacle(settings: Settings, option: str) -> str | None:
    """What keeps a model of a table from taking this statement, and why."""
    physics, is_first_order = settings.physics, option in FIRST_ORDER
    obstacles = {
        "this --decoder, since the channels have to be coordinates of the state": settings.decoder
        not in (None, "identity"),
        "--effects, whose meaning is learned": bool(settings.effects),
        "--seasons, which are added to the channels outside the field": bool(settings.seasons),
        "--wander, which fixes the field": bool(settings.wander),
        "--order 2, where the field is an acceleration": is_first_order and settings.order == 2,
        "--jumps, which would break it": bool(settings.jumps) and option in OF_THE_NOISE,
        "counts, whose rate is never 0, and changes per capita anyway": option == "per_capita"
        and settings.likelihood in COUNTS
        and not (physics and physics.states),
        "--prior none, which leaves no field to learn": settings.prior == "none"
        and option != "signs",
    }
    return next((name for name, stands in obstacles.items() if stands), None)


def codes_obstacle(settings: Settings) -> str | None:
    """What keeps images from being read as codes, if anything does."""
    terms = kernels.parse(settings.prior or "pairwise").terms
    obstacles = {
        "a model of your own": not (
            settings.model in ("auto", *MODELS) or _is_like_ours(settings.model)
        ),
        "this --guide": settings.guide == "joint" or isinstance(settings.guide, nn.Module),
        "this --prior": not terms or len({term.name for term in terms}) < len(terms),
        "this --encoder": not (
            settings.encoder in (None, "codes", "conv") or reads_frames(settings.encoder)
        ),
        "this --decoder": settings.decoder not in (None, "sketch") and not codes_asked(settings),
        "this --likelihood": settings.likelihood not in (None, "bernoulli"),
        "this --inference": settings.inference not in ("auto", "codes"),
        "this --latent-dim": bool(settings.latent_dim and not codes_asked(settings)),
        "--diffusion marginal": settings.diffusion == "marginal",
    }
    obstacles |= {flag(name): bool(getattr(settings, name)) for name in _NOT_WITH_CODES}
    # It comes last, since any other obstacle leads to it, and is then the one to name.
    obstacles["--guide-start guess"] = settings.guide_start == "guess"
    return next((name for name, stands in obstacles.items() if stands), None)


def reads_frames(encoder: object) -> bool:
    """Whether it is a user's encoder of single frames. One of windows takes four arguments."""
    return (
        isinstance(encoder, nn.Module) and len(inspect.signature(encoder.forward).parameters) == 1
    )


def codes_asked(settings: Settings) -> int | None:
    """How many codes `latent_dim` leaves, beside their speeds, and a user's decoder takes."""
    order, size = states_per_code(settings), settings.latent_dim
    if size is None or size % order or settings.effects or isinstance(settings.decoder, str):
        return None
    # Without an order, such a decoder has been written for the whole state.
    return None if settings.decoder is not None and not settings.order else size // order


def states_per_code(settings: Settings) -> int:
    """A code has a speed beside it or, under the Hamiltonian prior, a momentum."""
    terms = own_terms(settings)
    if any(isinstance(term, kernels.Hamiltonian) for term in terms):
        return 2
    return settings.order or (1 if any(term.square for term in terms) else 2)


def own_terms(settings: Settings) -> list[kernels.Kernel]:
    """Those of the user's prior that act on each object alone. With none, the evidence chooses."""
    terms = kernels.parse(settings.prior or "pairwise").terms
    return [term for term in terms if not isinstance(term, CodesKernel)]


def asks_networks(settings: Settings) -> bool:
    """Whether networks alone are to read the frames, with no scene as their start."""
    has_own = settings.encoder == "conv" or reads_frames(settings.encoder)
    return settings.follow == "learned" or has_own or isinstance(settings.decoder, nn.Module)


def _is_like_ours(model: object) -> bool:
    """Whether it is a subclass that takes the usual parts, and keeps the usual field and state."""
    if not (isinstance(model, type) and issubclass(model, LatentModel)):
        return False
    may_differ = "forward", "decode", "emit"
    methods = (getattr(model, name) for name in ("__init__", *HOOKS) if name not in may_differ)
    return all(method.__module__.startswith("pyro_gpode.") for method in methods)


def option_of_codes(settings: Settings, has_effects: bool = True) -> str | None:
    """One that only a model of codes takes, if any is given. A table takes effects too."""
    terms = kernels.parse(settings.prior or "rbf").terms
    given = {
        "--prior pairwise": asks_pairs(settings),
        "--prior periodic": any(isinstance(term, kernels.Periodic) for term in terms),
        "--follow learned": settings.follow == "learned",
        "an encoder of single frames": reads_frames(settings.encoder),
        "--content": settings.content is not None,
        "--effects": bool(settings.effects) and has_effects,
        "--encoder codes": settings.encoder == "codes",
        "--decoder sketch": settings.decoder == "sketch",
    }
    return next((name for name, is_given in given.items() if is_given), None)


def asks_pairs(settings: Settings) -> bool:
    terms = kernels.parse(settings.prior or "rbf").terms
    return any(isinstance(term, kernels.Pairwise) for term in terms)


def linear_obstacle(data: Sequences, settings: Settings) -> str | None:
    """What keeps a model of a table from starting at a linear one, if anything does."""
    terms = kernels.parse(settings.prior or "rbf+linear").terms
    kinds = {type(term) for term in terms} - {kernels.RBF}
    has_law = kinds == {kernels.Linear}
    if settings.guide_start != "guess":
        has_law = is_law_and_gp(settings.prior or "rbf+linear")
    if settings.start == "linear-only" and kernels.Polynomial in kinds:
        has_law = False
    obstacles = {
        "the ODE": settings.model == "ode" and settings.guide_start == "guess",
        "physics": settings.physics is not None,
        "this --prior": not has_law,
        "doses": bool(data.labels.doses),
        "--effects": bool(settings.effects),
        "--order 2": settings.order == 2,
        "--per-capita": bool(settings.per_capita),
        "a state prior": settings.state_prior is not None,
        "this --decoder": settings.decoder not in (None, "identity", "linear"),
        "this --likelihood": settings.likelihood not in (None, "gaussian", "student-t", "poisson"),
        "this --inference": settings.inference not in ("auto", "filter")
        and settings.model != "ode",
        "--diffusion marginal": settings.diffusion == "marginal",
    }
    return next((name for name, stands in obstacles.items() if stands), None)


def structure_obstacle(data: Sequences, settings: Settings, option: str) -> str | None:
    """What keeps a model from having `seasons` or from being one that may `wander`."""
    if stated := list(stated_in(vars(settings))):
        return flag(stated[0])
    if option == "seasons":
        obstacles = {
            "counts": settings.likelihood in COUNTS,
            "physics": settings.physics is not None,
        }
        otherwise = population_cause(data, settings)
    else:
        size = WANDERING_STATES * data.changing_channels
        obstacles = {
            "the ODE": settings.model == "ode",
            "inputs": bool(data.u.shape[2]),
            "this --latent-dim": settings.latent_dim not in (None, size),
            "a curved field": settings.start not in (None, "linear-only"),
            "so many channels": data.changing_channels > MOST_WANDERING,
        }
        otherwise = linear_obstacle(data, settings)
    return next((name for name, stands in obstacles.items() if stands), otherwise)


def laplace_obstacle(data: Sequences, settings: Settings) -> str | None:
    """What keeps a guide from starting at Laplace's approximation, as far as the options show."""
    is_built_in = isinstance(settings.guide, str) and settings.guide in GUIDES
    if population_cause(data, settings) and not is_built_in:
        return "a population under a guide of your own"
    return None


def is_law_and_gp(prior: str | kernels.Kernel) -> bool:
    """Whether it is a linear or polynomial term and at most one RBF or Matern, with no priors on
    their hyperparameters. Their outputs are independent, and share one set of functions."""
    terms = kernels.parse(prior).terms
    others = [type(term) for term in terms if type(term) not in SMOOTHNESS]
    has_priors = any(isinstance(v, Distribution) for term in terms for v in vars(term).values())
    return others in ([kernels.Linear], [kernels.Polynomial]) and len(terms) <= 2 and not has_priors


def population_cause(data: Sequences, settings: Settings) -> str | None:
    """What makes the sequences subjects of a population, if anything does."""
    causes = {
        "named states": settings.physics is not None and settings.physics.states,
        "doses": data.labels.doses,
        "--effects": settings.effects,
        "--prior none": settings.prior == "none",
    }
    return next((name for name, holds in causes.items() if holds), None)


def _refuse_for_population(data: Sequences, settings: Settings, cause: str) -> None:
    physics = settings.physics
    if not kernels.parse(settings.prior or "rbf").terms and not (physics and physics.priors):
        raise UsageError(
            "--prior none needs physics with an unknown parameter, or nothing is left to learn."
        )
    named = bool(physics and physics.states)
    if named and settings.latent_dim not in (None, len(physics.states)):
        raise UsageError("The physics names its states. Leave --latent-dim out.")
    natural = named or bool(data.labels.doses)
    if settings.effects and physics and (physics.positive or settings.prior == "none"):
        raise UsageError("--effects does not go with positive states or --prior none. Use varying.")
    obstacles = {
        "--guide shooting": settings.guide == "shooting",
        "a state prior": settings.state_prior is not None,
        "--stride": (settings.stride or 1) > 1,
        "--restarts": (settings.restarts or 1) > 1,
        "--diffusion marginal": settings.diffusion == "marginal",
        "--order 2": settings.order == 2 and (natural or bool(settings.effects)),
        "--decoder": natural and settings.decoder not in (None, "identity"),
        "--scale": natural and settings.scale not in (None, "plain"),
        "--delay": natural and bool(settings.delay),
    }
    for name, stands in obstacles.items():
        if stands:
            raise UsageError(f"A model with {cause} does not take {name}.")
