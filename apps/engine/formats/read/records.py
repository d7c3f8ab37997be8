"""Makes a table of JSON records. Every key that any record has is a column."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import pyarrow as pa

from apps.engine.columns import Column, Kind, Reject, fold_name
from apps.engine.errors import StepError
from apps.engine.formats.read.source import MAX_COLUMNS, CellBatch, Origin, Sheet, SourceFile, refuse_wide
from apps.engine.formats.read.value_formats.numbers import shows_fractions

MAX_NESTING = 100
MAX_SPELLINGS = 10 * MAX_COLUMNS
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
    return value


@dataclass
class _Survey:
    types: dict[str, set[type]] = field(default_factory=dict)  # of the values under each spelling of a key
    alike: set[str] = field(default_factory=set)  # the folded keys that some record spells in two ways
    has_decimal_commas: bool = False


def make_sheet(file: SourceFile, variant: object, read: Callable[[], Iterator[Record]]) -> Sheet:
    """`variant` stands for the options on which the records depend."""
    if variant not in file.surveys:
        file.surveys[variant] = _survey(read(), file.path)
    survey: _Survey = file.surveys[variant]
    first_spellings: dict[str, str] = {}
    named: dict[str, str] = {}  # the column for each spelling of a key
    types: dict[str, set[type]] = {}
    for key, seen in survey.types.items():
        name = key.strip() or UNNAMED
        if _fold(key) not in survey.alike and _fold(key) not in file.case_sensitive:
            name = first_spellings.setdefault(_fold(key), name)
        named[key] = name
        types.setdefault(name, set()).update(seen)
    if len(types) > MAX_COLUMNS:
        raise refuse_wide(file.path)
    columns = {name: Column(name, Kind.BOOLEAN) for name, seen in types.items() if seen == {bool}}
    columns |= {name: Column(name, Kind.JSON) for name, seen in types.items() if seen & {Members, list}}
    nested = [name in columns and columns[name].kind is Kind.JSON for name in types]
    indexes = {name: index for index, name in enumerate(types)}
    places = {key: indexes[name] for key, name in named.items()}
    return Sheet(
        list(types),
        (_make_batch(held, list(types), places, nested, file.path) for held in _group(read, len(types))),
        hints_decimal_comma=survey.has_decimal_commas,
        columns=columns,
        quoted=[name for name, seen in types.items() if seen == {str}],
        sparse=True,
    )


def _survey(records: Iterator[Record], path: str) -> _Survey:
    survey, first_bad = _Survey(), None
    having: set[str] = set()
    for index, (_, _, record) in enumerate(records):
        if isinstance(record, Reject):
            first_bad = first_bad or record
            continue
        for key, value in record:
            if key not in survey.types:
                survey.types[key] = set()
            if value is not None and value != "":
                survey.types[key].add(type(value))
        having.update(folded := {_fold(key) for key, _ in record})
        if len(folded) < len(record):
            spellings = Counter(map(_fold, {key.strip() for key, _ in record}))
            survey.alike.update(key for key, count in spellings.items() if count > 1)
        if index < SAMPLE_RECORDS:
            texts = (value for _, value in record if type(value) is str)
            survey.has_decimal_commas |= shows_fractions(texts, ",")
        if len(having) > MAX_COLUMNS or len(survey.types) > MAX_SPELLINGS:
            raise refuse_wide(path)
    if first_bad and not having:
        message = f"No record of {path} can be read. See line {first_bad.line}: {first_bad.reason}"
        raise StepError(first_bad.code, message)
    return survey


def _group(read: Callable[[], Iterator[Record]], width: int) -> Iterator[list[Record]]:
    held: list[Record] = []
    size = 0
    for record in read():
        held.append(record)
        size += record[1]
        if size > BATCH_CHARACTERS or len(held) * max(width, 10) > BATCH_CELLS:
            yield held
            held, size = [], 0
    if held:
        yield held


def _make_batch(
    held: Sequence[Record], names: Sequence[str], places: Mapping[str, int], nested: Sequence[bool], path: str
) -> CellBatch:
    good = [(line, record) for line, _, record in held if isinstance(record, Members)]
    texts: list[list[str | None]] = [[None] * len(good) for _ in names]
    origins = [[Origin.WRITTEN] * len(good) for _ in names]
    exact = Origin.EXACT
    for row, (_, record) in enumerate(good):
        filled = set()
        for key, value in record:
            if (place := places.get(key)) is None:
                message = f"{path} changed while it was being read. Run again when it is complete."
                raise StepError("file_changed", message, transient=True)
            if place in filled:
                texts[place][row], origins[place][row] = dump(value), Origin.REPEATED_KEY
            elif type(value) is str and not nested[place]:
                texts[place][row] = value
            elif value is not None:
                texts[place][row] = text = dump(value)
                # NaN is no JSON, but a word that Python writes for a missing number.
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
