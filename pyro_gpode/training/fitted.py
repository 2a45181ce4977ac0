"""A model with its guide, and every tensor that the two have learned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.exclusion import exclusively
from pyro_gpode.models.base import HOOKS, LatentModel
from pyro_gpode.randomness import Stream, seeded

_SEALED = "belongs_to_a_result"


class ModelAndGuide:
    """Keeps the two in a parameter store of their own, so that fits never share parameters."""

    def __init__(self, model: LatentModel, guide: Callable[..., Any], example: Batch) -> None:
        self.model, self.guide = model, guide
        self._store: Any = None
        with self.scope(), seeded(model.plan.seed, Stream.FIRST_CALL):
            guide(example)  # autoguides and plain functions make their parameters on first use
            if model.edits(*HOOKS):  # and so may an edited model
                with torch.no_grad():
                    model.unchecked()(example.head(2))
            stored = dict(pyro.get_param_store().named_parameters())
        modules = {"model": model} | ({"guide": guide} if isinstance(guide, nn.Module) else {})
        named = [(f"{k}.{n}", p) for k, m in modules.items() for n, p in m.named_parameters()]
        named += [(f"store.{name}", value) for name, value in sorted(stored.items())]
        unique = {id(value): (name, value) for name, value in reversed(named)}
        self.parameters: dict[str, Tensor] = dict(reversed(unique.values()))
        self.buffers = {f"{k}.{n}": b for k, m in modules.items() for n, b in m.named_buffers()}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Call the model and the guide in here."""
        with (
            exclusively(),
            pyro.get_param_store().scope(self._store) as self._store,
            pyro.validation_enabled(False),
            # TF32 would put the finite differences of a convolutional decoder off by a third.
            _full_precision(),
        ):
            try:
                yield
            except UsageError as error:
                raise _without_shapes(error) from None

    def state(self) -> dict[str, Tensor]:
        """A copy of every tensor, on the CPU."""
        return {
            k: v.detach().to("cpu", copy=True) for k, v in (self.parameters | self.buffers).items()
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        tensors = self.parameters | self.buffers
        for name in sorted(tensors.keys() | state.keys()):
            if name not in tensors or name not in state or tensors[name].shape != state[name].shape:
                raise UsageError(
                    f"The saved parameters do not fit this model and guide, starting at {name}. "
                    "Give the same model and guide as in training."
                )
            tensors[name].copy_(state[name])

    def seal(self) -> None:
        """Mark the parameters as a result's. `unsealed` then keeps later fits off them."""
        for parameter in self.parameters.values():
            vars(parameter)[_SEALED] = True


def unsealed(*modules: Any) -> tuple[Any, ...]:
    """The same modules or, if any of their parameters belongs to a result, copies of them all."""
    given = [module for module in modules if isinstance(module, nn.Module)]
    if not any(hasattr(value, _SEALED) for module in given for value in module.parameters()):
        return modules
    if any(isinstance(part, AutoGuide) for module in given for part in module.modules()):
        raise UsageError(
            "This autoguide belongs to a result, and Pyro cannot copy it. Give the function that "
            "builds it instead."
        )
    return copy.deepcopy(modules)


@contextmanager
def _full_precision() -> Iterator[None]:
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _without_shapes(error: UsageError) -> UsageError:
    """Each Pyro trace raises a copy of an error, with a table of its sites' shapes added."""
    while isinstance(error.__cause__, UsageError):
        error = error.__cause__
    return error
