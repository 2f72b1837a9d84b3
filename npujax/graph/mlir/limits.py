"""Refuses MLIR text that is too large or too deeply nested, before the parser spends time or stack on it."""

import itertools
import re

from npujax.diagnostics import Location
from npujax.options import Options, past_limit, too_deep

_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*')
_OP_WITH_RESULTS = re.compile(r'%[\w$.:-]++\s*+=\s*+[A-Za-z_"]')


def check_text(text: str, file: str, options: Options) -> None:
    for found in re.finditer(r"\bdense<([^<>]*+)>", text):
        if found.end(1) - found.start(1) > options.max_constant_bytes:
            at = Location(file, text.count("\n", 0, found.start()) + 1)
            raise past_limit("max_constant_bytes", options, "this constant's text has more bytes", at)
    code = _STRINGS_AND_COMMENTS.sub(lambda found: '""' if found[0].startswith('"') else "", text)

    def line_of(found: re.Match[str]) -> Location:
        return Location(file, code.count("\n", 0, found.start()) + 1)

    for found in itertools.islice(_OP_WITH_RESULTS.finditer(code), options.max_ops, None):
        raise past_limit("max_ops", options, "the text has more ops", line_of(found))
    depth = 0
    for found in re.finditer(r"([(\[{])|[)\]}]", code):
        depth = depth + 1 if found[1] else max(depth - 1, 0)
        if depth > options.max_nesting:
            raise too_deep("brackets", options, line_of(found))
