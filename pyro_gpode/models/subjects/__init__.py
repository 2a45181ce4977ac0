"""How sequences begin and how they differ: by their first state alone, or as subjects.

It imports `solvers` and what lies below, and none of the programs.
"""
