"""Laplace's approximation of any program, by Gauss-Newton steps with the path integrated out.

It imports `models`, and nothing else of `fitting`.
"""
