"""Takes a snapshot of the source, and works out which tables may differ from it, and in which rows."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.copies import find_altered, find_emptied
from apps.engine.cdc.log import ChangeLog
from apps.engine.cdc.positions import Follower, Positions, name_source
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.tables import TableName
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.incremental.replica import REPAIR
from apps.engine.job import Job

# A stream checks its copies this often. A poll that finds nothing records its position only then, or once
# the source keeps this much log for it.
CHECK_SECONDS = 30
UNCONFIRMED_BYTES = 1_000_000
LOST = "the position in the log is lost"


class Backlog:
    def __init__(
        self, log: ChangeLog, changes: ChangedKeys, source: SqlSource, target: Database, job: Job
    ) -> None:
        self.log, self.changes, self.source, self.target, self.job = log, changes, source, target, job
        self.changed: list[Follower] = []
        self.is_quiet = False  # whether there is nothing to write, not even the position
        self.loss = ""  # why the log could not be read for some tables, to follow "since"
        self._fingerprints: dict[TableName, str] = {}

    def read(self, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]]) -> None:
        """Call this outside a transaction. It leaves the source's snapshot open."""
        names = [name_source(item) for item in items]
        self.log.prepare(names)
        # Before the snapshot, so that no load which the ledger shows can have had a later one.
        self.positions = positions = Positions(spec, items, self.job, self.target)
        self.snapshot_at = datetime.now(UTC)
        self.logged = self.log.open_snapshot(names)
        self.joined = [table for table in positions.tables if table.state and table.source in self.logged]
        self._read_log()
        self._checked_at = positions.state.get("checked_at", 0)
        is_due = not (self.job.is_stream and 0 <= time.time() - self._checked_at < CHECK_SECONDS)
        self.is_quiet = not (
            is_due
            or self._list_changed()
            or self.stretch.bytes > UNCONFIRMED_BYTES
            or self._hints != positions.state.get("hints")
            or self._list_seqs() != positions.seqs
        )
        if not self.is_quiet:
            self._add_unlogged()
            self._check_copies(is_due=is_due)
            self.changed = self._list_changed()

    def describe_table(self, table: Follower) -> dict[str, str]:
        """Return the `Replica.log_state` for loading a table."""
        state = {"address": self.positions.address, "shape": self.logged[table.source].shape}
        fingerprint = self._fingerprints.get(table.source)
        return state | {"fingerprint": fingerprint} if fingerprint else state

    def describe_step(self) -> dict[str, Any]:
        """Return the step's state, once each loaded table has its new record as `latest`."""
        return {
            "position": self.stretch.end,
            "tables": self._list_seqs(),
            "hints": self._hints,
            "checked_at": self._checked_at,
        }

    def _list_changed(self) -> list[Follower]:
        return [table for table in self.joined if table.source in self.changes]

    def _list_seqs(self) -> dict[str, int]:
        return {table.route: table.seq for table in self.joined}

    @property
    def _hints(self) -> dict[str, str]:
        return {table.route: hint for table in self.joined if (hint := self.logged[table.source].hint)}

    def _read_log(self) -> None:
        changes, positions, explain_lost = self.changes, self.positions, cache(self.log.explain_lost)
        starts = {}
        for table in self.joined:
            start, reason = positions.find_start(table), positions.explain_gap(table)
            if not reason and (loss := explain_lost(start)):
                reason, self.loss = LOST, loss
            reason = reason or positions.explain_change(table, self.logged[table.source])
            if reason or table.item.get("repair") or self.job.is_repair:
                changes.add_all(table.source, reason or REPAIR)
            else:
                starts[table.source] = start
        self.stretch = self.log.read(starts, changes)
        if changes.loss and starts:
            self.loss = changes.loss
            for name in starts:
                changes.add_all(name, LOST)

    def _add_unlogged(self) -> None:
        """Add the tables whose changes the log does not show, unless they are certain to have none."""
        for table in self.joined:
            name, logged = table.source, self.logged[table.source]
            if not logged.obstacle:
                continue
            # A view has no hint. Its rows may change with the clock, or on another server.
            if logged.hint and self.stretch.is_silent and name not in self.changes:
                continue
            found = self._fingerprints[name] = self._take_fingerprint(name) if logged.hint else ""
            if name in self.changes or not found or found != table.state.get("fingerprint"):
                self.changes.add_all(name, logged.obstacle)

    def _take_fingerprint(self, name: TableName) -> str:
        # So that a TRUNCATE or an ALTER at the source need not wait for all the other tables to load.
        with self.source.releasing_locks():
            found = self.log.fingerprint(name)
            self.log.check_snapshot([name])
        return found

    def _check_copies(self, *, is_due: bool) -> None:
        """Check all copies, or else only those that are about to be loaded, which would hide the damage."""
        reasons = self.changes.reasons
        tables = [
            one for one in (self.joined if is_due else self._list_changed()) if one.source not in reasons
        ]
        for table in find_altered(self.target, tables):
            self.changes.add_all(table.source, "its copy was dropped or altered")
        if is_due:
            self._checked_at = time.time()
            for table in find_emptied(self.target, [one for one in tables if one.source not in reasons]):
                self.changes.add_all(table.source, "its copy was emptied")
