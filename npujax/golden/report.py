"""Writes a comparison as one HTML page, with no script and no other file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, tostring

from npujax.golden import pictures, summary
from npujax.golden.explain.explanation import Explanation, Judged
from npujax.golden.pictures import tag
from npujax.golden.verdicts import Verdict

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1140px;
       margin: 20px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 }
h2 { font-size: 16px; margin: 22px 0 8px } h3 { font-size: 14px; margin: 14px 0 4px }
.pass, .fail { color: #fff; border-radius: 4px; padding: 1px 8px; margin-right: 8px }
.pass { background: #22794a } .fail { background: #c8283c }
p { color: #566173; font-size: 12px; margin: 4px 0 }
table { border-collapse: collapse } th, td { text-align: left; vertical-align: top; padding: 2px 18px 2px 0 }
th { color: #566173; font-weight: 500; white-space: nowrap }
.where td, .why td, .unwritten td, .warning td { font-weight: 600 }
.worst td { font: 12px ui-monospace, monospace; border-top: 1px solid #e3e7ed }
.pair { display: flex; flex-wrap: wrap; gap: 0 24px } .map { flex: 3 1 480px } .spread { flex: 2 1 320px }
svg { width: 100%; display: block } svg text { font-size: 11px; fill: #566173 }
image { image-rendering: pixelated }
.frame { fill: none; stroke: #8a94a3 } .grid { stroke: #1c2430; stroke-opacity: .3; stroke-width: .6 }
i { display: inline-block; width: 10px; height: 10px; margin: 0 4px 0 10px; border: 1px solid #8a94a3 }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(judged: Sequence[Judged], explanations: Sequence[Explanation], origin: Mapping[str, Any]) -> str:
    kernel = origin.get("kernel", {})
    options = origin.get("options", {})
    name = str(kernel.get("name", "comparison"))
    details = {
        "file": kernel.get("file"),
        "target": origin.get("target"),
        "mode": options.get("mode"),
        "seed": origin.get("seed"),
    }
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name_="viewport", content="width=device-width"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"npujax: {name}"),
        tag("style", _STYLE),
    )
    body = tag(
        "body",
        tag("h1", _badge([each.verdict for each in judged]), name),
        tag("p", ", ".join(f"{word} {value}" for word, value in details.items() if value is not None)),
        *(part for pair in zip(judged, explanations, strict=True) for part in _output(*pair)),
        *_memory_maps(origin.get("plan", ())),
    )
    html = tag("html", head, body, lang="en")
    return "<!doctype html>\n" + tostring(html, "us-ascii", method="html").decode()


def _badge(verdicts: Sequence[Verdict]) -> Element:
    """Return the worst of the verdicts as a coloured word."""
    word = min((each.word for each in verdicts), key=("FAIL", "UNDECIDED", "PASS").index)
    return tag("span", word, class_="pass" if word == "PASS" else "fail")


def _output(judged: Judged, found: Explanation) -> Iterator[Element]:
    yield tag("h2", _badge([judged.verdict]), summary.heading(judged, found))
    rows = summary.findings(judged, found)
    yield tag("table", *(tag("tr", tag("th", title), tag("td", text), class_=title) for title, text in rows))
    if not judged.actual.size:
        return
    picture, caption = pictures.error_map(judged, found.masks)
    legend: list[Element | str] = []
    for name, fill in pictures.KINDS.items():
        legend += [tag("i", style=f"background:{fill}"), name]
    where = tag("div", tag("h3", "Error map"), picture, tag("p", *legend), tag("p", caption), class_="map")
    note = tag("p", "Elements by their error in ULP, on a logarithmic scale.")
    bars = pictures.histogram(found.histogram)
    spread = tag("div", tag("h3", "ULP histogram"), bars, note, class_="spread")
    yield tag("div", where, spread, class_="pair")
    if found.worst:
        yield tag("h3", "Worst elements")
        cells = (
            (str(x.index), summary.number(x.actual), summary.number(x.golden), summary.ulps(x.ulps), x.maker)
            for x in found.worst
        )
        header = _row("th", ("index", "device", "expected", "ULP", "written by"))
        yield tag("table", header, *(_row("td", each) for each in cells), class_="worst")


def _row(cell: str, texts: Iterable[str]) -> Element:
    return tag("tr", *(tag(cell, text) for text in texts))


def _memory_maps(kernels: Sequence[Mapping[str, Any]]) -> Iterator[Element]:
    for kernel in kernels:
        for name, memory in {"UB": kernel["ub"], **kernel.get("memories", {})}.items():
            if memory["buffers"]:
                yield tag("h2", f"{name} map of {kernel['name']}")
                yield pictures.memory_map(name, memory)
                peak = f"Peak {memory['peak']:,} of {memory['capacity']:,} bytes."
                yield tag("p", f"{peak} The lighter part of a buffer is padding.")
