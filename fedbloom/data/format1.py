"""What it takes for a stored run of format 1 to find its table as it read it then."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from fedbloom.data import sheets
from fedbloom.data.listing import Column
from fedbloom.data.schema import Schema

_ENCODINGS = ("utf-8-sig", "cp1252", "gb18030")  # and UTF-16, which its mark shows


def encoding(data: bytes, schema: Schema) -> str:
    """The one that gives most of the run's own names, right or garbled."""
    names = [name for name in (*schema.classes, *schema.features) if not name.isascii()]
    met = {}
    for choice in ("utf-16",) if data[:2] in (b"\xff\xfe", b"\xfe\xff") else _ENCODINGS:
        with suppress(UnicodeError):
            text = data.decode(choice)
            met[choice] = sum(name in text for name in names)
    return max(met, key=met.__getitem__, default="")


def with_its_zeros(
    features: Mapping[str, Column], cells: Sequence[sheets.Cells], mark: str
) -> dict[str, Column]:
    """Its checksum has no -0 in a row where any number was not in Python's own spelling."""
    unusual = np.array(mark == ",")
    for column in filter(sheets.is_text, cells):
        unusual = unusual | sheets.as_numpy(pc.match_substring_regex(column, "[^-+.0-9eE]"))
    return {
        name: Column(column.form, np.where(unusual, column.numbers + 0.0, column.numbers))
        for name, column in features.items()
        if column.numbers is not None
    }
