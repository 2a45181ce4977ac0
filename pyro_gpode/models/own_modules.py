"""Users' own networks, handled by the conventions of torch and of Pyro."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_gpode.errors import UsageError

Module = TypeVar("Module", bound=nn.Module)

WIDE_PROBES = 64
"""States far out in the prior, at which a decoder's logits would leave [0, 1]."""


class Estimated(Messenger):
    """Each of these `pyro.param`s begins at its value here, and takes no gradient."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_param(self, message: dict[str, Any]) -> None:
        if (name := message["name"]) in self.values:
            message["args"] = name, self.values[name].clone(), *message["args"][2:]

    def _pyro_post_param(self, message: dict[str, Any]) -> None:
        if message["name"] in self.values:
            message["value"] = message["value"].detach()


def copied(*modules: Module) -> tuple[Module, ...]:
    """Deep copies, which share among themselves what the originals share."""
    copies = copy.deepcopy(modules)
    for original, duplicate in zip(modules, copies, strict=True):
        # Pyro copies a subclass of `PyroModule[nn.Linear]` as the plain `PyroModule[nn.Linear]`.
        for part, same in zip(original.modules(), duplicate.modules(), strict=True):
            same.__class__ = type(part)
    return copies


def adopted(module: nn.Module, name: str) -> nn.Module:
    """A copy to train, since the caller's should stay as it is. `name` is its option."""
    (module,) = copied(module)
    for path, part in module.named_modules():
        if isinstance(part, PyroModule) and part._pyro_samples:
            raise UsageError(
                f"The {name} has PyroSample weights, which would be drawn anew for each sequence. "
                "Use plain parameters, or sample the weights in the model's `sample_field`."
            )
        if isinstance(part, PyroModule) and not part._pyro_name:
            # Pyro's store would take two parts' `PyroParam`s of one name for the same.
            setattr(PyroModule(name), path.replace(".", "_") or "root", part)
    return module


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In here dropout is off, and batch normalization learns nothing."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, was_training in modes:
            part.training = was_training


def start_training(module: nn.Module) -> None:
    """Put it in training mode, but for the networks in it whose parameters are all frozen."""
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        module.training = True
        for part in module.children():
            start_training(part)


def refuse_probabilities(decoder: nn.Module, positions: int) -> None:
    """An image decoder that ends in a sigmoid would get a second one, and draw only greys."""
    like = next(decoder.parameters(), torch.zeros(()))
    probes = 10 * torch.randn(WIDE_PROBES, positions, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), evaluating(decoder):
        decoded = decoder(probes.to(like))
    if decoded.min() >= 0 and 0 < decoded.max() <= 1:
        raise UsageError(
            "The decoder returns values in [0, 1], but has to return logits. Remove its last "
            "sigmoid."
        )
