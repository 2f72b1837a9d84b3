"""Lowers scheduled kernels to `jax.lax` loops."""
