"""The values that reductions start from."""

import math

from npujax.ops.dtypes import DType


def identity_value(name: str, dtype: DType) -> float:
    """Return the identity of the op `name`. For integers, `dtype` has the sign with which it reads them."""
    if dtype.is_float:
        return {"add": 0, "mul": 1, "maximum": -math.inf, "minimum": math.inf}.get(name, math.nan)
    low, high = dtype.limits
    all_ones = -1 if dtype.kind == "int" else high
    return {"mul": 1, "maximum": low, "minimum": high, "and": all_ones}.get(name, 0)
