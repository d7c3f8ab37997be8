"""Picks the keys out of the messages of `pgoutput`, in version 1 of its protocol.

The messages come as the rows of a binary COPY, so each follows a field count and its length.
"""

from collections.abc import Collection, Mapping, Sequence
from struct import Struct, unpack_from
from typing import cast

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.postgresql.positions import NO_COMMIT, Commit, Snapshot
from apps.engine.connectors.tables import TableName

BEGIN, RELATION, TRUNCATE, INSERT, UPDATE, DELETE = KINDS = b"BRTIUD"
ROW_KINDS = frozenset((INSERT, UPDATE, DELETE))
NEW, TEXT = b"Nt"
FRAME_BYTES = 6
VALUES_OFFSET = FRAME_BYTES + 8
# A frame's length, and the start of a row's message: its kind and relation, whether the old or the new row
# follows, and the form and the length of that row's first value.
HEAD = Struct("!2xIBIB2xBI")
read_length = Struct("!I").unpack_from
read_begin = Struct("!xQqI").unpack_from


class _Layout:
    """Where one table's key is in the rows of one relation, and the keys found there."""

    def __init__(self, table: TableName, places: Sequence[int]) -> None:
        self.table, self.places = table, sorted(places)  # empty if the rows do not give the key
        self.is_key = [place in places for place in range(max(places, default=-1) + 1)]
        self._order = [self.places.index(place) for place in places]  # a partition may have another
        self.values: list[bytes | None] = []  # of one key after another
        self.has_rows = False

    def read_row(self, data: bytes, at: int) -> None:
        """Note the key of the row whose values start at an offset."""
        self.has_rows = True
        for is_key in self.is_key:
            if data[at] == TEXT:
                start = at + 5
                at = start + read_length(data, at + 1)[0]
                if is_key:
                    self.values.append(data[start:at])
            else:
                at += 1
                if is_key:
                    self.values.append(None)

    def read_rows(self, data: bytes, at: int) -> None:
        """Note the keys of an update's old row and of the new one that follows it."""
        self.read_row(data, at)
        for _ in range(int.from_bytes(data[at - 2 : at])):
            at += 5 + read_length(data, at + 1)[0] if data[at] == TEXT else 1
        self.read_row(data, at + 3)
        values, size = self.values, len(self.places)
        for place in range(-size, 0):
            # A long value that the update has left alone is not repeated.
            if values[place] is None:
                values[place] = values[place - size]

    def flush(self, changes: ChangedKeys) -> None:
        values, size = self.values, len(self.places)
        if (self.has_rows and not size) or None in values:
            changes.add_all(self.table, "the log does not give the keys of its changed rows")
        elif values:
            found = cast(list[bytes], values)
            columns = (map(bytes.decode, found[first::size]) for first in self._order)
            changes.add(self.table, list(zip(*columns, strict=True)))
        values.clear()


class Decoder:
    def __init__(
        self,
        tables: Mapping[int, Mapping[TableName, Sequence[str]]],
        wanted: Collection[TableName],
        snapshot: Snapshot,
        changes: ChangedKeys,
        applied: int,
    ) -> None:
        """`tables` has, by the OID of a relation, the tables that hold its rows, with their keys.

        Keys are collected for the `wanted` tables, from transactions that committed after the LSN `applied`.
        """
        self.tables, self.wanted, self.snapshot, self.changes = tables, wanted, snapshot, changes
        self.applied = applied
        self.unseen: set[Commit] = set()  # the caller's to fill. Each is removed when the log gives it.
        self.first_lacking = 0  # the LSN of the first commit that the snapshot lacks
        self.transactions = 0
        self.first = self.last = NO_COMMIT  # `last` is before `first_lacking`
        self._layouts: dict[int, list[_Layout]] = {}
        self._leading: dict[int, list[bytes | None]] = {}  # `values`, where the key is just the first column
        self._commit, self._is_skipped, self._is_counted = NO_COMMIT, False, False

    def feed(self, data: bytes, at: int, end: int) -> None:
        """Read the whole messages between two offsets."""
        data += bytes(HEAD.size)
        read_head, head_bytes, leading, layouts = HEAD.unpack_from, HEAD.size, self._leading, self._layouts
        while at < end:
            size, kind, oid, part, form, length = read_head(data, at)
            if kind in ROW_KINDS:
                if not self._is_skipped and oid in layouts:
                    if not self._is_counted:
                        self._count()
                    if form == TEXT and (part == NEW or kind == DELETE) and oid in leading:
                        leading[oid].append(data[at + head_bytes : at + head_bytes + length])
                    elif part == NEW or kind == DELETE:
                        for layout in layouts[oid]:
                            layout.read_row(data, at + VALUES_OFFSET)
                    else:
                        for layout in layouts[oid]:
                            layout.read_rows(data, at + VALUES_OFFSET)
            elif kind == BEGIN:
                self._begin(*read_begin(data, at + FRAME_BYTES))
            elif kind == RELATION and oid in self.tables:
                self._describe(oid, data[at + FRAME_BYTES + 5 : at + FRAME_BYTES + size])
            elif kind == TRUNCATE and not self._is_skipped:
                self._truncate(unpack_from(f"!{oid}I", data, at + FRAME_BYTES + 6))
            at += FRAME_BYTES + size
        for oid in layouts:
            self._flush(oid)

    def _begin(self, lsn: int, time: int, xid: int) -> None:
        self._commit, self._is_counted = (lsn, time), False
        if self.unseen:
            self.unseen.discard(self._commit)
        if self.snapshot.holds(xid):
            self._is_skipped = lsn <= self.applied
        else:
            self._is_skipped, self.first_lacking = True, self.first_lacking or lsn

    def _count(self) -> None:
        self._is_counted = True
        if not self.transactions:
            self.first = self._commit
        if not self.first_lacking:
            self.last = self._commit
        self.transactions += 1

    def _describe(self, oid: int, message: bytes) -> None:
        """Read a relation's columns. They come before its first row, and again when they may have changed."""
        self._flush(oid)
        at = message.index(0, message.index(0) + 1) + 4
        places, place = {}, 0
        while at < len(message):
            end = message.index(0, at + 1)
            # An old row has values only for the replica identity, whose columns have this flag.
            if message[at] & 1:
                places[message[at + 1 : end].decode()] = place
            at, place = end + 9, place + 1
        layouts = self._layouts[oid] = [
            _Layout(table, [places[name] for name in key] if places.keys() >= set(key) else [])
            for table, key in self.tables[oid].items()
            if table in self.wanted
        ]
        self._leading.pop(oid, None)
        if [layout.places for layout in layouts] == [[0]]:
            self._leading[oid] = layouts[0].values

    def _truncate(self, oids: Sequence[int]) -> None:
        for table in (table for oid in oids for table in self.tables.get(oid, ())):
            if not self._is_counted:
                self._count()
            if table in self.wanted:
                self.changes.add_all(table, "it was truncated")

    def _flush(self, oid: int) -> None:
        for layout in self._layouts.get(oid, ()):
            layout.flush(self.changes)
