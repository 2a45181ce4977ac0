"""Sequences, their units and batches, and the readers that make them of users' files.

It imports the options and `runtime`, and knows no model.
"""
