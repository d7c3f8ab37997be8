"""Makes a table of JSON records. Every key that any record has is a column."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa

from apps.engine.columns import Column, Kind, Reject, fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.source import (
    MAX_COLUMNS,
    CellBatch,
    Origin,
    ParsedFile,
    SourceFile,
    group_rows,
    refuse_changed,
    refuse_wide,
)
from apps.engine.formats.read.source import JsonObject as JsonObject
from apps.engine.formats.read.source import Record as Record
from apps.engine.formats.read.value_formats.numbers import shows_fractions

MAX_NESTING = 100
MAX_KEY_VARIANTS = 10 * MAX_COLUMNS
SAMPLE_RECORDS = 100
UNNAMED = "(no name)"


fold_key = lru_cache(maxsize=4 * MAX_COLUMNS)(fold_name)
_quote = json.JSONEncoder(ensure_ascii=False).encode


def dump(value: Any) -> str:
    if isinstance(value, JsonObject):
        return "{" + ", ".join(f"{_quote(key)}: {dump(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dump, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f") if value.is_finite() and abs(value.adjusted()) < 40 else str(value)
    return str(value) if type(value) is int else _quote(value)


def free_names(record: JsonObject, taken: Collection[str]) -> list[tuple[str, Any]]:
    """Return the members, with an underscore after each key whose folded name is taken by an added column."""
    return [(f"{key}_", value) if fold_key(key) in taken else (key, value) for key, value in record]


def check_record(value: Any, path: str, line: int) -> JsonObject | Reject:
    if not isinstance(value, JsonObject):
        reason = "The record is not a JSON object with named values."
        return Reject("not_a_record", reason, "", dump(value), path, line)
    if len(value) > MAX_COLUMNS:
        raise refuse_wide(path)
    return value


@dataclass
class _KeyScan:
    types: dict[str, set[type]] = field(default_factory=dict)  # of the values under each key as written
    alike: set[str] = field(default_factory=set)  # the folded keys that some record has in two letter cases
    has_decimal_commas: bool = False
    objects: set[str] = field(default_factory=set)  # that were flattened


def parse_records(
    file: SourceFile, options: FileOptions, variant: object, read_nested: Callable[[], Iterator[Record]]
) -> ParsedFile:
    """Return the records as a table. `variant` identifies the options that the records depend on."""
    flattener = Flattener(options, file.path) if options.flatten else None

    def read() -> Iterator[Record]:
        return _flatten(read_nested(), flattener) if flattener else read_nested()

    def refuse() -> StepError:
        return flattener.refuse_wide() if flattener else refuse_wide(file.path)

    if (variant := (variant, options.flatten, options.hints.whole)) not in file.scans:
        file.scans[variant] = _scan_keys(read(), file.path, refuse)
        file.scans[variant].objects = flattener.objects if flattener else set()
    scan: _KeyScan = file.scans[variant]
    first_names: dict[str, str] = {}
    named: dict[str, str] = {}  # the column for each key as written
    types: dict[str, set[type]] = {}
    for key, seen in scan.types.items():
        name = key.strip() or UNNAMED
        if fold_key(key) not in scan.alike and fold_key(key) not in file.case_sensitive:
            name = first_names.setdefault(fold_key(key), name)
        named[key] = name
        types.setdefault(name, set()).update(seen)
    if len(types) > MAX_COLUMNS:
        raise refuse()
    columns = {name: Column(name, Kind.BOOLEAN) for name, seen in types.items() if seen == {bool}}
    columns |= {name: Column(name, Kind.JSON) for name, seen in types.items() if seen & {JsonObject, list}}
    nested = [name in columns and columns[name].kind is Kind.JSON for name in types]
    indexes = {name: index for index, name in enumerate(types)}
    places = {key: indexes[name] for key, name in named.items()}

    def make_batches() -> Iterator[CellBatch]:
        for held in group_rows(read(), len(types), lambda record: record[1]):
            yield _make_batch(held, list(types), places, nested, file.path)

    return ParsedFile(
        list(types),
        make_batches(),
        suggests_decimal_comma=scan.has_decimal_commas,
        columns=columns,
        quoted=[name for name, seen in types.items() if seen == {str}],
        blank={name for name, seen in types.items() if not seen},
        objects=scan.objects,
        sparse=True,
    )


def _flatten(records: Iterator[Record], flattener: Flattener) -> Iterator[Record]:
    for line, size, record in records:
        yield line, size, record if isinstance(record, Reject) else flattener.flatten(record)


def _scan_keys(records: Iterator[Record], path: str, refuse_width: Callable[[], StepError]) -> _KeyScan:
    scan, first_bad = _KeyScan(), None
    having: set[str] = set()
    for index, (_, _, record) in enumerate(records):
        if isinstance(record, Reject):
            first_bad = first_bad or record
            continue
        for key, value in record:
            if key not in scan.types:
                scan.types[key] = set()
            if value is not None and value != "":
                scan.types[key].add(type(value))
        having.update(folded := {fold_key(key) for key, _ in record})
        if len(folded) < len(record):
            variants = Counter(map(fold_key, {key.strip() for key, _ in record}))
            scan.alike.update(key for key, count in variants.items() if count > 1)
        if index < SAMPLE_RECORDS:
            texts = (value for _, value in record if type(value) is str)
            scan.has_decimal_commas |= shows_fractions(texts, ",")
        if len(having) > MAX_COLUMNS or len(scan.types) > MAX_KEY_VARIANTS:
            raise refuse_width()
    if first_bad and not having:
        message = f"No record of {path} can be read. See line {first_bad.line}: {first_bad.reason}"
        raise StepError(first_bad.code, message)
    return scan


def _make_batch(
    held: Sequence[Record], names: Sequence[str], places: Mapping[str, int], nested: Sequence[bool], path: str
) -> CellBatch:
    good = [(line, record) for line, _, record in held if isinstance(record, JsonObject)]
    texts: list[list[str | None]] = [[None] * len(good) for _ in names]
    origins = [[Origin.WRITTEN] * len(good) for _ in names]
    exact = Origin.EXACT
    for row, (_, record) in enumerate(good):
        filled = set()
        for key, value in record:
            if (place := places.get(key)) is None:
                raise refuse_changed(path)
            if place in filled:
                texts[place][row], origins[place][row] = dump(value), Origin.REPEATED_KEY
            elif type(value) is str and not nested[place]:
                texts[place][row] = value
            elif value is not None:
                texts[place][row] = text = dump(value)
                # NaN is not valid JSON, but Python writes it for a missing number.
                if text != "NaN":
                    origins[place][row] = exact
            filled.add(place)
    return CellBatch(
        pa.record_batch([pa.array(column, pa.string()) for column in texts], names=names),
        pa.array([line for line, _ in good], pa.int64()),
        path,
        tuple(record for _, _, record in held if isinstance(record, Reject)),
        origins=pa.record_batch([pa.array(column, pa.int8()) for column in origins], names=names),
    )
