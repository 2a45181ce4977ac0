"""Run folders: plain values and tensors, with a format version. Loading one runs no code."""
