"""Keeps a stream's records in a temporary file, since their columns are known only once the tap has ended."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, Reject
from apps.engine.errors import StepError
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.json_records import (
    BATCH_ROWS,
    BLOCK_BYTES,
    Cells,
    Records,
    reject_values,
    split_records,
)
from apps.engine.formats.read.source import MAX_COLUMNS, refuse_wide
from apps.engine.formats.read.spool import BatchFile
from apps.engine.values.arrays import map_distinct
from apps.engine.values.json_items import Type, encode, find_repeats, number_names, read_values
from apps.engine.values.json_marks import Indexes, pack_texts
from apps.engine.values.json_text import quote_all

JSON_TYPES = {
    Type.STRING: "string",
    Type.NAN: "number",
    Type.BOOLEAN: "boolean",
    Type.ARRAY: "array",
    Type.OBJECT: "object",
}


@dataclass(frozen=True)
class FieldBatch(Batch):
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
            return quote_all(values) if as_json else values
        if as_json or not pc.starts_with(values, '"').true_count:
            return values
        return map_distinct(values, lambda text: json.loads(text) if text[0] == '"' else text)


class RecordSpool:
    def __init__(self, stream: str, flattener: Flattener | None = None) -> None:
        self.stream, self.flattener = stream, flattener
        self.count = 0
        self.types: dict[str, set[str]] = {}  # each field that has come, with the JSON types of its values
        self._file = BatchFile[FieldBatch]()
        self._versions: list[str | None] = []  # of each batch
        self._superseded: set[int] = set()  # the batches that a later version has replaced
        self._version: str | None = None
        self._held: dict[int, bytes] = {}
        self._rejects: list[Reject] = []
        self._size = 0

    def add(self, text: bytes, version: str | None) -> None:
        """Take the valid JSON of a record."""
        if version != self._version:
            self.flush()
            self._version = version
        self.count += 1
        self._held[self.count] = text
        self._grow(len(text))

    def refuse_wide(self) -> StepError:
        return self.flattener.refuse_wide() if self.flattener else refuse_wide(self.stream)

    def reject(self, reject: Reject) -> None:
        self.count += 1
        self._rejects.append(replace(reject, file="", line=self.count))
        self._grow(len(reject.value or ""))

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > BLOCK_BYTES or len(self._held) + len(self._rejects) >= BATCH_ROWS:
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
        texts = pack_texts([*self._held.values()])
        block = self._split(texts, np.fromiter(self._held, np.int64), self._rejects)
        self._held, self._rejects, self._size = {}, [], 0
        for records in block.divide(len(block.members.names)):
            self._file.put(self._make_batch(records))
            self._versions.append(self._version)

    def _split(self, texts: pa.StringArray, lines: Indexes, rejects: Sequence[Reject]) -> Records:
        records = split_records(texts, lines, "", rejects)
        members = self.flattener.flatten(records.members) if self.flattener else records.members
        if len(self.types.keys() | members.names) > MAX_COLUMNS:
            raise self.refuse_wide()
        if not len(repeats := find_repeats(members.owners, number_names(members.names).take(members.keys))):
            return replace(records, members=members)
        is_bad = np.isin(lines, records.lines.take(members.owners.take(repeats)))
        reason = "The record has two values under one name."
        bad = reject_values(read_values(texts).pick(is_bad), lines[is_bad], Reject("repeated_key", reason))
        return self._split(texts.filter(pa.array(~is_bad)), lines[~is_bad], [*rejects, *bad])

    def _make_batch(self, records: Records) -> FieldBatch:
        members = records.members
        types: dict[str, set[str]] = {name: set() for name in members.names}
        for name, seen in records.list_types(~members.are(Type.NULL, Type.NUMBER)):
            types[name].add(JSON_TYPES[seen])
        numbers = members.pick(members.are(Type.NUMBER))
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(numbers.texts, "-")).to_numpy(zero_copy_only=False)
        for word, chosen in (("integer", is_whole), ("number", ~is_whole)):
            for key in encode(numbers.keys[chosen])[0]:
                types[members.names[key]].add(word)
        for name, words in types.items():
            self.types.setdefault(name, set()).update(words)
        plain = frozenset(name for name, words in types.items() if words <= {"string"})
        places = {name: place for place, name in enumerate(types)}
        cells = Cells(
            replace(records, members=members.normalize()),
            [places[name] for name in members.names],
            len(places),
        )
        arrays, lines = cells.read_texts([name not in plain for name in types]), pa.array(records.lines)
        data = pa.record_batch(arrays, list(types)) if arrays else pa.record_batch([lines], [""]).select([])
        return FieldBatch(data, lines, rejects=records.rejects, plain=plain)

    def read(self, columns: Sequence[Column]) -> Iterator[Batch]:
        for number in range(len(self._versions)):
            batch = self._file.get(number).read(columns)
            if number in self._superseded:
                batch = replace(batch, data=batch.data[:0], lines=batch.lines[:0], skipped=len(batch.lines))
            yield batch

    def close(self) -> None:
        self._file.close()
