"""Sequences that start from their first row and differ around a population."""
