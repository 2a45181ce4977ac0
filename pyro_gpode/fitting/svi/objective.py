"""`Trace_ELBO`, with its three terms recorded, on one process or several."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor, distributed, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import NumericalError
from pyro_gpode.runtime.ranks import ranks

TERMS = ("likelihood", "state_kl", "field_kl")


def elbo_of(terms: Tensor) -> Tensor:
    """From `(..., term)`."""
    return terms[..., 0] - terms[..., 1:].sum(-1)


def shard(batch: Batch) -> Batch:
    """This rank's share, weighted so that the mean over ranks is the whole batch's estimate."""
    rank, count = ranks()
    if count == 1 or len(batch) < count or not batch.divisible:
        return batch
    share = batch.select(slice(rank, None, count))
    return replace(share, weight=batch.weight * len(share) * count / len(batch))


class Objective(Trace_ELBO):
    """After each step, `terms` holds the expected log-likelihood and the two divergences."""

    def __init__(self, particles: int, parameters: list[Tensor], together: bool = True) -> None:
        """`together` says that the model takes several particles at once."""
        super().__init__(
            particles, max_plate_nesting=1, vectorize_particles=together and particles > 1
        )
        self.terms = [math.nan] * len(TERMS)
        self.failure = ""
        self.loss_module = _Loss(self, parameters)
        self.parallel: nn.Module = self.loss_module
        if parameters and ranks()[1] > 1:
            # SVI.step would bypass the wrapper, so the gradient is taken through it here.
            self.parallel = nn.parallel.DistributedDataParallel(
                self.loss_module, find_unused_parameters=True
            )

    def loss_and_grads(
        self, model: Callable[..., Any], guide: Callable[..., Any], batch: Batch
    ) -> float:
        loss = self.parallel(lambda: self.differentiable_loss(model, guide, shard(batch)))
        if loss.requires_grad:  # a guide may have nothing left to learn
            loss.backward()
        if (count := ranks()[1]) > 1:
            terms = torch.tensor(self.terms, device=loss.device) / count
            distributed.all_reduce(terms)
            self.terms = terms.tolist()
        return self.terms[1] + self.terms[2] - self.terms[0]

    def _get_traces(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Iterator[Any]:
        self.terms = [0.0] * len(TERMS)
        for traces in super()._get_traces(model, guide, args, kwargs):
            for sign, trace in zip((-1, 1), traces, strict=True):
                for site in trace.nodes.values():
                    if site["type"] == "sample":
                        self._record(site, sign * site["log_prob_sum"].item() / self.num_particles)
            yield traces

    def _record(self, site: dict[str, Any], loss: float) -> None:
        if site["is_observed"]:
            self.terms[0] -= loss
        elif any(frame.name == "sequences" for frame in site["cond_indep_stack"]):
            self.terms[1] += loss
        else:
            self.terms[2] += loss


class Training(Messenger):
    """Keeps modules out of Pyro's store while they train."""

    def _pyro_register(self, message: dict[str, Any]) -> None:
        message["done"] = True  # the trainer's optimizer holds the parameters already


class _Loss(nn.Module):
    def __init__(self, objective: Objective, parameters: list[Tensor]) -> None:
        super().__init__()
        self.objective = objective
        self.trained = nn.ParameterList()
        for index, parameter in enumerate(parameters):
            # A tensor from Pyro's store is no nn.Parameter, and wrapping would copy it.
            self.trained._parameters[str(index)] = parameter  # type: ignore[assignment]

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        self.objective.failure = "the loss or its gradient was not finite"
        try:
            return compute()
        except (NumericalError, torch.linalg.LinAlgError) as error:
            # A NaN gradient takes the usual way, so that every rank learns to skip this step.
            self.objective.terms, self.objective.failure = [math.nan] * len(TERMS), str(error)
            return sum((p.sum() for p in self.parameters()), torch.zeros(())) * math.nan
