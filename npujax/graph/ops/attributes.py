"""The kinds of attribute that ops take, each with how it is read, checked and printed.

Like the compiler, npujax ignores an attribute that the op does not declare.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from npujax.diagnostics import Diagnostic, Location, did_you_mean, error, warning
from npujax.graph.affine import AffineMap, parse_map
from npujax.graph.mlir.cursor import Cursor, Literal, Tagged

REQUIRED: Any = object()


@dataclass(frozen=True)
class Attribute:
    expected: str  # for messages
    convert: Callable[[Any], Any]  # raises ValueError for a value of another kind
    default: Any = REQUIRED
    tag: str | None = None  # of an enum
    choices: tuple[str, ...] = ()
    write: Callable[[Any], str] = str


def _of_type(kind: Any) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError
        return value

    return convert


def _integer(value: Any) -> int:
    return int(value.text) if isinstance(value, Literal) else _of_type(int)(value)


def _list_of(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(map(convert, _of_type(tuple)(value)))


def _listed(items: Any) -> str:
    return f"[{', '.join(_listed(item) if isinstance(item, tuple) else str(item) for item in items)}]"


def integer(default: Any = REQUIRED, written_as: str | None = None) -> Attribute:
    return Attribute(
        "an integer", _integer, default, write=f"{{}} : {written_as}".format if written_as else str
    )


def per_axis() -> Attribute:
    """One integer for all axes, or one for each."""
    return Attribute(
        "an integer, or a list of integers",
        lambda value: tuple(map(_integer, value)) if isinstance(value, tuple) else _integer(value),
        write=lambda value: _listed(value) if isinstance(value, tuple) else f"{value} : i32",
    )


def _affine_map(value: Any) -> AffineMap:
    if not isinstance(value, Tagged) or value.tag != "affine_map":
        raise ValueError
    return parse_map(value.text)


def affine_map() -> Attribute:
    return Attribute("an affine map", _affine_map)


def affine_maps() -> Attribute:
    return Attribute("a list of affine maps", _list_of(_affine_map), write=_listed)


def iterators() -> Attribute:
    def convert(value: Any) -> str:
        kind = value.text if isinstance(value, Tagged) else value
        if kind not in ("parallel", "reduction"):
            raise ValueError
        return str(kind)

    return Attribute(
        'a list of "parallel" and "reduction"',
        _list_of(convert),
        write=lambda kinds: _listed(f'"{kind}"' for kind in kinds),
    )


def integers(default: Any = REQUIRED) -> Attribute:
    return Attribute("a list of integers", _list_of(_integer), default, write=_listed)


def sizes(default: Any = REQUIRED) -> Attribute:
    """Integers, with None for each that an operand gives."""
    return Attribute(
        "a list of sizes", _list_of(lambda size: None if size is None else _integer(size)), default
    )


def groups() -> Attribute:
    return Attribute("a list of lists of integers", _list_of(_list_of(_integer)), write=_listed)


def boolean(default: Any = REQUIRED) -> Attribute:
    return Attribute("true or false", _of_type(bool), default, write=lambda truth: str(truth).lower())


def string(default: Any = REQUIRED) -> Attribute:
    return Attribute("a string", _of_type(str), default, write='"{}"'.format)


def literal() -> Attribute:
    return Attribute("a number with its type", _of_type(Literal | bool))


def enum(tag: str, choices: Iterable[str], default: Any = REQUIRED) -> Attribute:
    """An attribute written `#tag<choice>`."""

    def convert(value: Any) -> str:
        if not isinstance(value, Tagged) or value.tag != f"#{tag}":
            raise ValueError
        return value.text

    return Attribute(f"#{tag}<...>", convert, default, f"#{tag}", tuple(choices), f"#{tag}<{{}}>".format)


def keyword(choices: Iterable[str], default: Any = REQUIRED) -> Attribute:
    """A word of an op's own syntax, which the generic form gives by its number."""
    names = tuple(choices)

    def convert(value: Any) -> str:
        return value if isinstance(value, str) else dict(enumerate(names)).get(_integer(value), str(value))

    return Attribute("a keyword", convert, default, choices=names)


def read_attributes(
    schema: Mapping[str, Attribute],
    written: Mapping[str, Any],
    op: str,
    at: Location,
    warnings: list[Diagnostic],
) -> dict[str, Any]:
    values = {}
    for name, attribute in schema.items():
        if name in written:
            values[name] = _convert(attribute, written[name], f"{name} of {op}", at)
        elif attribute.default is REQUIRED:
            raise error("syntax", f"{op} needs the attribute {name}", at)
        else:
            values[name] = attribute.default
            warnings += _misnamed(name, attribute, {k: v for k, v in written.items() if k not in schema}, at)
    return values


def _convert(attribute: Attribute, written: Any, what: str, at: Location) -> Any:
    try:
        value = attribute.convert(written.whole(Cursor.attribute) if isinstance(written, Cursor) else written)
    except ValueError:
        raise error("syntax", f"{what} must be {attribute.expected}", at) from None
    if attribute.choices and value not in attribute.choices:
        hint = did_you_mean(value, attribute.choices) or f"the choices are {', '.join(attribute.choices)}"
        raise error("unsupported", f"{value!r} as {what}", at, help=hint)
    return value


def _misnamed(name: str, attribute: Attribute, others: Mapping[str, Any], at: Location) -> list[Diagnostic]:
    """Warn of `mode = #hfusion.round_mode<floor>`, which leaves `round_mode` at its default."""
    found = []
    for other, written in others.items():
        if attribute.tag and isinstance(written, Cursor) and written.sees(attribute.tag):
            value = written.attribute()
            if isinstance(value, Tagged) and value.text != attribute.default:
                message = f"the compiler ignores the attribute {other!r}, so {name} is {attribute.default}"
                found.append(warning("ignored-attribute", message, at, help=f"write {name} = ..."))
    return found
