"""Reads dates, with or without a time, as years from the start of 2020."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from fedbloom.core.wire import Vector
from fedbloom.data.schema import Order
from fedbloom.data.sheets import Cells, as_numpy, coded

_DATE = (
    r"^(?P<a>\d{4}|\d\d?|[A-Za-z]{3,9})(?P<mark>[-/.年 ]) ?(?P<b>\d\d?|[A-Za-z]{3,9})[-/.月, ]+"
    r"(?P<c>\d{4}|\d\d?)[日.]?(?:[T, ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)"
    r"(?:[.,]\d+)?)? ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|(?P<zone>[-+]\d\d:?\d\d))?)? ?$"
)
_SHORT_FORMS = {
    r"^(\d\d?)([A-Za-z]{3})(\d{4}|\d\d)(?::(.+))?$": r"\1 \2 \3 \4",  # SAS and Stata: 13AUG2021
    r"^([A-Za-z]{3,9})[- ](\d{4})$": r"1 \1 \2",
    r"^(\d{4}-\d\d)$": r"\1-01",
    r"^(\d\d?:\d\d.*)$": r"2020-01-01 \1",  # a time of day
}
_MONTHS = "january february march april may june july august september october november december"
_NAMED = {m[:n]: i for i, m in enumerate(_MONTHS.split(), 1) for n in (3, 4, 9)}


class Dates(NamedTuple):
    years: Vector  # NaN for what is no date
    order: Order  # where it was needed, and is known
    unclear: Vector  # those whose day and month could be swapped


def in_full(cells: Cells) -> Vector:
    return as_numpy(pc.match_substring_regex(cells, _DATE))


def parse(cells: Cells, order: Order = "") -> Dates:
    """Unless the `order` is given, the column's own dates show whether the day comes first."""
    for pattern, whole in _SHORT_FORMS.items():
        if pc.any(pc.match_substring_regex(cells[:100], pattern)).as_py():
            cells = pc.replace_substring_regex(cells, pattern, whole)
    parts = pc.extract_regex(cells, _DATE)

    def field(name: str, read: Callable[[str], int]) -> Vector:
        values, codes = coded(pc.struct_field(parts, name).fill_null(""))
        return np.array([read(text) if text else 0 for text in values.to_pylist()], np.int64)[codes]

    a, b, c = (field(name, _number) for name in "abc")
    a_size, b_size, c_size = (field(name, _digits) for name in "abc")
    year_first = a_size == 4
    either = (a_size > 0) & (b_size > 0) & ~year_first
    lead = int((either & (a > 12)).sum() - (either & (b > 12)).sum())
    dotted = field("mark", ".".__eq__)[either].any()
    if not order and (lead or dotted):
        order = "month-first" if lead < 0 else "day-first"
    swapped = (a_size == 0) | (either & (order == "month-first"))
    month, day = np.where(swapped, a, b), np.where(year_first, c, np.where(swapped, b, a))
    year = np.where(year_first, a, np.where(c_size == 4, c, c + np.where(c < 30, 2000, 1900)))
    first, following = (_first_day(year, month + step) for step in (0, 1))
    valid = as_numpy(parts.is_valid()) & (year_first | (c_size > 1)) & (a_size + b_size > 0)
    valid &= (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)

    hour, half = field("hour", int), field("half", lambda text: 1 + (text[0] in "Pp"))
    hour = np.where(half > 0, hour % 12 + 12 * (half - 1), hour)
    minutes = 60 * hour + field("minute", int) - field("zone", _offset)
    days = first + day - 1 + (60 * minutes + field("second", int)) / 86400
    years = np.where(valid & (hour <= 24), days / 365.25, np.nan)
    return Dates(years, order, valid & either & (a != b) & (not order))


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else _NAMED.get(text.lower(), 0)


def _digits(text: str) -> int:
    return len(text) * text.isdecimal()


def _offset(zone: str) -> int:
    return int(zone[0] + "1") * (60 * int(zone[1:3]) + int(zone[-2:]))


def _first_day(year: Vector, month: Vector) -> Vector:
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    return np.asarray(months.astype("datetime64[D]") - np.datetime64("2020-01-01"), np.int64)
