"""Lowers the IR to JAX: the program of one thread, vmapped over threads and blocks."""
