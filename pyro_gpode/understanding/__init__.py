"""What a fitted system does: where it rests, what it would do, and its equations."""
