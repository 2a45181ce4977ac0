"""Bring what earlier releases saved up to the present format. The folder is left as it is."""

from typing import Any


def migrated(about: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The content of `settings.json`, as the present release would have written it."""
    if about["format"] == 1:
        about = _from_format_1(about, checkpoint)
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
