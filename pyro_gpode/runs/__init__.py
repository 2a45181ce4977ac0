"""A fit as it is kept: its record, its folder, the migrations of older ones, and the pool that
answers from it.

It imports `fitting` to rebuild a model, and never searches.
"""
