"""What a search is asked for: the terms of the prior, and how far it may go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution

from pyro_gpode import kernels
from pyro_gpode.fields.knowledge import Knowledge
from pyro_gpode.fields.terms import WeightGP
from pyro_gpode.fitting.laplace.bases import Basis, Bumps, Coupled, Monomials, covering, unit_gp
from pyro_gpode.kernels.linear import linear_factors, polynomial_factors

Array = np.ndarray

BESIDE_A_LAW, ALONE = 3e-3, 1e-4
"""The share of its variance along the path that a GP's inducing points may leave. One that carries
the whole field needs more of them than one that corrects it."""


@dataclass(frozen=True, eq=False)
class Asked:
    """One term of the model's prior, with what is given of it."""

    name: str
    kernel: kernels.Kernel
    acts_on: Array
    """`(output,)`: the rates that it adds to."""
    is_tied: bool = False
    """Whether all its weights share one variance."""
    inducing: tuple[int, int] = (1, 1)
    """The least and the most points."""
    is_alone: bool = False
    """Whether it has to carry the field, with no law beside it."""
    variance: float | None = None
    lengthscale: Array | None = None
    """These two are fixed if they are given or, under a prior, start there."""
    points: Array | None = None
    """The inducing points, if they are fixed."""

    def holds(self, what: str) -> bool:
        has_prior = isinstance(getattr(self.kernel, what), Distribution)
        return getattr(self, what) is not None and not has_prior

    @property
    def is_gp(self) -> bool:
        return isinstance(self.kernel, kernels.StationaryKernel)

    def basis(
        self,
        x: Array,
        lengthscale: Array | None = None,
        share: float = 1.0,
        knowledge: Knowledge | None = None,
    ) -> Basis:
        """For a field that is to hold around the arguments `x`, with that `share` of a rate's mean
        square as its variance."""
        kernel, arguments, outputs = self.kernel, x.shape[1], len(self.acts_on)
        if isinstance(kernel, kernels.Polynomial):
            return Monomials(polynomial_factors(arguments))
        if type(kernel) is kernels.Linear:
            return Monomials(linear_factors(arguments))
        if isinstance(kernel, kernels.WeightKernel):
            gp = WeightGP(kernel, torch.ones(1, dtype=torch.float64), arguments, outputs)
            return Coupled(gp, kernel.weight_shape(arguments, outputs))
        assert isinstance(kernel, kernels.StationaryKernel) and lengthscale is not None
        unexplained = ALONE / max(share, 1) if self.is_alone else BESIDE_A_LAW
        points = self.points
        if points is None:
            points = covering(x, kernel, lengthscale, self.inducing, unexplained, knowledge)
        if isinstance(kernel, kernels.ScalarKernel):
            return Bumps(kernel, points, lengthscale)
        return Coupled(unit_gp(kernel, points, lengthscale, outputs), (len(points), outputs))


ANY_TERM = Asked("", kernels.Kernel(), np.ones(0, bool))


@dataclass(frozen=True)
class Wanted:
    terms: tuple[Asked, ...]
    """Those that are there from the beginning."""
    gp: Asked | None
    """One more, which is added if the evidence wants it."""
    refines_step: bool
    is_final: bool
    """Otherwise it is a candidate on trial, for which a long record's last rows will do."""
    is_quiet: bool = False
    """Whether it has to do without process noise, whatever the evidence says."""
    prefers_quiet: bool = True
    """Whether process noise has to show clearly. That is safe only if forecasts without it still
    allow for as much as the data could hide."""
    may_jump: bool = False
    needs_all_rows: bool = True
    """Otherwise a field that cannot be carried over to all rows stays as its search left it."""
    search_rows: int = 2000
    """The terms are chosen on so many."""


def log_density(prior: Any, values: Array) -> Array:
    """Of the logarithms of positive values, under a hyperparameter's prior on them."""
    tried = torch.tensor(values)
    is_possible = prior.support.check(tried)
    possible = torch.where(is_possible, tried, prior.support.lower_bound + tried.new_tensor(1e-3))
    return torch.where(is_possible, prior.log_prob(possible) + tried.log(), -torch.inf).numpy()
