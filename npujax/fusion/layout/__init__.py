"""A model of the compiler's passes that change shapes and op order but no element's value.

They decide which axes the scheduler sees, and so the tiling: a 1024x1000 add is flattened, and then tiled
along one axis. `pipeline` runs them in order. Each is a table of rules for the rewrite driver in `editor`.
"""
