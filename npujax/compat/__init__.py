"""Stand-ins for the vendor's packages, so that PyPTO Pro scripts and tests run with no edit."""

# What `npujax run` and `pytest --npujax` take as flags, and pass to every launch.
LAUNCH_OPTIONS = ("target", "order_seed", "max_steps", "max_bytes", "max_ops", "max_nesting")
