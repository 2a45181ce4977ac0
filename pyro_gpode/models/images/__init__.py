"""The ways between frames and codes: networks, and the scenes that give them a start.

It imports `fields` and `data`, and none of the programs.
"""
