"""Keeps a stream's records in a temporary file, since their columns are known only once the tap has ended."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, Reject
from apps.engine.errors import StepError
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.records import JsonObject, dump
from apps.engine.formats.read.source import BATCH_CELLS, BATCH_CHARACTERS, MAX_COLUMNS, refuse_wide
from apps.engine.formats.read.spool import BatchFile
from apps.engine.values.arrays import map_distinct

JSON_TYPES = {str: "string", int: "integer", Decimal: "number", bool: "boolean", list: "array"}


@dataclass(frozen=True)
class Records(Batch):
    """Records with the fields that any of them has. `lines` numbers them."""

    plain: frozenset[str] = frozenset()  # the fields that hold only strings. The others are kept as JSON.

    def read(self, columns: Sequence[Column]) -> Batch:
        """Return these fields as the tap wrote them. Only in a JSON column does a string have quotes."""
        arrays = [self._read_field(column.name, column.kind is Kind.JSON) for column in columns]
        data = pa.record_batch(arrays, [one.name for one in columns]) if columns else self.data.select([])
        return Batch(data, self.lines, rejects=self.rejects)

    def _read_field(self, name: str, as_json: bool) -> pa.StringArray:
        if name not in self.data.schema.names:
            return pa.nulls(len(self.lines), pa.string())
        values = self.data[name]
        if name in self.plain:
            return map_distinct(values, dump) if as_json else values
        if as_json or not pc.starts_with(values, '"').true_count:
            return values
        return map_distinct(values, lambda text: json.loads(text) if text[0] == '"' else text)


class RecordSpool:
    def __init__(self, stream: str, flattener: Flattener | None = None) -> None:
        self.stream, self.flattener = stream, flattener
        self.count = 0
        self.types: dict[str, set[str]] = {}  # each field that has come, with the JSON types of its values
        self._file = BatchFile()
        self._versions: list[str | None] = []  # of each batch
        self._superseded: set[int] = set()  # the batches that a later version has replaced
        self._version: str | None = None
        self._held: dict[int, dict[str, Any]] = {}
        self._rejects: list[Reject] = []
        self._size = self._width = 0

    def add(self, value: Any, size: int, version: str | None) -> None:
        if isinstance(record := self._read_record(value), Reject):
            self.reject(record)
            return
        if version != self._version:
            self.flush()
            self._version = version
        self.count += 1
        self._held[self.count] = record
        self._grow(size, len(record))

    def _read_record(self, value: Any) -> dict[str, Any] | Reject:
        if not isinstance(value, JsonObject):
            reason = "The record is not a JSON object with named values."
            return Reject("not_a_record", reason, "", dump(value))
        members = self.flattener.flatten(value) if self.flattener else value
        if len(record := dict(members)) < len(members):
            return Reject("repeated_key", "The record has two values under one name.", "", dump(value))
        return record

    def refuse_wide(self) -> StepError:
        return self.flattener.refuse_wide() if self.flattener else refuse_wide(self.stream)

    def reject(self, reject: Reject) -> None:
        self.count += 1
        self._rejects.append(replace(reject, file="", line=self.count))
        self._grow(len(reject.value or ""), 0)

    def _grow(self, size: int, width: int) -> None:
        self._size += size
        if width > self._width:
            self._width = width
        if self._size > BATCH_CHARACTERS or len(self._held) * self._width >= BATCH_CELLS:
            self.flush()

    def activate(self, version: str) -> None:
        """Replace the records so far that name another version."""
        if version != self._version:
            self.flush()
        others = (number for number, own in enumerate(self._versions) if own not in (None, version))
        self._superseded.update(others)

    def flush(self) -> None:
        if not (self._held or self._rejects):
            return
        records, arrays, plain = self._held.values(), {}, set()
        names = dict.fromkeys(chain.from_iterable(records))
        if len(names.keys() | self.types.keys()) > MAX_COLUMNS:
            raise self.refuse_wide()
        for name in names:
            values = [record.get(name) for record in records]
            types = set(map(type, values)) - {NoneType}
            self.types.setdefault(name, set()).update(JSON_TYPES.get(one, "object") for one in types)
            if types <= {str}:
                plain.add(name)
            else:
                write = str if types == {int} else dump
                values = [None if value is None else write(value) for value in values]
            arrays[name] = pa.array(values, pa.string())
        lines = pa.array(self._held, pa.int64(), size=len(self._held))
        data = pa.record_batch(arrays) if arrays else pa.record_batch([lines], [""]).select([])
        self._file.put(Records(data, lines, rejects=tuple(self._rejects), plain=frozenset(plain)))
        self._versions.append(self._version)
        self._held, self._rejects, self._size, self._width = {}, [], 0, len(self.types)

    def read(self, columns: Sequence[Column]) -> Iterator[Batch]:
        for number in range(len(self._versions)):
            records = self._file.get(number)
            assert isinstance(records, Records)
            batch = records.read(columns)
            if number in self._superseded:
                batch = replace(batch, data=batch.data[:0], lines=batch.lines[:0], skipped=len(batch.lines))
            yield batch

    def close(self) -> None:
        self._file.close()
