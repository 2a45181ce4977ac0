"""Does `pg.compare` rank first the prior that a field was drawn from?"""

import warnings
from functools import partial

import numpy as np
from scipy.integrate import solve_ivp

import pyro_gpode as pg
from benchmarks.harness import Row, Trial, run

PRIORS = "rbf", "divergence-free", "curl-free"
WAVES, LENGTHSCALE, NOISE = 200, 1.5, 0.05
TIMES = np.linspace(0, 3, 15)


def paths(prior: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Under one field, which is a sum of random waves."""
    frequencies = rng.normal(size=(WAVES, 2))
    directions = {
        "rbf": rng.normal(size=(WAVES, 2)),
        "curl-free": frequencies,
        "divergence-free": frequencies[:, ::-1] * [1, -1],
    }[prior]
    amplitudes = directions * rng.normal(size=(WAVES, 1)) * (2 / WAVES) ** 0.5
    phases = rng.uniform(0, 2 * np.pi, WAVES)

    def rate(_: float, z: np.ndarray) -> np.ndarray:
        return np.cos(frequencies @ z / LENGTHSCALE + phases) @ amplitudes

    starts = 1.5 * rng.normal(size=(count, 2))
    found = [solve_ivp(rate, TIMES[[0, -1]], z, t_eval=TIMES, rtol=1e-7).y.T for z in starts]
    return found + NOISE * rng.normal(size=np.shape(found))


def ranked(truth: str, trained: int, trial: Trial) -> Row:
    """So many sequences are trained on, and 24 more are scored."""
    y = paths(truth, trained + 24, np.random.default_rng([trial.seed, PRIORS.index(truth)]))
    training = pg.Sequences(y[:trained], TIMES)
    fits = {prior: trial.fit(training, model="ode", prior=prior, latent_dim=2) for prior in PRIORS}
    table = pg.compare(fits, pg.Sequences(y[trained:], TIMES), num_samples=32)
    return {"is_first": table.index[0] == truth} | table.behind[list(PRIORS)].to_dict()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(__doc__, {f"{p}-{n}": partial(ranked, p, n) for n in (8, 48) for p in PRIORS}, 2)
