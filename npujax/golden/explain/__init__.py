"""Explains a mismatch: where the wrong elements lie, and which hypothesis reproduces their values."""
