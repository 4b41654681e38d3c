"""Reads a CSV as spreadsheets save it: any usual encoding and separator, with a title above."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

from fedbloom.errors import DataError

MAX_BYTES = 2**30
_TITLE_ROWS = 50
# What Excel writes in Western and Chinese locales. With more to choose from, guesses go wrong.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]


def key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


@dataclass(frozen=True)
class Sheet:
    path: Path
    text: str
    separator: str
    header_line: int
    header: list[str]

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row below the header that is not empty, with the line that it starts on."""
        rows = _rows(self.path, self.text, self.separator)
        return ((line, cells) for line, cells in rows if line > self.header_line)


def read(
    path: Path, encoding: str, is_header: Callable[[Collection[str]], bool], advice: str
) -> Sheet:
    """The header is the first row whose column keys satisfy `is_header`, else `advice` is given."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise DataError(f"{path} has {size:,} bytes; the limit for a CSV is {MAX_BYTES:,}.")
    choices = [encoding] if encoding else _ENCODINGS
    readings = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=choices, threshold=9)
    text = str(min(readings, key=lambda reading: reading.encoding != "utf_8", default="\0"))
    if "\0" in text:
        raise DataError(
            f"{path} is not text in {', '.join(choices)}. Save it as CSV in UTF-8, or set encoding."
        )
    tops = []
    for separator in ",;\t|":
        top = list(islice(_rows(path, text, separator, strict=False), _TITLE_ROWS))
        tops += [cells for _, cells in top[:5]]
        widest = 2  # of the rows above: a title is narrower than its table, and data is not
        for line, cells in top:
            keys = [key(cell) for cell in cells if cell]
            if is_header(keys) and (len(keys) > widest or widest == 2):
                return Sheet(path, text, separator, line, cells)
            widest = max(widest, len(keys))
    if not tops:
        raise DataError(f"{path} is empty.")
    cells = [repr(cell)[:40] for cell in max(tops, key=len)]
    shown = cells if len(cells) <= 12 else [*cells[:6], "...", *cells[-6:]]  # labels come last
    raise DataError(f"{path}: {advice} Its first row has {', '.join(shown)}.")


def _rows(
    path: Path, text: str, separator: str, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    lines = (found[0] for found in re.finditer(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+", text))
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(f"{path}, line {line}: {error}. Is a quote left open?") from error
