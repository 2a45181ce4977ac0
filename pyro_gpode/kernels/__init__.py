"""Kernels: descriptions of priors over vector fields, with no parameters of their own.

It imports only the errors. `fields` makes sample sites of them.
"""

from pyro_gpode.errors import UsageError
from pyro_gpode.kernels.base import Kernel, ScalarKernel, StationaryKernel, Sum, WeightKernel
from pyro_gpode.kernels.linear import Gyroscopic, Linear, Polynomial, Rotation
from pyro_gpode.kernels.of_codes import Pairwise, Periodic
from pyro_gpode.kernels.scalar import RBF, Matern32, Matern52
from pyro_gpode.kernels.structured import CurlFree, Dissipative, DivergenceFree, Hamiltonian

__all__ = [
    "RBF",
    "CurlFree",
    "Dissipative",
    "DivergenceFree",
    "Gyroscopic",
    "Hamiltonian",
    "Kernel",
    "Linear",
    "Matern32",
    "Matern52",
    "Pairwise",
    "Periodic",
    "Polynomial",
    "Rotation",
    "ScalarKernel",
    "StationaryKernel",
    "WeightKernel",
]

KERNELS: dict[str, type[Kernel]] = {
    kernel.name: kernel
    for kernel in (
        RBF,
        Matern32,
        Matern52,
        DivergenceFree,
        CurlFree,
        Hamiltonian,
        Dissipative,
        Linear,
        Polynomial,
        Rotation,
        Gyroscopic,
        Pairwise,
        Periodic,
    )
}


def parse(prior: str | Kernel) -> Kernel:
    """The kernel that a name such as `rbf+linear` stands for."""
    if isinstance(prior, Kernel):
        return prior
    if prior == "none":
        return Sum(parts=())
    names = [name.strip() for name in str(prior).split("+")]
    for name in names:
        if name not in KERNELS:
            raise UsageError(
                f"--prior has no kernel {name!r}. Choose from {', '.join(KERNELS)}, or join "
                "several with +."
            )
    return Sum(parts=tuple(KERNELS[name]() for name in names))
