"""Loads each child table as a copy of its own, and adds what it did to the step's result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from uuid import uuid5

from apps.engine.children.rows import ChildRows
from apps.engine.columns import Reject
from apps.engine.connectors.database import Database
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.ledger import Entry
from apps.engine.load.parent_rows import ParentRows
from apps.engine.monitor import Counts, Monitor

# Loads the rows with that job, and returns the table's name.
Load = Callable[[ChildRows, Job, Entry], str]


def load_children(parents: ParentRows, target: Database, job: Job, entry: Entry, load: Load) -> None:
    monitor, outputs = job.monitor, {}
    monitor.log(f"{parents.spec.target.table}: {monitor.counts.describe()}.")
    for child in parents.spec.children:
        own = Entry(entry.ledger)
        with ChildRows(parents, child, target) as rows, _counting(monitor, child.table) as counts:
            if job.reload:  # No share of rows that were rejected before is too high.
                rows.copy = rows.copy.model_copy(update={"max_error_percent": 100})
            load(rows, _make_job(job, rows), own)
        monitor.log(f"{child.table}: {counts.describe()}.")
        outputs[child.table] = own.result.outputs
        entry.records += own.records
        entry.notes |= own.notes
        if counts.loaded or counts.deleted:
            entry.result = replace(entry.result, is_repeat=False)
    totals = {"rows": monitor.counts.loaded, **asdict(monitor.counts), "children": outputs}
    entry.result = replace(entry.result, outputs=entry.result.outputs | totals)


def _make_job(job: Job, rows: ChildRows) -> Job:
    def keep_rejects(rejects: Sequence[Reject]) -> None:
        job.keep_rejects([rows.blame(reject) for reject in rejects])

    claim = uuid5(job.claim, rows.child.table)  # Undo keeps each table's rows under a name made of it.
    return replace(job, claim=claim, keep_rejects=keep_rejects, reload=None, window=None, is_repair=False)


@contextmanager
def _counting(monitor: Monitor, table: str) -> Iterator[Counts]:
    """Count one table's rows apart, then add them to the step's. Name the table in errors and warnings."""
    total, counts, warned = monitor.counts, Counts(), len(monitor.warnings)
    monitor.table_counts, monitor.counts = [total, counts], counts
    try:
        yield counts
    except StepError as error:
        raise StepError(error.code, f"{table}: {error.message}", transient=error.transient) from None
    finally:
        monitor.table_counts = [monitor.progress]
        vars(total).update(asdict(monitor.progress))
        monitor.counts, monitor.table_counts = total, []
        monitor.warnings[warned:] = [f"{table}: {text}" for text in monitor.warnings[warned:]]
