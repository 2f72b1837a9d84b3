"""Sweeps: many cases of one graph or kernel, from tables or from its tiling."""
