"""The values that reductions start from."""

import math

from npujax.ops.dtypes import DType


def identity_value(name: str, dtype: DType) -> float:
    """`name` is a row of the op tables, and `dtype` has the sign with which it reads integers."""
    if dtype.is_float:
        return {"add": 0, "mul": 1, "maximum": -math.inf, "minimum": math.inf}.get(name, math.nan)
    low, high = dtype.limits
    return {"mul": 1, "maximum": low, "minimum": high, "and": -1 if dtype.kind == "int" else high}.get(
        name, 0
    )
