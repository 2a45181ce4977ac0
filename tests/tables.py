"""Small tables that the tests of the readers share."""

import numpy as np
import pandas as pd

K = np.arange(24)
WAVE = (np.sin(K / 2) + 0.05 * np.random.default_rng(0).normal(size=24)).round(3)
PLAIN = pd.DataFrame({"t": K, "v": WAVE})
DAYS = pd.date_range("2021-03-01", periods=24)
JUMBLED = np.random.default_rng(1).uniform(20, 90, 24).round(1)
TWICE = pd.concat([PLAIN, PLAIN.assign(v=-WAVE)], ignore_index=True)
AUTUMN = pd.date_range("2021-10-31", periods=24, freq="10min", tz="Europe/Berlin")
HOURLY = pd.date_range("2021-11-06 18:00", periods=24, freq="h", tz="America/Chicago")


def two_series(key, names, shift, level):
    first, second = PLAIN.assign(**{key: names[0]}), PLAIN.assign(**{key: names[1]})
    both = pd.concat([first, second.assign(t=K + shift, v=level - WAVE)])
    return both.sort_values("t", ignore_index=True)


def dosing(**flags):
    rows = [(s, t, 100 * (t == 0), 9.5 / t if t else 0) for s in (1, 2) for t in (0, 1, 2, 4)]
    return pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "DV"]).assign(**flags)


def with_code(code, rows=slice(5, 8)):
    values = WAVE.astype(object)
    values[rows] = code
    return PLAIN.assign(v=values)


def saved(frame, folder):
    frame.to_csv(folder / "a.csv", index=False)
    return folder / "a.csv"
