"""Parses the values of a table. Nothing is evaluated."""

import ast
import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from npujax.diagnostics import did_you_mean, ignoring_warnings
from npujax.golden.inputs import Recipe
from npujax.golden.numbers import BY_WORD, largest
from npujax.ops.dtypes import BOOL, F8E4M3FN, F8E5M2, F16, F32, F64, I32, I64, DType
from npujax.sweeps.tables.rows import Place

_WORDS = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "true": True, "false": False}
_WORDS_OF_NOTHING = ("none", "null")
_YES = ("true", "1", "1.0", "yes", "y")
_NO = ("false", "0", "0.0", "no", "n")
_GROUPED_DIGITS = re.compile(r"\d+(,\d{3})*,0\d\d(,\d{3})*(?!\d)")  # Python would read 1,000 as 1 and 0
# Matches 1,500 but not 64,128. In a shape, 128, 256 and 512 are nearly always sizes of their own.
_SIZE_IN_THOUSANDS = r"(?<![\d,])\d{1,3}(,(?!128|256|512)\d{3})+(?!\d|,\d)"
_COMMA_HELP = "write a number without commas, as 1000 or 0.5, and put a space after each comma between two"
# Curly quotes, dashes, and Chinese brackets and commas, each with its ASCII form.
_TYPED_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u3010\u3011\u3001", "''\"\"--[],")

_DTYPES = {word.replace("_", ""): dtype for word, dtype in BY_WORD.items()}
_DTYPES |= {"float": F32, "half": F16, "double": F64, "int": I32, "long": I64, "boolean": BOOL}
_DTYPES |= {"fp8e4m3": F8E4M3FN, "float8e4m3": F8E4M3FN, "fp8e5m2": F8E5M2}
_OTHER_DTYPES = re.compile(r"(hf|hifloat|complex|qu?int)\d+|u?int[124]|(fp|float)[468]e\dm\d\w*|string")
_PLAIN_FORMATS = ("nd", "nchw", "nhwc", "ncdhw", "ndhwc", "hwcn", "dhwcn", "ncl", "nc", "")


def key_of(name: object) -> str:
    """Return the name of a column or a key in lower case, with underscores between its words."""
    text = unicodedata.normalize("NFKC", str(name)).strip(" \t\n\ufeff\u200b").lower()
    return re.sub(r"[\s_-]+", "_", text)


def literal(text: str, place: Place) -> Any:
    """Return the value in a cell: a number, a word as a string, a sequence as a tuple, or a dict."""
    without_strings = re.sub(r"'[^']*'|\"[^\"]*\"", "''", _normalised(text))
    grouped = _GROUPED_DIGITS.search(without_strings)
    if grouped:
        message = f"{text[:80]!r} is ambiguous: {grouped[0]} may be one number or several"
        raise place.wrong(message, _COMMA_HELP)
    try:
        return _parsed(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        hint = "cells hold numbers, words and lists such as [16, 128]; they are never evaluated"
        raise place.wrong(f"cannot read {text[:80]!r}", hint) from None


def check_commas(text: str, place: Place, *, are_sizes: bool = False) -> None:
    """Refuse a list such as [1, 1,500] or [0,5, 1,5], which has a space after only some of its commas."""
    for inner in re.findall(r"[^()\[\]]+", _normalised(text)):
        tight = re.search(_SIZE_IN_THOUSANDS if are_sizes else r"\d+,\d+", inner)
        spaced = re.search(r"[^\s,] ?, [^\s,]", inner)
        if tight and spaced:
            raise place.wrong(f"{text[:80]!r} is ambiguous: {tight[0]} may be one number or two", _COMMA_HELP)


def _normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).translate(_TYPED_MARKS).split())


@functools.lru_cache(1024)
def _parsed(text: str) -> Any:
    if any(unicodedata.category(mark) == "No" for mark in text):  # NFKC would turn 2 squared into 22
        raise ValueError
    plain = re.sub(r"\( ?, ?\)", "()", _normalised(text))  # aclnn tables write rank 0 as (,)
    with ignoring_warnings("<unknown>"):  # Python warns of backslashes in a path
        return _value(ast.parse(plain, mode="eval").body) if plain else None


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None as value):
            return value
        case ast.Name(id=word) | ast.Attribute(value=ast.Name(), attr=word):  # as in torch.float16
            return None if word.lower() in _WORDS_OF_NOTHING else _WORDS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else +_value(operand)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            if len({key_of(_value(key)) for key in keys}) == len(keys):  # else one would hide another
                return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(word))], keywords=[]):
            return float(word)
    raise ValueError


def shown(value: Any) -> str:
    """Return a parsed value as a message shows it."""
    return f"[{', '.join(map(shown, value))}]" if isinstance(value, tuple | list) else repr(value)


def shape(value: Any, place: Place) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise place.wrong(f"{shown(value)} is not a shape", "write sizes in brackets, as [128] or (128,)")
    for size in value:
        if type(size) is not int or size < 0:
            message = f"{shown(size)} in {shown(value)} is not a size"
            raise place.wrong(message, "sizes are whole numbers from 0")
    return tuple(value)


def dtype(word: Any, place: Place) -> DType | str | None:
    """Return the element type that a word names. One that npujax lacks is returned as a string."""
    if word is None:
        return None
    key = re.sub(r"^(torch\.|np\.|dt_|acl_)|_", "", str(word).strip().lower())
    if key not in _DTYPES and not _OTHER_DTYPES.fullmatch(key):
        raise place.wrong(f"{shown(word)} is not an element type", did_you_mean(key, _DTYPES))
    return _DTYPES.get(key, key)


def number(value: Any, place: Place) -> int | float:
    parsed = literal(value, place) if isinstance(value, str) else value
    if not isinstance(parsed, int | float):
        raise place.wrong(f"{shown(value)} is not a number")
    return int(parsed) if isinstance(parsed, bool) else parsed


def _range_end(value: Any, dtype: DType | str | None, place: Place) -> int | float:
    """Return a number, or the limit of the element type that `min` or `max` stands for."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in ("min", "max") or dtype is None:
        return number(value, place)
    if isinstance(dtype, str):  # no kernel has such a type, so the case will be skipped
        return 0
    least, greatest = (-largest(dtype), largest(dtype)) if dtype.is_float else dtype.limits
    return least if word == "min" else greatest


def recipe(values: Sequence[Any], dtype: DType | str | None, place: Place) -> Recipe:
    """Return the recipe for a range: its two ends, then values that must appear. One value is a constant."""
    if not values:
        raise place.wrong("the range is empty")
    if len(values) == 1:
        values = [values[0], values[0]]
    low, high, *including = (_range_end(value, dtype, place) for value in values)
    if (low, high) == (1, 0) and (dtype == BOOL or values[0] is True):
        return Recipe(parameters=(0, 1), including=tuple(including))  # written as [True, False]
    are_both_nan = low != low and high != high
    if not (low <= high or are_both_nan):
        raise place.wrong(f"{shown(values)} is not a range", "write the least value and then the greatest")
    return Recipe(parameters=(low, high), including=tuple(including))


def switch(value: Any, place: Place) -> bool:
    """Return whether a cell says yes."""
    word = str(value).strip().lower()
    if word not in _YES + _NO:
        raise place.wrong(f"{shown(value)} is neither true nor false")
    return word in _YES


def layout_refusal(formats: Iterable[Any]) -> str | None:
    """Return the reason to skip a case that has a blocked format, such as NZ, or else None."""
    for name in formats:
        if name is not None and key_of(name).removeprefix("format_") not in _PLAIN_FORMATS:
            return f"the format {str(name).strip().upper()} is not modelled"
    return None
