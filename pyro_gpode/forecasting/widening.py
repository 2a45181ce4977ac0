"""Pyro's `AutoLaplaceApproximation` trains a point. Its Gaussian has to be taken afterwards."""

from __future__ import annotations

from functools import partial

import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoLaplaceApproximation
from torch import Tensor, nn

from pyro_gpode.errors import check_size
from pyro_gpode.forecasting.posterior import Posterior
from pyro_gpode.guides.whitened import Whitened
from pyro_gpode.models.plan import LEFT_TO_SVI
from pyro_gpode.runtime.randomness import Stream, seeded

DIFFERENCE = 3e-3
"""The compiled solvers have no second derivatives, so the Hessian is a difference of gradients."""

LEAST_CURVATURE = 1.0
"""That of the standard normal priors. Less shows only that the search stopped short of the mode."""

MOST_UNKNOWNS = 2000


def widen_laplace_autoguides(posterior: Posterior) -> None:
    """Each one in the guide draws from its Gaussian from now on. That follows from the point and
    the data, so it is found again when a run is opened."""
    guide, fitted = (
        posterior.fitted.guide,
        posterior.model.plan.reasons["learning_rate"] != LEFT_TO_SVI,
    )
    is_whitened = fitted and isinstance(getattr(guide, "field", None), Whitened)
    for part in guide.modules() if isinstance(guide, nn.Module) else []:
        if isinstance(part, AutoLaplaceApproximation) and "get_posterior" not in vars(part):
            remedy = "Use another autoguide, or lower --num-inducing."
            check_size(part.latent_dim, "The size of Laplace's Hessian", remedy, MOST_UNKNOWNS)
            with posterior.fitted.scope():
                centre = part.loc.detach().clone()
                if is_whitened:  # by that very Hessian
                    root = torch.eye(len(centre)).to(centre)
                else:
                    root = _covariance_root(posterior, part.get_parameter("loc"))
            part.get_posterior = partial(_gaussian, centre, root)


def _gaussian(centre: Tensor, root: Tensor, *_: object) -> dist.MultivariateNormal:
    return dist.MultivariateNormal(centre, scale_tril=root)


@torch.enable_grad()
def _covariance_root(posterior: Posterior, point: Tensor) -> Tensor:
    model, rows, centre = posterior.model, posterior.estimator.rows.all, point.detach().clone()

    def gradient(at: Tensor) -> Tensor:
        point.data.copy_(at)
        with seeded(model.plan.seed, Stream.DIAGNOSTICS):  # the same prior draws each time
            elbo = Trace_ELBO(max_plate_nesting=1)
            loss = elbo.differentiable_loss(model.unchecked(), posterior.fitted.guide, rows)
        return torch.autograd.grad(loss, point)[0].double()

    nudges = DIFFERENCE * torch.eye(len(centre)).to(centre)
    hessian = torch.stack([gradient(centre + one) - gradient(centre - one) for one in nudges])
    point.data.copy_(centre)
    curvatures, axes = torch.linalg.eigh((hessian + hessian.T).nan_to_num(0) / (4 * DIFFERENCE))
    covariance = axes / curvatures.abs().clamp(min=LEAST_CURVATURE) @ axes.T
    return torch.linalg.cholesky(covariance).to(centre)
