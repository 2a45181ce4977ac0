"""The weights' Gaussian, given a draw of the kernels' hyperparameters.

The data pins the field down, and not its whitened values. So under another lengthscale or variance,
the same likelihood of the field at the inducing points meets another prior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_gpode.fields.free_values import OwnSite, at, places_of
from pyro_gpode.fields.process import FieldProcess
from pyro_gpode.fields.terms import SparseGP


@dataclass(frozen=True)
class Conditional:
    process: FieldProcess
    sites: dict[str, OwnSite]
    """All global sites but the terms' weights."""

    @classmethod
    def from_process(cls, process: FieldProcess, sites: dict[str, OwnSite]) -> Conditional | None:
        """None if no hyperparameter has a prior."""
        if not any(term.hyperpriors for term in process.terms):
            return None
        weights = {term.site for term in process.terms}
        return cls(process, {name: site for name, site in sites.items() if name not in weights})

    @property
    def places(self) -> list[int]:
        """Of the hyperparameters, among the free values."""
        places = places_of(self.sites)
        names = (name for term in self.process.terms for name in term.hyperpriors)
        return [k for name in names for k in range(places[name].start, places[name].stop)]

    def __call__(
        self, free: Tensor, centre: Tensor, mean: Tensor, root: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weights' mean and root at the `free` values, from those at the `centre`; and the
        log evidence, up to a constant."""
        leading, identity = free.shape[:-1], torch.eye(len(root)).to(root)
        before, after = (self._roots(part.reshape(-1, len(centre))) for part in (centre, free))
        change = torch.linalg.solve_triangular(before, after, upper=False).reshape(
            *leading, *root.shape
        )
        precision = torch.cholesky_inverse(root)
        information_vector = change.mT @ precision @ mean[..., None]
        # Reversed, so that the root of the covariance comes out lower triangular.
        curvature = identity + change.mT @ (precision - identity) @ change
        factor = torch.linalg.cholesky(curvature.flip(-2, -1)).flip(-2, -1).mT
        lower = torch.linalg.solve_triangular(factor, identity, upper=False)
        whitened = (lower.mT @ information_vector)[..., 0]
        evidence = whitened.square().sum(-1) / 2 + lower.diagonal(0, -2, -1).log().sum(-1)
        return (lower @ whitened[..., None])[..., 0], lower, evidence

    def _roots(self, free: Tensor) -> Tensor:
        """`(draw, weight, weight)`: from the whitened values to those of the field."""
        blocks = []
        for term, gp in zip(self.process.terms, self.process.at(at(self.sites, free)), strict=True):
            size = math.prod(term.shape)
            block = torch.eye(size).to(free)[None]
            if isinstance(gp, SparseGP):
                outputs = torch.eye(size // gp.cholesky.shape[-1]).to(free)
                block = torch.kron(gp.cholesky.contiguous(), outputs[None])
            blocks.append((gp.variance.sqrt()[:, None, None] * block).expand(len(free), -1, -1))
        return torch.stack([torch.block_diag(*parts) for parts in zip(*blocks, strict=True)])
