"""The values that fill memory which nothing has written."""

from typing import Any

import numpy as np

from npujax.ops.dtypes import BOOL, DType

MARK_BYTE = 0xA5


def unwritten(dtype: DType) -> np.ndarray[Any, Any]:
    """Return NaN, or an integer whose every byte is the mark. A boolean has no spare value, and is true."""
    if dtype.is_float or dtype == BOOL:
        return np.asarray(np.nan).astype(dtype.numpy)
    return np.full(dtype.itemsize, MARK_BYTE, np.uint8).view(dtype.numpy).reshape(())
