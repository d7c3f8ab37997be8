"""Parquet files, whose columns bring their own types."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from apps.engine.columns import Kind, fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.files.records import MAX_NESTING
from apps.engine.files.source import (
    EXACT,
    MAX_COLUMNS,
    MAX_ROW_CHARACTERS,
    WRITTEN,
    CellBatch,
    Log,
    Sheet,
    SourceFile,
    check_unpacked_size,
    open_seekable,
    refuse_wide,
)
from apps.engine.values.typed import column_for, from_arrow

BATCH_CELLS = 200_000
BATCH_BYTES = 4_000_000
# Text that is stored this compactly may be one long value repeated, so it is unpacked only slice by slice.
COMPACT_BYTES = 16_000_000


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        message = f"{path} is not a Parquet file that can be read. Check that it was copied whole."
        raise StepError("damaged_file", message) from None


@contextmanager
def open_parquet(file: SourceFile, options: FileOptions, log: Log) -> Iterator[Sheet]:
    with open_seekable(file) as stream:
        with reading(file.path):
            parquet = open_table(stream, file)
            columns = [replace(column_for(field), nullable=True) for field in parquet.schema_arrow]
        names = [column.name for column in columns]
        if len(set(map(fold_name, names))) < len(names):
            raise StepError("repeated_column", f"Two columns of {file.path} have the same name. Rename one.")
        kinds = [column.kind for column in columns]
        batches = _make_batches(parquet, kinds, file.path)
        yield Sheet(names, batches, columns=dict(zip(names, columns, strict=True)))


def open_table(stream: BinaryIO, file: SourceFile) -> pq.ParquetFile:
    metadata = pq.read_metadata(stream)
    compact = _check_limits(metadata, file)
    return pq.ParquetFile(
        stream, metadata=metadata, read_dictionary=compact, buffer_size=65_536, pre_buffer=False
    )


def _check_limits(metadata: pq.FileMetaData, file: SourceFile) -> list[str]:
    """Refuse a file that is past a limit, and give its compact columns of text."""
    if metadata.num_columns > MAX_COLUMNS:
        raise refuse_wide(file.path)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    compact = []
    size = 0
    for index in range(metadata.num_columns):
        column = metadata.schema.column(index)
        if column.max_definition_level > MAX_NESTING:
            message = f"{file.path} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
            raise StepError("too_deep", message)
        sizes = [group.column(index).total_uncompressed_size for group in groups]
        size += sum(sizes)
        plain = column.physical_type == "BYTE_ARRAY" and column.logical_type.type in ("STRING", "NONE")
        if plain and column.path == column.name and max(sizes, default=0) < COMPACT_BYTES:
            compact.append(column.path)
    check_unpacked_size(size, file)
    return compact


def read_slices(parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(
            BATCH_CELLS // max(group.num_columns, 10),
            BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1),
        )
        for batch in parquet.iter_batches(max(rows, 1), [index], use_threads=False):
            longest = sum(
                pc.max(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
                for column in batch.columns
                if pa.types.is_dictionary(column.type) and column.type.value_type in (pa.utf8(), pa.binary())
            )
            step = max(BATCH_BYTES // max(longest, 1), 1)
            yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _make_batches(parquet: pq.ParquetFile, kinds: list[Kind], path: str) -> Iterator[CellBatch]:
    done = 0
    with reading(path):
        for batch in read_slices(parquet):
            texts = [
                column.cast(pa.string()) if kind is Kind.BOOLEAN else from_arrow(column)
                for column, kind in zip(batch.columns, kinds, strict=True)
            ]
            for column in texts:
                column.validate(full=True)
                if (pc.max(pc.binary_length(column)).as_py() or 0) > MAX_ROW_CHARACTERS:
                    message = f"A value in {path} is longer than the limit of {MAX_ROW_CHARACTERS:,} bytes."
                    raise StepError("row_too_long", message)
            origins = [
                pa.repeat(pa.scalar(WRITTEN if kind is Kind.TEXT else EXACT, pa.int8()), len(batch))
                for kind in kinds
            ]
            names = batch.schema.names
            lines = pc.cumulative_sum(pa.repeat(1, len(batch)), start=done)
            done += len(batch)
            yield CellBatch(
                pa.record_batch(texts, names), lines, path, origins=pa.record_batch(origins, names)
            )
