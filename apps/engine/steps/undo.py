"""Undoes a run's loads into one connection, with their watermarks."""

from dataclasses import replace
from typing import Any

from apps.engine import ledger
from apps.engine.connectors import connect_database, find_endpoint
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.definition.undo import RELOAD_INSTEAD, UndoSpec
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Job, Mark, Result, Table
from apps.engine.monitor import Activity, Counts, Monitor
from apps.engine.undo.journal import Journal, Load
from apps.engine.undo.revert import restore

CHANGES = ("deleted", "updated", "inserted")
REFUSALS = ("not_kept", "later_load", "not_undoable", "rows_changed", "columns_changed", "not_exact")


def find_tables(spec: UndoSpec, job: Job) -> list[Table]:
    with connect_database(find_endpoint(job.endpoints, spec.connection), job.monitor) as target:
        names = {load.table for load in Journal(target).list_loads(spec.prefix, spec.run)}
        return list({table.key: table for table in map(target.identify, sorted(names))}.values())


def preview(spec: UndoSpec, endpoint: Endpoint, monitor: Monitor) -> dict[str, Any]:
    """Run the whole undo and roll back, since a load can be checked only once later ones are undone."""
    try:
        return run(spec, Job({spec.connection: endpoint}, monitor=monitor, is_test_run=True)).outputs
    except StepError as error:
        if error.code not in (*REFUSALS, "table_gone"):
            raise
        return {"refusal": error.message}


def run(spec: UndoSpec, job: Job) -> Result:
    job = replace(job, is_test_run=job.is_test_run or spec.only_check)
    job.monitor.activity = Activity.SQL
    counts = job.monitor.counts
    try:
        with (
            connect_database(find_endpoint(job.endpoints, spec.connection), job.monitor) as target,
            ledger.writing(target, job) as entry,
        ):
            entry.notes |= {"write": "undo", "undid": spec.run}
            tables = _undo_loads(target, spec, entry)
            entry.result = replace(entry.result, outputs={"tables": tables})
            for change in () if job.is_test_run else CHANGES:
                setattr(counts, change, sum(table[change] for table in tables))
    except BaseException as error:
        counts.inserted = counts.updated = counts.deleted = 0
        if isinstance(error, RowRefused):
            message = f"A rule of the database forbids the undo, so nothing was changed. {error.reason}"
            raise StepError("not_undoable", message) from None
        raise
    for table in () if job.is_test_run else tables:
        summary = "{table}: {deleted:,} removed, {updated:,} changed back, {inserted:,} brought back."
        job.monitor.log(summary.format(**table))
    return entry.result


def _undo_loads(target: Database, spec: UndoSpec, entry: ledger.Entry) -> list[dict[str, Any]]:
    journal = Journal(target)
    loads = journal.list_loads(spec.prefix, spec.run)
    if len(loads) < max(spec.loads, 1):
        raise StepError(
            "not_kept",
            f"Connection {spec.connection} does not hold what undoing this run needs. "
            "It is kept only for as many runs as `undo` says, and only until a Reset. "
            f"{RELOAD_INSTEAD}",
        )
    earliest: dict[str, Load] = {}
    tables: dict[str, dict[str, Any]] = {}
    for load in loads:
        if load.stream in earliest:
            head = earliest[load.stream].prior
        else:
            head = latest.seq if (latest := entry.ledger.read_latest(load.stream)) else 0
        if head != load.head:
            # The portal has refused already if it knows of a later run that could be undone first.
            raise StepError(
                "later_load",
                f"Since this run, the watermark of {load.table} has been set, or a run that has been deleted "
                f"has loaded it. {RELOAD_INSTEAD}",
            )
        if load.obstacle:
            raise StepError("not_undoable", f"The load of {load.table} cannot be undone. {load.obstacle}")
        earliest[load.stream] = load
        counts = restore(target, load, journal.name_rows(load.claim)) if load.columns else Counts()
        sums = tables.setdefault(load.table, {"table": load.table, **dict.fromkeys(CHANGES, 0)})
        for change in CHANGES:
            sums[change] += getattr(counts, change)
    journal.forget(spec.prefix, spec.run)
    for load in earliest.values():
        _rewind(load, entry, journal)
    return list(tables.values())


def _rewind(load: Load, entry: ledger.Entry, journal: Journal) -> None:
    latest = entry.ledger.read_latest(load.stream)
    seq = entry.extend(load.stream, latest, load.state)
    journal.move_head(load.stream, load.prior, seq)
    if latest and (state := latest.state) and "watermark" in state:
        restored = (load.state or {}).get("watermark")
        entry.add_mark(
            Mark(state["step"], state["target"], seq, state["column"], state["watermark"], restored)
        )
