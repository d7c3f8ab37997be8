from contextlib import contextmanager

import pytest

from apps.engine.cdc import open_log
from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import LogOptions
from apps.engine.connectors import connect_database
from apps.engine.connectors.tables import TableName
from apps.engine.monitor import Monitor


class Tail:
    """Follows some tables of a store from now on. `reasons`, `loss` and `stretch` are of the last poll."""

    def __init__(self, store, *names):
        self.store = store
        self.tables = [TableName(store.endpoint.database, name) for name in names]
        with self.connect() as log:
            self.position = log.prepare(self.tables)

    @contextmanager
    def connect(self):
        with connect_database(self.store.endpoint, Monitor()) as self.source:
            yield open_log(self.source, LogOptions("step"))

    def poll(self):
        """Return each changed table's keys, or "all"."""
        with self.connect() as log, ChangedKeys() as changes:
            log.prepare(self.tables)
            self.logged = {table.name: logged for table, logged in log.open_snapshot(self.tables).items()}
            changes.lose(log.explain_lost(self.position))
            starts = {table: self.position for table in self.tables if table.name in self.logged}
            self.stretch = log.read({} if changes.loss else starts, changes)
            self.position, self.loss = self.stretch.end, changes.loss
            self.reasons = {table.name: reason for table, reason in changes.reasons.items()}
            return {table.name: self._list(table, changes) for table in self.tables if table in changes}

    def _list(self, table, changes):
        if table in changes.reasons:
            return "all"
        rows = (row for keys in changes.read(table, self.logged[table.name].key) for row in keys.to_pylist())
        return {"|".join(row.values()) for row in rows}


@pytest.fixture
def tail():
    return Tail
