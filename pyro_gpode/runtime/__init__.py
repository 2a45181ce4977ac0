"""What a process shares: its threads, workers, random numbers, progress bar and time limit.

It imports nothing of the package.
"""
