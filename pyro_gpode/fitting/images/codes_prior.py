"""The terms of the field on the codes of images, and the shapes of state that they allow."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from torch.distributions import Distribution

from pyro_gpode import kernels
from pyro_gpode.errors import NumericalError
from pyro_gpode.fields.priors import median_of
from pyro_gpode.fitting.defaults.refusals import codes_asked, own_terms, states_per_code
from pyro_gpode.fitting.defaults.vectors import MOST_POLYNOMIAL_WEIGHTS
from pyro_gpode.fitting.images.codes_fit import Coded, Form
from pyro_gpode.fitting.laplace.wanted import Asked, Wanted
from pyro_gpode.fitting.starts.laplace_fit import MOST_INDUCING, MOST_INDUCING_VALUES
from pyro_gpode.kernels.base import Hyperparameter
from pyro_gpode.kernels.of_codes import CodesKernel
from pyro_gpode.models.images.coding import Coding
from pyro_gpode.settings import Settings

MOST_GP_ARGUMENTS = 16
"""A GP learns little in more dimensions."""

MOST_WITH_MOMENTA = 3
"""More codes could not all have hidden states, unless the prior needs them."""


def first_forms(coding: Coding, settings: Settings) -> list[Form]:
    """Those that the options allow on these codes, before effects or forces are tried."""
    terms = own_terms(settings)
    # Effects take up the room that `latent_dim` leaves beside a scene's codes.
    room = (codes_asked(settings) or coding.size) - coding.size
    if room < 0:
        return []
    if not any(term.square for term in terms):
        return [Form(settings.order or 2, settings.effects or room)]
    if room or coding.objects > 1 or coding.scene.is_phase or coding.scene.is_loop:
        return []  # such a field sees each coordinate of one object, and never wraps round
    if states_per_code(settings) == 2:
        return [Form(1, momenta=True)]
    forms = [Form(1)] * all(coding.size >= term.min_states for term in terms)
    is_open = not settings.latent_dim and coding.size <= MOST_WITH_MOMENTA
    return forms + [Form(1, momenta=True)] * is_open


def _typical(value: Hyperparameter) -> np.ndarray | None:
    """The search begins at the median of a hyperparameter's prior, if it has one."""
    if not isinstance(value, Distribution):
        return None
    return median_of(value).double().cpu().numpy()


def wanted_for(
    coded: Coded, form: Form, settings: Settings, inputs: int, is_final: bool, may_curve: bool
) -> Wanted:
    """One GP beside a law is added only to a final fit that `may_curve`, if the evidence wants it.
    Any other term is there from the beginning."""
    scene, outputs = coded.coding.scene, form.outputs(coded.codes.shape[-1])
    arguments = form.order * outputs + inputs
    is_small = outputs * math.comb(arguments + 3, 3) <= MOST_POLYNOMIAL_WEIGHTS
    law = kernels.Polynomial() if is_small and not form.linear_law else kernels.Linear()
    terms = own_terms(settings) or [law, kernels.RBF()]
    gps = [term for term in terms if isinstance(term, kernels.StationaryKernel)]
    has_law = any(isinstance(term, kernels.Linear | kernels.Polynomial) for term in terms)
    sees_something = arguments > (scene.is_phase or scene.is_loop)
    if not (has_law or sees_something):
        raise NumericalError("These codes leave this prior nothing to see.")
    if min(form.order * outputs - term.min_states for term in terms) < 0:
        raise NumericalError("These codes are too few for this prior.")
    counts = 1, min(MOST_INDUCING, MOST_INDUCING_VALUES // (outputs * max(len(gps), 1)))
    if settings.num_inducing:
        counts = settings.num_inducing, settings.num_inducing

    def asked(kernel: kernels.Kernel) -> Asked:
        separable = kernels.ScalarKernel | CodesKernel | kernels.Polynomial | kernels.Linear
        is_tied = not isinstance(kernel, separable)
        name = kernel.name.replace("-", "_")
        variance = _typical(kernel.variance)
        lengthscale = _typical(getattr(kernel, "lengthscale", None))
        return Asked(
            name,
            kernel,
            np.ones(outputs, bool),
            is_tied or variance is not None,
            counts,
            not has_law,
            None if variance is None else float(variance),
            lengthscale,
        )

    optional = gps[0] if has_law and len(gps) == 1 else None
    first = [term for term in terms if term is not optional]
    first += [kernels.Pairwise()] * form.pairwise + [kernels.Periodic()] * scene.is_loop
    first.sort(key=lambda term: term in gps)
    wanted = Wanted(tuple(map(asked, first)), None, is_final and not settings.max_step, is_final)
    if optional and may_curve and is_final and sees_something and arguments <= MOST_GP_ARGUMENTS:
        return replace(wanted, gp=asked(optional))
    return wanted
