"""The contest among candidates, and the weights that make a pool of them.

It may import all of `fitting` but `updating`.
"""
