"""SVI with `Trace_ELBO`: the objective, the optimizer and the loop.

It imports nothing else of `fitting`.
"""
