"""Writes a comparison as a few lines of text. The HTML report shows the same findings."""

from collections.abc import Iterator, Mapping, Sequence

from npujax.diagnostics import plural
from npujax.golden import numbers
from npujax.golden.explain.causes import Cause
from npujax.golden.explain.explanation import Element, Explanation, Judged
from npujax.golden.explain.places import Place
from npujax.golden.numbers import Array
from npujax.golden.verdicts import Verdict

_SHOWN = 3  # how many of the worst elements are listed
_TRIED = {
    "contract": "fused multiply-add",
    "flush": "flushed subnormals",
    "saturate": "saturation",
    "rounding": "other rounding modes",
    "reciprocal": "division by a reciprocal",
    "order": "other orders of adding",
    "lost-atomic": "lost updates",
    "lost-part": "parts left out of a sum",
    "scale": "other scales",
    "compiled": "the compiler's rewrites",
    "source": "the ops as written",
    "dropped-cast": "dropped casts",
    "accumulator": "narrow accumulators",
    "nan-cast": "a NaN cast to an integer",
    "not-cleared": "an output that was not cleared",
    "magnified": "a magnified last bit",
}


def summary(judged: Sequence[Judged], explanations: Sequence[Explanation]) -> str:
    lines = []
    for each, explanation in zip(judged, explanations, strict=True):
        lines.append(f"{each.verdict.word}  {heading(each, explanation)}")
        rows = [*findings(each, explanation)]
        if explanation.wrong:
            rows += [("worst", _element(element)) for element in explanation.worst[:_SHOWN]]
        earlier = ""
        for title, text in rows:
            lines.append(f"  {'' if title == earlier else title:<11}{text}")
            earlier = title
    return "\n".join(map(printable, lines))


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that a name from a file cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def type_of(array: Array) -> str:
    return f"{array.dtype.name}[{', '.join(map(str, array.shape))}]"


def heading(judged: Judged, found: Explanation) -> str:
    text = f"{found.title}: {type_of(judged.actual)}"
    return f"{text}, {judged.output.label}" if judged.output.label else text


def _figures(limits: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in limits.items())


def findings(judged: Judged, found: Explanation) -> Iterator[tuple[str, str]]:
    """Yield what there is to say about one output, as a title and a sentence each."""
    verdict = judged.verdict
    errors = verdict.errors
    against = "the golden" if judged.against is judged.output.array else "the float64 reference"
    thresholds = f" ({_figures(verdict.thresholds)})" if verdict.thresholds else ""
    yield "standard", f"{verdict.standard}{thresholds}, against {against}"
    yield "checks", _checks(verdict)
    if verdict.undecided:
        yield "undecided", f"it was not decided: {verdict.undecided}"
    if judged.beside:
        mixed = judged.beside()
        yield "mixed", f"the vendor's default {'passes' if mixed.passed else 'fails'} it: {_checks(mixed)}"
    yield "elements", _elements(found, errors.count)
    if found.inherent:
        misses = plural(found.inherent, "element")
        yield "elements", f"in {misses} the golden itself misses the standard, and the device agrees with it"
    if errors.max_error:
        figures = {"largest": errors.max_error, "MERE": errors.mere, "MARE": errors.mare, "RMSE": errors.rmse}
        yield "errors", _figures(figures)
    for place in found.hidden[:1]:
        if errors.outside:
            yield "warning", f"it passes only through the allowed share, but the mismatches fill {place.text}"
        else:
            text = f"it passes only because its values are small: zeros or far-off values fill {place.text}"
            yield "warning", text
    if found.never_written:
        mark = "NaN, unless the device computed one" if numbers.dtype_of(judged.actual).is_float else "0xA5"
        yield "unwritten", f"{plural(found.never_written, 'cell')} never written: still the prefill ({mark})"
        yield from (("unwritten", _place(place, found.never_written)) for place in found.never_written_places)
    if found.wrong:
        yield from (("where", _place(place, found.wrong)) for place in found.places)
        if not found.places and found.wrong > _SHOWN:
            yield "where", _no_place(found.wrong, errors.count)
    yield from (("why", text) for text in _reasons(judged, found))
    if judged.output.nonfinite_note:
        yield "golden", judged.output.nonfinite_note
    yield from (("note", note) for note in (*judged.notes, *found.notes))


def _checks(verdict: Verdict) -> str:
    return "; ".join(map(str, verdict.checks))


def _elements(found: Explanation, total: int) -> str:
    if not found.differing:
        return f"all {total:,} equal the golden bit for bit"
    blank = f", {found.never_written:,} never written" if found.never_written else ""
    return f"{found.wrong:,} wrong{blank}, of {total:,}; {found.differing:,} differ in some bit"


def _no_place(wrong: int, total: int) -> str:
    if wrong == total:
        return "everywhere"
    return "nearly everywhere" if wrong > 0.9 * total else "scattered, with no place in common"


def _reasons(judged: Judged, found: Explanation) -> Iterator[str]:
    """Yield the causes that were found, and then what is to be said of the other differences."""
    yield from (_cause(cause, found) for cause in found.causes)
    allowed = "are within rounding" if judged.is_by_rounding else "are within the standard"
    is_clean_pass = judged.verdict.passed and not (found.wrong or found.never_written or found.hidden)
    if found.unexplained_wrong and not judged.verdict.passed:
        rest = f"the other {plural(found.unexplained_wrong, 'wrong element')}"
        what = rest if found.unexplained_wrong < found.wrong else "the wrong values"
        tried = f" (tried {', '.join(_TRIED[code] for code in found.tried)})" if found.tried else ""
        yield f"nothing fits: no cause reproduces {what}{tried}"
    elif found.causes and found.unexplained > found.unexplained_wrong:
        yield f"the other differences {allowed}"
    elif found.differing and is_clean_pass and not found.causes:
        yield f"the differences {allowed}"


def _cause(cause: Cause, found: Explanation) -> str:
    share = f"{cause.explained:,} of {plural(cause.of, 'difference')} ({int(100 * cause.share)}%)"
    text = f"{cause.text}: reproduces {share}"
    if found.wrong and cause.explained < cause.of:
        text += f", and {cause.wrong:,} of the {found.wrong:,} wrong"
    if cause.tentative:
        text += f"; this rests on only {plural(cause.explained, 'element')}, and may be chance"
    return text


def _place(place: Place, count: int) -> str:
    share = "all" if place.wrong == count else f"{int(100 * place.wrong / count)}%"
    return f"{share} lie in {place.text} ({place.wrong:,} of {plural(place.size, 'element')} there)"


def _element(element: Element) -> str:
    maker = f"; {element.maker}" if element.maker else ""
    values = f"{number(element.actual)}, not {number(element.golden)}"
    return f"{element.index} is {values} ({ulps(element.ulps)} ULP{maker})"


def number(value: float | int) -> str:
    return str(value) if isinstance(value, int) else f"{value:.9g}"


def ulps(count: float) -> str:
    return f"{count:,.0f}" if 100 <= count < 1e9 else f"{count:.3g}"
