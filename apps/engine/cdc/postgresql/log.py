"""Reads the keys that changed from a replication slot, through `pgoutput`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from struct import unpack_from

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import ChangeLog, LoggedTable, LogOptions, Position, Requirement, Retention, Stretch
from apps.engine.connectors.database import TableName
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.errors import StepError, Stopped

DESCRIBE = """
    SELECT c.oid, md5(concat(c.oid, ' ', relfilenode, ' ', (
               SELECT string_agg(concat_ws(' ', attnum, attname, atttypid, atttypmod), ',' ORDER BY attnum)
               FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0))),
           ARRAY(SELECT attname::text FROM pg_index
                 JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY(indkey)
                 WHERE indrelid = c.oid AND indisprimary AND relreplident = 'd' AND relkind = 'r'
                 ORDER BY attnum),
           name
    FROM unnest(:names::text[]) name JOIN pg_class c ON c.oid = to_regclass(name)
"""
PEEK = """
    SELECT data FROM pg_logical_slot_peek_binary_changes(
        :slot, :end::pg_lsn, NULL, 'proto_version', '1', 'publication_names', :publication)
"""


class WriteAheadLog(ChangeLog):
    def __init__(self, source: PostgreSQL, options: LogOptions) -> None:
        self.source, self.side = source, source.side_session
        self.slot, self.publication = options.slot or options.name, options.publication or options.name

    def prepare(self, tables: Sequence[TableName]) -> Position:
        source = self.source
        if not source.query("SELECT 1 FROM pg_publication WHERE pubname = :name", name=self.publication):
            source.execute(f"CREATE PUBLICATION {self.publication}")
        sql = "SELECT schemaname, tablename FROM pg_publication_tables WHERE pubname = :name"
        published = {TableName(*row) for row in source.query(sql, name=self.publication)}
        for table, logged in self._describe(tables).items():
            if logged.key and table not in published:
                source.execute(f"ALTER PUBLICATION {self.publication} ADD TABLE {table.sql}")
        if not self._find_confirmed():
            source.query("SELECT pg_create_logical_replication_slot(:slot, 'pgoutput')", slot=self.slot)
        self._confirmed = self._find_confirmed()
        return str(self._confirmed)

    def _find_confirmed(self) -> int:
        sql = "SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots WHERE slot_name = :slot"
        return next((int(lsn) for (lsn,) in self.source.query(sql, slot=self.slot)), 0)

    def open_snapshot(self, tables: Sequence[TableName]) -> dict[TableName, LoggedTable]:
        [(self._before,)] = self.source.query("SELECT pg_current_wal_flush_lsn() - '0/0'")
        self.source.begin_reading()
        self._logged = self._describe(tables)
        return self._logged

    def _describe(self, tables: Sequence[TableName]) -> dict[TableName, LoggedTable]:
        names = {table.sql: table for table in tables}
        rows = self.source.query(DESCRIBE, names=list(names))
        self._tables = {oid: names[name] for oid, _, _, name in rows}
        return {
            names[name]: LoggedTable(shape, key, "" if key else "it has no key")
            for _, shape, key, name in rows
        }

    def explain_lost(self, position: Position) -> str:
        return "the slot was dropped or moved" if int(position) < self._confirmed else ""

    def read(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> Stretch:
        [(end,)] = self.side.query("SELECT pg_current_wal_flush_lsn()::text")
        names: dict[int, list[str]] = {}
        for (data,) in self.side.query(PEEK, slot=self.slot, end=end, publication=self.publication):
            kind, (oid,) = data[:1], unpack_from("!I", data, 1)
            if kind == b"R":
                rest, names[oid] = data[5:].split(b"\0", 2)[2][3:], []
                while rest:
                    name, rest = rest[1:].split(b"\0", 1)
                    names[oid].append(name.decode())
                    rest = rest[8:]
            elif kind in b"IUD" and (table := self._tables.get(oid)) in starts:
                at = 5
                while at < len(data):
                    row, at = {}, at + 3
                    for column in names[oid]:
                        size = unpack_from("!I", data, at + 1)[0] + 4 if data[at] == ord("t") else 0
                        row[column], at = data[at + 5 : at + 1 + size].decode(), at + 1 + size
                    changes.add(table, [tuple(row[name] for name in self._logged[table].key)])
        return Stretch(str(self._before))

    def check_snapshot(self, tables: Sequence[TableName]) -> None:
        return

    def confirm(self, position: Position) -> None:
        with suppress(StepError, Stopped):
            self.source.execute("ROLLBACK")
            lsn = f"{int(position) >> 32:X}/{int(position) & 0xFFFFFFFF:X}"
            self.source.query(
                "SELECT pg_replication_slot_advance(:slot, :lsn::pg_lsn)", slot=self.slot, lsn=lsn
            )

    def list_requirements(self, tables: Sequence[TableName] = ()) -> list[Requirement]:
        if self.source.query("SELECT 1 WHERE current_setting('wal_level') = 'logical'"):
            return []
        return [
            Requirement(
                "wal_level is not logical.",
                "ALTER SYSTEM SET wal_level = logical;",
                "Then restart the server.",
            )
        ]

    def measure(self) -> Retention | None:
        sql = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots WHERE slot_name = :slot"
        return next(
            (Retention(self.slot, int(size or 0)) for (size,) in self.source.query(sql, slot=self.slot)), None
        )

    def release(self) -> None:
        sql = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = :slot"
        self.source.query(sql, slot=self.slot)
        self.source.execute(f"DROP PUBLICATION IF EXISTS {self.publication}")
