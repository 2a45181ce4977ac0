"""Our two gradients, written for JAX and for dynestyx. Needs the `peers` extra."""

from collections.abc import Callable
from typing import Any

import dynestyx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from dynestyx.inference.configs.filter import ContinuousTimeUKFConfig
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr
from jax.scipy.stats import norm

from pyro_gpode.data.batch import Batch
from pyro_gpode.fields.terms import JITTERS
from pyro_gpode.guides.fitted import ModelAndGuide
from pyro_gpode.models import LatentModel

Tree = dict[str, jax.Array]
Gradient = Callable[[int], float]
"""From a seed to the loss, after its gradient has been computed."""

RBF, LINEAR = "model.process.term_rbf.", "model.process.term_linear."
ENCODER = "guide.states.encoder."


def ode_gradient(fitted: ModelAndGuide, batch: Batch) -> Gradient:
    """The default GP-ODE of vectors with its encoder, on the same batch and parameters."""
    model, plan = fitted.model, fitted.model.plan
    grid, head = (
        model.stepper.grid(model.forcing.schedule(batch.t, batch.u)),
        batch.head(plan.context),
    )
    steps, ends, y, mask = _arrays(grid.steps, grid.ends, batch.y, batch.mask)
    seen = _arrays(head.y, head.mask.float(), (head.t - head.t[:, :1]).float())

    def one_particle(p: Tree, key: jax.Array, loc: jax.Array, scale: jax.Array) -> jax.Array:
        keys = jax.random.split(key, 3)
        whitened, weights, field_kl = _inducing_values(p, keys[0])
        noise = jax.random.normal(keys[1], model.process.noise_shapes["draw_rbf"])
        field = _drawn_field(p, whitened, weights, noise)
        state = loc + scale * jax.random.normal(keys[2], loc.shape)

        def step(z: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
            k1 = h * field(z)
            k2 = h * field(z + k1 / 3)
            k3 = h * field(z + k2 - k1 / 3)
            z = z + (k1 + 3 * (k2 + k3) + h * field(z + k1 - k2 + k3)) / 8
            return z, z

        path = jnp.concatenate([state[None], jax.lax.scan(step, state, steps.T[..., None])[1]])
        path = jnp.take_along_axis(path.swapaxes(0, 1), ends[..., None], 1)
        fit = (norm.logpdf(y, path, _noise(p, model)) * mask).sum()
        state_kl = (norm.logpdf(state, loc, scale) - norm.logpdf(state)).sum()
        return field_kl + (state_kl - fit) * batch.weight * batch.size / len(batch)

    def loss(p: Tree, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key, plan.particles)
        return jax.vmap(one_particle, (None, 0, None, None))(p, keys, *_encoded(p, *seen)).mean()

    return _compiled(loss, fitted)


def filter_gradient(fitted: ModelAndGuide, batch: Batch) -> Gradient:
    """The GP-SDE of one sequence, by dynestyx's sigma-point filter at its default solver."""
    model, size = fitted.model, fitted.model.plan.latent_dim
    t, y = _arrays(batch.t[0].float(), batch.y[0])

    def loss(p: Tree, key: jax.Array) -> jax.Array:
        whitened, weights, field_kl = _inducing_values(p, key)
        cross, lower = _kernel(p)
        whitener = solve_triangular(lower, jnp.eye(len(lower)), lower=True)
        field = _drawn_field(p, whitened, weights, None)
        variance = jnp.exp(p[RBF + "logs.variance"] + p["model.log_time_scale"])

        def spread(z: jax.Array, *_: Any) -> jax.Array:
            left = 1 - jnp.square(whitener @ cross(z[None])[0]).sum()
            return jnp.sqrt(variance * left + jnp.exp(2 * p["model.process_log_noise"]))

        system = dynestyx.DynamicalModel(
            dist.MultivariateNormal(jnp.zeros(size), jnp.eye(size)),
            dynestyx.ContinuousTimeStateEvolution(
                drift=lambda x, u, t: field(x[None])[0],
                diffusion=dynestyx.DiagonalDiffusion(lambda x, u, t: spread(x), bm_dim=size),
            ),
            dynestyx.LinearGaussianObservation(jnp.eye(size), jnp.diag(_noise(p, model) ** 2)),
        )
        with dynestyx.Filter(ContinuousTimeUKFConfig()):
            filtered = dynestyx.condition("path", system, obs_times=t, obs_values=y)
        return field_kl - filtered.marginal_loglik

    return _compiled(loss, fitted)


def _compiled(loss: Callable[[Tree, jax.Array], jax.Array], fitted: ModelAndGuide) -> Gradient:
    values = {name: jnp.asarray(value.numpy()) for name, value in fitted.state().items()}
    both = jax.jit(jax.value_and_grad(lambda p, seed: loss(p, jax.random.key(seed))))
    return lambda seed: float(jax.block_until_ready(both(values, seed))[0])


def _arrays(*tensors: Any) -> list[jax.Array]:
    return [jnp.asarray(tensor.numpy()) for tensor in tensors]


def _noise(p: Tree, model: LatentModel) -> jax.Array:
    return jnp.exp(p["model.likelihood.log_noise"]) + model.likelihood.floor


def _inducing_values(p: Tree, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draws of the mean-field guides of both terms, and an estimate of their KL divergence."""
    draws, divergence = [], 0.0
    for term, own_key in zip(("rbf", "linear"), jax.random.split(key), strict=True):
        name = f"guide.field.inducing.inducing_{term}."
        loc, log_scale, lower = (p[name + part] for part in ("loc", "log_scale", "lower"))
        noise = jax.random.normal(own_key, loc.shape)
        mixed = noise + jnp.einsum("omn,no->mo", jnp.tril(lower, -1), noise)
        draws.append(loc + jnp.exp(log_scale) * mixed)
        divergence += ((draws[-1] ** 2 - noise**2) / 2 - log_scale).sum()
    return *draws, divergence


def _kernel(p: Tree) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    """The correlation with the inducing points, and the Cholesky factor of their own."""
    points, inverse = p[RBF + "points"], jnp.exp(-p[RBF + "logs.lengthscale"])

    def cross(x: jax.Array) -> jax.Array:
        x, centres = x * inverse, points * inverse
        return jnp.exp(x @ centres.T - 0.5 * ((x * x).sum(1)[:, None] + (centres**2).sum(1)))

    return cross, jnp.linalg.cholesky(cross(points) + JITTERS[0] * jnp.eye(len(points)))


def _drawn_field(
    p: Tree, whitened: jax.Array, weights: jax.Array, noise: jax.Array | None
) -> Callable[[jax.Array], jax.Array]:
    """By Matheron's rule or, without `noise`, the conditional mean."""
    (cross, lower), size = _kernel(p), whitened.shape[1]
    scale = jnp.exp(p[RBF + "logs.variance"] / 2)
    affine, target = jnp.exp(p[LINEAR + "logs.variance"] / 2) * weights, scale * whitened
    if noise is None:
        pull = solve_triangular(lower.T, target)
        return lambda x: cross(x) @ pull + x @ affine[:-1] + affine[-1]
    frequencies = (noise[:, :size] * jnp.exp(-p[RBF + "logs.lengthscale"])).T
    phases = 2 * np.pi * ndtr(noise[:, size])
    amplitudes = scale * np.sqrt(2 / len(noise)) * noise[:, size + 1 :]

    def prior(x: jax.Array) -> jax.Array:
        return jnp.cos(x @ frequencies + phases) @ amplitudes

    target -= solve_triangular(lower, prior(p[RBF + "points"]), lower=True)
    pull = solve_triangular(lower.T, target)
    return lambda x: prior(x) + cross(x) @ pull + x @ affine[:-1] + affine[-1]


def _encoded(p: Tree, y: jax.Array, mask: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `ProjectionEncoder`."""

    def layer(name: str, parts: list[jax.Array]) -> jax.Array:
        x = jnp.concatenate(parts, -1)
        return x @ p[f"{ENCODER}{name}.weight"].T + p[f"{ENCODER}{name}.bias"]

    y, t, real = y * mask, t[..., None], mask.max(-1, keepdims=True)
    bandwidth = jnp.exp(p[ENCODER + "log_bandwidth"])
    x = t / bandwidth
    weights = mask / (1 + x**4)
    s0, s1, s2 = weights.sum(1) + 1e-3, (weights * x).sum(1), (weights * x * x).sum(1) + 1e-2
    y0, y1, determinant = (weights * y).sum(1), (weights * x * y).sum(1), s0 * s2 - s1 * s1
    value, slope = (s2 * y0 - s1 * y1) / determinant, (s0 * y1 - s1 * y0) / determinant
    line = jnp.concatenate([value, slope / bandwidth], -1)
    rows, count = jax.nn.silu(layer("rows.0", [y, mask, t])) * real, real.sum(1)
    pooled = [rows.sum(1) / count, (rows * t).sum(1) / count, line, count**-0.5]
    shift, raw = jnp.split(layer("out", [jax.nn.silu(layer("hidden.0", pooled))]), 2, -1)
    return line @ p[ENCODER + "lift"] + shift, 2 * jax.nn.sigmoid(raw - 3.5) + 1e-4
