"""Finds the rows below a table that are none of its own: totals, and notes."""

import re
from collections.abc import Collection

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import numbers, sheets
from fedbloom.data.sheets import Cells, Sheet

_TOTALS = {"total", "total:", "totals", "grand total", "summe", "合计", "总计"}
_ALSO_CATEGORIES = {"sum", "average"}  # these count only in the first column
_LAST = 3  # rows that may be such
_FEWEST = 10  # rows above them


def find(sheet: Sheet, label: int | None, categories: Collection[str]) -> Vector:
    """A word among the `categories` that a model knows marks no total."""
    footer, (first, *rest) = np.zeros(len(sheet.lines), bool), sheet.columns
    if len(footer) <= _FEWEST:
        return footer
    for cells in filter(sheets.is_text, [first, *rest[:2], *rest[-1:]]):
        words = (_TOTALS | _ALSO_CATEGORIES if cells is first else _TOTALS).difference(categories)
        if sheets.among(cells[-_LAST:], words).any():
            found = sheets.among(cells, words)
            footer |= found & ~found[:-_LAST].any()
    footer[-1] |= label is not None and _ends_in_its_sum(sheet.columns[label])
    for row in range(len(footer) - 1, len(footer) - 1 - _LAST, -1):
        if not (footer[row] or _is_note(sheet, row)):
            break
        footer[row] = True
    return footer


def _ends_in_its_sum(cells: Cells) -> bool:
    values = next((v for mark in ".," if (v := numbers.plain(cells, mark)) is not None), None)
    if values is None:
        return False
    rest = np.nan_to_num(values[:-1])
    return bool(abs(values[-1]) > 2 * abs(rest).max() and np.isclose(values[-1], rest.sum(), 1e-3))


def _is_note(sheet: Sheet, row: int) -> bool:
    """Words in the first column alone. One word with a digit may be a patient's id."""
    first, *rest = (cells[row : row + 1] for cells in sheet.columns)
    worded = sheets.is_text(first) and not re.fullmatch(r"\S*\d\S*", first[0].as_py())
    return worded and len(rest) > 1 and all(sheets.blank(cells)[0] for cells in rest)
