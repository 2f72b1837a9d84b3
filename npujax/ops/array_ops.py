"""The table of the array ops that kernels can call, by name."""

from npujax.ops import codes, cube, lanes, sorts, tiles

ARRAY_OPS = {op.name: op for table in (lanes, tiles, sorts, codes, cube) for op in table.OPS}
