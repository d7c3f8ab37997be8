"""Keeps Towpath's own publication, and waits for the transactions that began before a table was published.

What such a transaction wrote earlier is never decoded, so the table can join the log only once it has ended.
"""

import time
from collections.abc import Collection, Iterable, Sequence

from apps.engine.cdc.postgresql.positions import Write
from apps.engine.cdc.postgresql.status import Publication, Status, read_version
from apps.engine.cdc.postgresql.tables import Relation, describe_tables
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.tables import TableName, quote
from apps.engine.errors import StepError

# The lock does not keep out reads or writes. Autovacuum gives way to it after a second.
LOCK_TIMEOUT, LOCK_TIMEOUT_EACH = "2s", "50ms"
TABLES_PER_STATEMENT = 100
PAUSE_SECONDS = 0.05
# A table may be locked, or have been dropped or altered since it was described.
PASSING = (
    "lock_not_available",
    "deadlock_detected",
    "undefined_table",
    "undefined_object",
    "duplicate_object",
)
OPTIONS = "(publish = 'insert, update, delete, truncate', publish_via_partition_root = false)"
COMMENT = "Towpath keeps this publication. Version "
LIST_NAMES = """
    SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY(:oids::oid[]) ORDER BY c.oid
"""
# A transaction keeps its locks until it is visible, also while it is prepared or waits for a standby.
# Snapshots list only the oldest of its ids. The others are those of its savepoints.
LIST_WRITES = """
    WITH held AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
    SELECT DISTINCT ON (t.relation, virtualtransaction) t.relation, x.transactionid::text::bigint
    FROM held t JOIN held x USING (virtualtransaction)
    WHERE t.relation = ANY(:oids::oid[]) AND t.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
      AND t.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock'
    ORDER BY t.relation, virtualtransaction, age(x.transactionid) DESC
"""


class OwnPublication:
    """It lists partitions and heirs one by one, so that none is published before Towpath has checked it."""

    def __init__(self, source: PostgreSQL, name: str) -> None:
        self.source, self.name = source, quote(name)

    def create(self) -> None:
        self._run(f"CREATE PUBLICATION {self.name} WITH {OPTIONS}")

    def drop(self) -> None:
        self._run(f"DROP PUBLICATION IF EXISTS {self.name}")

    def reset(self) -> None:
        """Set its options, and leave all its tables to be settled again."""
        self._run(f"ALTER PUBLICATION {self.name} SET {OPTIONS}")

    def mark_settled(self, version: str) -> None:
        """Record at the source that no transaction is open that began before its tables were added."""
        # Altering it also clears the decoder's cache, which such a transaction spoils in older releases.
        comment = f"COMMENT ON PUBLICATION {self.name} IS '{COMMENT}{version}'"
        self._run(f"ALTER PUBLICATION {self.name} SET {OPTIONS}; {comment}")

    def add(self, leaves: Iterable[Relation]) -> None:
        self._alter("ADD", [leaf.name for leaf in leaves])

    def remove(self, oids: Collection[int]) -> None:
        if oids:
            self._alter("DROP", self._name_tables(oids))

    def remove_keyless(self, publication: Publication) -> None:
        with self.source.administering():
            keyless = self._list_keyless(self._name_tables(publication.tables))
        self._alter("DROP", keyless)

    def _list_keyless(self, tables: Sequence[TableName]) -> list[TableName]:
        families, version = describe_tables(self.source, tables, with_shapes=False), read_version(self.source)
        return [name for name, family in families.items() if not family.root.can_be_published(version)]

    def _name_tables(self, oids: Collection[int]) -> list[TableName]:
        return [TableName(*row) for row in self.source.query(LIST_NAMES, oids=list(oids))]

    def _alter(self, verb: str, tables: Sequence[TableName]) -> None:
        """Add or drop the tables that can be locked now. The others are left for the next run."""
        for at in range(0, len(tables), TABLES_PER_STATEMENT):
            some = tables[at : at + TABLES_PER_STATEMENT]
            if not self._try(verb, some, LOCK_TIMEOUT) and len(some) > 1:
                for table in some:
                    self._try(verb, [table], LOCK_TIMEOUT_EACH)

    def _try(self, verb: str, tables: Sequence[TableName], lock_timeout: str) -> bool:
        listed = ", ".join(f"ONLY {table.sql}" for table in tables)
        try:
            with self.source.administering(lock_timeout=lock_timeout):
                self.source.execute(f"ALTER PUBLICATION {self.name} {verb} TABLE {listed}")
                # That may have waited for a migration which dropped a key. None can drop one now.
                if verb == "ADD" and self._list_keyless(tables):
                    self.source.roll_back()
                    return False
        except StepError as error:
            # A table may also have got another owner.
            if error.code not in (*PASSING, "insufficient_privilege"):
                raise
            return False
        return True

    def _run(self, sql: str) -> None:
        with self.source.administering(lock_timeout=LOCK_TIMEOUT):
            self.source.execute(sql)


def read_version_mark(status: Status) -> str:
    """Return text that changes when the publication's options were set, other than by `mark_settled`."""
    if not (publication := status.publication):
        return ""
    if status.manages_publication and (mark := (publication.comment or "").removeprefix(COMMENT)).isdecimal():
        return mark
    return str(publication.altered_by)


def find_recent(status: Status, leaves: Iterable[Relation]) -> set[int]:
    """Return the tables that Towpath's publication has gained since `mark_settled`."""
    publication, widen = status.publication, status.snapshot.widen_past
    if not (publication and status.manages_publication):
        return set()
    return {
        leaf.oid
        for leaf in leaves
        for entry in leaf.find_entries(publication)
        if publication.comment is None or widen(entry.added_by) > widen(publication.altered_by)
    }


def wait_for_writers(
    source: PostgreSQL, tables: Collection[int], awaited: set[int], seconds: float
) -> set[Write]:
    """Wait for the open writes to the awaited tables. Return those to any table that are still open."""

    def list_writes() -> set[Write]:
        return set(source.query(LIST_WRITES, oids=list(tables)))

    deadline, writes = time.monotonic() + seconds, list_writes()
    if any(oid in awaited for oid, _ in writes):
        source.monitor.log("Waiting for open transactions on the tables that are to join the log.")
    while any(oid in awaited for oid, _ in writes) and time.monotonic() < deadline:
        source.monitor.stopped.wait(PAUSE_SECONDS)
        writes &= list_writes()
    return writes
