"""Films as a few coordinates: what moves is found without labels, and drawn again."""
