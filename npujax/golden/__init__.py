"""Goldens: their inputs and files, the standards that judge an output, and the explanation of a mismatch."""
