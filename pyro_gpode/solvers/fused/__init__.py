"""Compiled CPU loops with hand-written reverse passes. Importing a module here imports Numba."""
