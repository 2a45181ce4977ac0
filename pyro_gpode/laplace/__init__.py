"""The Laplace fit that starts the guide of a model of vectors. See docs/model.md."""
