"""First values for a model and its guide: from smoothed slopes, a linear system, or the Laplace
fit.

It imports `defaults` and `laplace`.
"""
