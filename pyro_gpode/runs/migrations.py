"""Bring what earlier releases saved up to the present format. The folder is left as it is."""

import math
from typing import Any

import torch

from pyro_gpode.guides.skew import NO_SKEW
from pyro_gpode.statements import EXAMPLES as STATEMENTS

_POWERS_OF_THE_NOISE = {
    "model.likelihood.log_noise": 1,
    "model.process_log_noise": 1,
    "model.shocks.log_scale": 1,
    "model.log_time_scale": 2,
}


def migrated(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The content of `settings.json`, as the present release would have written it.

    The checkpoint is changed in place.
    """
    if about["format"] == 1:
        about = _from_format_1(about, checkpoint)
    if about["format"] == 2:
        about = _from_format_2(about)
    if about["format"] == 3:
        about = _from_format_3(about, checkpoint)
    return about


def _from_format_3(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Angles were no part of the scaling, and each of their paths began as it was written.

    The precision shows in the model's first parameter. Free values were not stored, and are found
    again from the priors in that precision.
    """
    checkpoint["dtype"] = next(iter(checkpoint["parameters"].values())).dtype
    if "guide_start" not in about["settings"]:
        about = _without_corrections(about, checkpoint)
    snapshots = [checkpoint, *(checkpoint["trainer"] or {"kept": {}})["kept"].values()]
    for parameters in (snapshot["parameters"] for snapshot in snapshots):
        if (guess := parameters.get("model.shocks.guess")) is not None:
            parameters.setdefault("model.shocks.ceiling", torch.tensor(math.inf))
            parameters["model.shocks.jump_rate"] = guess.new_zeros(())
            parameters["model.shocks.jump_root"] = torch.zeros_like(guess)
        for key in [key for key in parameters if key.endswith(".reach")]:
            weights = parameters[key.replace(".reach", ".logs.relevance")]
            parameters[key.replace(".reach", ".is_law")] = torch.zeros_like(weights).bool()
        if "guide.field.root" in parameters and "guide.field.lower" not in parameters:
            parameters["guide.field.bends"] = torch.tensor(False)
            centre = parameters["guide.field.centre"]
            parameters["guide.field.heights"] = torch.full_like(centre, NO_SKEW)
    angles = [[k, least, turn, least + turn / 2] for k, least, turn in about.get("turns", [])]
    return about | {
        "format": 4,
        "settings": dict.fromkeys(("content", "seasons", "wander", "jumps", *STATEMENTS))
        | about["settings"],
        "scaling": about["scaling"] | {"angles": angles},
    }


def _without_corrections(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """These runs stretched their samples, by a factor that went from `near` at the first row ahead
    to `far` at the horizon. Its mean over those rows becomes a factor on all of their noise."""
    correction = about["choice"]["calibration"]
    if correction and not checkpoint["chain"]:  # the draws of NUTS were not stretched
        horizon = max(int(correction["horizon"]), 2)
        way = math.lgamma(horizon + 1) / horizon / math.log(horizon)
        change = (1 - way) * math.log(correction["near"]) + way * math.log(correction["far"])
        for key, power in _POWERS_OF_THE_NOISE.items():
            if key in checkpoint["parameters"]:
                checkpoint["parameters"][key] += power * change
    settings = {name: value for name, value in about["settings"].items() if name != "kl_weight"}
    return about | {
        "settings": settings | {"guide_start": "guess"},
        "choice": {"scores": about["choice"]["scores"]},
    }


def _from_format_2(about: dict[str, Any]) -> dict[str, Any]:
    """New data is read as this run's was: the same columns left out, and pixels not stretched."""
    about = about | {"format": 3}
    for key in about.keys() & {"labels", "held_labels"}:
        labels = about[key]
        ignored = {"ignore": list(labels["left_out"])} if labels["left_out"] else {}
        about[key] = labels | {"reading": ignored | labels["reading"]}
        if labels.get("frame_size"):
            about[key]["levels"] = {"uint8": [0, 255], "integer": [0, 65535]}
    return about


def _from_format_1(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 left to other settings what is now an option, and kept no reasons."""
    settings = about["settings"]
    inference = "auto"
    if settings["model"] == "sde" and settings["likelihood"] in ("student-t", "poisson"):
        # These had no filter then, and their guides hold the initial states.
        if not any(name.startswith("guide.states.encoder.") for name in checkpoint["parameters"]):
            inference = "stored"
        else:
            inference = "laplace" if settings["decoder"] == "identity" else "encoder"
    added = {
        "inference": inference,
        "forecast_share": 0.0 if settings["decoder"] == "identity" else 1.0,
        "start": "slopes",
        "follow": "auto",
        "effects": 0,
        "scale": "plain",
        "between_rows": "hold",
        "harmonics": 1,
        "horizon": settings["window"],
    }
    choice: dict[str, Any] = {"scores": {}, "calibration": {}}
    empty: dict[str, Any] = {"reasons": {}, "cuts": {}, "choice": choice}
    return about | empty | {"format": 2, "settings": added | settings}
