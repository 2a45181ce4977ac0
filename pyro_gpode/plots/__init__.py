"""Figures. Each function returns a Matplotlib `Figure`, and touches no global state.

It may import all but the command line.
"""

from pyro_gpode.plots.dynamics import field, latent, missing_terms, phase
from pyro_gpode.plots.forecasts import animate, forecast
from pyro_gpode.plots.plants import residuals, step
from pyro_gpode.plots.portrait import portrait
from pyro_gpode.plots.scores import backtest, comparison, elbo, horizon
from pyro_gpode.plots.tracks import track

__all__ = [
    "animate",
    "backtest",
    "comparison",
    "elbo",
    "field",
    "forecast",
    "horizon",
    "latent",
    "missing_terms",
    "phase",
    "portrait",
    "residuals",
    "step",
    "track",
]
