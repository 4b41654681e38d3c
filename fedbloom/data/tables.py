"""Opens a file that holds a table, finds its header, and has its columns read."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedbloom.data import columns, delimited, sheets
from fedbloom.data.columns import key
from fedbloom.data.contents import Contents
from fedbloom.data.listing import Listing, Reading
from fedbloom.data.sheets import Search, Sheet
from fedbloom.errors import DataError


def read(path: Path, how: Reading) -> Listing:
    known, by_place = how.known, columns.position(how.settings.label_column, 1) is not None
    if (
        by_place and known and known.label_column and not known.unnamed
    ):  # it may stand elsewhere now
        how = replace(how, settings=how.settings.replace(label_column=known.label_column))
    settings, search = how.settings, _search(how)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        from fedbloom.data import workbooks

        sheet = workbooks.read(path, settings.decimal, search)
    elif path.suffix.lower() in (".parquet", ".pq"):
        from fedbloom.data import typed

        sheet = typed.read_parquet(path)
    else:
        sheet = delimited.read(path, search, how)
    listing = Contents(_named(sheet.without_empty_rows(), how), how, path).listing()
    del sheet
    pa.default_memory_pool().release_unused()  # or it keeps several times the file's size
    return listing


def _search(how: Reading) -> Search:
    settings, known = how.settings, how.known
    by_place = columns.position(settings.label_column, 1) is not None
    if by_place and not how.old and (known is None or known.unnamed):
        return Search(None, "it holds no table.")
    if how.labelled and not (known and by_place and known.features):
        name = repr(settings.label_column or "label")
        advice = (
            f"no header names a column {name}. Name the labels' column with label-column, or "
            "without a header set that to first, last or its number."
        )
        return Search(lambda keys: columns.has_label(keys, settings), advice)
    assert known is not None
    wanted = {*map(key, known.features)} or {
        *map(key, (settings.path_column, *known.identifiers)),
        *columns.PATHS,
    }
    advice = "no header names the columns that the model was trained on."
    return Search(lambda keys: not wanted.isdisjoint(keys), advice)


def _named(sheet: Sheet, how: Reading) -> Sheet:
    """With a header, and without the empty columns that trailing separators make."""
    header, cells = sheet.header, list(sheet.columns)
    if not len(sheet.lines):
        how.problems.stop()
        raise DataError(f"{sheet.source} has no rows below its header.")
    if header is not None:
        kept = [i for i, name in enumerate(header) if name or not sheets.blank(cells[i]).all()]
        lengths = None if sheet.lengths is None else np.searchsorted(kept, sheet.lengths)
        names, cells = [header[i] for i in kept], [cells[i] for i in kept]
        return replace(sheet, header=names, columns=cells, lengths=lengths)
    full, filled = how.known.unnamed if how.known else 0, len(cells)
    while filled and sheets.blank(cells[filled - 1]).all():
        filled -= 1
    names = [str(i + 1) for i in range(full or filled)]
    label = columns.position(how.settings.label_column, len(names)) or 0
    lacks_label = not how.labelled and filled < full <= len(cells) + 1
    if lacks_label and (len(cells) < full or label == full - 1):
        del names[label]
    elif lacks_label or not filled <= len(names) <= len(cells):
        raise DataError(
            f"{sheet.source} has no header and {filled} columns that are not empty. Give it the "
            f"{full} columns that the model was trained on, with or without the label's."
        )
    return replace(sheet, header=names, columns=cells[: len(names)], headed=False)
