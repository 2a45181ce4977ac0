"""Steps under error control, for each draw and each sequence by itself."""
