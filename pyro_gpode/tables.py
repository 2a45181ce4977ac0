"""The class behind each name that an option takes. A new member of a family is one line here.

Classes are given by their paths and imported on first use, so `--help` lists them without torch.
"""

from pkgutil import resolve_name
from typing import Any

from pyro_gpode.errors import UsageError

MODELS = {
    "ode": "pyro_gpode.models.ode:GPODE",
    "sde": "pyro_gpode.models.sde:GPSDE",
}
SOLVERS = {
    "auto": "pyro_gpode.solvers.steppers:Adaptive",
    "rk4": "pyro_gpode.solvers.steppers:RK4",
    "dopri5": "pyro_gpode.solvers.steppers:Dopri5",
}
LIKELIHOODS = {
    "bernoulli": "pyro_gpode.models.likelihoods:Bernoulli",
    "gaussian": "pyro_gpode.models.likelihoods:Gaussian",
    "student-t": "pyro_gpode.models.likelihoods:StudentT",
    "poisson": "pyro_gpode.models.likelihoods:Poisson",
    "negative-binomial": "pyro_gpode.models.likelihoods:NegativeBinomial",
}
COUNTS = ("poisson", "negative-binomial")
DECODERS = {
    "identity": "pyro_gpode.models.decoders:Identity",
    "linear": "pyro_gpode.models.decoders:Linear",
    "mlp": "pyro_gpode.models.decoders:MLP",
    "conv": "pyro_gpode.models.decoders:Conv",
    "sketch": "pyro_gpode.models.sketch:Sketch",
}
ENCODERS = {
    "projection": "pyro_gpode.guides.encoders:ProjectionEncoder",
    "conv": "pyro_gpode.guides.encoders:ConvEncoder",
    "codes": "pyro_gpode.guides.codes:FilteredCodes",
}
STATE_GUIDES = {
    "amortized": "pyro_gpode.guides.states:Amortized",
    "per-sequence": "pyro_gpode.guides.states:PerSequence",
    "map": "pyro_gpode.guides.states:MAP",
    "shooting": "pyro_gpode.guides.states:PerSequence",
}
GUIDES = (*STATE_GUIDES, "joint")
INDUCING_GUIDES = {
    "mean-field": "pyro_gpode.guides.inducing:MeanField",
    "diagonal": "pyro_gpode.guides.inducing:Diagonal",
    "full": "pyro_gpode.guides.inducing:Full",
}
INFERENCE = {  # in order of preference
    "filter": "pyro_gpode.forecasting.contexts.filter:Filter",
    "codes": "pyro_gpode.forecasting.contexts.codes:Codes",
    "subjects": "pyro_gpode.forecasting.contexts.base:WholeSubjects",
    "encoder": "pyro_gpode.forecasting.contexts.encoder:Encoder",
    "laplace": "pyro_gpode.forecasting.contexts.refit:Refit",
    "stored": "pyro_gpode.forecasting.contexts.refit:Refit",
}


def member(table: dict[str, str], choice: Any) -> Any:
    """The class that a name stands for. Anything but a name is the user's own, and is returned."""
    if not isinstance(choice, str):
        return choice
    if choice not in table:
        raise UsageError(f"There is no {choice!r} to choose; choose from {', '.join(table)}.")
    return resolve_name(table[choice])
