"""The container for data, its readers, and its way into the model's units."""
