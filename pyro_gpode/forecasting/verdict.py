"""What scores mean, in plain sentences."""

from typing import Any

BASELINES = {
    "mean": "training mean",
    "last": "last value",
    "autoregression": "autoregression",
    "seasonal_naive": "seasonal naive",
}

TIE = 0.95
"""A model that has learned nothing ties with the mean or the last value, give or take noise."""

CLEAR_WIN = 1.03
"""The CRPS of 200 samples varies by about this much."""

HONEST_COVERAGE = 0.8, 0.98
LEAST_VALUES_TO_BE_WIDE = 50
"""Fewer values may all fall within honest intervals."""

LEAST_SAMPLES = 19
"""Fewer do not reach the ends of a 90% interval."""


def losses_to_baselines(scores: dict[str, Any], samples: int) -> list[str]:
    """From `evaluate`'s scores by so many samples. The CRPS decides, since it judges the whole
    forecast, and one wild sample can spoil the squared error of a mean."""
    others, sentences = scores["trivial"], []
    unbeaten = [
        BASELINES[name] for name in ("mean", "last") if scores["crps"] > TIE * others[name]["crps"]
    ]
    if unbeaten:
        sentences.append(
            f"The model does no better than the trivial forecast by the "
            f"{' or the '.join(unbeaten)}. Do not rely on it this far ahead."
        )
    if samples < LEAST_SAMPLES:
        return sentences
    for name in ("autoregression", "seasonal_naive"):
        if name in others and scores["crps"] > CLEAR_WIN * others[name]["crps"]:
            sentences.append(
                f"The {BASELINES[name]} forecast is better than the model's, with a CRPS of "
                f"{others[name]['crps']:.4g} against {scores['crps']:.4g}."
            )
    return sentences


def doubts_of_intervals(scores: dict[str, Any], values: int, samples: int) -> list[str]:
    """From the scores of so many values that training did not see."""
    coverage, (least, most) = scores["coverage90"], HONEST_COVERAGE
    if samples >= LEAST_SAMPLES and coverage < least:
        return [f"The 90% intervals are too narrow: their coverage is {coverage:.0%}."]
    if samples >= LEAST_SAMPLES and coverage > most and values >= LEAST_VALUES_TO_BE_WIDE:
        return [f"The 90% intervals are too wide: their coverage is {coverage:.0%}."]
    return []
