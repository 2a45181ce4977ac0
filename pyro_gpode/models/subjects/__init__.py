"""How the sequences of a population begin, and how they differ.

It imports `solvers` and what lies below, and none of the programs.
"""
