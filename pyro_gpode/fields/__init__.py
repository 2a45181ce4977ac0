"""The sparse GP over vector fields, and fields drawn from it."""
