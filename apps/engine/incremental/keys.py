"""Compares the keys of a source and its target, to find what a cursor cannot: deletions and missed rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import cast

import pyarrow as pa

from apps.engine.columns import Column, find_name
from apps.engine.compare.differences import Differences
from apps.engine.compare.digest import Digest
from apps.engine.compare.target_rows import match_live
from apps.engine.connectors import connect_database
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.reader import CursorReader
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableInfo
from apps.engine.definition.copy import CopySpec
from apps.engine.job import Job
from apps.engine.load.differences import remove_extra
from apps.engine.load.ownership import OwnershipGuard
from apps.engine.load.plan import Plan, plan_keys
from apps.engine.load.scope import find_column
from apps.engine.transform.layout import list_copied, split_casts
from apps.engine.transform.reader import TransformedReader


def find_unchanged_copy(name: str, names: Sequence[str], spec: CopySpec) -> str | None:
    """Return the name under which a source column is loaded as it is, or None if it is not."""
    if name in split_casts(names, spec)[0] or spec.find_mask(name):
        return None
    return next((loaded for loaded, source in list_copied(names, spec).items() if source == name), None)


class KeyComparison(ExitStack):
    """The keys that only one side has. Use it in a `with` block, and call `compare` first.

    Keys are compared as they would be loaded, so a row that does not meet `where` is not in the source.
    """

    def __init__(
        self,
        source: Connector,
        target: Connector,
        spec: CopySpec,
        job: Job,
        cursor: str,
        loaded_rows: int | None = None,
    ) -> None:
        """If the target has another number of rows than `loaded_rows`, all keys are read."""
        super().__init__()
        self.loaded_rows, self.digest = loaded_rows, Digest()
        self.source, self.target = source, Database.require(target)
        self.spec, self.job, self.cursor = spec, job, cursor
        self.unread = 0  # rows that the servers found equal, and did not send

    def compare(self) -> bool:
        """Read both sides, in the source's snapshot. Return False if the table or its key does not exist.

        A replica also compares each row's cursor, which shows a change whatever the watermark says.
        """
        target, spec = self.target, self.spec
        if not (table := target.inspect(target.locate(spec.target.table or ""))):
            return False
        reader = cast(CursorReader, self.source.read(spec.source, self.job.parameters))
        reader.keeps_snapshot = True
        transformed = TransformedReader(reader, spec, self.job, cursor=self.cursor)
        if not (key := self._match_key(transformed, table)):
            return False
        wanted = dict(key)
        loaded = find_unchanged_copy(self.cursor, reader.names, spec) if spec.replica else None
        if loaded and (column := find_column(table, loaded)):
            wanted.setdefault(loaded, column)
        self.plan = plan_keys(transformed, table, wanted, len(key), spec)
        among = self._narrow(reader, transformed, wanted)
        # On MySQL, a session that has read a table holds up the load's own changes to its columns.
        is_apart = target.system == "mysql"
        with connect_database(target.endpoint, target.monitor) if is_apart else nullcontext(target) as read:
            self.found = self.enter_context(Differences(read, self.plan))
            self.found.compare(transformed, among=among, observe=self.digest.add)
        return True

    @property
    def equal_rows(self) -> int:
        return self.unread + self.found.source_rows - self.found.missing - self.found.different

    def read_changed_cursors(self) -> Iterator[pa.StringArray]:
        """Yield the source's cursor values for the rows that are missing, different or unreadable."""
        for batch in self.found.read_changed():
            yield batch.source_rows[self.cursor]
        for rejects in self.found.read_rejects():
            yield pa.array([reject.row.get(self.cursor) for reject in rejects], pa.string())

    def remove_extra(self, guard: OwnershipGuard, plan: Plan) -> None:
        """Remove or mark the target's rows whose key the source lacks. `plan` is that of the load."""
        self.job.monitor.counts.deleted += remove_extra(guard, plan, self.spec, self.found, self.unread)

    def _match_key(self, reader: TransformedReader, table: TableInfo) -> dict[str, Column]:
        """Return the target's column for each loaded name in the key, or nothing if one is lacking."""
        target = self.spec.target
        own = target.key or (reader.key if self.spec.replica else table.key or reader.key)
        key = {}
        for name in (*(name for name in target.scope if own and not find_name(name, own)), *own):
            if not (loaded := find_name(name, reader.names)) or not (column := find_column(table, name)):
                return {}
            key[loaded] = column
        # Verify hashes a key's columns in the source's order.
        return {name: key[name] for name in reader.names if name in key}

    def _narrow(
        self, reader: CursorReader, transformed: TransformedReader, wanted: Mapping[str, Column]
    ) -> Condition:
        """Leave out the rows that two servers find equal by themselves. Return the target's other rows."""
        source_system = self.source.system if isinstance(self.source, SqlSource) else ""
        if not source_system == self.target.system == "postgresql" or self.spec.where:
            return ALL_ROWS
        # The driver is imported only by steps that use it.
        from apps.engine.connectors.postgresql.database import PostgreSQL
        from apps.engine.connectors.postgresql.key_digests import narrow_to_differences
        from apps.engine.connectors.postgresql.reader import CopyReader

        plan, pairs = self.plan, []
        for name, column in wanted.items():
            if column.name not in plan.scope:
                source = transformed.copied.get(name)
                if not source or not find_unchanged_copy(source, reader.names, self.spec):
                    return ALL_ROWS
                pairs.append((source, column))
        key_size = len(plan.key) - len(plan.scope)
        if not (key_size and isinstance(reader, CopyReader) and isinstance(self.target, PostgreSQL)):
            return ALL_ROWS
        is_indexed = set(plan.table.key) == set(plan.key)
        live, rows = match_live(plan), self.loaded_rows
        found = narrow_to_differences(
            reader, self.target, plan.table, live, pairs, key_size, is_indexed=is_indexed, expected_rows=rows
        )
        self.unread = found.unread if found else 0
        return found.among if found else ALL_ROWS
