"""The live filter, and the plans that steer a system.

It imports `runs`, and of `analysis` the simulation.
"""
