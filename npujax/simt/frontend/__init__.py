"""Reads the outer kernel and its SIMT functions into the IR, by PyPTO's rules. Never imports JAX."""
