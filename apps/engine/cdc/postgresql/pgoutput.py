"""Picks the keys out of the messages of `pgoutput`, in version 1 of its protocol.

The messages come as the rows of a binary COPY, so each follows a field count and its length.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from struct import Struct, unpack_from

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.postgresql.positions import NO_COMMIT, Commit, Snapshot
from apps.engine.connectors.database import TableName

BEGIN, RELATION, TRUNCATE, INSERT, UPDATE, DELETE = KINDS = b"BRTIUD"
ROW_KINDS = frozenset((INSERT, UPDATE, DELETE))
NEW, TEXT = b"Nt"
FRAME_BYTES = 6
# A frame's length, and the start of a row's message: its kind and relation, whether the old or the new row
# follows, and the form and the length of that row's first value.
HEAD = Struct("!2xIBIB2xBI")
read_length = Struct("!I").unpack_from
read_begin = Struct("!xQqI").unpack_from


@dataclass
class _Layout:
    """Where one table's key is in the rows of one relation."""

    table: TableName
    places: Sequence[int]  # empty if the rows do not give it
    values: list[bytes] = field(default_factory=list)  # of the keys found so far, one after another


class Decoder:
    def __init__(
        self,
        tables: Mapping[int, Mapping[TableName, Sequence[str]]],
        wanted: Collection[TableName],
        snapshot: Snapshot,
        changes: ChangedKeys,
        applied: int = 0,
        expected: Collection[Commit] = (),
    ) -> None:
        """`tables` has, by the OID of a relation, the tables that hold its rows, with their keys.

        Keys are collected for the `wanted` tables, from transactions that committed after the LSN `applied`.
        """
        self.tables, self.wanted, self.snapshot, self.changes = tables, wanted, snapshot, changes
        self.applied = applied
        self.unseen = set(expected)
        self.first_lacking = 0  # the LSN of the first commit that the snapshot lacks
        self.transactions = 0
        self.first = self.last = NO_COMMIT  # `last` is before `first_lacking`
        self._layouts: dict[int, list[_Layout]] = {}
        self._leading: dict[int, list[bytes]] = {}  # `values`, where the key is just the first column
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
                    else:
                        for layout in layouts[oid]:
                            self._read_row(layout, data, at + 14, kind == UPDATE and part != NEW)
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

    def _read_row(self, layout: _Layout, data: bytes, at: int, has_both: bool) -> None:
        """Add the key of the row whose values start at an offset and, if `has_both`, of the new one after."""
        if not (places := layout.places):
            self.changes.add_all(layout.table, "the log does not give the keys of its changed rows")
            return
        needed = max(places) + 1
        row, end = _read_values(data, at, int.from_bytes(data[at - 2 : at]) if has_both else needed)
        key = [row[place] for place in places]
        if has_both:
            new, _ = _read_values(data, end + 3, needed)
            # A long value that the update has left alone is not repeated.
            key += [row[place] if new[place] is None else new[place] for place in places]
        if None in key:
            self.changes.add_all(layout.table, "the log lacks the key of a changed row")
        else:
            layout.values += key  # type: ignore[arg-type]

    def _truncate(self, oids: Sequence[int]) -> None:
        for table in (table for oid in oids for table in self.tables.get(oid, ())):
            if not self._is_counted:
                self._count()
            if table in self.wanted:
                self.changes.add_all(table, "it was truncated")

    def _flush(self, oid: int) -> None:
        for layout in self._layouts.get(oid, ()):
            if layout.values:
                texts = map(bytes.decode, layout.values)
                self.changes.add(layout.table, list(zip(*[texts] * len(layout.places), strict=True)))
                layout.values.clear()


def _read_values(data: bytes, at: int, count: int) -> tuple[list[bytes | None], int]:
    """Return a row's first values, with None for those that are NULL or left out, and where they end."""
    values: list[bytes | None] = []
    for _ in range(count):
        if data[at] == TEXT:
            start = at + 5
            at = start + read_length(data, at + 1)[0]
            values.append(data[start:at])
        else:
            at += 1
            values.append(None)
    return values, at
