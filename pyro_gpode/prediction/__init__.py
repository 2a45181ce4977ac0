"""Posterior and prior predictive samples, and their scores."""
