"""The compiler's rewrites that can change a result, as pure passes."""

from npujax.graph.ir import Module


def normalized(module: Module) -> Module:
    return module
