"""Reads numbers with a decimal point or a decimal comma. One file has one of the two."""

import math
import re
from collections.abc import Iterable

from fedbloom.errors import DataError


def _pattern(mark: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}'\s\u2019]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({whole}(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse(text: str, mark: str) -> float | None:
    if not _PATTERNS[mark].fullmatch(text):
        return None
    plain = re.sub(rf"[^-+\deE{mark}]", "", text.replace("\u2212", "-")).replace(mark, ".")
    return value if math.isfinite(value := float(plain)) else None


def decimal_mark(cells: Iterable[tuple[str, str]], separator: str) -> str:
    """The mark shown by the first of (place, text) that can be read in only one way."""
    doubt = ""
    for place, text in cells:
        if "," in text or "." in text:
            marks = [mark for mark in ".," if parse(text, mark) is not None]
            if len(marks) == 1:
                return marks[0]
            # Spreadsheets separate with semicolons where the comma is the decimal mark.
            if marks and not doubt and ("," in text or separator == ";"):
                doubt = f"{place}: {text!r} may have a decimal mark or a thousands separator."
    if doubt:
        raise DataError(f"{doubt} Set decimal to '.' or ','.")
    return "."
