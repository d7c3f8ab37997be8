"""Forgets watermarks, and empties tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from apps.engine import ledger
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.connectors.tables import Condition, TableInfo, TableName
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import SYSTEMS
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.incremental.stream import KEPT_FINGERPRINT
from apps.engine.job import Job, Mark, Result, Table
from apps.engine.load.history import TargetHistory, name_history
from apps.engine.load.ownership import Owners, OwnershipGuard
from apps.engine.load.scope import match_any, match_scope, read_scope
from apps.engine.monitor import Activity, Monitor
from apps.engine.undo.journal import Journal

Scopes = Sequence[Mapping[str, str]]


def find_tables(spec: ResetSpec, job: Job) -> list[Table]:
    with connect(find_endpoint(job.endpoints, spec.connection), job.monitor) as target:
        if not isinstance(target, Database):
            return []
        names = spec.truncate or ((spec.table or ledger.NAME,) if spec.table or target.one_writer else ())
        return list({table.key: table for table in map(target.identify, names)}.values())


def count_rows(
    endpoint: Endpoint, tables: Sequence[str], monitor: Monitor, scopes: Mapping[str, Scopes] | None = None
) -> dict[str, int | None]:
    """Count the rows that emptying each table would delete. A missing table counts as None."""
    counts: dict[str, int | None] = dict.fromkeys(tables)
    with connect_database(endpoint, monitor) as database:
        for name in tables:
            if table := database.inspect(database.locate(name)):
                rows = _match_scopes(table, (scopes or {}).get(name) or [{}])
                sql = f"SELECT count(*) FROM {table.name.sql} WHERE {rows.sql}"
                [(counts[name],)] = database.query(sql, **rows.values)
    return counts


def _match_scopes(table: TableInfo, scopes: Scopes) -> Condition:
    values = ({name: [value] for name, value in read_scope(table, scope).items()} for scope in scopes)
    return reduce(or_, (match_any(one, f"scope{place}_") for place, one in enumerate(values)))


def run(spec: ResetSpec, job: Job) -> Result:
    job.monitor.activity = Activity.SQL
    open_target = connect_database if spec.truncate or spec.table else connect
    try:
        with (
            open_target(find_endpoint(job.endpoints, spec.connection), job.monitor) as target,
            ledger.writing(target, job) as entry,
        ):
            entry.notes["write"] = "reset"
            if spec.table:
                assert isinstance(target, Database)
                _forget_table(entry, spec, target.locate(spec.table), job.monitor)
            else:
                for stream in entry.ledger.list_streams(spec.prefix):
                    if stream != spec.prefix:
                        _forget(entry, spec, stream, job.monitor)
            if spec.epoch:
                seq = entry.extend(spec.prefix, entry.ledger.read_latest(spec.prefix), {"epoch": spec.epoch})
                entry.add_mark(Mark(spec.prefix, "", seq, "", None, None))
            if isinstance(target, Database):
                _empty(target, spec, entry, job)
                if target.system in SYSTEMS and (journal := Journal(target)).exists:
                    if spec.table:
                        journal.forget_table(spec.prefix, target.locate(spec.table).text)
                    else:
                        journal.prune(spec.prefix, 0)
    except BaseException:
        job.monitor.counts.deleted = 0
        raise
    return entry.result


def _forget_table(entry: ledger.Entry, spec: ResetSpec, table: TableName, monitor: Monitor) -> None:
    """Forget the workflow's streams into one table, and the watermarks that they kept from former targets."""
    end = f" > {table}"
    own = (stream for stream in entry.ledger.list_streams(spec.prefix) if stream.endswith(end))
    epochs = dict.fromkeys(own, 0) | {step + end: epoch for step, epoch in spec.kept.items()}
    for stream, epoch in epochs.items():
        _forget(entry, spec, stream, monitor, epoch)
    for step in spec.kept:
        entry.add_mark(Mark(step, str(table), 0, "", None, None))


def _forget(entry: ledger.Entry, spec: ResetSpec, stream: str, monitor: Monitor, epoch: int = 0) -> None:
    latest = entry.ledger.read_latest(stream)
    state = (latest and latest.state) or {}
    left: dict[str, Any] = {"epoch": epoch} if epoch else {}
    # While the rows stay in the target, loading them again brings no new data.
    if not spec.truncate and (fingerprint := state.get("fingerprint") or state.get(KEPT_FINGERPRINT)):
        left[KEPT_FINGERPRINT] = fingerprint
    seq = entry.extend(stream, latest, left or None)
    if "watermark" in state:
        entry.add_mark(Mark(state["step"], state["target"], seq, state["column"], state["watermark"], None))
        monitor.log(f"Forgetting the watermark of {stream}.")


def _forget_other_streams(
    entry: ledger.Entry, streams: Sequence[str], table: TableInfo, scope: Mapping[str, str]
) -> None:
    """Reset the tenant's other watermarks for this table, so an archived workflow reloads if restored."""
    done = {record.stream for record in entry.records}
    for stream in streams:
        if stream.endswith(f" > {table.name}") and stream not in done:
            latest = entry.ledger.read_latest(stream)
            state = (latest and latest.state) or {}
            if "watermark" in state and scope.items() <= state.get("scope", {}).items():
                entry.extend(stream, latest, {"epoch": state["epoch"]} if "epoch" in state else None)


def _empty(database: Database, spec: ResetSpec, entry: ledger.Entry, job: Job) -> None:
    tables = {name: table for name in spec.truncate if (table := database.inspect(database.locate(name)))}
    listed = {table.name for name, table in tables.items() if name not in spec.scopes}
    for table in tables.values():
        database.check_writable(table.name)
        if others := [other for other in table.cascades_to if database.locate(other) not in listed]:
            raise StepError(
                "truncate_would_cascade",
                f"Emptying {table.name} would also delete or change rows of {', '.join(others)}, through a "
                "foreign key. Use Reset alone, or empty the tables yourself.",
            )
    streams = entry.ledger.list_streams(spec.prefix.partition("/")[0] + "/") if tables else []
    for name, table in tables.items():
        deleted = 0
        try:
            for given in spec.scopes.get(name) or [{}]:
                scope = read_scope(table, given)
                latest = entry.ledger.read_latest(name_history(table.name))
                owners = Owners(
                    TargetHistory(entry.ledger, table.name, latest), replace(job, stream=spec.prefix)
                )
                OwnershipGuard(database, table, owners, {}, scope).check_emptying()
                deleted += database.empty(table, match_scope(scope))
                _forget_other_streams(entry, streams, table, given)
        except RowRefused as refusal:
            message = f"{table.name} cannot be emptied, so nothing was reset. {refusal.reason}"
            raise StepError(refusal.code, message) from None
        database.monitor.counts.deleted += deleted
        database.monitor.log(f"Emptying {table.name}: {deleted:,} {'row' if deleted == 1 else 'rows'}.")
