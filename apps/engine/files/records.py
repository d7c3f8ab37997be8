"""Makes a table of JSON records. Every key that any record has is a column."""

import json
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa

from apps.engine.columns import Column, Kind, Reject, fold_name
from apps.engine.errors import StepError
from apps.engine.files.source import EXACT, MAX_COLUMNS, WRITTEN, CellBatch, Sheet, SourceFile, refuse_wide
from apps.engine.files.spellings.numbers import shows_fractions

MAX_NESTING = 100
SAMPLE_RECORDS = 100
UNNAMED = "(no name)"
BATCH_CELLS = 100_000
BATCH_CHARACTERS = 2_000_000


class Members(list[tuple[str, Any]]):
    """A JSON object. A dict would silently drop one of two members with the same key."""


# The line on which a record starts, roughly how long it is, and the record or why there is none.
Record = tuple[int, int, Members | Reject]
_fold = lru_cache(maxsize=4 * MAX_COLUMNS)(fold_name)
_quote = json.JSONEncoder(ensure_ascii=False).encode


def dump(value: Any) -> str:
    if isinstance(value, Members):
        return "{" + ", ".join(f"{_quote(key)}: {dump(item)}" for key, item in value) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(dump, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f") if value.is_finite() and abs(value.adjusted()) < 40 else str(value)
    return str(value) if type(value) is int else _quote(value)


def check_record(value: Any, path: str, line: int) -> Members | Reject:
    if not isinstance(value, Members):
        reason = "The record is not a JSON object with named values."
        return Reject("not_a_record", reason, "", dump(value), path, line)
    if len(value) > MAX_COLUMNS:
        raise refuse_wide(path)
    if len({_fold(key) for key, _ in value}) < len(value):
        reason = "The record has the same key twice, if letter case is ignored."
        return Reject("repeated_key", reason, "", dump(value), path, line)
    return value


def make_sheet(file: SourceFile, variant: object, read: Callable[[], Iterator[Record]]) -> Sheet:
    """`variant` stands for the options on which the records depend."""
    if variant not in file.surveys:
        file.surveys[variant] = _survey(read(), file.path)
    types, hints_decimal_comma = file.surveys[variant]
    columns = {name: Column(name, Kind.BOOLEAN) for name, seen in types.items() if seen == {bool}}
    columns |= {name: Column(name, Kind.JSON) for name, seen in types.items() if seen & {Members, list}}
    nested = [name in columns and columns[name].kind is Kind.JSON for name in types]
    return Sheet(
        list(types),
        _make_batches(read, list(types), nested, file.path),
        hints_decimal_comma=hints_decimal_comma,
        columns=columns,
        quoted=[name for name, seen in types.items() if seen == {str}],
        sparse=True,
    )


def _survey(records: Iterator[Record], path: str) -> tuple[dict[str, set[type]], bool]:
    """Each key in its first spelling, with the types of its values; and whether decimal commas show."""
    found: dict[str, tuple[str, set[type]]] = {}
    first_bad, has_commas = None, False
    for index, (_, _, record) in enumerate(records):
        if isinstance(record, Reject):
            first_bad = first_bad or record
            continue
        for key, value in record:
            if (folded := _fold(key)) not in found:
                found[folded] = key.strip() or UNNAMED, set()
            if value is not None and value != "":
                found[folded][1].add(type(value))
        if index < SAMPLE_RECORDS:
            has_commas |= shows_fractions((value for _, value in record if type(value) is str), ",")
        if len(found) > MAX_COLUMNS:
            raise refuse_wide(path)
    if first_bad and not found:
        message = f"No record of {path} can be read. See line {first_bad.line}: {first_bad.reason}"
        raise StepError(first_bad.code, message)
    return dict(found.values()), has_commas


def _make_batches(
    read: Callable[[], Iterator[Record]], names: Sequence[str], nested: Sequence[bool], path: str
) -> Iterator[CellBatch]:
    held: list[Record] = []
    size = 0
    for record in read():
        held.append(record)
        size += record[1]
        if size > BATCH_CHARACTERS or len(held) * max(len(names), 10) > BATCH_CELLS:
            yield _make_batch(held, names, nested, path)
            held, size = [], 0
    if held:
        yield _make_batch(held, names, nested, path)


def _make_batch(held: Sequence[Record], names: Sequence[str], nested: Sequence[bool], path: str) -> CellBatch:
    good = [(line, record) for line, _, record in held if isinstance(record, Members)]
    places: dict[str, int | None] = {fold_name(name): index for index, name in enumerate(names)}
    places.setdefault("", places.get(UNNAMED))
    texts: list[list[str | None]] = [[None] * len(good) for _ in names]
    origins = [[WRITTEN] * len(good) for _ in names]
    for row, (_, record) in enumerate(good):
        for key, value in record:
            if (place := places.get(_fold(key))) is None:
                message = f"{path} changed while it was being read. Run again when it is complete."
                raise StepError("file_changed", message, transient=True)
            if type(value) is str and not nested[place]:
                texts[place][row] = value
            elif value is not None:
                texts[place][row], origins[place][row] = dump(value), EXACT
    return CellBatch(
        pa.record_batch([pa.array(column, pa.string()) for column in texts], names=names),
        pa.array([line for line, _ in good], pa.int64()),
        path,
        tuple(record for _, _, record in held if isinstance(record, Reject)),
        origins=pa.record_batch([pa.array(column, pa.int8()) for column in origins], names=names),
    )
