"""Loads each child table as a copy of its own, and adds what it did to the step's result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cache
from uuid import uuid5

from apps.engine.children.earlier_rows import find_earlier, list_unfilled
from apps.engine.children.rows import ChildRows
from apps.engine.columns import Reject
from apps.engine.connectors.database import Database
from apps.engine.errors import StepError
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.ledger import Entry
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.table import Reread
from apps.engine.monitor import Counts, Monitor

# Loads the rows with that job, and returns the table's name.
Load = Callable[[ChildRows, Job, Entry], str]


def load_children(
    parents: ParentRows, stream: Stream, job: Job, entry: Entry, load: Load, reread: Reread
) -> None:
    """`stream` is the parent table's."""
    spec, earlier = parents.spec, ParentRows(parents.spec)

    @cache
    def read_earlier() -> ParentRows:
        if reader := reread(()):
            find_earlier(earlier, reader, parents, stream, job)
        return earlier

    has_changed = parents.plan or (parents.was_read and spec.target.mode == "replace")
    children = spec.children if has_changed else list_unfilled(stream, parents.added)
    assert isinstance(stream.target, Database)
    job.monitor.log(f"{spec.target.table}: {job.monitor.counts.describe()}.")
    with closing(earlier):
        _load_each(
            [ChildRows(parents, one, stream.target, read_earlier) for one in children], job, entry, load
        )


def _load_each(children: list[ChildRows], job: Job, entry: Entry, load: Load) -> None:
    monitor, outputs = job.monitor, {}
    for rows in children:
        own, child = Entry(entry.ledger), rows.child
        with rows, _counting(monitor, child.table) as counts:
            if job.reload:  # No share of rows that were rejected before is too high.
                rows.copy = rows.copy.model_copy(update={"max_error_percent": 100})
            load(rows, _make_job(job, rows), own)
        monitor.log(f"{child.table}: {counts.describe()}.")
        outputs[child.table] = own.result.outputs | {"id": rows.target.identify(child.table).digest}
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
