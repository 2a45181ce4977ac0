"""A value and a reason for each option that the user left open, and the refusals of those that
clash.

It imports `linear` and `laplace`, and builds no model.
"""
