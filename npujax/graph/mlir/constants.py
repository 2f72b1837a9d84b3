"""Converts between the text of an MLIR constant, a number or `dense<...>`, and its raw bytes.

A graph keeps constants as bytes, so that NaN payloads and negative zeros survive reading and printing.
"""

import math
import re
from typing import Any

import numpy as np

from npujax.diagnostics import Location, error
from npujax.graph.ir import Type
from npujax.ops.dtypes import BOOL, DType, nearest_float

_LONGEST_LIST = 256  # elements; more are printed as one hex string


def constant_bytes(text: str, declared: Type, at: Location | None) -> bytes:
    """Return the elements in row-major order, or just one if the text gives one for all."""
    dtype = declared.dtype
    shape = tuple(size for size in declared.shape if size is not None)
    if len(shape) != declared.rank:
        raise error("shape", f"a constant needs a static shape, not {declared}", at)
    try:
        if text.startswith('"'):
            data = _from_hex(text.strip('"').removeprefix("0x"), dtype, math.prod(shape))
        else:
            data = b"".join(_element(word, dtype) for word in re.findall(r"[^\s\[\],]+", text))
    except ValueError as problem:
        raise error("type", f"this is no constant of type {declared}: {problem}", at) from None
    count = len(data) / dtype.itemsize
    if not text.startswith("["):
        fits = count in (1, math.prod(shape))
    elif count != math.prod(shape):
        fits = False
    else:
        outline = re.sub(r"[^\s\[\],]+", "x", "".join(text.split()))
        fits = count == 0 or outline == _outline(shape)
    if not fits:
        raise error("shape", f"the constant's {count:g} elements do not have the shape of {declared}", at)
    return data


def _outline(shape: tuple[int, ...]) -> str:
    """Return the nested list of this shape with an x for each element, such as `[[x,x],[x,x]]`."""
    return f"[{','.join([_outline(shape[1:])] * shape[0])}]" if shape else "x"


def _from_hex(digits: str, dtype: DType, count: int) -> bytes:
    data = bytes.fromhex(digits)
    if dtype != BOOL:
        return data
    if data in (b"\x00", b"\xff"):
        return bytes([data[0] & 1])
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[:count].tobytes()


def _element(word: str, dtype: DType) -> bytes:
    if dtype == BOOL and word in ("true", "false"):
        return bytes([word == "true"])
    if dtype.is_float and "x" not in word:
        return nearest_float(float(word), dtype).tobytes()
    number = int(word, 16 if "x" in word else 10)  # for a float, its bit pattern
    least = 0 if dtype.is_float else -(1 << (dtype.bits - 1))
    if not least <= number < 1 << dtype.bits:
        raise ValueError(f"{word} does not fit in {dtype.bits} bits")
    return (number % (1 << dtype.bits)).to_bytes(dtype.itemsize, "little")


def constant_text(elements: np.ndarray[Any, Any], declared: Type) -> str:
    """Return the attribute for elements of the declared shape, or of rank 0 if one stands for all."""
    if not declared.is_tensor:
        word = _word(elements, declared.dtype)
        return word if declared.dtype == BOOL else f"{word} : {declared}"
    if elements.size > _LONGEST_LIST and declared.dtype != BOOL:
        return f'dense<"0x{elements.tobytes().hex().upper()}"> : {declared}'
    return f"dense<{_nested(elements, declared.dtype) if elements.size else ''}> : {declared}"


def _nested(elements: np.ndarray[Any, Any], dtype: DType) -> str:
    if not elements.ndim:
        return _word(elements, dtype)
    return f"[{', '.join(_nested(elements[row, ...], dtype) for row in range(len(elements)))}]"


def _word(element: np.ndarray[Any, Any], dtype: DType) -> str:
    """Return the shortest text that reads back as the same bits."""
    if not dtype.is_float:
        return str(element.item()).lower()
    with np.errstate(invalid="ignore"):  # a signalling NaN
        number = float(element)
    if not math.isfinite(number):
        return f"0x{int(element.view(dtype.unsigned.numpy)):0{dtype.bits // 4}X}"
    rounded = (float(f"{number:.{digits}e}") for digits in range(17))
    shortest = next(x for x in rounded if nearest_float(x, dtype).tobytes() == element.tobytes())
    is_small_integer = abs(number) < 2**24 and number.is_integer()
    text = repr(number if is_small_integer else shortest)
    return re.sub(r"^(-?\d+)e", r"\1.0e", text)  # MLIR wants a point before an exponent
