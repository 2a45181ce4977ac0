"""Forecasts with uncertainty from time series and video, by Gaussian-process ODEs and SDEs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyro_gpode.errors import DivergenceError, NumericalError, UsageError
from pyro_gpode.settings import Settings

if TYPE_CHECKING:
    from pyro_gpode import datasets, guides, kernels, models, plots
    from pyro_gpode.comparison import compare
    from pyro_gpode.data.digits import rotating_digits
    from pyro_gpode.data.readers import read
    from pyro_gpode.data.sequences import Sequences
    from pyro_gpode.fields.physics import Physics
    from pyro_gpode.fitter import fit
    from pyro_gpode.fitting.choice.auto import build, build_model
    from pyro_gpode.forecasting.forecast import Forecast
    from pyro_gpode.result import Result, load
    from pyro_gpode.solvers import sde

__version__ = "0.4.0"
__all__ = [
    "DivergenceError",
    "Forecast",
    "NumericalError",
    "Physics",
    "Result",
    "Sequences",
    "Settings",
    "UsageError",
    "build",
    "build_model",
    "compare",
    "datasets",
    "fit",
    "guides",
    "kernels",
    "load",
    "models",
    "plots",
    "read",
    "rotating_digits",
    "sde",
]

# Names are imported on first use, because torch takes seconds and `--help` should not.
_MODULES = {
    "datasets": "datasets",
    "guides": "guides",
    "kernels": "kernels",
    "models": "models",
    "plots": "plots",
    "sde": "solvers.sde",
}
_HOMES = {
    "Forecast": "forecasting.forecast",
    "Physics": "fields.physics",
    "Result": "result",
    "Sequences": "data.sequences",
    "build": "fitting.choice.auto",
    "build_model": "fitting.choice.auto",
    "compare": "comparison",
    "fit": "fitter",
    "load": "result",
    "read": "data.readers",
    "rotating_digits": "data.digits",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
