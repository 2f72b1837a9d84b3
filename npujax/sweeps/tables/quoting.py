"""Keeps text from becoming something else when a spreadsheet opens a CSV file."""

import re
import unicodedata

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?"
    "|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_SEPARATOR = r"[\s.,:/%()+$¥€£₩₹₽-]"
_UNIT = "[年月日号时時分秒년월일]|上午|下午|星期.|周."
_CHINESE_NUMERAL = "[\N{IDEOGRAPHIC NUMBER ZERO}\N{WHITE CIRCLE}零一二三四五六七八九十]"

_FORMULA = re.compile(r"[-=+@]")
_TRUTH_OR_ERROR = re.compile(r"true|false|#\S+", re.IGNORECASE)  # such as #N/A and #DIV/0!
# A number, a sum of money, a date or a time has a digit, and nothing but these parts.
_NUMBER_OR_DATE = re.compile(
    rf"(?=.*\d)(?:\d|{_SEPARATOR}|{_UNIT}|{_MONTH}|(?<=[\d.])e(?=[-+]?\d)|(?<=\d)[tz]|(?<=[\d\s])[ap]m?)++",
    re.IGNORECASE | re.DOTALL,
)
_CHINESE_DATE = re.compile(rf"(?:(?:{_CHINESE_NUMERAL}|\d)++(?:{_UNIT}))++")


def _as_parsed(text: str) -> str:
    """Return the text as a spreadsheet parses it: with ASCII for full-width marks, and no outer space."""
    visible = "".join(mark for mark in text if unicodedata.category(mark) != "Cf")
    return unicodedata.normalize("NFKC", visible).replace("\N{MINUS SIGN}", "-").strip()


def is_formula(text: str) -> bool:
    return bool(_FORMULA.match(_as_parsed(text)))


def quoted(text: str) -> str:
    """Return the text, after an apostrophe if a spreadsheet would take it for anything but text."""
    plain = _as_parsed(text)
    is_converted = any(kind.fullmatch(plain) for kind in (_TRUTH_OR_ERROR, _NUMBER_OR_DATE, _CHINESE_DATE))
    if is_converted or is_formula(text) or plain.startswith("'") or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text


def unquoted(text: str) -> str:
    """Return the text that `quoted` was given."""
    return text[1:] if quoted(text[1:]) == text else text
