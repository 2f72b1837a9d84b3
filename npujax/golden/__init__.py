"""Goldens: their inputs and their files."""
