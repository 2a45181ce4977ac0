"""Bring what earlier releases saved up to the present format. The folder is left as it is."""

from typing import Any


def migrated(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The content of `settings.json`, as the present release would have written it."""
    if about["format"] == 1:
        about = _from_format_1(about, checkpoint)
    if about["format"] == 2:
        about = _from_format_2(about)
    return about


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
