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
    added = {
        "inference": "auto",
        "forecast_share": 0.0 if settings["decoder"] == "identity" else 1.0,
    }
    return about | {"format": 2, "settings": added | settings, "reasons": {}}
