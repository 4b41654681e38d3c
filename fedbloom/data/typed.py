"""Reads tables whose columns have types: Parquet files, and others that are in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedbloom.data.problems import check_size
from fedbloom.data.sheets import Cells, Sheet
from fedbloom.errors import DataError, explained


def read_parquet(path: Path) -> Sheet:
    with explained(DataError, f"{path} is not a Parquet file"):
        about = pyarrow.parquet.read_metadata(path)
        packed = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
        check_size(path, max(packed, 4 * about.num_rows * about.num_columns), unpacked=True)
        # A text that repeats is stored once, and is counted before it is spelt out.
        flat = [field.name for field in about.schema.to_arrow_schema() if not field.type.num_fields]
        with pyarrow.parquet.ParquetFile(path, read_dictionary=flat) as file:
            table = file.read()
        chunks = (chunk for column in table.columns for chunk in column.chunks)
        check_size(path, sum(map(_spelt_out, chunks)), unpacked=True)
    return sheet(str(path), table.column_names, table.columns)


def _spelt_out(chunk: Any) -> int:
    if not (pa.types.is_dictionary(chunk.type) and _is_text(chunk.type.value_type)):
        return 0
    return int(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0)


def sheet(source: str, names: Sequence[str], columns: Sequence[Any]) -> Sheet:
    """The columns are Arrow's or NumPy's. Those of lists or bytes are left out."""
    given = (pa.array(c) if isinstance(c, np.ndarray) else c for c in columns)
    kept, remarks = [], []
    for name, column in zip(names, given, strict=True):
        if column.type.num_fields or "binary" in str(column.type):
            remarks.append(f"left out {name!r}, whose cells are neither numbers nor text")
        else:
            with explained(DataError, f"{source}: cannot read the column {name!r}"):
                kept.append((name, _cells(column)))
    lines = np.arange(len(columns[0]) if columns else 0) + 1
    return Sheet(source, [n for n, _ in kept], [c for _, c in kept], lines, remarks=remarks)


def _cells(column: Any) -> Cells:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_duration(column.type):  # in seconds
        return pc.divide(column.cast(pa.duration("ms"), safe=False).cast(pa.int64()), 1000.0)
    if pa.types.is_decimal(column.type):
        return column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    return pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
