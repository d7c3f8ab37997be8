"""Loads one table or file of a copy: chooses which rows to read, and moves the watermark."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from apps.engine import ledger
from apps.engine.cdc.changed_rows import ChangedRows
from apps.engine.cdc.copies import describe_load
from apps.engine.children.rows import ChildRows
from apps.engine.columns import find_name
from apps.engine.compare.last_load import LoadRecorder
from apps.engine.connectors import connect
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.singer.source import TapSource
from apps.engine.connectors.sql.sql_lineage import find_read_tables
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec, SourceSpec
from apps.engine.definition.undo import SYSTEMS
from apps.engine.errors import StepError
from apps.engine.formats.read.arrival import list_arrived
from apps.engine.formats.write.partitions import exclude_unplaced
from apps.engine.formats.write.target import holds_rows, load_file
from apps.engine.incremental.cursor import Cursor
from apps.engine.incremental.keys import KeyComparison
from apps.engine.incremental.reload_rejects import RejectedRows, check_history
from apps.engine.incremental.replica import REPAIR, choose_cursor
from apps.engine.incremental.retries import Retries
from apps.engine.incremental.rows import open_rows
from apps.engine.incremental.stream import Stream
from apps.engine.incremental.sync import CursorSync
from apps.engine.incremental.tap_records import TapRecords
from apps.engine.job import Job
from apps.engine.load.empty_source import load_empty_source
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.load.ownership import Owners
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.plan import Plan
from apps.engine.load.predecessors import check_file_is_clear
from apps.engine.load.table import TableLoad
from apps.engine.replicate.presence import TablePresence
from apps.engine.undo.journal import Journal
from apps.engine.undo.recorder import Recorder

# A note on a merge that rejected a row which may be older than another with its key.
SUPERSEDED = "may_be_superseded"


def load_table(
    spec: CopySpec,
    job: Job,
    source: Connector,
    target: Database | FileStore,
    entry: ledger.Entry,
    changed: ChangedRows | ChildRows | None = None,
    *,
    parents: ParentRows | None = None,
) -> str:
    """Make the copy inside the target's transaction. Return its destination, or "" if the source is gone."""
    monitor, counts = job.monitor, job.monitor.counts
    if spec.source.table and isinstance(source, SqlSource) and not job.reload:
        with suppress(StepError):  # Reading it will say what is wrong.
            monitor.tables_read.append(source.identify(spec.source.table))
    elif spec.source.query and isinstance(source, SqlSource) and not job.reload:
        monitor.tables_read += find_read_tables(source, spec.source.query)
    spec = choose_cursor(spec, source, job)
    stream = Stream(target, entry.ledger, spec, job.stream)
    stream.children = spec.tables[1:]
    presence = TablePresence(spec, job, entry, stream.name, stream.latest)
    if spec.replica and spec.replica.is_gone:
        presence.record_gone()
        return ""
    # A table that is back may hold other rows than its watermark was taken from.
    job = replace(job, is_repair=True) if presence.was_gone else job
    recorder = None
    if database := _find_journal_target(target, job):
        recorder = database.recorder = Recorder(database, stream, job)
    _Copy(stream.spec, job, source, target, stream, entry, changed, parents).run()
    if recorder:
        recorder.conclude(entry)
    changes = {"schema_changes": monitor.schema_changes} if monitor.schema_changes else {}
    entry.result = replace(entry.result, outputs={"rows": counts.loaded, **asdict(counts), **changes})
    presence.conclude()
    return stream.destination


def reread_source(
    origin: Connector, spec: SourceSpec, job: Job, stack: ExitStack, names: Sequence[str]
) -> Reader | None:
    """Read the whole source in a second session, since the first still has the new rows to return."""
    source = stack.enter_context(connect(origin.endpoint, job.monitor))
    if not isinstance(source, FileStore):
        reader = source.read(spec, job.parameters)
        return reader if all(find_name(name, reader.names) for name in names) else None
    files = [
        file
        for file in list_arrived(source, spec.path or "", spec, missing_ok=True, singly=True)
        if (held := source.read_files([file], spec).names) and all(find_name(name, held) for name in names)
    ]
    return source.read_files(files, spec) if files else None


def _find_journal_target(target: Database | FileStore, job: Job) -> Database | None:
    """Return the target if it must record the load in its undo journal."""
    is_wanted = job.keeping and not job.is_test_run
    return target if is_wanted and isinstance(target, Database) and target.system in SYSTEMS else None


def create_journal(target: Database | FileStore, job: Job) -> Database | FileStore:
    if database := _find_journal_target(target, job):
        Journal(database).create()
    return target


@dataclass
class _Copy:
    spec: CopySpec
    job: Job
    source: Connector
    target: Database | FileStore
    stream: Stream
    entry: ledger.Entry
    # The source, if a log or a parent table has said which of its rows to compare.
    changed: ChangedRows | ChildRows | None = None
    parents: ParentRows | None = None
    plan: Plan | None = None  # of the last load into a table
    fingerprint: Fingerprint | None = None

    def __post_init__(self) -> None:
        self.record = LoadRecorder(self.spec, self.job, self.source, self.stream.state, self.stream.parts)

    def run(self) -> None:
        spec, job = self.spec, self.job
        origin = "the rejected rows" if job.reload else spec.source.label
        route = f"from {spec.source.connection} to {spec.target.connection}"
        if not self.changed:
            job.monitor.log(f"Copying {origin} {route} ({spec.target.mode}).")
        if isinstance(self.changed, ChildRows):
            self._load_child(self.changed)
        elif job.reload:
            self._reload()
        elif job.window:
            self._load_range()
        elif isinstance(self.source, TapSource):
            self._load_tap(TapRecords(self.source, self.stream))
        elif self.stream.is_ahead_of(job.for_date):
            self._load_earlier_date()
        elif spec.incremental and spec.replica:
            self._move_watermark(self._open_sync().replicate())
        elif spec.incremental and job.is_repair and not spec.explain_unverifiable():
            self._repair_merge()
        elif spec.incremental:
            self._load_new()
        elif spec.replica or not job.stream:
            self._load(self.changed or self._read_source(), compares=None)
            if job.stream:
                self._advance(self._describe_for_log())
        else:
            self._load_all(self._read_source(), {})
        # A file that one tenant has to itself needs no history, and its name may be new every day.
        history = self.stream.history
        is_shared = history.state.get("cleared_at") or history.state.get("cleared_for")
        if job.stream and (is_shared or (self.stream.table and history.state)):
            history.save(self.entry)

    def _load_child(self, rows: ChildRows) -> None:
        if rows.open(self.stream):
            self._load(rows, compares=True)
        self._advance(rows.conclude(self.plan))

    def _load_all(self, reader: Reader, state: dict[str, Any]) -> None:
        """Load the whole source, and note if its rows are those of the last load, as counts cannot show."""
        self.fingerprint = Fingerprint(self.spec, self.source)
        self._load(reader, compares=None)
        counts, last = self.job.monitor.counts, self.stream.fingerprint
        # The target may take rows that it refused last time.
        found = self.fingerprint.value and f"{self.fingerprint.value} {counts.failed}"
        if not (counts.loaded or counts.deleted):
            found = found or last  # It has compared, and found the same rows.
        elif found and found == last:
            self.entry.result = replace(self.entry.result, is_repeat=True)
            self.job.monitor.log("These are the same rows as in the last load, so they are not new data.")
        self._advance(state | {"fingerprint": found})

    def _load_tap(self, records: TapRecords) -> None:
        if not self.spec.incremental:
            self._load_all(records.reader, records.conclude())
            return
        if records.reader.names:
            compares = records.is_whole and self.spec.deletes != "keep"
            self._load(records.reader, records.deletions, refills=True, compares=compares)
        self._move_watermark(records.conclude())
        self._warn_of_passed_rejects()

    def _describe_for_log(self) -> dict[str, Any]:
        if not (self.spec.replica and self.spec.replica.log_state):
            return {}
        assert self.plan and isinstance(self.target, Database)
        seq = self.stream.latest.seq + 1 if self.stream.latest else 1
        subset = self.changed.subset if isinstance(self.changed, ChangedRows) else None
        rows = subset.table_rows if subset else None
        return {"log": describe_load(self.spec, self.job, self.target, self.plan, seq, rows)}

    def _advance(self, state: dict[str, Any]) -> None:
        # A table that a function reads is known only now.
        filtered = sorted(set(self.source.filtered_tables))
        self.stream.check_filtered(filtered)
        self.stream.advance(self.entry, state | {"filtered": filtered} | self.record.conclude())

    def _move_watermark(self, state: dict[str, Any]) -> None:
        assert self.spec.incremental
        self._advance(state | {"for_date": self.job.for_date})
        self.entry.notes["only_new"] = self.spec.incremental.changed_files != "load"
        before, after = self.stream.state.get("watermark"), state["watermark"]
        self.job.monitor.log(f"Watermark: {after or 'none'} (was {before or 'none'}).")

    def _open_sync(self) -> CursorSync:
        return CursorSync(self.source, self.stream, self.job, self._load)

    def _load_new(self) -> None:
        stream = self.stream
        if self.spec.deletes != "keep":
            state = self._open_sync().merge_and_delete()
        else:
            selection = stream.select(self.source, self.job)
            if reader := selection.open():
                self._load(reader, selection.deletions, refills=True)
            state = selection.conclude()
        self._move_watermark(state | ({"is_set_by_hand": True} if stream.state.get("is_set_by_hand") else {}))
        if not state.get("rejected"):
            self._warn_of_passed_rejects()

    def _warn_of_passed_rejects(self) -> None:
        if self.job.monitor.counts.failed and not self.job.is_test_run:
            self.job.monitor.warn(
                "Later runs will not read the rejected rows again unless they change at the source. "
                "Fix the cause, then load the rejected rows again."
            )

    def _repair_merge(self) -> None:
        stream, incremental = self.stream, self.spec.incremental
        assert incremental
        if not (incremental.runs or incremental.deletions):
            self._move_watermark(self._open_sync().repair())
            return
        # Passing over runs or listed deletions would lose them, so the next run is left to apply them.
        if incremental.runs:
            self._open_sync().merge_listed_runs()
        else:
            self.job.monitor.log(f"Comparing all rows, since {REPAIR}.")
            self._load(self._read_source(), compares=True)
        if stream.state.get("way") == stream.way:
            self._advance(stream.state)
        else:
            stream.hold(self.entry, self.record.conclude())

    def _load_range(self) -> None:
        assert self.job.window
        if not (column := self.spec.incremental and self.spec.incremental.column):
            raise StepError("no_cursor", "This step follows no column, so it cannot load a range.")
        self.stream.check_table()
        reader = open_rows(self.source, self.spec.source, self.job)
        if reader.names:
            Cursor(reader, column, None, None).restrict_to_range(self.job.window)
        self._load(reader)
        self.stream.hold(self.entry, self.record.conclude())
        self.entry.notes["write"] = "range"

    def _load_earlier_date(self) -> None:
        """Merge all rows of an earlier date, since the watermark cannot tell which of them were loaded."""
        date, reached = self.job.for_date, self.stream.state["for_date"]
        if self.spec.target.mode != "merge":
            raise StepError(
                "earlier_date",
                f"This step chooses its rows by the run's date, and its watermark is that of {reached}, so "
                f"it would pass over the rows of {date}. To load dates in any order, use `mode: merge`, or "
                'replace `incremental` with `mode: replace` and `scope: {day: "{{ run.date }}"}`.',
            )
        self.job.monitor.log(f"The watermark is that of {reached}, so all rows for {date} are merged.")
        self.stream.check_table()
        self._load(self._read_source())
        self.stream.hold(self.entry, self.record.conclude())
        self.entry.notes["write"] = "range"

    def _reload(self) -> None:
        reload = self.job.reload
        assert reload
        history = self.entry.ledger.read_since(self.stream.name, reload.claim)
        check_history(history, self.spec, reload)
        self.stream.check_table()
        expected = history[0].summary["counts"]["failed"]
        self.entry.notes[SUPERSEDED] = history[0].summary.get(SUPERSEDED, False)
        self._load(RejectedRows(reload, expected, self.spec, self._read_source))
        self.stream.hold(self.entry, self.record.conclude())
        self.entry.notes |= {"write": "reload", "reloaded": str(reload.claim)}

    def _read_source(self) -> Reader:
        return self.source.read(self.spec.source, self.job.parameters)

    def _load(
        self,
        reader: Reader,
        deletions: Reader | None = None,
        keys: KeyComparison | None = None,
        *,
        retries: Retries | None = None,
        refills: bool = False,
        compares: bool | None = False,
    ) -> None:
        """Write the reader's rows. `compares` is as in TableLoad, and must be False for only some rows."""
        spec, stream, target = self.spec, self.stream, self.target
        job = retries.watch(self.job) if retries else self.job
        stream.check_filtered(self.source.filtered_tables)
        if parents := self.parents:
            parents.was_read = True
            has_resumed = spec.incremental and (stream.state.get("watermark") or stream.state.get("rows"))
            parents.is_whole = not (job.reload or job.window or has_resumed)
        if not isinstance(target, Database):
            self._check_file_is_ours(target)
        if (spec.source.path or spec.source.stream) and not reader.names:
            load_empty_source(reader, target, spec, job, stream.history)
            return
        spec = exclude_unplaced(reader, target, spec)
        if not isinstance(target, Database):
            load_file(reader, target, spec, job, self.fingerprint)
            return
        stream.check_columns(reader.names)
        if job.is_test_run and stream.table:
            target.shield_sequences(stream.table)
        self.record.is_whole = compares is not False or self._is_first_with_deletes()
        self.record.rereads_refused = bool(spec.replica or job.reload or job.window or stream.loads_missing)
        load = TableLoad(
            self.source, target, spec, job, stream.history, stream.fed, stream.was_reset, self.record
        )
        load.compares, load.fingerprint, load.parents = compares, self.fingerprint, parents
        load.may_be_superseded = self.entry.notes.get(SUPERSEDED, False)
        if self.changed:
            load.narrow, load.referrers = self.changed.narrow, self.changed.referrers
        load.overwrites |= bool(spec.replica or compares or job.is_repair)
        if keys:
            self.record.note_keys(keys.found, keys.digest, keys.unread)
            load.remove_extra, load.unread = keys.remove_extra, keys.equal_rows
        with ExitStack() as stack:
            reread = (
                partial(reread_source, self.source, self.spec.source, self.job, stack) if refills else None
            )
            if plan := load.run(reader, deletions, reread):
                self.plan, stream.fed = plan, dict(plan.fed)
        if load.may_be_superseded and not self.changed:
            self.entry.notes[SUPERSEDED] = True

    def _is_first_with_deletes(self) -> bool:
        """Return whether an incremental merge that follows deletions has no watermark, and reads all rows."""
        spec, job = self.spec, self.job
        is_plain = spec.incremental and not (spec.incremental.runs or job.window or job.reload)
        return bool(is_plain and spec.deletes != "keep" and not self.stream.state.get("rows"))

    def _check_file_is_ours(self, store: FileStore) -> None:
        target = self.spec.target
        check_file_is_clear(self.stream.history, self.job, target.path, partial(holds_rows, store, target))
        if target.mode != "replace" or not (owners := Owners(self.stream.history, self.job)).others:
            return
        if holds_rows(store, target):
            raise StepError(
                "shared_file",
                f"Replacing {target.path} would delete rows that another tenant has loaded into it, so "
                "nothing was changed. Give each tenant its own file, as with `$(tenant)` in the `path`.",
            )
        owners.clear()
