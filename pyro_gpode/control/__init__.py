"""Using a posterior while its system runs: watch it row by row, and steer it."""
