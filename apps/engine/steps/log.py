"""Applies a source's log to the tables of a replicate step, all in one transaction."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import uuid5

from apps.engine import ledger
from apps.engine.cdc import open_log
from apps.engine.cdc.backlog import Backlog
from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.changed_rows import ChangedRows, Changes
from apps.engine.cdc.positions import Follower, choose_options, register
from apps.engine.cdc.references import order_by_references, refuse_cascades
from apps.engine.connectors import connect_database, find_endpoint
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import SourceMoved, StepError
from apps.engine.job import Job, Result, Table
from apps.engine.load.differences import Referrers
from apps.engine.monitor import Activity, Counts
from apps.engine.replicate.schema_changes import format_option
from apps.engine.steps.copy_table import create_journal, load_table

ATTEMPTS = 4
# Finding a row by its key costs about three times what reading it in a scan does.
WHOLE_SHARE = 1 / 3
WHOLE_KEYS = 10_000
# Each table that waits to delete its rows holds a part of the stack, and open files.
MAX_WAITING = 30

# Is told which table is loaded next, and returns its job, as with a place for its rejected rows.
Prepare = Callable[[Mapping[str, Any], Job, Table], Job]


class TableFailed(StepError):
    """One table could not be loaded, so none was."""

    def __init__(self, table: Follower, cause: StepError, counts: Counts) -> None:
        self.table, self.counts = table.item["table"], counts
        message = f"{self.table}: {cause.message} Nothing from the log was applied to any table."
        if not cause.transient:
            option = format_option(table.copy, "changes", "compare")
            message += f" To let the others go on without it, set {option}, or name it in `except`."
        super().__init__(cause.code, message, transient=cause.transient)


def run(
    spec: ReplicateSpec,
    items: Sequence[Mapping[str, Any]],
    job: Job,
    take_locks: Callable[[list[Table]], None] = lambda tables: None,
    prepare: Prepare = lambda item, job, table: job,
) -> Result:
    """Bring the tables that have joined the log to one snapshot of the source. `job.stream` is the step's.

    `take_locks` is given the tables that may have changed, before anything is written. It is called again if
    the node starts over. The output `tables` reports on each table that changed, or was compared in full.
    """
    monitor, warned, attempts_left = job.monitor, len(job.monitor.warnings), ATTEMPTS
    while True:
        attempts_left -= 1
        monitor.activity = Activity.EXTRACTING
        try:
            with ExitStack() as stack:
                return _LogLoad(spec, job, stack, prepare).run(items, take_locks)
        except StepError as error:
            if not attempts_left or not (isinstance(error, SourceMoved) or error.code == "overtaken"):
                raise
            monitor.log(f"{error.message} Starting again from a new snapshot.")
            monitor.counts = Counts()
            del monitor.warnings[warned:]


class _LogLoad:
    def __init__(self, spec: ReplicateSpec, job: Job, stack: ExitStack, prepare: Prepare) -> None:
        self.spec, self.job, self.monitor, self.prepare = spec, job, job.monitor, prepare
        self.source, self.target = (
            stack.enter_context(connect_database(find_endpoint(job.endpoints, name), job.monitor))
            for name in (spec.source.connection, spec.target.connection)
        )
        options = choose_options(spec, job, self.source, self.target)
        register(options, job, self.source)
        self.log = open_log(self.source, options)
        self.changes = stack.enter_context(ChangedKeys())
        self.backlog = Backlog(self.log, self.changes, self.source, self.target, job)
        self.records: list[ledger.Record] = []
        self.reports: list[dict[str, Any]] = []
        self.warnings = self.monitor.warnings  # the step's own list
        self._used: set[str] = set()  # the source's tables that the snapshot may have locked

    def run(self, items: Sequence[Mapping[str, Any]], take_locks: Callable[[list[Table]], None]) -> Result:
        backlog, monitor = self.backlog, self.monitor
        backlog.read(self.spec, items)
        self.locks = {table: self.target.identify(table.item["target"]) for table in backlog.changed}
        take_locks(list(self.locks.values()))
        if backlog.is_quiet:
            return Result(self._list_outputs())
        if backlog.loss:
            cause = self.job.explain_release() or backlog.loss
            monitor.warn(f"The position in the source's log is lost, since {cause}. All rows are compared.")
        try:
            with ledger.writing(create_journal(self.target, self.job), self.job) as entry:
                self._apply(entry)
        except BaseException as error:
            read = error.counts if isinstance(error, TableFailed) else Counts()
            monitor.counts = Counts(received=read.received, failed=read.failed)
            raise
        finally:
            monitor.table_counts = []
        self.log.confirm(backlog.stretch.end)
        return entry.result

    def _apply(self, entry: ledger.Entry) -> None:
        backlog, read = self.backlog, [table.source for table in self.backlog.changed]
        if backlog.positions.have_moved(entry.ledger, backlog.changed):
            raise ledger.refuse_overtaken()
        self.target.expect_tables(len(read))
        self._used = {str(name) for name in backlog.logged}
        self._copies = {table.target for table in backlog.joined}
        try:
            self._load_all(deque(order_by_references(self.target, backlog.changed).items()), entry.ledger, 0)
        except TableFailed:
            # A table that was emptied after the snapshot looks like one that has lost all its rows.
            try:
                self.log.check_snapshot(read)
            except StepError as error:
                if isinstance(error, SourceMoved):
                    raise error from None
            raise
        self.log.check_snapshot(read)
        self.monitor.counts = self.monitor.progress
        entry.result = Result(self._list_outputs())
        # The first record shares its row with the claim, and goes with it when the ledger is pruned.
        backlog.positions.advance(entry, entry.result.outputs["position"], backlog.describe_step())
        entry.records += self.records
        entry.notes[ledger.REPEATABLE] = True

    def _list_outputs(self) -> dict[str, Any]:
        stretch, now = self.backlog.stretch, datetime.now(UTC)
        return {
            "tables": self.reports,
            "position": self.log.format_position(stretch.end),
            "snapshot_at": self.backlog.snapshot_at.isoformat(),
            "transactions": stretch.transactions,
            "lag_seconds": round(max((now - (stretch.first_commit_at or now)).total_seconds(), 0), 3),
        }

    def _load_all(self, queue: deque[tuple[Follower, bool]], book: ledger.Ledger, waiting: int) -> None:
        """Load the tables in turn. One that later ones refer to deletes its rows after those are loaded."""
        while queue:
            table, is_referred_to = queue.popleft()
            rest = partial(self._load_all, queue, book, waiting + 1)
            with self._turning_to(table):
                self._load(
                    table, ledger.Entry(book), rest if is_referred_to and waiting < MAX_WAITING else None
                )

    @contextmanager
    def _turning_to(self, table: Follower) -> Iterator[None]:
        """Give a table the monitor and the two connections as if it had them to itself."""
        monitor, source, target = self.monitor, self.source, self.target
        before = (
            monitor.counts,
            monitor.warnings,
            monitor.schema_changes,
            source.filtered_tables,
            target.recorder,
        )
        counts = Counts()
        monitor.table_counts.append(counts)
        monitor.counts, monitor.warnings, monitor.schema_changes = counts, [], []
        source.filtered_tables, target.recorder = [], None
        try:
            yield
        except (TableFailed, SourceMoved):
            raise
        except StepError as error:
            raise TableFailed(table, error, counts) from None
        finally:
            (
                monitor.counts,
                monitor.warnings,
                monitor.schema_changes,
                source.filtered_tables,
                target.recorder,
            ) = before

    def _load(self, table: Follower, entry: ledger.Entry, load_rest: Callable[[], None] | None) -> None:
        copy = table.copy
        assert copy.replica
        state = self.backlog.describe_table(table)
        copy = copy.as_replica(replace(copy.replica, log_state=state)).with_scope_columns()
        own = replace(
            self.job,
            stream=table.stream,
            claim=uuid5(self.job.claim, table.stream),
            varying_constants=self.job.list_varying(copy),
            may_be_idle=True,
        )
        known = {str(table.source), *((table.latest and table.latest.state) or {}).get("filtered", ())}
        with ExitStack() as reading:
            # So that a change to this table at the source need not wait for all the others to load.
            reading.enter_context(self.source.releasing_locks())
            rows = ChangedRows(self.source, self.target, copy, self._find_changes(table), self._used - known)

            def load_referrers() -> None:
                assert load_rest
                rows.finish()
                reading.close()
                load_rest()

            check = partial(refuse_cascades, self._copies)
            rows.referrers = Referrers(check, load_referrers if load_rest else None)
            load_table(
                copy, self.prepare(table.item, own, self.locks[table]), self.source, self.target, entry, rows
            )
            rows.finish()
        assert self.source.in_transaction, "The next table would be read in another snapshot."
        self._record(table, entry, is_whole=not rows.subset)

    def _record(self, table: Follower, entry: ledger.Entry, *, is_whole: bool) -> None:
        monitor = self.monitor
        first, *others = entry.records
        # These records have no summary of their own to hold the load's notes.
        table.latest = replace(first, state={**(first.state or {}), **entry.notes})
        if is_whole:  # The copy may have been made again, under a name in another letter case.
            table.target = self.target.locate(table.item["target"])
        self.records += [table.latest, *others]
        self.warnings += monitor.warnings
        counts, outputs = monitor.counts, entry.result.outputs
        if counts.loaded or counts.deleted or monitor.warnings or "schema_changes" in outputs or is_whole:
            self.reports.append(
                {
                    "item": table.item,
                    "table": asdict(self.locks[table]),
                    "counts": asdict(counts),
                    "warnings": monitor.warnings,
                    "outputs": outputs,
                    "is_whole": is_whole,
                }
            )
        else:
            counts.received = counts.skipped = 0  # The step's counts are the sums of its reports.

    def _find_changes(self, table: Follower) -> Changes | None:
        """Return the keys to compare, or None if all rows are to be."""
        name, key, rows = table.source, self.backlog.logged[table.source].key, table.state["rows"]
        reason = self.changes.reasons.get(name) or ("" if key else "it has no key")
        if not reason and self.changes.count(name) > max(WHOLE_KEYS, rows * WHOLE_SHARE):
            reason = "so many have changed"
        if reason:
            self.monitor.log(f"Comparing all rows of {table.item['table']}, since {reason}.")
            return None
        return Changes(key, partial(self.changes.read, name, key), rows)
