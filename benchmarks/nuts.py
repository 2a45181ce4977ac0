"""NUTS on the lynx and hare: effective draws a second, beside NumPyro's on Diffrax.

Both take two chains of 200 draws after 200 of warm-up, under the priors of Stan's case study. The
score is the least effective sample size of any unknown. `numpyro` needs the `peers` extra.
"""

import time

import numpy as np
import pyro.distributions as dist
import torch
from pyro.ops.stats import effective_sample_size

import pyro_gpode as pg
from benchmarks.harness import Row, Trial, run
from benchmarks.subjects import hunting

CHAINS, DRAWS = 2, 200


def _data(trial: Trial) -> pg.Sequences:
    return pg.read(trial.data / "lynx_hare/hudson-bay-lynx-hare.csv", columns=["Hare", "Lynx"])


def _scored(effective: float, started: float) -> Row:
    seconds = time.monotonic() - started
    return {"effective": effective, "nuts_seconds": seconds, "per_second": effective / seconds}


def ours(trial: Trial) -> Row:
    data = _data(trial)
    priors = dict.fromkeys("ac", dist.Normal(1.0, 0.5))
    priors |= dict.fromkeys("bd", dist.Normal(0.05, 0.05))
    starts = dict.fromkeys(data.labels.channels, dist.LogNormal(np.log(10).item(), 1.0))
    physics = pg.Physics(hunting, priors, starts, positive=True, learn=[])
    result, started = trial.fit(data, physics=physics, log=True), time.monotonic()
    sampled = result.nuts(DRAWS, DRAWS, seed=trial.seed, progress=False, num_chains=CHAINS)
    return _scored(sampled._posterior.chains.diagnostics()["effective_draws"], started)


def in_numpyro(trial: Trial) -> Row:
    """From near the mode, with a dense mass matrix. The time includes its compiling."""
    import diffrax
    import jax
    import numpyro
    from jax import numpy as jnp
    from numpyro import distributions as families
    from numpyro.infer import MCMC, NUTS, init_to_value

    numpyro.enable_x64()
    data = _data(trial)
    t, y = data.t[0] - data.t[0, 0], np.log(data.y[0])

    def model() -> None:
        usual = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
        p = numpyro.sample("rates", families.Normal(*usual))
        start = numpyro.sample("start", families.LogNormal(jnp.log(10), 1).expand([2]))
        noise = numpyro.sample("noise", families.LogNormal(-1, 1).expand([2]))
        term = diffrax.ODETerm(
            lambda _, x, p: x * jnp.stack([p[0] - p[1] * x[1], p[3] * x[0] - p[2]])
        )
        options = {"saveat": diffrax.SaveAt(ts=t), "max_steps": 256, "throw": False}
        options["stepsize_controller"] = diffrax.PIDController(1e-6, 1e-6)
        path = diffrax.diffeqsolve(term, diffrax.Dopri5(), 0, t[-1], None, start, p, **options).ys
        numpyro.sample("y", families.Normal(jnp.log(path), noise), obs=y)

    near = {"rates": [0.55, 0.028, 0.8, 0.024], "start": [34.0, 5.9], "noise": [0.25, 0.25]}
    first = init_to_value(values={name: jnp.array(value) for name, value in near.items()})
    kernel, started = NUTS(model, dense_mass=True, init_strategy=first), time.monotonic()
    sizes = {"num_warmup": DRAWS, "num_samples": DRAWS, "num_chains": CHAINS}
    mcmc = MCMC(kernel, **sizes, chain_method="sequential", progress_bar=False)
    mcmc.run(jax.random.key(trial.seed))
    draws = np.concatenate(list(mcmc.get_samples(group_by_chain=True).values()), -1)
    return _scored(float(effective_sample_size(torch.tensor(draws)).abs().min()), started)


if __name__ == "__main__":
    run(__doc__, {"ours": ours, "numpyro": in_numpyro}, 2)
