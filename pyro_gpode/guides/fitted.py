"""A model with its guide, and every tensor that the two have learned."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn

from pyro_gpode.data.batch import Batch
from pyro_gpode.errors import UsageError
from pyro_gpode.guides.tensors import PLAIN, StoredTensor, stored_tensors
from pyro_gpode.models.base import HOOKS, LatentModel
from pyro_gpode.models.own_modules import copied, start_training
from pyro_gpode.runtime.exclusion import exclusively
from pyro_gpode.runtime.randomness import Stream, seeded

_SEALED = "belongs_to_a_result"


class ModelAndGuide:
    """Keeps the two in a parameter store of their own, so that fits never share parameters."""

    def __init__(self, model: LatentModel, guide: Callable[..., Any], example: Batch) -> None:
        self.model, self.guide = model, guide
        self._store: Any = None
        self._modules: dict[str, nn.Module] = {"model": model.eval()}
        if isinstance(guide, nn.Module):
            self._modules["guide"] = guide.eval()
        with self.scope(), seeded(model.plan.seed, Stream.FIRST_CALL):
            guide(example)  # autoguides and plain functions make their parameters on first use
            if model.edits(*HOOKS):  # and so may an edited model
                with torch.no_grad():
                    model.unchecked()(example.head(2))
            stored = dict(pyro.get_param_store().named_parameters())
        found = [
            entry for key, part in self._modules.items() for entry in stored_tensors(part, key)
        ]
        self.buffers = {
            key: tensor for key, tensor, _ in found if not isinstance(tensor, nn.Parameter)
        }
        found = [entry for entry in found if entry.key not in self.buffers]
        found += [
            StoredTensor(f"store.{name}", value, PLAIN) for name, value in sorted(stored.items())
        ]
        unique: dict[int, StoredTensor] = {}
        for entry in found:
            unique.setdefault(id(entry.tensor), entry)
        self.parameters = {entry.key: entry.tensor for entry in unique.values()}
        self.roles = {entry.key: entry.role for entry in unique.values()}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Outside this, networks run in evaluation mode."""
        try:
            for module in self._modules.values():
                start_training(module)
            yield
        finally:
            for module in self._modules.values():
                module.eval()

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
        # A checkpoint lists Adam's moments in the order of its parameters.
        self.parameters = {name: tensors[name] for name in state if name in self.parameters}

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
    copies = iter(copied(*given))
    return tuple(next(copies) if isinstance(module, nn.Module) else module for module in modules)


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
