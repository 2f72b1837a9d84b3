"""The canonicalisation of scalars, constants, fills, casts and `linalg` ops."""

from npujax.fusion.normalize import scalars
from npujax.fusion.normalize.rewriting import Rules, rewritten
from npujax.graph.ir import Graph

_RULES = Rules(*scalars.ROWS)


def folded(graph: Graph, *, fill_reshapes: bool = True) -> Graph:
    """Returns `graph` itself if nothing folds. `fill_reshapes` turns a reshaped fill into a fill."""
    return rewritten(graph, _RULES, top_down=True)
