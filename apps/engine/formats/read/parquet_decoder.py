"""Decodes a Parquet file in slices of a bounded size.

A few bytes can stand for gigabytes: a dictionary or a shared prefix repeats a long text, and a run repeats a
list's element. So sizes are estimated from the footer where possible, and counted as the rows are decoded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from apps.engine.errors import StepError
from apps.engine.formats.read.source import (
    MAX_COLUMNS,
    MAX_DECOMPRESSED_BYTES,
    MAX_ROW_CHARACTERS,
    SourceFile,
    check_decompressed_size,
    refuse_wide,
)
from apps.engine.values.json_text import MAX_NESTING
from apps.engine.values.nested import list_children

BATCH_CELLS = 200_000
BATCH_BYTES = 4_000_000
# The most that one decoded batch may take, if every value has the greatest possible length.
WORST_BYTES = 16_000_000
MIN_DELTA_ROWS = 8
MAX_JOINED = 250
LONG_LIST = 100
PROBE_ROWS = 100
# Real tables repeat their strings far more than the ratio for gzip allows.
MAX_DECODED_RATIO = 2_000
# The size that a list element counts as, which allows a million elements in a row.
ELEMENT_BYTES = 8
# Each row's start takes a few bytes to store, so only enormous rows have more elements per byte than this.
MAX_ELEMENTS_PER_BYTE = 1_000

_TEXT_TYPES = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())

Decoded = tuple[pa.RecordBatch, pa.RecordBatch | None]
# A batch of rows, and a second copy of its INT96 timestamp columns in microseconds.
Slice = tuple[pa.RecordBatch, Mapping[str, pa.Array]]


def refuse_long_value(path: str) -> StepError:
    return StepError(
        "row_too_long",
        f"A value in {path} is longer than the limit of {MAX_ROW_CHARACTERS:,} bytes, or of "
        f"{MAX_ROW_CHARACTERS // ELEMENT_BYTES:,} elements. Leave its column out with `exclude`.",
    )


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise StepError("unreadable_file", f"{path} cannot be read: {error.strerror}.") from None
        said = str(error).lower()
        if "deep" in said:
            raise _refuse_deep(path) from None
        if isinstance(error, NotImplementedError) or any(
            word in said for word in ("support", "implemented", "crypt")
        ):
            raise StepError(
                "unsupported_file",
                f"{path} uses encryption, a compression or a type that is not supported. Write it again "
                "without encryption, with Snappy or Zstandard, and with standard types.",
            ) from None
        message = f"{path} is not a Parquet file that can be read. Check that it was copied whole."
        raise StepError("damaged_file", f"{message} Set `format` if it is something else.") from None


def _refuse_deep(path: str) -> StepError:
    message = f"{path} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
    return StepError("too_deep", message)


class Decoder:
    def __init__(self, stream: BinaryIO, file: SourceFile) -> None:
        self._stream, self._file = stream, file
        with _reading(file.path):
            self._metadata = pq.read_metadata(stream)
            if self._metadata.num_columns > MAX_COLUMNS:
                raise refuse_wide(file.path)
            # A leaf is a column as it is stored. A nested field has one or more.
            self._leaves = list(self._metadata.schema)
            if any(leaf.max_definition_level > MAX_NESTING for leaf in self._leaves):
                raise _refuse_deep(file.path)
            reader = self._open()
            self.schema: pa.Schema = reader.schema_arrow
            self._field_names: list[str] = [path[0] for path in reader.column_paths]

    def read(self, names: Sequence[str]) -> Iterator[Slice]:
        leaves = self._find_leaves(names)
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = [group.column(leaf) for group in groups for leaf in leaves]
        check_decompressed_size(sum(chunk.total_uncompressed_size for chunk in chunks), self._file)
        self._check_decoded(sum(chunk.num_values for chunk in chunks))
        allowed = self._file.count_allowed_bytes(MAX_DECODED_RATIO)
        left, total, is_measured = self._metadata.num_rows, 0, False
        for rows, coarse, size in self._decode(names):
            left, total = left - len(rows), total + size
            if not is_measured and total + left * size / len(rows) > allowed:
                # Decoding alone reaches the limit in a small part of the time that loading would take.
                for _ in self._decode(names):
                    pass
                is_measured = True
            yield from self._split(rows, coarse, size)

    def _check_decoded(self, size: int) -> None:
        check_decompressed_size(size, self._file, ratio=MAX_DECODED_RATIO)

    def _find_leaves(self, names: Sequence[str]) -> list[int]:
        wanted = set(names)
        return [leaf for leaf, name in enumerate(self._field_names) if name in wanted]

    def _open(
        self, dictionaries: Sequence[int] = (), int96_unit: str = "ns", *, extensions: bool = True
    ) -> Any:
        return pq.ParquetFile(
            self._stream,
            metadata=self._metadata,
            read_dictionary=dictionaries,
            coerce_int96_timestamp_unit=int96_unit,
            arrow_extensions_enabled=extensions,
            buffer_size=65_536,
            pre_buffer=False,
        ).reader

    def _decode(self, names: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Mapping[str, pa.Array], int]]:
        """Yield batches with their sizes. Repeated strings stay dictionary-encoded where that is cheap."""
        leaves = self._find_leaves(names)
        int96 = self._find_leaves(
            [self._field_names[at] for at in leaves if self._leaves[at].physical_type == "INT96"]
        )
        total = 0
        with _reading(self._file.path):
            for group in range(self._metadata.num_row_groups):
                if not self._metadata.row_group(group).num_rows:
                    continue
                count, dictionaries = self._plan(group, leaves)
                batches = self._open(dictionaries).iter_batches(count, [group], leaves, use_threads=False)
                again = (
                    self._open(dictionaries, "us").iter_batches(count, [group], int96, use_threads=False)
                    if int96
                    else repeat(None)
                )
                pairs = zip(batches, again, strict=False)
                for rows, coarse in _gather(pairs, BATCH_CELLS // max(len(leaves), 10)):
                    self._file.check()
                    size = sum(map(_measure, rows.columns))
                    self._check_decoded(total := total + size)
                    yield rows, {name: coarse[name] for name in coarse.schema.names} if coarse else {}, size

    def _plan(self, group: int, leaves: Sequence[int]) -> tuple[int, list[int]]:
        """Return how many of a group's rows to decode at a time, and the leaves to keep as dictionaries."""
        stored = self._metadata.row_group(group)
        count = BATCH_CELLS // max(len(leaves), 10)
        dictionaries = []
        usual = worst = delta = 0
        for leaf in leaves:
            chunk, column = stored.column(leaf), self._leaves[leaf]
            size, elements = chunk.total_uncompressed_size, chunk.num_values - stored.num_rows
            least = max(size, elements * ELEMENT_BYTES, chunk.num_values * column.length)
            if least > stored.num_rows * (MAX_ROW_CHARACTERS + 1000) or elements > max(
                MAX_ROW_CHARACTERS // ELEMENT_BYTES, MAX_ELEMENTS_PER_BYTE * size
            ):
                raise refuse_long_value(self._file.path)
            usual += least
            if chunk.physical_type != "BYTE_ARRAY" or column.logical_type.type == "DECIMAL":
                continue
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                delta += size * chunk.num_values
                self._check_delta_lists(chunk, chunk.num_values // stored.num_rows)
            elif not any("DICTIONARY" in encoding for encoding in chunk.encodings):
                continue
            elif size < WORST_BYTES and self._can_be_dictionary(leaf, chunk):
                dictionaries.append(leaf)
            else:
                worst += self._find_longest(group, leaf, chunk) * chunk.num_values
        for size, room in ((usual, BATCH_BYTES), (worst, WORST_BYTES)):
            count = min(count, room * stored.num_rows // max(size, 1))
        count = min(count, max(MIN_DELTA_ROWS, WORST_BYTES * stored.num_rows // max(delta, 1)))
        return max(count, 1), dictionaries

    def _check_delta_lists(self, chunk: pq.ColumnChunkMetaData, row_length: int) -> None:
        """Refuse delta-encoded lists that could be too large, since a row is always decoded whole.

        Writers omit a chunk's minimum and maximum if these values are long.
        """
        may_be_long = not (chunk.statistics and chunk.statistics.has_min_max)
        worst = row_length * chunk.total_uncompressed_size
        if may_be_long and row_length >= LONG_LIST and worst > MAX_DECOMPRESSED_BYTES:
            raise StepError(
                "unsupported_file",
                f"The lists in {chunk.path_in_schema} of {self._file.path} could expand past the limit of "
                f"{MAX_DECOMPRESSED_BYTES:,} bytes a row. Write them without the DELTA_BYTE_ARRAY encoding.",
            )

    def _can_be_dictionary(self, leaf: int, chunk: pq.ColumnChunkMetaData) -> bool:
        is_plain = self._leaves[leaf].logical_type.type in ("STRING", "NONE")
        return is_plain and "DELTA_LENGTH_BYTE_ARRAY" not in chunk.encodings

    def _find_longest(self, group: int, leaf: int, chunk: pq.ColumnChunkMetaData) -> int:
        """Return the length of the longest string in a column chunk's dictionary."""
        for batch in self._open([leaf], extensions=False).iter_batches(
            PROBE_ROWS, [group], [leaf], use_threads=False
        ):
            [values] = batch.columns
            while children := list_children(values):
                values = children[0]
            if not pa.types.is_dictionary(values.type):
                return int(chunk.total_uncompressed_size)
            if len(values.dictionary):
                if (longest := int(pc.max(pc.binary_length(values.dictionary)).as_py())) > MAX_ROW_CHARACTERS:
                    raise refuse_long_value(self._file.path)
                return longest
        return 0

    def _split(self, rows: pa.RecordBatch, coarse: Mapping[str, pa.Array], size: int) -> Iterator[Slice]:
        if len(rows) == 1 and any(_measure(column) > MAX_ROW_CHARACTERS + 1 for column in rows.columns):
            raise refuse_long_value(self._file.path)
        if len(rows) == 1 or size <= 2 * BATCH_BYTES:
            yield rows, coarse
            return
        for half in (slice(len(rows) // 2), slice(len(rows) // 2, None)):
            some = {name: values[half] for name, values in coarse.items()}
            yield from self._split(rows[half], some, sum(map(_measure, rows[half].columns)))


def _measure(values: pa.Array) -> int:
    """Estimate the values' total length as text, without decoding any. A short value counts as one byte."""
    if isinstance(values, pa.ExtensionArray):
        return _measure(values.storage)
    if pa.types.is_struct(values.type):
        names = sum(len(field.name) for field in values.type)
        return len(values) * names + sum(map(_measure, values.flatten()))
    if children := list_children(values):
        return len(values) + len(children[0]) * (ELEMENT_BYTES - 1) + _measure(children[0])
    texts = values.dictionary if pa.types.is_dictionary(values.type) else values
    if texts.type in (pa.string_view(), pa.binary_view()):
        return int(values.nbytes)
    if texts.type not in _TEXT_TYPES and not pa.types.is_fixed_size_binary(texts.type):
        return len(values)
    lengths = pc.binary_length(texts)
    return len(values) + int(
        pc.sum(lengths if texts is values else lengths.take(values.indices)).as_py() or 0
    )


def _gather(pairs: Iterator[Decoded], wanted: int) -> Iterator[Decoded]:
    """Join batches that were decoded a few rows at a time and turned out small."""
    held: list[Decoded] = []
    count = size = 0
    for pair in pairs:
        held.append(pair)
        count, size = count + len(pair[0]), size + pair[0].get_total_buffer_size()
        if 2 * count > wanted or 2 * size > BATCH_BYTES or len(held) >= MAX_JOINED:
            yield _join(held)
            held, count, size = [], 0, 0
    if held:
        yield _join(held)


def _join(pairs: Sequence[Decoded]) -> Decoded:
    if len(pairs) == 1:
        return pairs[0]
    rows, coarse = zip(*pairs, strict=True)
    return pa.concat_batches(rows), pa.concat_batches(coarse) if coarse[0] else None
