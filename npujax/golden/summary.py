"""A comparison in a few lines."""

from collections.abc import Iterator, Mapping, Sequence

from npujax.golden import numbers
from npujax.golden.explanation import Element, Explanation, Judged
from npujax.golden.numbers import Array
from npujax.golden.places import Place

_SHOWN = 3  # of the worst elements
_TRIED = {
    "contract": "fused multiply-add",
    "flush": "flushed subnormals",
    "saturate": "saturation",
    "rounding": "other rounding modes",
    "reciprocal": "division by a reciprocal",
    "order": "other orders of adding",
    "lost-atomic": "lost updates",
    "lost-part": "parts left out of a sum",
    "compiled": "the compiler's rewrites",
    "source": "the ops as written",
    "magnified": "a magnified last bit",
}


def summary(judged: Sequence[Judged], explanations: Sequence[Explanation]) -> str:
    lines = []
    for each, explanation in zip(judged, explanations, strict=True):
        lines.append(f"{'PASS' if each.verdict.passed else 'FAIL'}  {heading(each)}")
        rows = [*findings(each, explanation)]
        if explanation.wrong:
            rows += [("worst", _element(element)) for element in explanation.worst[:_SHOWN]]
        for (title, text), (earlier, _) in zip(rows, [("", ""), *rows], strict=False):
            lines.append(f"  {'' if title == earlier else title:<11}{text}")
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Names come from users' files, and must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def type_of(array: Array) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def heading(judged: Judged) -> str:
    label = judged.output.label
    return f"{judged.output.name}: {type_of(judged.actual)}" + f", {label}" * bool(label)


def _figures(limits: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in limits.items())


def findings(judged: Judged, found: Explanation) -> Iterator[tuple[str, str]]:
    """A title and a sentence each."""
    verdict, errors = judged.verdict, judged.verdict.errors
    against = "the golden" if judged.against is judged.output.array else "the float64 reference"
    yield "standard", f"{verdict.standard} ({_figures(verdict.thresholds)}), against {against}"
    yield "checks", "; ".join(map(str, verdict.checks))
    if found.differing or errors.outside:
        counts = f"{found.wrong:,} wrong" + f", {found.never_written:,} never written" * bool(
            found.never_written
        )
        yield (
            "elements",
            f"{counts}, of {errors.count:,}; {found.differing:,} differ in some bit",
        )
    else:
        yield "elements", f"all {errors.count:,} equal the golden bit for bit"
    if errors.max_error:
        figures = {"largest": errors.max_error, "MERE": errors.mere, "MARE": errors.mare, "RMSE": errors.rmse}
        yield "errors", _figures(figures)
    for place in found.hidden[:1]:
        if errors.outside:
            yield "warning", f"it passes only through the allowed share, but the mismatches fill {place.text}"
        else:
            yield (
                "warning",
                f"it passes only because its values are small: zeros or far-off values fill {place.text}",
            )
    if found.never_written:
        mark = "NaN, unless the device computed one" if numbers.dtype_of(judged.actual).is_float else "0xA5"
        yield "unwritten", f"{_count(found.never_written, 'cell')} never written: still the prefill ({mark})"
        yield from (("unwritten", _place(place, found.never_written)) for place in found.never_written_places)
    if found.wrong:
        yield from (("where", _place(place, found.wrong)) for place in found.places)
        if not found.places and found.wrong > _SHOWN:
            yield (
                "where",
                "everywhere" if found.wrong == errors.count else "scattered, with no place in common",
            )
    for cause in found.causes:
        share = f"{cause.explained:,} of {_count(cause.of, 'difference')} ({int(100 * cause.share)}%)"
        yield "why", f"{cause.text}: reproduces {share}"
    if found.unexplained:
        what = f"the other {found.unexplained:,}" if found.causes else "the device's values"
        tried = f" (tried {', '.join(_TRIED[code] for code in found.tried)})" if found.tried else ""
        yield "why", f"nothing fits: no cause reproduces {what}{tried}"
    if judged.output.nonfinite:
        yield "golden", judged.output.nonfinite
    yield from (("note", note) for note in (*judged.notes, *found.notes))


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _place(place: Place, count: int) -> str:
    who = "all" if place.wrong == count else f"{int(100 * place.wrong / count)}%"
    return f"{who} lie in {place.text} ({place.wrong:,} of {_count(place.size, 'element')} there)"


def _element(element: Element) -> str:
    maker = f"; {element.maker}" if element.maker else ""
    values = f"{number(element.actual)}, not {number(element.golden)}"
    return f"{element.index} is {values} ({ulps(element.ulps)} ULP{maker})"


def number(value: float | int) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"


def ulps(count: float) -> str:
    return f"{count:,.0f}" if 100 <= count < 1e9 else f"{count:.3g}"
