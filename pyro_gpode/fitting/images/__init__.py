"""The start of a model of images: its codes, its networks, and the field on those codes.

It imports `starts` and what lies below.
"""
