"""A linear state-space model of the data, as a first guess of hidden states.

Of `fitting`, it imports `laplace` alone.
"""
