"""A sequence's own sites, with its initial state, by Newton's and Laplace's methods.

Each draw of the global sites gets its own fit. It is exact where the posterior is Gaussian.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributions import Normal

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.process import Sites, count_draws
from pyro_gpode.models import LatentModel
from pyro_gpode.models.replay import replaying

ITERATIONS, SETTLED = 25, 0.01
"""The second is the fall of the cost that a further step must promise."""

FRESH_CURVATURE = (0, 1, 2, 4, 8, 16)
"""The iterations that compute it anew. It costs a gradient for each value, and soon settles."""

DIFFERENCE = 3e-3
LEAST_CURVATURE = 0.1
"""Free values have a prior spread of about 1, so a true curvature is seldom below this."""


def typical_effects(model: LatentModel) -> Sites:
    """Each per-sequence site at its prior's median, for any number of draws and sequences."""
    sites = model.sequence_sites.items()
    return {name: site.transform(site.centre)[None, None] for name, site in sites}


def draw_effects(
    model: LatentModel, sites: Sites, batch: Batch, state: Tensor | None
) -> tuple[Sites, Tensor]:
    """`(draw, sequence, *event)` for each site in the plate, and each draw's log importance weight.

    The weight estimates the context's likelihood given the global sites. `state` is a first guess.
    """
    context = replace(batch.up_to(batch.last_context_row), scored=True)
    joint = _Joint(model.unchecked(), sites, context)
    size = sum(site.size for site in model.sequence_sites.values())
    free = batch.y.new_zeros(count_draws(sites), len(batch), size)
    free = free if state is None else torch.cat([free, state], -1)
    cost, gradient = joint.cost_and_gradient(free)
    length = torch.ones_like(cost)
    for done in range(ITERATIONS):
        if done in FRESH_CURVATURE:
            root = joint.covariance_root(free, gradient)
        step = (root @ root.mT @ gradient[..., None])[..., 0]
        if ((step * gradient).sum(-1) * length < SETTLED).all():
            break
        trial = free - step * (length / step.norm(dim=-1).clamp(min=1))[..., None]
        new_cost, new_gradient = joint.cost_and_gradient(trial)
        better = new_cost < cost
        free = torch.where(better[..., None], trial, free)
        gradient = torch.where(better[..., None], new_gradient, gradient)
        cost = torch.where(better, new_cost, cost)
        length = torch.where(better, 2 * length, length / 4).clamp(max=2)
    noise, root = torch.randn_like(free), joint.covariance_root(free, gradient)
    drawn = free + (root @ noise[..., None])[..., 0]
    log_density = Normal(0, 1).log_prob(noise).sum(-1) - root.slogdet().logabsdet
    return joint.values(drawn)[0], -joint.cost_and_gradient(drawn)[0] - log_density


@dataclass(frozen=True)
class _Joint:
    """The model's density over free values, `(draw, sequence, size)`, with the state's last."""

    model: LatentModel
    sites: Sites
    context: Batch

    def values(self, free: Tensor) -> tuple[Sites, Tensor]:
        """The sites' values, and the map's log-Jacobian."""
        values, log_jacobian = {}, torch.zeros_like(free[..., 0])
        for name, site in self.model.sequence_sites.items():
            values[name], part = site.at(free[..., : site.size])
            free, log_jacobian = free[..., site.size :], log_jacobian + part
        return values | (self.model.as_sites(free) if self.model.state_sites else {}), log_jacobian

    @torch.enable_grad()
    def cost_and_gradient(self, free: Tensor) -> tuple[Tensor, Tensor]:
        free = free.detach().requires_grad_()
        values, density = self.values(free)
        with replaying(self.model, self.context, self.sites | values, drift_only=True) as run:
            self.model(self.context)
        for site in run.in_plate:
            density = density + site["fn"].log_prob(site["value"])
        (gradient,) = torch.autograd.grad(-density.sum(), free)
        return (-density).detach().nan_to_num(torch.inf), gradient.nan_to_num(0, 0, 0)

    def covariance_root(self, free: Tensor, gradient: Tensor) -> Tensor:
        nudges = DIFFERENCE * torch.eye(free.shape[-1]).to(free)
        if self.model.takes_draws_together:  # each nudge is then just more draws
            copies = {
                name: value.repeat(len(nudges), *[1] * (value.dim() - 1))
                if len(value) == len(free)
                else value
                for name, value in self.sites.items()
            }
            nudged = (free + nudges[:, None, None]).flatten(0, 1)
            slopes = replace(self, sites=copies).cost_and_gradient(nudged)[1]
            slopes = slopes.unflatten(0, (len(nudges), -1))
        else:
            slopes = torch.stack([self.cost_and_gradient(free + nudge)[1] for nudge in nudges])
        hessian = (slopes - gradient).movedim(0, -1).double() / DIFFERENCE
        curvatures, axes = torch.linalg.eigh((hessian + hessian.mT) / 2)
        return (axes * curvatures.abs().clamp(min=LEAST_CURVATURE).rsqrt()[..., None, :]).to(free)
