"""From data and options to a posterior: defaults, a start, Laplace's approximation, SVI, and the
choice among candidates.

`assembly.py` takes one model through the first three. It imports `forecasting` and what lies below,
and writes no file.
"""
