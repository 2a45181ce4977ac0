"""Rotating digits: the main job, the GP-ODE paper's study, larger models, and the GP-SDE."""

import gzip
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import pyro_gpode as pg
from benchmarks.harness import Case, Row, Trial, errors, run
from pyro_gpode.data.digits import FRAMES_PER_TURN as TURN
from pyro_gpode.data.digits import errors_by_turn, turning
from pyro_gpode.errors import DivergenceError
from pyro_gpode.plots.style import save

_curves: dict[str, dict[str, Any]] = {}


def turns(trial: Trial, file: str | None = None, upright: bool = False, **options: Any) -> Row:
    """As in the paper, the given frames are scored too. Ten turns may be refused."""
    result = trial.fit(pg.rotating_digits(upright=upright), file, **options)
    test = pg.rotating_digits("test", 10, upright)
    try:
        found = result.predict(test, context=result.plan.context, num_samples=16)
    except DivergenceError as error:
        print(f"  {error}")
        test = pg.rotating_digits("test", 2, upright)
        found = result.predict(test, context=result.plan.context, num_samples=16)
    by_turn = errors_by_turn(found.mean, test.y)
    row = {f"turn_{k}": by_turn[k - 1] for k in (1, 2, 10) if k <= len(by_turn)}
    row["turn_1_per_sample"] = errors(found, test.y[:, :TURN], slice(TURN))["mse_per_sample"]
    if trial.seed == 0:
        save(pg.plots.forecast(found, TURN - 1), trial.figure("-forecast"))
        save(pg.plots.latent(found, TURN - 1), trial.figure("-latent"))
        with suppress(DivergenceError):  # among so few samples, one lost path is too many
            _curves[trial.name] = result.evaluate(test, num_samples=4, by_horizon=True)
            save(pg.plots.horizon(_curves), trial.out / "digits-compared.png")
    return row


def on_six_codes(prior: str, order: int, trial: Trial) -> Row:
    """The paper's study, with nothing changed but the prior and the order."""
    return turns(
        trial, follow="learned", model="ode", prior=prior, order=order, latent_dim=6 * order
    )


def held_out_angle(trial: Trial) -> Row:
    """Frame 3 is never seen in training. It is scored on 360 unseen digits, given frame 0."""
    with gzip.open(trial.data / "mnist/t10k-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28)
    with gzip.open(trial.data / "mnist/t10k-labels-idx1-ubyte.gz") as file:
        threes = images[np.frombuffer(file.read(), np.uint8, offset=8) == 3]
    threes = np.random.default_rng(0).permutation(threes)
    y, test = turning(threes[:360], upright=True).y, turning(threes[360:720], upright=True).y
    rng = np.random.default_rng(trial.seed)
    for sequence in y:
        sequence[[3, *rng.choice(np.delete(np.arange(TURN), [0, 3]), 4, replace=False)]] = np.nan
    result = trial.fit(pg.Sequences(y), "benchmarks/presets/digits_held_out_angle")
    return errors(result.predict(test[:, :4], context=1, num_samples=16), test[:, 3], 3)


def sde(method: str, trial: Trial) -> Row:
    """Trained with one moment method, and forecast by all three solvers."""
    result = trial.fit(
        pg.rotating_digits(), model="sde", moments=method, latent_dim=6, guide_start="guess"
    )
    test, row, spreads = pg.rotating_digits("test"), {}, {}
    for solver in ("linearized", "cubature", "euler-maruyama"):
        found = result.predict(test, context=1, num_samples=64, moments=solver)
        row[f"turn_1_{solver}"] = errors(found, test.y)["mse"]
        spreads[solver] = np.sqrt(found.latent.var(0).mean((0, 2)))
        save(pg.plots.forecast(found), trial.figure(f"-{solver}"))
    own = spreads[method]
    gap = abs(own / spreads["euler-maruyama"] - 1).max()
    return row | {"spread_first": own[0], "spread_last": own[-1], "largest_spread_gap": gap}


CASES: dict[str, Case] = {
    "default": turns,
    "learned": partial(turns, follow="learned"),
    "learned-rbf": partial(on_six_codes, "rbf", 1),
    "learned-second-order": partial(on_six_codes, "rbf", 2),
    "learned-divergence-free": partial(on_six_codes, "divergence-free", 1),
    "learned-rotation": partial(on_six_codes, "rotation", 1),
    "frozen-vae": partial(turns, file="benchmarks/presets/digits_frozen_vae"),
    "rbf": partial(turns, file="benchmarks/presets/digits_rbf"),
    "second-order": partial(turns, file="benchmarks/presets/digits_second_order"),
    "divergence-free": partial(turns, file="benchmarks/presets/digits_divergence_free"),
    "six-states": partial(turns, latent_dim=6, guide_start="guess"),
    "variance-0.7": partial(turns, latent_dim=6, guide_start="guess", variance=0.7),
    "upright": partial(turns, latent_dim=6, guide_start="guess", upright=True),
    "order-2": partial(turns, latent_dim=12, guide_start="guess", order=2),
    "large": partial(turns, file="models/digits_large"),
    "held-out-angle": held_out_angle,
    "sde-cubature": partial(sde, "cubature"),
    "sde-linearized": partial(sde, "linearized"),
}

if __name__ == "__main__":
    run(__doc__, CASES, dict.fromkeys(list(CASES)[9:], 1))
