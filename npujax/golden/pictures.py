"""Draws the report's pictures as SVG. Pages are built as trees, so a user's text stays text."""

import base64
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from npujax.golden.case import Output
from npujax.golden.explain.explanation import ULP_EDGES, Judged, Masks
from npujax.golden.explain.places import tile_of
from npujax.golden.numbers import Array
from npujax.ops.sizes import ceil_div

# In the order in which they win a pixel that several elements share.
KINDS = {
    "equal": "#eef1f5",
    "differs, within the standard": "#9ec5e8",
    "never written": "#f0a030",
    "wrong": "#c8283c",
}
_WIDTH = 640  # the error map's width in pixels
_HEIGHT = 240
_MOST_LINES = 160  # the most lines that are drawn between tiles or blocks, along each axis


def tag(name: str, *children: Element | str, **attributes: Any) -> Element:
    """Return an element. A keyword such as `class_` or `text_anchor` stands for `class` or `text-anchor`."""
    named = {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, named)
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
    sizes = {"x": f"{x:.1f}", "y": f"{y:.1f}", "width": f"{width:.1f}", "height": f"{height:.1f}"}
    return tag("rect", tag("title", title), fill=fill, **sizes)


def _png(pixels: Array) -> str:
    """Return a data URL of a picture whose pixels are positions in KINDS. One past the last is white."""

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
    """Return a picture of which elements are wrong, and its caption."""
    tiles = judged.output.tiles
    columns, caption = _columns(judged)
    rows = ceil_div(judged.actual.size, columns)
    left = 56
    top = 18
    height = min(_HEIGHT, 24 * rows)
    area = {"x": left, "y": top, "width": _WIDTH, "height": height}
    image = _png(_pixels(masks, rows, columns))
    parts = [
        tag("image", href=image, preserveAspectRatio="none", **area),
        tag("rect", class_="frame", **area),
    ]
    down = _edges(judged.output, rows, columns)
    across = _edges(judged.output, columns, 1)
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
    parts.append(_text("0", left - 6, top + 10, "end"))
    if rows > 1:
        parts.append(_text(f"{rows - 1:,}", left - 6, top + height, "end"))
    return _svg(left + _WIDTH + 2, top + height + 4, "Error map", *parts), caption


def _columns(judged: Judged) -> tuple[int, str]:
    """Return how many elements the map has in a row, and a sentence that says how it lays them out."""
    tiles = judged.output.tiles
    shape = [size for size in (tiles.shape if tiles else judged.actual.shape) if size > 1]
    if len(shape) > 1:
        return shape[-1], "Rows run down, and the last axis across."
    if tiles and math.prod(tiles.grid) > 1:
        columns = max(tiles.sizes)
    else:  # a power of two, for a map that is about twice as wide as high
        columns = min(judged.actual.size, 1 << math.ceil(math.log2(2 * judged.actual.size) / 2))
    return columns, f"The elements run in lines of {columns:,}."


def _pixels(masks: Masks, rows: int, columns: int) -> Array:
    """Return each pixel's position in KINDS. A pixel shows the worst of its elements, so none is lost."""
    total = masks.differing.size
    kinds = np.zeros(rows * columns, np.uint8)
    for kind, mask in enumerate((masks.differing, masks.never_written, masks.wrong), 1):
        kinds[:total][mask] = kind
    height = min(rows, _HEIGHT)
    width = min(columns, _WIDTH)
    tops = np.arange(height) * rows // height
    lefts = np.arange(width) * columns // width
    pixels = np.maximum.reduceat(np.maximum.reduceat(kinds.reshape(rows, columns), lefts, 1), tops, 0)
    if height == rows:  # blank out what lies past the last element
        pixels[-1, (rows - 1) * columns + lefts >= total] = len(KINDS)
    return pixels


def _edges(output: Output, count: int, stride: int) -> list[int]:
    """Return where the tile or block changes among `count` elements `stride` apart; nothing if too often."""
    positions = np.arange(min(count, 1 << 22)) * stride
    if output.tiles:
        owners = tile_of(output.tiles, positions)
    elif output.writers is not None:
        owners = output.writers[0].flat[positions]
    else:
        return []
    changes = 1 + np.flatnonzero(np.diff(owners))
    return changes.tolist() if len(changes) <= _MOST_LINES else []


def histogram(counts: Sequence[int]) -> Element:
    """Return a bar for each bin of errors, on a logarithmic scale."""
    limits = [f"≤{edge}" if edge < 1024 else f"≤{edge >> 10}K" for edge in ULP_EDGES[1:]]
    names = ["0", *limits, "more", "NaN"]
    step = 36
    base = 170
    scale = 150 / math.log10(1 + max(*counts, 1))
    parts = []
    for number, (name, count) in enumerate(zip(names, counts, strict=True)):
        x = step * number
        height = scale * math.log10(1 + count)
        parts.append(_box(x + 3, base - height, step - 6, height, "#4a7fb5", f"{name} ULP: {count:,}"))
        parts.append(_text(name, x + step / 2, base + 14, "middle"))
        if count:
            parts.append(_text(_abbreviated(count), x + step / 2, base - height - 4, "middle"))
    return _svg(step * len(names), base + 20, "ULP histogram", *parts)


def _abbreviated(count: int) -> str:
    if count < 10**4:
        return str(count)
    return f"{count // 10**3}K" if count < 10**7 else f"{count // 10**6}M"


def memory_map(memory_name: str, memory: Mapping[str, Any]) -> Element:
    """Return a bar for each buffer, at its address in a memory."""
    step = 16
    left = 300
    width = 800
    scale = width / max(memory["peak"], memory["capacity"])
    parts = []
    for number, buffer in enumerate(memory["buffers"]):
        x = left + buffer["offset"] * scale
        y = step * number
        name = f"{str(buffer['name'])[:24]}: {'x'.join(map(str, (*buffer['shape'], buffer['dtype'])))}"
        used = f"{buffer['logical_bytes']:,} of {buffer['padded_bytes']:,} bytes"
        title = f"{buffer['name']} at {buffer['offset']:,}: {used}"
        parts.append(_text(name, left - 8, y + 12, "end"))
        for size, fill in (("padded_bytes", "#c5d8ea"), ("logical_bytes", "#4a7fb5")):
            parts.append(_box(x, y + 2, max(buffer[size] * scale, 1), step - 4, fill, title))
    height = step * len(memory["buffers"])
    capacity = f"{memory['capacity'] * scale:.1f}"
    parts.append(tag("rect", class_="frame", x=left, y=0.5, width=capacity, height=height))
    return _svg(left + width + 2, height + 2, f"{memory_name} map", *parts)
