"""Forgets watermarks, and empties tables."""

from collections.abc import Sequence

from apps.engine import ledger
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.database import Database, RowRefused
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import SYSTEMS
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Job, Mark, Result, Table
from apps.engine.monitor import Activity, Monitor
from apps.engine.undoing.journal import Journal


def find_tables(spec: ResetSpec, job: Job) -> list[Table]:
    with connect(find_endpoint(job.endpoints, spec.connection), job.monitor) as target:
        if not isinstance(target, Database):
            return []
        names = spec.truncate or ((ledger.NAME,) if target.one_writer else ())
        return list({table.key: table for table in map(target.identify, names)}.values())


def count_rows(endpoint: Endpoint, tables: Sequence[str], monitor: Monitor) -> dict[str, int | None]:
    """None for a table that is not there."""
    with connect_database(endpoint, monitor) as database:
        found = {table: database.inspect(database.locate(table)) for table in tables}
        return {
            table: database.query(f"SELECT count(*) FROM {info.name.sql}")[0][0] if info else None
            for table, info in found.items()
        }


def run(spec: ResetSpec, job: Job) -> Result:
    job.monitor.activity = Activity.SQL
    dial = connect_database if spec.truncate else connect
    try:
        with (
            dial(find_endpoint(job.endpoints, spec.connection), job.monitor) as target,
            ledger.writing(target, job) as entry,
        ):
            entry.notes["write"] = "reset"
            for stream in entry.ledger.list_streams(spec.prefix):
                if stream != spec.prefix:
                    _forget(entry, stream, job.monitor)
            if spec.epoch:
                seq = entry.extend(spec.prefix, entry.ledger.read_latest(spec.prefix), {"epoch": spec.epoch})
                entry.add_mark(Mark(spec.prefix, "", seq, "", None, None))
            if isinstance(target, Database):
                _empty(target, spec.truncate)
                if target.system in SYSTEMS and (journal := Journal(target)).exists:
                    journal.prune(spec.prefix, 0)
    except BaseException:
        job.monitor.counts.deleted = 0
        raise
    return entry.result


def _forget(entry: ledger.Entry, stream: str, monitor: Monitor) -> None:
    latest = entry.ledger.read_latest(stream)
    seq = entry.extend(stream, latest, None)
    if latest and (state := latest.state) and "watermark" in state:
        entry.add_mark(Mark(state["step"], state["target"], seq, state["column"], state["watermark"], None))
        monitor.log(f"Forgetting the watermark of {stream}.")


def _empty(database: Database, names: Sequence[str]) -> None:
    tables = [table for name in names if (table := database.inspect(database.locate(name)))]
    listed = {table.name for table in tables}
    for table in tables:
        database.check_writable(table.name)
        if others := [other for other in table.cascades_to if database.locate(other) not in listed]:
            raise StepError(
                "truncate_would_cascade",
                f"Emptying {table.name} would also delete or change rows of {', '.join(others)}, through a "
                "foreign key. Use Reset alone, or empty the tables yourself.",
            )
    for table in tables:
        try:
            deleted = database.empty(table)
        except RowRefused as refusal:
            message = f"{table.name} cannot be emptied, so nothing was reset. {refusal.reason}"
            raise StepError(refusal.code, message) from None
        database.monitor.counts.deleted += deleted
        database.monitor.log(f"Emptying {table.name}: {deleted:,} {'row' if deleted == 1 else 'rows'}.")
