"""Options that would run and be wrong, refused by name."""

from pyro_gpode.data.sequences import Sequences
from pyro_gpode.errors import UsageError
from pyro_gpode.settings import Settings

_NOT_FOR_IMAGES = {
    ("likelihood", "poisson"): "--likelihood poisson is for counts, not images. Use bernoulli.",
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


def refuse_mismatches(data: Sequences, settings: Settings) -> None:
    for (name, value), message in (_NOT_FOR_IMAGES if data.is_images else _NOT_FOR_VECTORS).items():
        if getattr(settings, name) == value:
            raise UsageError(message)
    if settings.delay and not data.u.shape[2]:
        raise UsageError("--delay needs inputs. Name them with --inputs.")
    if settings.segment and settings.guide != "shooting":
        raise UsageError("--segment needs --guide shooting.")
    if settings.model == "sde":
        if settings.guide == "shooting":
            raise UsageError("The SDE's own noise does what shooting would. Use another --guide.")
        if settings.solver != "rk4":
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
