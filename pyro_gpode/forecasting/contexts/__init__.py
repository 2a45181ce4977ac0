"""Estimators: how the rows given become a belief about the state, and which rows a step of SVI
sees.

It imports `guides` and `models`.
"""
