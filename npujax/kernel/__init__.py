"""The kernel IR that front ends build and engines run, with its analyses and passes. It imports no JAX."""
