"""Refuses text that is too large or too deep, before time or Python's stack is spent on it."""

import itertools
import re

from npujax.diagnostics import Error, Location, error
from npujax.options import MAX_NESTING, Options, past_limit

_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//.*')
_OP_WITH_RESULTS = re.compile(r'%[\w$.:-]++\s*+=\s*+[A-Za-z_"]')


def check_size(size: int, file: str, options: Options) -> None:
    if size > options.max_file_bytes:
        raise past_limit("max_file_bytes", options, "the file has more bytes", file=file)


def check_text(text: str, file: str, options: Options) -> None:
    for found in re.finditer(r"\bdense<([^<>]*+)>", text):
        if found.end(1) - found.start(1) > options.max_constant_bytes:
            at = Location(file, text.count("\n", 0, found.start()) + 1)
            raise past_limit("max_constant_bytes", options, "this constant's text has more bytes", at)
    code = _STRINGS_AND_COMMENTS.sub(lambda found: '""' * found[0].startswith('"'), text)

    def line_of(found: re.Match[str]) -> Location:
        return Location(file, code.count("\n", 0, found.start()) + 1)

    for found in itertools.islice(_OP_WITH_RESULTS.finditer(code), options.max_ops, None):
        raise past_limit("max_ops", options, "the text has more ops", line_of(found))
    depth = 0
    for found in re.finditer(r"([(\[{])|[)\]}]", code):
        depth = depth + 1 if found[1] else max(depth - 1, 0)
        if depth > MAX_NESTING:
            raise too_deep("brackets", line_of(found))


def too_deep(what: str, at: Location | None) -> Error:
    hint = "this limit cannot be raised; look for a missing closing bracket, or nest less"
    return error("limit", f"{what} are nested more than {MAX_NESTING} deep", at, help=hint)
