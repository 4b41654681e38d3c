"""Reads a CSV as spreadsheets save it: any usual encoding and separator, with a title above."""

import csv
import io
import re
import statistics
from array import array
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedbloom.core.wire import Vector
from fedbloom.data import format1
from fedbloom.data.listing import Reading
from fedbloom.data.problems import Problems, check_size
from fedbloom.data.sheets import TOP_ROWS, Rows, Search, Sheet
from fedbloom.errors import DataError, explained

_SEPARATORS = "\t;|,"
_BLOCK = 2**24  # bytes that are parsed at a time; no row can be longer
_ERA = chardet.EncodingEra.MODERN_WEB
_PYTHONS: dict[str, Any] = {"prefer_superset": True, "compat_names": False}  # codecs' names


def read(path: Path, search: Search, how: Reading) -> Sheet:
    check_size(path, path.stat().st_size)
    data, remarks = _in_utf8(path, how)
    tops = {s: list(islice(_rows(path, data, s, strict=False), TOP_ROWS)) for s in _SEPARATORS}
    widths = {s: _usual_width([cells for *_, cells in top]) for s, top in tops.items()}
    choices = sorted(_SEPARATORS, key=lambda s: widths[s] < 2)
    if max(widths.values()) < 2:
        tops[" "] = list(islice(_rows(path, data, " ", strict=False), TOP_ROWS))
        choices = [",", *_SEPARATORS, " "] if search.is_header else [" "]
    for separator in choices:
        top = [cells for *_, cells in tops[separator]]
        if found := search.among(top):
            break
    else:
        search.fail(path, [[cells for *_, cells in top] for top in tops.values()])
    start, headed = found
    first, last, cells = tops[separator][start]
    below = top[start + headed :]
    width = max(len(cells), _usual_width(below)) if headed else max(map(len, below))
    names = [row[0] for row in below if len(row) == width and row[-1]]
    if headed and len(cells) == width - 1 and len(set(names)) == len(names) > len(below) / 2:
        cells = ["", *cells]  # R writes no name above the names of its rows
    skipped = last if headed else first - 1
    columns, lines, lengths = _cells(path, data, separator, skipped, width, how.problems)
    header = [*cells, *[""] * (width - len(cells))] if headed else None
    if start and not headed:
        remarks.append(f"took what is above line {first} for a title")
    semicolons = separator == ";"
    return Sheet(str(path), header, columns, lines, "line", semicolons, True, remarks, lengths)


def _in_utf8(path: Path, how: Reading) -> tuple[bytes, list[str]]:
    data, given = path.read_bytes(), how.settings.encoding
    words = _telling(data)
    detected = chardet.detect(words, encoding_era=_ERA, **_PYTHONS)["encoding"] or "utf-8"
    encoding = detected if words and detected.startswith("utf") else given or detected
    if how.old and how.known and words:
        then = given.replace("utf-8", "utf-8-sig") or format1.encoding(data, how.known)
        encoding = then or encoding
    advice = "Save it as CSV in UTF-8, as .xlsx or as Parquet. Or if it is text, set encoding."
    with explained(DataError, f"{path} is not text in {encoding}", advice):
        data = data.decode(encoding).encode() if words or encoding.startswith("utf-16") else data
    if b"\0" in data:
        raise DataError(f"{path} is not text: it holds a NUL. {advice}")
    guessed = encoding != given and not encoding.startswith("utf")
    data = data.replace(b"\r\r\n", b"\r\n") if b"\r" in data else data
    return data, [f"read as {encoding}"] * guessed


def _telling(data: bytes) -> bytes:
    """Distinct words beyond ASCII. Among a table's numbers and repeats they would drown."""
    if data.isascii() or not (first := re.search(rb"[\x80-\xff]", data)):
        return b""
    stretch = data[(start := max(0, first.start() - 64)) : start + 2**20]
    words = re.split(rb'[\r\n\t ,;"]+', stretch)[: -1 if len(stretch) == 2**20 else None]
    return b" ".join(word for word in dict.fromkeys(words) if not word.isascii())


def _usual_width(rows: Rows) -> int:
    return statistics.median_high(map(len, rows)) if rows else 0


def _lines(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def _rows(
    path: Path, data: bytes, separator: str, strict: bool, skipped: int = 0
) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not empty, after its first and last line. Only the top rows are trimmed."""
    lines: Iterator[str] = islice(_lines(data), skipped, None)
    lines = map(str.strip, lines) if separator == " " else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cells := cells if strict else [cell.strip() for cell in cells]):
                yield line, skipped + reader.line_num, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(f"{path}, line {line}: {error}. Is a quote left open?") from error


def _cells(
    path: Path, data: bytes, separator: str, skipped: int, width: int, problems: Problems
) -> tuple[list[Any], Vector, Vector | None]:
    """The columns below the `skipped` lines, each row's line, and its length if they may differ."""
    start = sum(len(line.encode()) for line in islice(_lines(data), skipped))
    count = data.count(b"\n", start) + (not data.endswith(b"\n"))
    if separator != " " and not (b'"' in data and f'{separator} "'.encode() in data):
        with suppress(pa.ArrowInvalid):
            columns = _parsed(pa.py_buffer(data).slice(start), separator, width)
            if len(columns[0]) == count:
                return columns, np.arange(skipped + 1, skipped + 1 + count), None
    # Arrow takes only rows of one length, and does not tell their lines. So they are evened out.
    even, lines, lengths = io.BytesIO(), array("q"), array("q")
    writer = csv.writer(io.TextIOWrapper(even, "utf-8", newline="", write_through=True))
    for line, _, cells in _rows(path, data, separator, True, skipped):
        if any(map(str.strip, cells[width:])):
            problems.add(f"{path}, line {line}", f"it has more cells than the table's {width}.")
        else:
            writer.writerow(cells[:width] + [""] * (width - len(cells)))
            lines.append(line)
            lengths.append(len(cells))
    if not lines:
        return [pa.array([], pa.string())] * width, np.zeros(0, np.int64), None
    with explained(DataError, f"Cannot read {path}"):
        return _parsed(even.getvalue(), ",", width), np.array(lines), np.array(lengths)


def _parsed(data: Any, separator: str, width: int) -> list[Any]:
    names = [str(i) for i in range(width)]
    if len(data) < _BLOCK:  # a thread of Arrow's that frees Python's bytes as Python ends aborts it
        (copy := pa.BufferOutputStream()).write(data)
        data = copy.getvalue()
    columns = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, block_size=max(_BLOCK, 2**13 * width)),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).columns
    for i, cells in enumerate(columns):  # in place, to free each as it goes
        columns[i] = pc.utf8_trim_whitespace(cells)
    return list(columns)
