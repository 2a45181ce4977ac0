"""From a posterior and a context to samples, and their scores beside baselines.

It imports `guides` and `models`, and fits no global site.
"""
