"""Runs a copy step."""

from collections.abc import Mapping
from contextlib import closing

from apps.engine import ledger
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database, RowRefused, TableInfo
from apps.engine.copying.flow import read_ahead, spool
from apps.engine.copying.loading import append
from apps.engine.copying.plan import Plan, make_plan
from apps.engine.copying.rejects import Rejects
from apps.engine.copying.screening import screen
from apps.engine.copying.staging import Stage
from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Job, Result, Table
from apps.engine.monitor import Activity


def find_tables(spec: CopySpec, endpoints: Mapping[str, Endpoint]) -> list[Table]:
    with connect_database(find_endpoint(endpoints, spec.target.connection)) as target:
        return [target.identify(spec.target.table)]


def run(spec: CopySpec, job: Job) -> Result:
    monitor = job.monitor
    monitor.activity = Activity.EXTRACTING
    try:
        with (
            connect_database(find_endpoint(job.endpoints, spec.target.connection), monitor) as target,
            connect(find_endpoint(job.endpoints, spec.source.connection), monitor) as source,
            ledger.writing(target, job) as entry,
        ):
            plan = _copy(spec, job, source, target)
            entry.stream = f"{job.stream} > {plan.table.name}" if job.stream else None
    except BaseException:
        counts = monitor.counts
        counts.loaded = counts.inserted = counts.updated = counts.deleted = counts.skipped = 0
        raise
    counts = monitor.counts
    monitor.log(
        f"Committed to {plan.table.name}: {counts.received:,} received, {counts.inserted:,} inserted, "
        f"{counts.updated:,} updated, {counts.skipped:,} skipped, {counts.failed:,} failed, "
        f"{counts.deleted:,} deleted."
    )
    return entry.result


def _copy(spec: CopySpec, job: Job, source: Connector, target: Database) -> Plan:
    monitor, mode = job.monitor, spec.target.mode
    origin = spec.source.path or spec.source.table or "the query"
    monitor.log(f"Copying {origin} from {source.endpoint.name} to {target.endpoint.name} ({mode}).")
    reader = source.read(spec.source, job.parameters)
    plan = make_plan(reader, origin, target, spec.target)
    rejects = Rejects(job, spec.max_error_percent)

    batches = spool(reader.batches()) if target.blocks_reader(source) else reader.batches()
    if mode == "replace":
        monitor.counts.deleted = _delete_all(target, plan.table)
    with closing(read_ahead((screen(batch, plan, target) for batch in batches), source.cancel)) as screened:
        # A row may refer to a later one, so such a table must be given all of them in one statement.
        if mode == "merge" or plan.table.refers_to_itself:
            Stage(target, plan, rejects).load(rejects.sift(screened))
        else:
            append(target, plan, rejects.sift(screened), rejects)
    rejects.conclude()

    counts = monitor.counts
    if mode == "replace" and counts.deleted and not counts.loaded and not spec.allow_empty:
        raise StepError(
            "empty_source",
            f"No rows came from {origin}, so {plan.table.name} keeps the rows it has. "
            "If it should be emptied, add `allow_empty: true` to the copy.",
        )
    target.finish_load(plan.table, plan.names)
    return plan


def _delete_all(target: Database, table: TableInfo) -> int:
    """Not TRUNCATE, after which a query that began earlier would find the table empty."""
    if table.cascades_to:
        raise StepError(
            "replace_would_cascade",
            f"Replacing {table.name} would also delete or change rows of {', '.join(table.cascades_to)}, "
            "through a foreign key. Use `mode: merge`.",
        )
    try:
        return target.execute(f"DELETE FROM {table.name.sql}")
    except RowRefused as refusal:
        message = f"The old rows of {table.name} cannot be deleted. {refusal.reason} Use `mode: merge`."
        raise StepError(refusal.code, message) from None
