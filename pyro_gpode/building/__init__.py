"""From data and options to a model and a guide that are ready to train."""
