"""Builds graph nodes for passes and for tracing. It fills in default attributes and verifies each node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from npujax.diagnostics import Location
from npujax.graph.ir import INDEX, Graph, Node, Type, Value
from npujax.graph.ops import OPS, verify
from npujax.graph.ops.attributes import REQUIRED
from npujax.ops.dtypes import DType, nearest_float


class Builder:
    """Appends to `nodes`. New nodes are located at `at`, and new values are named after `stem`."""

    def __init__(self, at: Location | None = None, stem: str = "%") -> None:
        self.nodes: list[Node] = []
        self.at = at
        self.stem = stem

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        types: Sequence[Type],
        outs: Sequence[Value] = (),
        body: Graph | None = None,
        **attrs: Any,
    ) -> tuple[Value, ...]:
        defaults = {name: a.default for name, a in OPS[op].attrs.items() if a.default is not REQUIRED}
        name = f"{self.stem}.{len(self.nodes)}" if self.stem != "%" else f"%{len(self.nodes)}"
        results = tuple(Value(f"{name}#{i}" if len(types) > 1 else name, t) for i, t in enumerate(types))
        node = Node(op, tuple(inputs), tuple(outs), results, defaults | attrs, self.at, body)
        verify(node)
        self.nodes.append(node)
        return results

    def into(self, op: str, inputs: Sequence[Value], out: Value, **attrs: Any) -> Value:
        """Add an op with one destination."""
        return self.add(op, inputs, [out.type], [out], **attrs)[0]

    def constant(self, number: float, declared: Type) -> Value:
        """Add a scalar, or a tensor of one repeated element. A float is rounded to the type."""
        dtype = declared.dtype
        element = nearest_float(number, dtype) if dtype.is_float else np.asarray(number).astype(dtype.numpy)
        return self.add("arith.constant", [], [declared], value=element.tobytes())[0]

    def dim(self, tensor: Value, axis: int) -> Value:
        return self.add("tensor.dim", [tensor, self.constant(axis, INDEX)], [INDEX])[0]

    def empty_like(
        self, tensor: Value, dtype: DType | None = None, axes: Sequence[int] | None = None
    ) -> Value:
        """Add an unfilled tensor with the sizes of `tensor`, or of the given axes of it."""
        axes = range(tensor.type.rank) if axes is None else axes
        shape = tuple(tensor.type.shape[axis] for axis in axes)
        sizes = [self.dim(tensor, axis) for axis, size in zip(axes, shape, strict=True) if size is None]
        declared = Type(dtype or tensor.type.dtype, shape, is_index=tensor.type.is_index and dtype is None)
        return self.add("tensor.empty", sizes, [declared])[0]
