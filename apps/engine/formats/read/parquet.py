"""Parquet files, whose columns have stored types."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.parquet_decoder import Decoder, refuse_long_value
from apps.engine.formats.read.source import (
    MAX_ROW_CHARACTERS,
    CellBatch,
    Log,
    Origin,
    ParsedFile,
    SourceFile,
    open_seekable,
)
from apps.engine.values.arrays import join, matches
from apps.engine.values.nested import map_leaves, pad_fraction
from apps.engine.values.times import format_times
from apps.engine.values.typed import column_for, from_arrow

DATED = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
# From 1678 to 2261, in seconds since 1970: the years that a nanosecond timestamp can hold.
NEAR_SECONDS = range(-9_214_560_000, 9_214_646_400)
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@contextmanager
def open_parquet(file: SourceFile, options: FileOptions, log: Log) -> Iterator[ParsedFile]:
    with open_seekable(file) as stream:
        decoder = Decoder(stream, file)
        columns = {
            field.name: replace(column_for(field), nullable=True, native_type=str(field.type))
            for field in decoder.schema
        }
        if len(columns) < len(decoder.schema):
            raise StepError("repeated_column", f"Two columns of {file.path} have the same name. Rename one.")

        def read(names: Sequence[str], *, unusual_only: bool = False) -> Iterator[CellBatch]:
            # With no column at all, the rows could not be counted.
            chosen = [columns[name] for name in names or list(columns)[:1]]
            return _make_batches(decoder, chosen, file.path, unusual_only=unusual_only)

        yield ParsedFile(
            list(columns),
            read(list(columns)),
            columns=columns,
            read_only=read,
            read_unusual_times=partial(read, unusual_only=True),
        )


def _make_batches(
    decoder: Decoder, columns: Sequence[Column], path: str, *, unusual_only: bool
) -> Iterator[CellBatch]:
    done = 0
    names = [column.name for column in columns]
    for rows, coarse in decoder.read(names):
        done += len(rows)
        near = {name for name in names if _are_near_times(coarse.get(name, rows[name]))}
        if unusual_only and all(name in near and _are_whole_microseconds(rows[name]) for name in names):
            continue
        texts, origins = [], []
        for column in columns:
            try:
                values = _format(rows[column.name], coarse.get(column.name), column)
            except (pa.ArrowException, ValueError, OverflowError):
                raise StepError(
                    "unsupported_type",
                    f"Column `{column.name}` of {path} holds values of type {rows[column.name].type} that "
                    "cannot be read. Leave it out with `exclude`, or write it as text.",
                ) from None
            if (pc.max(pc.binary_length(values)).as_py() or 0) > MAX_ROW_CHARACTERS:
                raise refuse_long_value(path)
            values, marks = _mark_origins(values, column, is_near=column.name in near)
            texts.append(values)
            origins.append(marks)
        lines = pc.cumulative_sum(pa.repeat(1, len(rows)), start=done - len(rows))
        yield CellBatch(pa.record_batch(texts, names), lines, path, origins=pa.record_batch(origins, names))


def _are_near_times(values: pa.Array) -> bool:
    if not pa.types.is_timestamp(values.type):
        return bool(pa.types.is_time64(values.type))
    ends = pc.min_max(values.view(pa.int64())).as_py().values()
    return all((end or 0) // PER_SECOND[values.type.unit] in NEAR_SECONDS for end in ends)


def _are_whole_microseconds(times: pa.Array) -> bool:
    counts = times.view(pa.int64())
    return (
        times.type.unit != "ns"
        or not pc.not_equal(pc.multiply(pc.divide(counts, 1000), 1000), counts).true_count
    )


def _format(values: pa.Array, coarse: pa.Array | None, column: Column) -> pa.StringArray:
    if coarse is not None and column.kind is Kind.JSON:
        values = map_leaves(_format_nested_int96, values, coarse)
    elif coarse is not None:
        return _format_int96(values, coarse)
    return values.cast(pa.string()) if column.kind is Kind.BOOLEAN else from_arrow(values)


def _format_int96(nanos: pa.TimestampArray, micros: pa.TimestampArray) -> pa.StringArray:
    """Format INT96 timestamps. Outside 1677 to 2262 both terms overflow, but their difference is right."""
    rest = pc.subtract(nanos.cast(pa.int64()), pc.multiply(micros.cast(pa.int64()), 1000))
    if not pc.max(rest).as_py():
        return format_times(micros)
    texts = join(micros.cast(pa.string()), pc.ascii_lpad(rest.cast(pa.string()), 3, "0"))
    return pc.ascii_rtrim(pc.ascii_rtrim(texts, "0"), ".")


def _format_nested_int96(nanos: pa.Array, micros: pa.Array) -> pa.Array:
    return nanos if nanos.type == micros.type else pad_fraction(_format_int96(nanos, micros))


def _mark_origins(
    values: pa.StringArray, column: Column, *, is_near: bool
) -> tuple[pa.StringArray, pa.Int8Array]:
    """Mark the values that violate their stated type, since later code trusts that type."""

    def code(origin: Origin) -> pa.Int8Scalar:
        return pa.scalar(origin, pa.int8())

    usual = code(Origin.WRITTEN if column.kind is Kind.TEXT else Origin.EXACT)
    if column.kind in DATED and not is_near and matches(values, r"[1-9]\d{3}-.*").false_count:
        far = pc.or_(pc.invert(matches(values, r"\d{4}-.*")), pc.starts_with(values, "0000"))
        return values, pc.if_else(far.fill_null(False), code(Origin.FAR_DATE), usual)
    try:
        values.validate(full=True)
    except pa.ArrowInvalid:
        raw = values.view(pa.binary())
        shown = pa.array([data and data.decode(errors="replace") for data in raw.to_pylist()], pa.string())
        bad = pc.not_equal(shown.view(pa.binary()), raw).fill_null(False)
        return shown, pc.if_else(bad, code(Origin.NOT_UTF8), usual)
    return values, pa.repeat(usual, len(values))
