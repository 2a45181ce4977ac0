"""Figures. Each function returns a Matplotlib `Figure`, and touches no global state."""

from pyro_gpode.plots.dynamics import field, latent, phase
from pyro_gpode.plots.forecasts import animate, forecast
from pyro_gpode.plots.scores import elbo, horizon

__all__ = ["animate", "elbo", "field", "forecast", "horizon", "latent", "phase"]
