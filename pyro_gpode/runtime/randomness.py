"""Seeded randomness that leaves the caller's own random state alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch

from pyro_gpode.runtime.exclusion import exclusively


class Stream(IntEnum):
    """What random numbers are for. Each use has its own, so that none disturbs another."""

    MODEL = 1
    GUIDE = 2
    FIRST_CALL = 3
    TRAINING = 4
    RESTART = 5
    BANK = 6
    TRIAL_WINDOWS = 7
    TRIAL_FORECASTS = 8
    OBSERVATION_NOISE = 9
    GLOBAL_SITES = 10
    FORECAST = 11
    NUTS = 13
    CHECK = 14
    DIAGNOSTICS = 15
    REDRAWS = 16


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """Inside, torch's random numbers depend on the key alone."""
    seed = int(np.random.SeedSequence([int(part) for part in key]).generate_state(1)[0])
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with exclusively(), torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield
