"""One term of a GP prior: its parameters, its sample sites and its algebra.

Given its hyperparameters, a term is `f(x) = basis(x) v + residual(x)`, where `v` is standard
normal. For a sparse term, `v` is the whitened inducing values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_gpode.errors import NumericalError, UsageError, check_size
from pyro_gpode.fields.drawn import (
    Affine,
    Cubic,
    Fourier,
    Function,
    Part,
    Radial,
    monomials,
    spread_over,
)
from pyro_gpode.kernels import (
    RBF,
    Kernel,
    Linear,
    Matern32,
    Matern52,
    Pairwise,
    Periodic,
    Polynomial,
    ScalarKernel,
    StationaryKernel,
    WeightKernel,
)
from pyro_gpode.kernels.base import Hyperparameter
from pyro_gpode.kernels.of_codes import CodesKernel, harmonics, pair_features
from pyro_gpode.kernels.structured import StructuredKernel

JITTERS = (1e-5, 1e-4, 1e-3, 1e-2)
"""Added to the Gram matrix's diagonal, relative to the variance, until it factors."""

FARTHEST = 1e9
"""The reach of a polynomial that has no limit. A state there has blown up already."""

MOST_MONOMIALS = 300
"""That is ten states and inputs."""

SMOOTHNESS: dict[type, int] = {RBF: 0, Matern32: 3, Matern52: 5}
"""The scalar kernels that are compiled. A subclass may have another correlation, so it is not."""


@dataclass(frozen=True)
class SparseGP:
    """A stationary kernel with inducing points, at given hyperparameters for each draw."""

    kernel: StationaryKernel
    points: Tensor
    lengthscale: Tensor
    variance: Tensor
    outputs: int
    relevance: Tensor | None = None
    """`(output,)`: for a scalar kernel, a factor on each output."""

    @property
    def inputs(self) -> int:
        return self.points.shape[-1]

    @cached_property
    def centres(self) -> Tensor:
        return self.points / self.lengthscale[:, None]

    @cached_property
    def cholesky(self) -> Tensor:
        """The factor of the Gram matrix at unit variance, in float64."""
        gram = self.cross(self.centres.double())
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        for jitter in JITTERS:
            factor, failed = torch.linalg.cholesky_ex(gram + jitter * identity)
            if not failed.any():
                return factor
        raise NumericalError(f"The {self.kernel.name} Gram matrix has no Cholesky factor.")

    @cached_property
    def whitener(self) -> Tensor:
        """The inverse of `cholesky`."""
        identity = torch.eye(self.cholesky.shape[-1]).to(self.cholesky)
        return torch.linalg.solve_triangular(self.cholesky, identity, upper=False)

    def parts(self, whitened: Tensor, noise: Tensor | None) -> tuple[Part, ...]:
        """Matheron's rule: a prior draw, corrected to pass through the inducing values.

        Without `noise` it is the conditional mean.
        """
        scale = self.variance.sqrt()[:, None, None]
        columns = self.outputs if isinstance(self.kernel, ScalarKernel) else 1
        size = self.cholesky.shape[-1]
        target = (scale * whitened).double().reshape(-1, size, columns)
        prior = () if noise is None else (self._prior_draw(noise),)
        for draw in prior:
            values = draw(self.points[None]).double().reshape(-1, size, columns)
            target = target - self._solve(self.cholesky, values, upper=False)
        weights = self._solve(self.cholesky.mT, target, upper=True).to(whitened)
        parts = (*prior, self.expansion(weights.reshape(-1, *whitened.shape[1:])))
        if self.relevance is None:
            return parts
        return tuple(spread_over(part, self.relevance.diag()) for part in parts)

    def basis(self, x: Tensor) -> Tensor:
        """`(draw, row, output, weight)`, for the whitened values flattened."""
        basis = self._whitened_cross(x, self.variance.sqrt()[:, None, None])
        if not isinstance(self.kernel, ScalarKernel):
            return basis.unflatten(1, (-1, self.outputs))
        factors = torch.eye(self.outputs).to(x) if self.relevance is None else self.relevance.diag()
        return (basis[:, :, None, :, None] * factors[:, None, :]).flatten(-2)

    def covariance(self, x: Tensor, spread: Tensor | None) -> Tensor:
        """`Cov f(x)`, `(draw, row, output, output)`, when the whitened values have the
        covariance `spread spread^T`, or are known."""
        variance = self.variance[:, None, None, None]
        zero = x.new_zeros(len(self.lengthscale), 1, 1, x.shape[-1])
        prior = variance * self.kernel.matrix(zero, self.lengthscale, self.outputs)[:, 0]
        if self.relevance is not None:
            prior = prior * self.relevance**2
        if spread is None and isinstance(self.kernel, ScalarKernel):
            return prior * (1 - self._whitened_cross(x).square().sum(-1))[..., None, None].clamp(0)
        basis = self.basis(x)
        if spread is None:
            return prior - _outer(basis)
        return prior + basis @ (_outer(spread) - torch.eye(len(spread)).to(x)) @ basis.mT

    def cross(self, scaled: Tensor) -> Tensor:
        """The unit covariance with the inducing values, of points over the lengthscale."""
        d = scaled[:, :, None] - self.centres.to(scaled)[:, None]
        if isinstance(self.kernel, ScalarKernel):
            return self.kernel.correlation(d.square().sum(-1))
        blocks = self.kernel.matrix(d, self.lengthscale.to(d), self.outputs)
        return blocks.transpose(2, 3).flatten(3).flatten(1, 2)

    def _whitened_cross(self, x: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        return self.cross(x / self.lengthscale[:, None]) @ (scale * self.whitener.mT).to(x)

    @staticmethod
    def _solve(factor: Tensor, right: Tensor, upper: bool) -> Tensor:
        if len(factor) > 1:
            return torch.linalg.solve_triangular(factor, right, upper=upper)
        # With one factor for all draws, the draws are just more columns.
        wide = torch.linalg.solve_triangular(
            factor[0], right.transpose(0, 1).flatten(1), upper=upper
        )
        return wide.unflatten(1, (len(right), -1)).transpose(0, 1)

    def _prior_draw(self, noise: Tensor) -> Fourier:
        sizes = [self.points.shape[-1], self.kernel.extra_noise, 1, self.outputs]
        normal, extra, phase, e = noise.split(sizes, -1)
        w = self.kernel.frequencies(normal, extra)
        scale = (2 / noise.shape[1] * self.variance).sqrt()[:, None, None]
        amplitudes = scale * self.kernel.amplitudes(w, e, self.lengthscale)
        phases = 2 * math.pi * torch.special.ndtr(phase[..., 0])
        return Fourier(self.lengthscale.reciprocal(), w, phases, amplitudes)

    def expansion(self, weights: Tensor) -> Part:
        """`cross` times the weights."""
        inverse = self.lengthscale.reciprocal()
        if type(self.kernel) in SMOOTHNESS:
            return Radial(inverse, self.centres, weights, smoothness=SMOOTHNESS[type(self.kernel)])
        if isinstance(self.kernel, StructuredKernel):
            mixing = self.kernel.mixing(self.lengthscale, self.outputs)
            shape = self.kernel.coefficients(self.outputs)
            return Radial(inverse, self.centres, weights @ mixing, mixing, shape)
        if not isinstance(self.kernel, ScalarKernel):
            weights = weights.flatten(1)[..., None]
        return Function(
            lambda x: (self.cross(x * inverse[:, None]) @ weights).reshape(
                -1, x.shape[1], self.outputs
            )
        )


@dataclass(frozen=True)
class WeightGP:
    """A kernel with finitely many weights, at a given variance for each draw."""

    kernel: WeightKernel | Polynomial | CodesKernel
    variance: Tensor
    inputs: int
    outputs: int
    relevance: Tensor | None = None
    """In the shape of the weights, a factor on each."""
    limits: tuple[Tensor, Tensor, Tensor] | None = None
    """A polynomial's reach and ceiling, and the weights of its law, to which they do not apply."""

    @cached_property
    def _unit_fields(self) -> Tensor:
        assert isinstance(self.kernel, WeightKernel)
        shape = self.kernel.weight_shape(self.inputs, self.outputs)
        units = torch.eye(math.prod(shape)).to(self.variance).unflatten(1, shape)
        return self.kernel.affine(units, self.inputs).permute(1, 2, 0).flatten(1)

    def parts(self, whitened: Tensor, noise: Tensor | None) -> tuple[Part, ...]:
        scale = self.variance.sqrt()[:, None, None]
        weights = whitened if self.relevance is None else self.relevance * whitened
        if isinstance(self.kernel, WeightKernel):
            return (Affine(scale * self.kernel.affine(weights, self.inputs)),)
        if isinstance(self.kernel, Pairwise):  # it takes the offsets between objects
            return (Function(lambda apart: pair_features(apart) @ (scale * weights)),)
        if isinstance(self.kernel, Periodic):
            multiples, phases = (scale.new_tensor(part)[None] for part in harmonics())
            first = torch.eye(1, self.inputs).to(scale)
            return (Fourier(first, multiples[..., None] * first, phases, scale * weights),)
        assert self.limits is not None
        reach, ceiling, is_law = self.limits
        limited = Cubic(scale * weights * ~is_law, reach, ceiling)
        if not is_law.any():
            return (limited,)
        far, high = torch.full_like(reach, FARTHEST), torch.full_like(ceiling, FARTHEST**3)
        return limited, Cubic(scale * weights * is_law, far, high)

    def basis(self, x: Tensor) -> Tensor:
        if isinstance(self.kernel, WeightKernel):
            basis = x @ self._unit_fields[:-1] + self._unit_fields[-1]
            basis = basis.unflatten(-1, (self.outputs, -1))
        else:
            values = monomials(x)[:, :, None, :, None]
            basis = (values * torch.eye(self.outputs).to(x)[:, None]).flatten(-2)
        if self.relevance is not None:
            basis = basis * self.relevance.flatten()
        return basis * self.variance.sqrt()[:, None, None, None]

    def covariance(self, x: Tensor, spread: Tensor | None) -> Tensor:
        if spread is None:
            return x.new_zeros(1, 1, self.outputs, self.outputs)
        return _outer(self.basis(x) @ spread)


class Term(nn.Module):
    """The learned parameters of one kernel, and the priors of its sample sites."""

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        inputs: int,
        outputs: int,
        inducing: int,
        features: int,
        graded: bool = False,
    ) -> None:
        """If `graded`, and its outputs are independent, each has a variance of its own, or each
        weight if they are finite."""
        super().__init__()
        self.name, self.kernel, self.inputs, self.outputs = name, kernel, inputs, outputs
        self.site, self.noise_site = f"inducing_{name}", f"draw_{name}"
        self.logs = nn.ParameterDict()
        self.hyperpriors: dict[str, Distribution] = {}
        self.noise_shape: tuple[int, int] | None = None
        self._declare("variance", kernel.variance, ())
        if isinstance(kernel, StationaryKernel):
            self._declare("lengthscale", kernel.lengthscale, (inputs,))
            self.points = nn.Parameter(torch.randn(inducing, inputs))
            self.shape = inducing, outputs
            self.noise_shape = features, inputs + kernel.extra_noise + 1 + outputs
        elif isinstance(kernel, WeightKernel):
            self.shape = kernel.weight_shape(inputs, outputs)
        elif isinstance(kernel, CodesKernel):
            self.shape = kernel.size, outputs
        elif isinstance(kernel, Polynomial):
            self.shape = math.comb(inputs + 3, 3), outputs
            check_size(self.shape[0], "The number of monomials", "Use rbf+linear.", MOST_MONOMIALS)
            self.reach = nn.Buffer(torch.full((inputs,), FARTHEST))
            self.ceiling = nn.Buffer(torch.full((outputs,), FARTHEST**3))
            self.is_law = nn.Buffer(torch.zeros(self.shape, dtype=torch.bool))
        else:
            raise UsageError(
                f"{type(kernel).__name__} must derive from ScalarKernel, StationaryKernel or "
                "WeightKernel."
            )
        is_separable = isinstance(kernel, ScalarKernel | CodesKernel) or type(kernel) is Linear
        if (graded and is_separable) or isinstance(kernel, Polynomial):
            shape = self.shape[1:] if self.noise_shape else self.shape
            self.logs["relevance"] = nn.Parameter(torch.zeros(shape))

    def place(self, points: Tensor) -> None:
        """Take these inducing points, however many they are."""
        self.points = nn.Parameter(points.to(self.points), self.points.requires_grad)
        self.shape = len(points), self.outputs

    def at(self, sites: dict[str, Tensor]) -> SparseGP | WeightGP:
        """The GP at the drawn hyperparameters, or at point estimates where they have no prior."""
        variance = self._value("variance", sites)
        relevance = self.logs["relevance"].exp() if "relevance" in self.logs else None
        if isinstance(self.kernel, WeightKernel | Polynomial | CodesKernel):
            is_polynomial = isinstance(self.kernel, Polynomial)
            limits = (self.reach, self.ceiling, self.is_law) if is_polynomial else None
            return WeightGP(self.kernel, variance, self.inputs, self.outputs, relevance, limits)
        assert isinstance(self.kernel, StationaryKernel)
        lengthscale = self._value("lengthscale", sites)
        return SparseGP(self.kernel, self.points, lengthscale, variance, self.outputs, relevance)

    def _declare(self, what: str, value: Hyperparameter, shape: tuple[int, ...]) -> None:
        if isinstance(value, Distribution):
            if getattr(value.support, "lower_bound", -1) < 0:
                raise UsageError(f"The prior on the {what} must be positive, such as a LogNormal.")
            self.hyperpriors[f"{what}_{self.name}"] = dist.Independent(
                value.expand(shape), len(shape)
            )
            return
        start = torch.as_tensor(1.0 if value is None else value, dtype=torch.get_default_dtype())
        if start.shape not in ((), shape) or not (start.isfinite() & (start > 0)).all():
            raise UsageError(f"The {what} is {value}; expected a positive number.")
        self.logs[what] = nn.Parameter(start.log().expand(shape).clone())

    def _value(self, what: str, sites: dict[str, Tensor]) -> Tensor:
        return self.logs[what].exp()[None] if what in self.logs else sites[f"{what}_{self.name}"]


def _outer(factor: Tensor) -> Tensor:
    return factor @ factor.mT
