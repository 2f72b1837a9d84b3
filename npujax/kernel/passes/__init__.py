"""Pure functions from one kernel module to another."""
