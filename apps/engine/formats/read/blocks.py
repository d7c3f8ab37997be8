"""Splits a block of delimited text with Arrow, if it is certain to agree with the strict reader.

Arrow is many times faster, but accepts bad quoting and does not count lines.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from apps.engine.formats.read.dialect import Dialect
from apps.engine.formats.read.text import count_breaks
from apps.engine.values.arrays import find_characters, keep, matches

# A block with more ragged rows is faster to parse with the strict reader.
MAX_RAGGED_ROWS = 2_000


def _is_well_quoted(data: bytes, separator: str) -> bool:
    ends = rf"\x{ord(separator):02x}\r\n"
    field = rf'(?:"(?:[^"]|"")*"|[^"{ends}][^{ends}]*|)'
    return bool(matches(pa.array([data], pa.binary()), f"{field}(?:[{ends}]{field})*").true_count)


def _count_inner_breaks(rows: pa.RecordBatch) -> pa.Int64Array:
    counts = pa.repeat(0, rows.num_rows)
    for column in (column for column in rows.columns if find_characters(column, "\r\n")):
        counts = pc.add(counts, pc.count_substring_regex(column, r"\r\n|\r|\n").fill_null(0))
    return counts


def split_block(
    block: str, lines: range, names: Sequence[str], dialect: Dialect
) -> tuple[pa.RecordBatch, pa.Int64Array, list[tuple[int, str]]] | None:
    """Return the rows, the line on which each starts, and the line and text of each ragged row.

    Return None if the strict reader must parse the block.
    """
    # Arrow would drop a leading byte-order mark, and give every blank line a cell in every column.
    if block.startswith("\ufeff") or len(lines) * len(names) > 2 * len(block):
        return None
    if (dialect.spaced and '"' in block) or not dialect.separator.isascii():
        return None
    data = block.encode()
    if dialect.quoting and b'"' in data and not _is_well_quoted(data, dialect.separator):
        return None
    fields = [str(index) for index in range(len(names))]
    ragged: dict[int, str] = {}

    def set_aside(row: csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip" if len(ragged) <= MAX_RAGGED_ROWS else "error"

    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=fields, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.quoting else False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(fields, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not table.num_rows:
        return None
    rows = table.combine_chunks().to_batches()[0].rename_columns(names)
    if dialect.spaced:
        trimmed = (pc.ascii_ltrim(column, " ") for column in rows.columns)
        rows = pa.record_batch([keep(column, pc.not_equal(column, "")) for column in trimmed], names)
    heights = pa.repeat(1, rows.num_rows + len(ragged))
    bad = pc.is_in(pc.cumulative_sum(heights, start=-1), pa.array(list(ragged), pa.int64()))
    if len(heights) != len(lines):
        heights = pc.replace_with_mask(heights, pc.invert(bad), pc.add(_count_inner_breaks(rows), 1))
        tall = pa.array([count_breaks(text) + 1 for text in ragged.values()], pa.int64())
        heights = pc.replace_with_mask(heights, bad, tall)
    starts = pc.subtract(pc.cumulative_sum(heights, start=lines.start), heights)
    set_apart = list(zip(starts.filter(bad).to_pylist(), ragged.values(), strict=True))
    starts = starts.filter(pc.invert(bad))
    if len(names) > 1 and all(column.null_count for column in rows.columns):
        written = pc.invert(pc.is_in(starts, _find_empty_lines(data, lines)))
        rows, starts = rows.filter(written), starts.filter(written)
    return rows, starts, set_apart


def _find_empty_lines(data: bytes, lines: range) -> pa.Int64Array:
    """Return the numbers of the empty lines, which Arrow parses like rows of bare separators."""
    empty = data.startswith((b"\n", b"\r")) or any(pair in data for pair in (b"\n\n", b"\n\r", b"\r\r"))
    texts = data.splitlines() if empty else []
    return pa.array([line for line, text in enumerate(texts, lines.start) if not text], pa.int64())
