"""Every vector tile operation, by the name that kernels call it.

A handler takes an `Operation`, and then the call's own arguments.
"""

from collections.abc import Callable

from npujax.pypto import tile_arithmetic, tile_casts, tile_indexing, tile_moves, tile_reductions, tile_sorts

OPERATIONS: dict[str, Callable[..., None]] = {
    **tile_arithmetic.OPERATIONS,
    **tile_casts.OPERATIONS,
    **tile_reductions.OPERATIONS,
    **tile_moves.OPERATIONS,
    **tile_indexing.OPERATIONS,
    **tile_sorts.OPERATIONS,
}
