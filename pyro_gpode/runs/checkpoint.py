"""What `checkpoint.pt` holds, and the posterior that is made of it again."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_gpode.errors import UsageError
from pyro_gpode.fields.free_values import OwnSite
from pyro_gpode.fields.priors import in_precision
from pyro_gpode.forecasting.chains import Chains
from pyro_gpode.forecasting.posterior import Posterior, prepared
from pyro_gpode.forecasting.widening import widen_laplace_autoguides
from pyro_gpode.guides.joint import SharedGuide
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.runs.folder import SETTINGS, RunFolder
from pyro_gpode.runs.record import Record
from pyro_gpode.runs.signature import Signature, refuse_other_parts
from pyro_gpode.runtime.exclusion import exclusively


def checkpoint(
    posterior: Posterior, history: Tensor, signature: Signature | None
) -> dict[str, Any]:
    """`trainer` is None once training has finished. `memory` is the posterior's `refit_rows`."""
    return {
        "parameters": posterior.fitted.state(),
        "free_values": {
            name: torch.stack([site.centre, site.spread]).cpu()
            for name, site in _standardized_sites(posterior)
        },
        "frozen": [k for k, v in posterior.fitted.parameters.items() if not v.requires_grad],
        "signature": signature,
        "dtype": posterior.model.process.like.dtype,
        "history": history,
        "memory": None,
        "trainer": None,
        "chain": None,
        "divergent": None,
    }


def reopened(
    folder: RunFolder, record: Record, saved: dict[str, Any], device: str, **parts: Any
) -> Posterior:
    """The saved model and guide, with their parameters and in their own precision."""
    if saved["dtype"] != torch.get_default_dtype():
        parts = {name: in_precision(part, saved["dtype"]) for name, part in parts.items()}
    with (
        folder.reading(SETTINGS, passing=(Exception,) if record.own else (UsageError,)),
        _default_dtype(saved["dtype"]),
    ):
        posterior = prepared(*record.rebuild(device, **parts), record.modelled)
        posterior.fitted.restore(saved["parameters"])
    for name, site in _standardized_sites(posterior) if saved["free_values"] else []:
        if name in saved["free_values"]:
            site.centre.data, site.spread.data = saved["free_values"][name].to(site.centre)
    if saved["signature"]:
        refuse_other_parts(posterior, saved["signature"])
    if isinstance(field := getattr(posterior.fitted.guide, "field", None), Whitened):
        posterior.model.gaussian = field.centre, field.root  # for another guide of this model
        posterior.model.bends = bool(field.bends)
    for name in saved["frozen"] or ():
        posterior.fitted.parameters[name].requires_grad_(False)
    chains = None
    if saved["chain"]:
        draws = {site: values.to(device) for site, values in saved["chain"].items()}
        chains = Chains(draws, saved["divergent"], pareto_k=saved["pareto_k"])
    posterior = posterior.with_refit_rows(saved["memory"] or 0)
    if saved["trainer"] is None:
        widen_laplace_autoguides(posterior)
    return replace(posterior, chains=chains)


def _standardized_sites(posterior: Posterior) -> Iterator[tuple[str, OwnSite]]:
    """A guide's parameters mean something only beside the centres and spreads of these."""
    yield from posterior.model.own_sites.items()
    guide = posterior.fitted.guide
    for part in guide.modules() if isinstance(guide, nn.Module) else []:
        if isinstance(part, Whitened | SharedGuide):
            yield from part.sites.items()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    with exclusively():
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)
