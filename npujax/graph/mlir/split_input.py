"""Picks one piece of an MLIR file that `// -----` lines divide into several.

MLIR's tests (`--split-input-file`) and the compiler's dumps after each pass have this form.
"""

import re

from npujax.diagnostics import error

_DIVIDER = re.compile(r"^// -----(?:[ \t\r]*|// IR Dump .*)$", re.MULTILINE)
_FUNCTION = re.compile(
    r'^(?:[^/\n]|/(?!/))*?(?:func\.func\s+(?:\w+\s+)?@|sym_name\s*=\s*(?="))(?:"([^"\n]*)"|([\w$.-]+))',
    re.MULTILINE,
)
_MOST_LISTED = 12


def chosen_piece(text: str, file: str, entry: str | None) -> tuple[str, str | None]:
    """Return the piece that `entry` selects, and the function's name. `entry` is NAME, NUMBER or both.

    Blank lines before the piece keep its line numbers. Pieces share nothing: each may define its own `#map`
    or `@main`.
    """
    pieces = _pieces(text)
    if len(pieces) < 2:
        return text, entry
    numbered = re.fullmatch(r"([0-9]{1,9})(?::(.+))?", entry or "")
    name = numbered[2] if numbered else entry
    matching = [
        number
        for number, (_, _, names) in enumerate(pieces, 1)
        if (not numbered or number == int(numbered[1])) and (not name or name.removeprefix("@") in names)
    ]
    if len(matching) == 1:
        line, piece, _ = pieces[matching[0] - 1]
        return "\n" * (line - 1) + piece, name
    listed = [
        f"{number} (line {line}): {', '.join(names)}"
        for number, (line, _, names) in enumerate(pieces, 1)
        if number in matching or not matching
    ]
    message = f"there are {len(pieces)} pieces between `// -----` lines"
    message += f", and {len(matching) or 'none'} of them match {entry!r}" if entry else ""
    if len(listed) > _MOST_LISTED:
        listed = [*listed[:_MOST_LISTED], "..."]
    shown = "\n  ".join(listed)
    hint = f"choose with --entry or entry=, as NAME, NUMBER or NUMBER:NAME\n  {shown}"
    raise error("usage", message, file=file, help=hint)


def _pieces(text: str) -> list[tuple[int, str, list[str]]]:
    """Return the first line number, the text and the function names of each piece that has functions."""
    found = []
    line = 1
    parts = _DIVIDER.split(text)
    if len(parts) == 1:
        return []
    for part in parts:
        names = [quoted or bare for quoted, bare in _FUNCTION.findall(part)]
        if names:
            found.append((line, part, names))
        line += part.count("\n")
    return found
