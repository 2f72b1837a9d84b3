"""Tests of PyPTO kernels."""
