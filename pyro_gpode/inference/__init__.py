"""Ways to find the state from a context. Each also says what a training step sees."""
