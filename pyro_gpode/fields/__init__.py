"""The prior over vector fields as Pyro sites: GP terms, physics and stated knowledge.

A draw of them is a `DrawnField`. It imports `kernels` and `data`.
"""
