"""Builds a graph by tracing a Python function.

The modules here know no framework: `emitter` holds the arrays of a trace, and `elementwise`, `layout` and
`axes` add the graph ops for one array operation each. A tracer, such as the subpackage `jax`, walks what its
framework recorded and calls them.
"""

from npujax.graph.tracing.specs import Spec, spec

__all__ = ["Spec", "spec"]
