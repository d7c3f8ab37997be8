from contextlib import contextmanager
from uuid import uuid4

import pytest

from apps.engine.cdc import open_log
from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import LogOptions
from apps.engine.connectors import connect_database
from apps.engine.connectors.tables import TableName
from apps.engine.monitor import Monitor


class Reader:
    """Follows a log as a run does, with no target. It keeps one session, which saves the tests time."""

    def __init__(self, store, tables, **options):
        self.store, self.tables = store, tables.split()
        self.options = LogOptions(f"towpath_{uuid4().hex[:20]}", **options)
        self.monitor = Monitor()
        self.source = connect_database(store.endpoint, self.monitor)
        self.position, self.shapes = None, {}

    @property
    def names(self):
        return [TableName("public", table) for table in self.tables]

    @property
    def log(self):
        return open_log(self.source, self.options)

    @contextmanager
    def snapshot(self):
        log = self.log
        start = log.prepare(self.names, [] if self.position else self.names)
        self.position = self.position or start
        self.logged = {name.name: one for name, one in log.open_snapshot(self.names).items()}
        try:
            yield log
        finally:
            self.source.roll_back()

    def read(self, log, *, confirm=True):
        """Return by table its keys, or why all of it is compared. For a lost position, return why."""
        with ChangedKeys() as changes:
            changes.lose(log.explain_lost(self.position))
            found = {
                table: "altered"
                for table, logged in self.logged.items()
                if self.shapes.get(table, logged.shape) != logged.shape
            }
            starts = {name: self.position for name in self.names if name.name not in found}
            self.stretch = log.read(starts, changes)
            for table, logged in self.logged.items():
                name = TableName("public", table)
                if name in changes.reasons:
                    found[table] = changes.reasons[name]
                elif name in changes:
                    rows = (row for keys in changes.read(name, logged.key) for row in keys.to_pylist())
                    found[table] = {"/".join(row.values()) for row in rows}
        self.position = self.stretch.end
        self.shapes = {table: logged.shape for table, logged in self.logged.items()}
        if confirm:
            log.confirm(self.position)
        return changes.loss or found

    def poll(self, sql=None, *, confirm=True):
        if sql:
            self.store.run(sql)
        with self.snapshot() as log:
            return self.read(log, confirm=confirm)

    @property
    def obstacles(self):
        return {table: logged.obstacle for table, logged in self.logged.items() if logged.obstacle}

    def list_made(self):
        """Return the database's slots and publications."""
        sql = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
        return sorted(
            name for (name,) in self.source.query(f"{sql} UNION ALL SELECT pubname FROM pg_publication")
        )

    def list_published(self):
        return {name for (name,) in self.source.query("SELECT tablename FROM pg_publication_tables")}


@pytest.fixture
def follow():
    readers = []

    def follow(store, tables, **options):
        readers.append(Reader(store, tables, **options))
        return readers[-1]

    yield follow
    for reader in readers:
        reader.source.close()
