"""Stochastic variational inference that loses nothing when it is interrupted."""
