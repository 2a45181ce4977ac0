"""What a fit says about itself: whether it converged, how good its guide is, and its evidence."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from pyro_gpode.fitting.choice.outcome import Choice
from pyro_gpode.fitting.svi.objective import elbo_of
from pyro_gpode.forecasting import importance
from pyro_gpode.forecasting.accuracy import solver_error
from pyro_gpode.forecasting.posterior import Posterior

LEAST_STEPS = 10

STILL_RISING = 3.0
"""In standard errors, from the last fifth but one of the steps to the last."""


@dataclass(frozen=True)
class Diagnostics:
    """Each is None where it is not computed. `diagnostics["converged"]` works too."""

    converged: bool
    pareto_k: float | None
    """Of the guide's importance weights. Above 0.7, the guide misses a part of the posterior."""
    solver_error: float | None
    """What a far more accurate solver would change in a few draws, in units of their noise."""

    def __getitem__(self, name: str) -> bool | float | None:
        return vars(self)[name]


def diagnosed(posterior: Posterior, choice: Choice, history: Tensor) -> Diagnostics:
    chains = posterior.chains
    if chains is not None and chains.pareto_k is None:
        mixed = chains.caution(posterior.model.process.noise_shapes) is None
        return Diagnostics(mixed, None, solver_error(posterior))
    converged = _has_levelled(history) if choice.converged is None else choice.converged
    return Diagnostics(converged, pareto_k(posterior), solver_error(posterior))


def pareto_k(posterior: Posterior) -> float | None:
    if posterior.chains is not None:
        return posterior.chains.pareto_k
    if importance.can_be_tested(posterior):
        return importance.weighed(posterior, importance.TESTING_DRAWS).pareto_k
    return None


def log_evidence(posterior: Posterior, choice: Choice) -> float:
    """Of the values in the user's units."""
    model, found = posterior.model, choice.log_evidence
    if found is None:
        found = importance.weighed(posterior, model.observation.evidence_draws).log_evidence
    if model.plan.physics:
        # A GP whose variance was tuned can always tie with none. So each tuned number costs 1,
        # as in Akaike's criterion.
        found -= sum(len(term.logs) for term in model.process.terms)
    return found + importance.log_jacobian(posterior)


def _has_levelled(history: Tensor) -> bool:
    elbo = elbo_of(history).double()
    elbo = elbo[elbo.isfinite()]
    if len(elbo) < LEAST_STEPS:
        return False
    before, last = elbo[-2 * (len(elbo) // 5) :].chunk(2)
    error = ((before.var() + last.var()) / len(last)).sqrt()
    return bool(abs(last.mean() - before.mean()) <= STILL_RISING * error)
