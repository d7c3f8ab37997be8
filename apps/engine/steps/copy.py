"""Runs a copy step: connects, opens its transaction, and loads its table and any child tables."""

from contextlib import ExitStack, closing, suppress
from functools import partial

from apps.engine import ledger
from apps.engine.children.earlier_rows import list_unfilled
from apps.engine.children.rows import ChildRows
from apps.engine.children.tables import load_children
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.replicate import TARGET_SYSTEMS
from apps.engine.errors import StepError
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.stream import Stream
from apps.engine.incremental.sync import has_key_changes
from apps.engine.job import Job, Result, Table
from apps.engine.load.parent_rows import ParentRows
from apps.engine.monitor import Activity
from apps.engine.steps.copy_table import create_journal, load_table, reread_source


def connect_target(spec: CopySpec, job: Job) -> Database | FileStore:
    endpoint = find_endpoint(job.endpoints, spec.target.connection)
    if spec.target.path is None:
        return connect_database(endpoint, job.monitor)
    if not isinstance(target := connect(endpoint, job.monitor), FileStore):
        raise StepError("bad_target", f"Connection {endpoint.name} holds no files. Write to a `table`.")
    return target


def find_tables(spec: CopySpec, job: Job) -> list[Table]:
    with job.share_target(connect_target(spec, job)) as target:
        tables = [target.identify(name) for name in spec.tables or [spec.target.path or ""]]
    if len({table.identity for table in tables}) < len(tables):
        raise StepError("bad_target", "Two of the copy's tables are the same. Give each a name of its own.")
    return tables


def has_work(spec: CopySpec, job: Job) -> bool:
    """Return False only where a run would surely load nothing. A failure is left for the run to report."""
    if not spec.incremental or job.window or job.reload or job.is_repair or spec.source.stream:
        return True
    if spec.source.parent:  # Looking would take as many requests as loading.
        return True
    spec = spec.with_scope_columns()
    with (
        suppress(StepError),
        connect_target(spec, job) as target,
        connect(find_endpoint(job.endpoints, spec.source.connection), job.monitor) as source,
    ):
        target.set_read_only()
        stream = Stream(target, target.open_ledger(), spec, job.stream)
        if "watermark" not in stream.state or stream.is_ahead_of(job.for_date):
            return True
        if list_unfilled(stream, stream.list_added_children()):
            return True
        selection = stream.select(source, job)
        if stream.has_column_to_fill(selection.names) or selection.has_work():
            return True
        return (
            spec.deletes != "keep" and isinstance(selection, NewRows) and has_key_changes(selection, stream)
        )
    return True


def run(spec: CopySpec, job: Job) -> Result:
    monitor, counts = job.monitor, job.monitor.counts
    monitor.activity, monitor.programs = Activity.EXTRACTING, job.programs
    spec = spec.with_scope_columns()
    try:
        with (
            job.share_target(connect_target(spec, job)) as target,
            connect(find_endpoint(job.endpoints, spec.source.connection), monitor) as source,
            ledger.writing(create_journal(target, job), job) as entry,
        ):
            destination = (_load_with_children if spec.children else load_table)(
                spec, job, source, target, entry
            )
    except BaseException:
        counts.loaded = counts.inserted = counts.updated = counts.deleted = counts.skipped = 0
        raise
    if not destination:
        return entry.result
    verb = "Would have committed" if job.is_test_run else "Committed"
    monitor.log(f"{verb} to {destination}: {counts.describe()}.")
    return entry.result


def _load_with_children(
    spec: CopySpec, job: Job, source: Connector, target: Database | FileStore, entry: ledger.Entry
) -> str:
    """Load a table, and then its child tables from the rows that it took."""
    if not isinstance(target, Database) or target.system not in TARGET_SYSTEMS:
        raise StepError("bad_target", "`children` needs PostgreSQL, MySQL, SQLite or DuckDB as the target.")

    def load_child(rows: ChildRows, own: Job, part: ledger.Entry) -> str:
        return load_table(rows.copy, own, source, target, part, rows)

    with closing(ParentRows(spec)) as parents, ExitStack() as stack:
        stream = Stream(target, entry.ledger, spec, job.stream)
        parents.added = stream.list_added_children()
        destination = load_table(spec, job, source, target, entry, parents=parents)
        # The records that are left need not have every key.
        again = stream.spec.source.with_hints(known=tuple((stream.fed or {}).values()), pads_all=True)
        load_children(
            parents, stream, job, entry, load_child, partial(reread_source, source, again, job, stack)
        )
    return f"{destination} and its child tables"
