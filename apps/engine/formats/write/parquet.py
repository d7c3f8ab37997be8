"""Writes Parquet. A value that its column's type cannot hold is rejected."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import BinaryIO
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.sql.nested import Nested, find_misfits, from_json
from apps.engine.errors import StepError
from apps.engine.formats.read.parquet_decoder import Decoder
from apps.engine.formats.write.writer import Writer
from apps.engine.load.prefetch import spool
from apps.engine.values.casts import Problem, cast
from apps.engine.values.guessed import find_changed
from apps.engine.values.nested import is_list, map_leaves
from apps.engine.values.numbers import are_finite, measure_decimals
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.typed import MAX_ARROW_PRECISION, arrow_type, column_for, to_arrow

ROW_GROUP_BYTES = 32_000_000
# Spare digits for later appends, in a decimal column whose source states no scale.
SPARE_SCALE = 9
OUT_OF_RANGE = Problem("out_of_range", "The value does not fit the type of the file's column.")

# An array, or else the problems of its values by row index.
Converted = tuple[pa.Array, dict[int, Problem]]


class ParquetWriter(Writer):
    keeps_types = True
    _schema: pa.Schema

    @cached_property
    def _old_schema(self) -> pa.Schema:
        assert self.old
        with self.old.open() as stream:
            return Decoder(stream, self.old).schema

    def list_target_columns(self) -> list[Column | None]:
        if not self.old:
            return [None] * len(self.names)
        for field, place in zip(self._old_schema, self.match(self._old_schema.names), strict=True):
            if place is None and not field.nullable:
                message = f"Column `{field.name}` of {self.path} allows no NULL, and the source lacks it."
                raise StepError("missing_column", f"{message} Add it, or write to a new file.")
        columns = {fold_name(field.name): column_for(field) for field in self._old_schema}
        return [columns[fold_name(name)] for name in self.names]

    def list_json_arrays(self, columns: Sequence[Column]) -> list[str]:
        arrays = [column.name for column in columns if column.element and column.kind is Kind.OTHER]
        return [] if self.old else arrays

    def reject_unfit(self, batches: Iterator[Batch], columns: Sequence[Column]) -> Iterator[Batch]:
        if self.old:
            self._schema = self._old_schema
        else:
            sized, batches = _size_decimals(columns, batches)
            sized, batches = _check_lists(sized, batches)
            self._schema = pa.schema(zip(self.names, map(_choose_type, sized), strict=True))
        places = self.match(self._schema.names)
        return (self._convert(batch, columns, places) for batch in batches)

    def _convert(self, batch: Batch, columns: Sequence[Column], places: Sequence[int | None]) -> Batch:
        arrays = []
        for field, place in zip(self._schema, places, strict=True):
            if place is None:
                arrays.append(pa.nulls(len(batch.lines), field.type))
                continue
            guessed = bool(self.old) and self.names[place] in self.guessed
            array, problems = _make_array(batch.data.column(place), columns[place], field, guessed=guessed)
            if problems:
                errors = RowErrors()
                errors.note(self.names[place], problems, batch.data.column(place))
                return self._convert(errors.remove(batch), columns, places)
            arrays.append(array)
        return replace(batch, data=pa.record_batch(arrays, schema=self._schema), original=batch.source_rows)

    def write(self, stream: BinaryIO, batches: Iterator[Batch], columns: Sequence[Column]) -> None:
        with pq.ParquetWriter(stream, self._schema) as parquet:
            held: list[pa.RecordBatch] = []
            size = 0
            for rows in chain(self._read_old(), (batch.data for batch in batches)):
                held.append(rows)
                if (size := size + rows.nbytes) > ROW_GROUP_BYTES:
                    parquet.write_table(pa.Table.from_batches(held, self._schema))
                    held, size = [], 0
            if held:
                parquet.write_table(pa.Table.from_batches(held, self._schema))

    def write_empty(self, stream: BinaryIO) -> None:
        pq.ParquetWriter(stream, self._old_schema).close()

    def _read_old(self) -> Iterator[pa.RecordBatch]:
        if self.old:
            with self.old.open() as stream:
                for rows, coarse in Decoder(stream, self.old).read(self._schema.names):
                    for name, values in coarse.items():
                        map_leaves(self._check_int96, rows[name], values)
                    yield rows.cast(self._schema)

    def _check_int96(self, nanos: pa.Array, micros: pa.Array) -> pa.Array:
        if (
            nanos.type != micros.type
            and (pc.max(pc.abs(micros.cast(pa.int64()))).as_py() or 0) >= 2**63 // 1000
        ):
            message = (
                f"{self.path} has INT96 timestamps outside the years 1678 to 2261, which an append would"
            )
            raise StepError("unsupported_type", f"{message} change. Write to a new file.")
        return nanos


def _choose_type(column: Column) -> pa.DataType:
    """Return a column's Arrow type. A list of typed elements becomes a list, and any other becomes JSON."""
    if column.kind is not Kind.JSON:
        return arrow_type(column)
    element = column.element
    if not element or element.kind is Kind.OTHER or (element.kind is Kind.DECIMAL and not element.precision):
        return pa.json_()
    inner = _choose_type(element)
    return inner if inner == pa.json_() else pa.list_(inner)


def _check_lists(columns: Sequence[Column], batches: Iterator[Batch]) -> tuple[list[Column], Iterator[Batch]]:
    """Keep an array column as JSON if a value has more dimensions than its database type says."""
    checked = list(columns)

    def find_unsure() -> list[int]:
        return [at for at, one in enumerate(checked) if one.system and pa.types.is_list(_choose_type(one))]

    def check(batch: Batch) -> Batch:
        for at in find_unsure():
            if _make_array(batch.data.column(at), checked[at], pa.field("", _choose_type(checked[at])))[1]:
                checked[at] = replace(checked[at], element=None)
        return batch

    return checked, spool(map(check, batches)) if find_unsure() else batches


def _make_array(
    values: pa.StringArray, source: Column, field: pa.Field, *, guessed: bool = False
) -> Converted:
    if pa.types.is_nested(field.type):
        return _make_nested(values, field)
    target = column_for(field)
    made = cast(values, source, target)
    if guessed and (changed := find_changed(values, made.values, target)):
        return None, changed | made.problems

    def convert(texts: pa.StringArray) -> pa.Array | None:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if target.kind is Kind.UUID:
                return pa.array([text and UUID(text).bytes for text in texts.to_pylist()], field.type)
            return to_arrow(texts, target).cast(field.type)
        return None

    if made.problems or (array := convert(made.values)) is not None:
        return (None if made.problems else array), made.problems
    unfit = [index for index in range(len(values)) if convert(made.values.slice(index, 1)) is None]
    return None, dict.fromkeys(unfit or range(len(values)), OUT_OF_RANGE)


def _make_nested(texts: pa.StringArray, field: pa.Field) -> Converted:
    """Build the lists, maps and structs of a column from JSON."""
    leaves: dict[str, pa.Field] = {}

    def describe(part: pa.Field) -> Nested | Column:
        held, nullable = part.type, part.nullable
        if pa.types.is_struct(held):
            return Nested("struct", list(map(describe, held)), [one.name for one in held], nullable=nullable)
        if pa.types.is_map(held):
            return Nested("map", [describe(held.key_field), describe(held.item_field)], nullable=nullable)
        if is_list(held):
            size = getattr(held, "list_size", None)
            return Nested("list", [describe(held.value_field)], size=size, nullable=nullable)
        leaves[name := str(len(leaves))] = part
        return replace(column_for(part), name=name)

    def make(values: pa.StringArray, column: Column) -> Converted:
        # Under a NULL struct, even a required field has no value.
        return _make_array(values, column, leaves[column.name].with_nullable(True))

    shape = describe(field)
    assert isinstance(shape, Nested)
    if problems := find_misfits(texts, shape, lambda values, column: make(values, column)[1]):
        return None, problems
    built = from_json(texts, shape, lambda values, column: make(values, column)[0])
    try:
        return built.cast(field.type), {}
    except pa.ArrowInvalid:
        # Only this slower way fills in the required fields of a NULL struct.
        return pa.array(built.to_pylist(), field.type), {}


def _size_decimals(
    columns: Sequence[Column], batches: Iterator[Batch]
) -> tuple[list[Column], Iterator[Batch]]:
    """Measure the decimal columns whose source states no precision, since Parquet needs it in advance."""
    digits = {
        i: (1, 0) for i, column in enumerate(columns) if column.kind is Kind.DECIMAL and not column.precision
    }

    def measure(batch: Batch) -> Batch:
        for index, (whole, scale) in digits.items():
            values = batch.data.column(index)
            longest = list(measure_decimals(values))
            if not are_finite(values):
                longest[0] = MAX_ARROW_PRECISION + 1  # NaN and infinity fit only in text
            digits[index] = max(whole, longest[0]), max(scale, longest[1])
        return batch

    if digits:
        batches = spool(map(measure, batches))
    sized = list(columns)
    for index, (whole, scale) in digits.items():
        precision = 38 if whole + scale <= 38 else max(whole + scale, MAX_ARROW_PRECISION)
        sized[index] = replace(
            columns[index], precision=precision, scale=max(scale, min(SPARE_SCALE, precision - whole))
        )
    return sized, batches
