"""What `checkpoint.pt` holds, and the posterior that is made of it again."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from pyro_gpode.errors import UsageError
from pyro_gpode.guides.whitened import WhitenedGuide
from pyro_gpode.prediction.chains import Chains
from pyro_gpode.prediction.posterior import Posterior, prepared
from pyro_gpode.runs.folder import SETTINGS, RunFolder
from pyro_gpode.runs.record import Record
from pyro_gpode.training.fitted import ModelAndGuide


def checkpoint(fitted: ModelAndGuide, history: Tensor, **rest: Any) -> dict[str, Any]:
    """`trainer` is None once training has finished. `memory` is the posterior's `refit_rows`."""
    return {
        "parameters": fitted.state(),
        "history": history,
        "memory": None,
        "trainer": None,
        "chain": None,
        "divergent": None,
    } | rest


def reopened(
    folder: RunFolder, record: Record, saved: dict[str, Any], device: str, **parts: Any
) -> Posterior:
    """The saved model and guide, with their parameters."""
    with folder.reading(SETTINGS, passing=(Exception,) if record.own else (UsageError,)):
        posterior = prepared(*record.rebuild(device, **parts), record.modelled)
        posterior.fitted.restore(saved["parameters"])
    if isinstance(field := getattr(posterior.fitted.guide, "field", None), WhitenedGuide):
        posterior.model.gaussian = field.centre, field.root  # for another guide of this model
    chains = None
    if saved["chain"]:
        draws = {site: values.to(device) for site, values in saved["chain"].items()}
        chains = Chains(draws, saved["divergent"], pareto_k=saved["pareto_k"])
    posterior = posterior.with_refit_rows(saved["memory"] or 0)
    return replace(posterior, chains=chains)
