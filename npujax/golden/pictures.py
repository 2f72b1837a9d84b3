"""The report's pictures, as SVG. Pages are built as trees, so a user's text stays text."""

import base64
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from npujax.golden.explain.explanation import ULP_EDGES, Judged, Masks
from npujax.golden.explain.places import tile_of
from npujax.golden.numbers import Array

# In the order in which they win a pixel that several elements share.
KINDS = {
    "equal": "#eef1f5",
    "differs, within the standard": "#9ec5e8",
    "never written": "#f0a030",
    "wrong": "#c8283c",
}
_WIDTH, _HEIGHT, _MOST_LINES = 640, 240, 160


def tag(name: str, *children: Element | str, **attributes: Any) -> Element:
    element = Element(
        name, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    )
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def _svg(width: int, height: int, title: str, *children: Element) -> Element:
    return tag("svg", *children, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def _text(text: str, x: float, y: float, anchor: str = "start") -> Element:
    return tag("text", text, x=f"{x:.1f}", y=f"{y:.1f}", text_anchor=anchor)


def _box(x: float, y: float, width: float, height: float, fill: str, title: str) -> Element:
    sizes = {"x": x, "y": y, "width": width, "height": height}
    return tag(
        "rect", tag("title", title), fill=fill, **{name: f"{size:.1f}" for name, size in sizes.items()}
    )


def _png(pixels: Array) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    parts = (
        chunk(b"IHDR", struct.pack(">IIBBBBB", *pixels.shape[::-1], 8, 3, 0, 0, 0)),
        chunk(b"PLTE", bytes.fromhex("".join(colour[1:] for colour in (*KINDS.values(), "#ffffff")))),
        chunk(b"IDAT", zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())),
        chunk(b"IEND", b""),
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(parts)).decode()


def error_map(judged: Judged, masks: Masks) -> tuple[Element, str]:
    """The picture and its caption. A pixel shows the worst of its elements, so none is lost."""
    tiles, total = judged.output.tiles, judged.actual.size
    shape = [size for size in (tiles.shape if tiles else judged.actual.shape) if size > 1]
    if len(shape) > 1:
        columns, caption = shape[-1], "Rows run down, and the last axis across."
    else:
        is_cut = tiles is not None and math.prod(tiles.grid) > 1
        columns = (
            max(tiles.sizes) if tiles and is_cut else min(total, 1 << math.ceil(math.log2(2 * total) / 2))
        )
        caption = f"The elements run in lines of {columns:,}."
    rows = -(-total // columns)
    kinds = np.zeros(rows * columns, np.uint8)
    for kind, mask in enumerate((masks.differing, masks.never_written, masks.wrong), 1):
        kinds[:total][mask] = kind
    tops, lefts = (
        np.arange(min(n, most)) * n // min(n, most) for n, most in ((rows, _HEIGHT), (columns, _WIDTH))
    )
    pixels = np.maximum.reduceat(np.maximum.reduceat(kinds.reshape(rows, columns), lefts, 1), tops, 0)
    if len(tops) == rows:
        pixels[-1, (rows - 1) * columns + lefts >= total] = len(KINDS)
    height, left, top = min(_HEIGHT, 24 * rows), 56, 18
    area = {"x": left, "y": top, "width": _WIDTH, "height": height}
    parts = [
        tag("image", href=_png(pixels), preserveAspectRatio="none", **area),
        tag("rect", class_="frame", **area),
    ]
    down, across = _edges(judged, rows, columns)
    lines = [f"M{left} {top + height * row / rows:.1f}h{_WIDTH}" for row in down]
    lines += [f"M{left + _WIDTH * column / columns:.1f} {top}v{height}" for column in across]
    if lines:
        parts.append(tag("path", d="".join(lines), class_="grid"))
        caption += f" Lines part the {'tiles' if tiles else 'blocks'}."
    if tiles:
        sizes = dict(zip(tiles.axes, tiles.sizes, strict=True))
        tile = "x".join(str(min(sizes.get(axis, size), size)) for axis, size in enumerate(tiles.shape))
        caption += f" Tiles: {math.prod(tiles.grid):,} of {tile or 1}. Cores: {tiles.cores}."
    parts += [_text("0", left, 12), _text(f"{columns - 1:,}", left + _WIDTH, 12, "end")]
    parts += [_text("0", left - 6, top + 10, "end")] + [
        _text(f"{rows - 1:,}", left - 6, top + height, "end")
    ] * (rows > 1)
    return _svg(left + _WIDTH + 2, top + height + 4, "Error map", *parts), caption


def _edges(judged: Judged, rows: int, columns: int) -> list[Array]:
    """Where the tile or block changes down the first column, and along the first row; none if too dense."""
    output, edges = judged.output, []
    for positions in (np.arange(min(rows, 1 << 22)) * columns, np.arange(min(columns, 1 << 22))):
        if output.tiles:
            owners = tile_of(output.tiles, positions)
        else:
            owners = positions * 0 if output.writers is None else output.writers[0].flat[positions]
        changes = 1 + np.flatnonzero(np.diff(owners))
        edges.append(changes if len(changes) <= _MOST_LINES else changes[:0])
    return edges


def histogram(counts: Sequence[int]) -> Element:
    names = [
        "0",
        *(f"≤{edge}" if edge < 1024 else f"≤{edge >> 10}K" for edge in ULP_EDGES[1:]),
        "more",
        "NaN",
    ]
    step, base, scale = 36, 170, 150 / math.log10(1 + max(*counts, 1))
    parts = []
    for number, (name, count) in enumerate(zip(names, counts, strict=True)):
        x, height = step * number, scale * math.log10(1 + count)
        parts += [_box(x + 3, base - height, step - 6, height, "#4a7fb5", f"{name} ULP: {count:,}")]
        parts += [_text(name, x + step / 2, base + 14, "middle")]
        short = (
            str(count) if count < 10**4 else f"{count // 10**3}K" if count < 10**7 else f"{count // 10**6}M"
        )
        parts += [_text(short, x + step / 2, base - height - 4, "middle")] * bool(count)
    return _svg(step * len(names), base + 20, "ULP histogram", *parts)


def ub_map(ub: Mapping[str, Any]) -> Element:
    step, left, width = 16, 300, 800
    scale, parts = width / max(ub["peak"], ub["capacity"]), []
    for number, buffer in enumerate(ub["buffers"]):
        y, x = step * number, left + buffer["offset"] * scale
        name = f"{str(buffer['name'])[:24]}: {'x'.join(map(str, (*buffer['shape'], buffer['dtype'])))}"
        used = f"{buffer['logical_bytes']:,} of {buffer['padded_bytes']:,} bytes"
        title = f"{buffer['name']} at {buffer['offset']:,}: {used}"
        parts.append(_text(name, left - 8, y + 12, "end"))
        for size, fill in (("padded_bytes", "#c5d8ea"), ("logical_bytes", "#4a7fb5")):
            parts.append(_box(x, y + 2, max(buffer[size] * scale, 1), step - 4, fill, title))
    height = step * len(ub["buffers"])
    parts.append(
        tag("rect", class_="frame", x=left, y=0.5, width=f"{ub['capacity'] * scale:.1f}", height=height)
    )
    return _svg(left + width + 2, height + 2, "UB map", *parts)
