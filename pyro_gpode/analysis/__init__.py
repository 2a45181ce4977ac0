"""What a fit says besides forecasts: its summary, equilibria, equations, linear models and
simulations.

It imports `runs` and what lies below.
"""
