"""The search for the mode of a mechanism or a population, by shooting whole sequences.

It imports `starts` and what lies below.
"""
