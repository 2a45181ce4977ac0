"""The steppers and filters that carry a state along a drawn field, in torch and compiled.

It imports `fields`, and samples no site.
"""
