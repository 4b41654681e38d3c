"""Reads the table in an Excel workbook."""

import re
import zipfile
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedbloom.data.columns import key
from fedbloom.data.problems import check_size
from fedbloom.data.sheets import TOP_ROWS, Search, Sheet
from fedbloom.errors import DataError, explained

_CELL_BYTES = 32  # that the reader takes for each cell of a sheet's area, even an empty one


def read(path: Path, decimal: str, search: Search) -> Sheet:
    """Of several sheets that have the header, the largest."""
    with explained(DataError, f"{path} is not an Excel workbook", "Is it protected, or a CSV?"):
        _check_sizes(path)
        with CalamineWorkbook.from_path(path) as book:
            shown = [
                entry.name
                for entry in book.sheets_metadata
                if (entry.typ, entry.visible) == (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
            ]
            pages = {
                name: _texts(book.get_sheet_by_name(name, load_merged_cells=True), decimal)
                for name in shown
            }
    tops = {name: _top(rows) for name, rows in pages.items()}
    starts = {name: at for name, top in tops.items() if (at := search.among([*top.values()]))}
    if not starts:
        search.fail(path, [[*top.values()] for top in tops.values()])
    found = {}
    for name, (start, headed) in starts.items():
        line, cells = list(tops[name].items())[start]
        found[name] = (line + headed, cells if headed else None)
    name = max(found, key=lambda name: len(pages[name]) * len(pages[name][0]))
    start, header = found[name]
    for other, (_, names) in found.items():
        if other != name and _alike(names, header) and len(pages[other]) > found[other][0]:
            raise DataError(
                f"{path} has a table in both {name!r} and {other!r}. Join them, or save each as a "
                "file of its own."
            )
    rows, width = pages[name][start:], len(pages[name][0])
    columns = [pa.array([row[i] for row in rows], pa.string()) for i in range(width)]
    remarks = [f"read the sheet {name!r}"] * (len(pages) > 1)
    return Sheet(str(path), header, columns, np.arange(len(rows)) + start + 1, remarks=remarks)


def _check_sizes(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(part.file_size for part in archive.infolist()), unpacked=True)
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            with archive.open(name) as part:
                corner = re.search(rb'dimension ref="\w+:([A-Z]+)(\d+)"', part.read(4096))
            if corner:
                width = reduce(lambda number, letter: 26 * number + letter - 64, corner[1], 0)
                source = f"{path}, which reaches to cell {(corner[1] + corner[2]).decode()},"
                check_size(source, _CELL_BYTES * width * int(corner[2]), unpacked=True)


def _texts(page: CalamineSheet, decimal: str) -> list[list[str]]:
    """From the sheet's first row, and its first column that is not empty."""

    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", decimal or ".")
        return str(cell).strip()

    top, left = page.start or (0, 0)
    rows = [[""] * page.width] * top + [[*map(text, row)] for row in page.to_python()]
    for (first, column), (last, _) in page.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < page.width:  # its value holds for all its rows
            for row in rows[first + 1 : last + 1]:
                row[column - left] = rows[first][column - left]
    return rows


def _top(rows: Sequence[list[str]]) -> dict[int, list[str]]:
    return dict(islice(((i, row) for i, row in enumerate(rows) if any(row)), TOP_ROWS))


def _alike(one: Sequence[str] | None, other: Sequence[str] | None) -> bool:
    if one is None or other is None:
        return one is other
    ours, theirs = ({key(name) for name in names if name} for names in (one, other))
    return 2 * len(ours & theirs) > len(theirs)
