"""Reads numbers with a decimal point or a decimal comma. One file has one of the two."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbloom.core.wire import Vector
from fedbloom.data.sheets import Cells, Sheet, as_numpy, is_text
from fedbloom.data.spellings import NO_NUMBER
from fedbloom.errors import DataError

_SPACE = " \xa0\u202f\u2009"
_MONEY = "$€£¥₹"
_GAPS = sorted({form for gap in NO_NUMBER for form in (gap, gap.upper(), gap.title())})
_GAP_CELLS, _NULL = pa.array(_GAPS), pa.scalar(None, pa.string())


def _digits(mark: str) -> str:
    """A pattern for Python's `re` and for Arrow's alike."""
    group = ("," if mark == "." else ".") + "'\u2019" + _SPACE
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+)"
    return f"(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


_SIGN, _EITHER = "[-+\u2212]?", f"(?:{_digits('.')}|{_digits(',')})"
_WITH_UNIT = re.compile(rf"{_SIGN}([{_MONEY}]?) ?{_SIGN}{_EITHER}\s?([^\d\s.,)+-]\S{{0,7}})?")
# What was meant as a number, though it may not be read as one: <0.5, (12), 3 lb.
_MEANT = f"^[-+\u2212(<>=~≤≥{_MONEY} ]*{_EITHER}(?:[{_SPACE}]?[-)%*{_MONEY}]| [^0-9 ]{{1,8}})?$"
_ONE_WAY = {mark: f"^[-+\u2212{_MONEY} ]*{_digits(mark)}[^0-9.,]{{0,9}}$" for mark in ".,"}


def _matching(cells: Cells, pattern: str) -> Vector:
    return as_numpy(pc.match_substring_regex(cells, pattern))


def plain(cells: Cells, mark: str) -> Vector | None:
    """Quickly, a column that holds nothing but bare numbers and gaps. A gap is NaN."""
    if is_text(cells):
        if mark == ",":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                return None
            cells = pc.replace_substring(cells, ",", ".")
        if pc.any(gaps := pc.is_in(cells, _GAP_CELLS)).as_py():
            cells = pc.if_else(gaps, _NULL, cells)
    try:
        if len(cells) > 1000:  # a cast that fails is slow
            cells[:100].cast(pa.float64(), safe=False)
        values = as_numpy(cells.cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        return None
    return np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values


def parse(cells: Cells, mark: str, unit: str = "") -> Vector:
    """NaN for what is no number. The unit may be absent, but not a %: 0.5 could be 50%."""
    sign = re.escape(unit)
    before = f"(?:{_SIGN}{sign} ?|{sign} ?{_SIGN}|{_SIGN})" if unit and unit in _MONEY else _SIGN
    after = f"(?:[{_SPACE}]?{sign}){'' if unit == '%' else '?'}" if unit else ""
    good = _matching(cells, f"^{before}{_digits(mark)}{after}$")
    bare = cells.filter(good)
    if unit:
        bare = pc.replace_substring(bare, unit, "")
    bare = pc.replace_substring(bare, "\u2212", "-")
    bare = pc.replace_substring_regex(bare, f"[^-+0-9eE{mark}]", "")
    values = np.full(len(cells), np.nan)
    values[good] = as_numpy(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
    return np.where(np.isinf(values), np.nan, values)


def meant(cells: Cells) -> Vector:
    return _matching(cells, _MEANT)


def common_unit(distinct: Sequence[str]) -> str:
    """What stands beside nearly all of a column's numbers, such as kg or $."""
    found = [_WITH_UNIT.fullmatch(text) for text in distinct]
    units = Counter(match[1] or match[2] or "" for match in found if match)
    unit, count = units.most_common(1)[0] if units else ("", 0)
    return unit if count >= max(3, 0.8 * len(distinct)) else ""


def decimal_mark(sheet: Sheet, chosen: Sequence[int], wary: bool) -> str:
    """The mark shown by most of the cells that can be read in only one way.

    If none can, 1.234 has a point, unless there is reason to be `wary`.
    """
    written, doubt = [i for i in chosen if is_text(sheet.columns[i])], ""
    for rows in (100, len(sheet.lines)) if written else ():
        pieces = [pa.chunked_array(sheet.columns[i][:rows]).chunks for i in written]
        cells = pa.chunked_array([chunk for chunks in pieces for chunk in chunks], pa.string())
        marked = np.flatnonzero(_matching(cells, "[.,]"))
        cells = cells.take(marked)
        point, comma = (_matching(cells, _ONE_WAY[m]) for m in ".,")
        if len(votes := np.flatnonzero(point != comma)):
            lead = 2 * point[votes].sum() - len(votes)
            return "." if lead > 0 or (lead == 0 and point[votes[0]]) else ","
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        unclear = np.flatnonzero(point & ((wary or sheet.semicolons) | _matching(cells, ",")))
        if len(unclear):
            i = unclear[0]
            place = sheet.places[marked[i] % min(rows, len(sheet.lines))]
            doubt = (
                f"{place}: {cells[i].as_py()!r} may have a decimal mark or a thousands separator"
            )
    if doubt:
        raise DataError(f"{doubt}. Set decimal to '.' or ','.")
    return "."
