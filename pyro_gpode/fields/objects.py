"""Like objects each feel the same field of their own state, and the same force from each other.

This is the structure of Yildiz et al. (2022).
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_gpode.data.units import FieldUnits, Units
from pyro_gpode.fields.contacts import Contacts
from pyro_gpode.fields.drawn import DrawnField, Function, Part
from pyro_gpode.fields.priors import standard_normal
from pyro_gpode.fields.process import FieldProcess, Sites
from pyro_gpode.fields.terms import SparseGP, WeightGP
from pyro_gpode.kernels import Kernel, Pairwise

SHIFTS = "contact_shifts"


class ObjectsProcess(FieldProcess):
    """Its terms are those of one object. The state holds all positions, and then all speeds, and
    the first two coordinates of an object's position are its place."""

    def __init__(
        self,
        objects: int,
        contacts: Contacts | None,
        kernel: Kernel,
        units: FieldUnits,
        *parts: Any,
        **options: Any,
    ) -> None:
        one = torch.ones(len(units.state) // objects)
        super().__init__(kernel, replace(units, state=Units(0 * one, one)), *parts, **options)
        self.objects, self.contacts, self.units = objects, contacts, units
        self.outputs *= objects
        if contacts is not None:
            self.add_site(SHIFTS, standard_normal((len(contacts.edges) + 1,), self.like))

    def field(self, sites: Sites, gps: list[SparseGP | WeightGP] | None = None) -> DrawnField:
        own = super().field(sites, gps)
        terms = dict(own.terms)
        for term in self.terms if self.objects > 1 else ():
            how = self._between if isinstance(term.kernel, Pairwise) else self._for_each
            terms[term.name] = (Function(partial(how, own.terms[term.name])),)
        if self.contacts is not None:
            terms["contact"] = (Function(partial(self._bouncing, sites[SHIFTS])),)
        return replace(own, terms=terms)

    def _by_object(self, x: Tensor) -> Tensor:
        """`(draw, row, object, state)`. Such objects have no inputs."""
        states = x[..., : len(self.units.state)].unflatten(-1, (self.units.order, self.objects, -1))
        return states.transpose(2, 3).flatten(-2)

    def _for_each(self, parts: tuple[Part, ...], x: Tensor) -> Tensor:
        states = self._by_object(x).flatten(1, 2)
        rates = torch.stack([part(states) for part in parts]).sum(0)
        return rates.reshape(len(rates), x.shape[1], -1)

    def _between(self, parts: tuple[Part, ...], x: Tensor) -> Tensor:
        places = self._by_object(x)[..., :2]
        others = torch.stack([places.roll(k, 2) for k in range(1, self.objects)], 3)
        rates = parts[0]((places[:, :, :, None] - others).flatten(1, 2))
        return rates.reshape(len(rates), x.shape[1], -1)

    def _bouncing(self, shifts: Tensor, x: Tensor) -> Tensor:
        assert self.contacts is not None
        positions, speeds = self._by_object(x).chunk(2, -1)
        pushes = self.contacts.acceleration(
            positions[..., :2], speeds[..., :2], shifts[:, None, None]
        )
        return torch.nn.functional.pad(pushes, (0, positions.shape[-1] - 2)).flatten(-2)
