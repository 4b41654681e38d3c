"""A table's cells as any format gives them, and where in a file the table begins."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbloom.core.wire import Vector
from fedbloom.data.columns import LABELS, bare, key
from fedbloom.data.listing import Lazy, Texts
from fedbloom.data.spellings import GAPS, NO_NUMBER
from fedbloom.errors import DataError

TOP_ROWS = 50  # among which the header is looked for
Cells: TypeAlias = Any  # an Arrow array of numbers, or of trimmed texts without nulls
Rows: TypeAlias = Sequence[Sequence[str]]
_NUMERIC = re.compile(r"[-+.,]?\d[-+.,/:\d\seE]*")


@dataclass(frozen=True)
class Sheet:
    source: str
    header: Sequence[str] | None
    columns: Sequence[Cells]
    lines: Vector  # where each row stands
    word: str = "row"  # for one of those
    semicolons: bool = False
    headed: bool = True  # and else its columns are named by their numbers
    remarks: Sequence[str] = ()
    lengths: Vector | None = None  # of the rows, where they differed

    @property
    def places(self) -> Lazy:
        start, lines = f"{self.source}, {self.word}", self.lines
        return Lazy(len(lines), lambda row: f"{start} {lines[row]}")

    def without(self, rows: Vector, what: str = "") -> "Sheet":
        """`rows` is a mask. They are remarked on if there is `what` to say of them."""
        if not (count := int(rows.sum())):
            return self
        remarks, kept = list(self.remarks), pa.array(~rows)
        if what:
            first, s = ", ".join(map(str, self.lines[rows][:5])), "s" if count > 1 else ""
            more = " and others" if count > 5 else ""
            remarks.append(f"left out {count:,} row{s} {what}: {self.word}{s} {first}{more}")
        return replace(
            self,
            columns=[cells.filter(kept) for cells in self.columns],
            lines=self.lines[~rows],
            remarks=remarks,
            lengths=None if self.lengths is None else self.lengths[~rows],
        )

    def with_gaps(self, spellings: Sequence[str]) -> "Sheet":
        """Cells that are spelt so, in any case, become empty."""
        words = {*map(str.lower, spellings)}
        words |= {word + zero for word in words if word[-1].isdecimal() for zero in (".0", ",0")}

        def emptied(cells: Cells) -> Cells:
            gap = "" if is_text(cells) else pa.scalar(None, cells.type)
            return pc.if_else(among(cells, words), gap, cells)

        return replace(self, columns=[*map(emptied, self.columns)]) if words else self

    def without_empty_rows(self) -> "Sheet":
        empty = np.ones(len(self.lines), bool)
        for cells in self.columns:
            if not (empty := empty & blank(cells)).any():
                break
        return self.without(empty)


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type))


def blank(cells: Cells) -> Vector:
    return as_numpy(pc.equal(cells, "") if is_text(cells) else cells.is_null(nan_is_null=True))


def as_numpy(cells: Cells) -> Vector:
    return np.asarray(cells.to_numpy(zero_copy_only=False))


def as_text(cells: Cells) -> Cells:
    return cells if is_text(cells) else cells.cast(pa.string()).fill_null("")


def coded(cells: Cells) -> tuple[Cells, Vector]:
    """The distinct texts in the order in which they come, and which of them each cell is."""
    found = pa.chunked_array(as_text(cells).dictionary_encode()).combine_chunks()
    return found.dictionary, as_numpy(found.indices)


def texts(cells: Cells) -> Texts:
    values, codes = coded(cells)
    return Texts(values.to_pylist(), codes)


def among(cells: Cells, words: Collection[str]) -> Vector:
    """In any case."""
    return as_numpy(pc.is_in(pc.utf8_lower(as_text(cells)), pa.array(words, pa.string())))


@dataclass(frozen=True)
class Search:
    """How the header is known: by its columns' keys, or else by how it differs from the rest."""

    is_header: Callable[[Collection[str]], bool] | None
    advice: str

    def among(self, rows: Rows) -> tuple[int, bool] | None:
        """Which of the top rows begins the table, and whether it is a header."""
        filled = [[cell for cell in row if cell] for row in rows]
        if self.is_header is None:
            return _by_content(rows, filled)
        widest = 2  # of the rows above: a title is narrower than its table, and data is not
        for i, cells in enumerate(filled):
            if (len(cells) > widest or widest == 2) and self.is_header([*map(key, cells)]):
                return i, True
            widest = max(widest, len(cells))
        return None

    def fail(self, source: object, tops: Sequence[Rows]) -> NoReturn:
        if not (rows := [row for top in tops for row in top[:5]]):
            raise DataError(f"{source} is empty.")
        cells = [repr(cell)[:40] for cell in max(rows, key=len)]
        shown = cells if len(cells) <= 12 else [*cells[:6], "...", *cells[-6:]]  # labels come last
        raise DataError(f"{source}: {self.advice} Its first row has {', '.join(shown)}.")


def _by_content(rows: Rows, filled: Rows) -> tuple[int, bool] | None:
    most = max(map(len, filled), default=0)
    for i, cells in enumerate(filled):
        below = {cell for row in rows[i + 1 :] for cell in row}
        like_data = all(cell in below or _NUMERIC.fullmatch(cell) for cell in cells)
        if len(cells) > min(2, most // 2) or (cells and like_data):
            return i, _heads(rows[i], rows[i + 1 :])
    return None


def _heads(first: Sequence[str], rest: Rows) -> bool:
    """A header has words above numbers, and words that do not come again above those that do."""
    names = [cell for cell in first if cell]
    if len(names) > 2 and names == [str(i) for i in range(len(names))]:  # as pandas names them
        return True
    votes, over_numbers = 0, False
    for i, cell in enumerate(first):
        below = [row[i] for row in rest if i < len(row) and row[i].lower() not in NO_NUMBER]
        if cell.lower() in GAPS or not below:
            continue
        if bare(cell) in LABELS and cell not in below:
            return True
        if 2 * sum(bool(_NUMERIC.fullmatch(text)) for text in below) > len(below):
            votes += -2 if _NUMERIC.fullmatch(cell) or cell.lower() in NO_NUMBER else 2
            over_numbers = True
        elif 2 * len(set(below)) <= len(below):
            votes += -2 if cell in below else 1
    if votes > 0 and not over_numbers:  # taken for a header, a patient would become public names
        raise DataError(
            "The table's first row may be a header or an example. If it is a header, give the "
            "label's name as label-column. If not, add one."
        )
    return votes > 0
