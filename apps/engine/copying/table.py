"""Loads an open source into a table, inside the caller's transaction."""

from collections.abc import Mapping
from contextlib import closing

from apps.engine.columns import find_name
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.copying.deleting import delete_all, delete_keys, read_keys
from apps.engine.copying.flow import read_ahead, spool
from apps.engine.copying.loading import Appender
from apps.engine.copying.plan import Plan, make_plan
from apps.engine.copying.rejects import Rejects
from apps.engine.copying.screening import screen
from apps.engine.copying.staging import Stage
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.shaping import shape


def load_table(
    reader: Reader,
    source: Connector,
    target: Database,
    spec: CopySpec,
    job: Job,
    *,
    cursor: str | None = None,
    deletions: Reader | None = None,
    fed: Mapping[str, str] | None = None,
) -> Plan:
    """Shape the reader's rows and write them.

    `cursor` is the source's column whose newest value wins a merge. `deletions` gives keys to delete first,
    so that a key which was deleted and made again survives. `fed` is the last committed `Plan.fed`.
    """
    counts, mode = job.monitor.counts, spec.target.mode
    origin = spec.source.path or spec.source.table or "the query"
    cursor = find_name(cursor, reader.names) if cursor and mode == "merge" else None
    shaped = shape(reader, spec, job, cursor=cursor)
    plan = make_plan(shaped, origin, target, spec.target, fed)
    rejects = Rejects(job, spec.max_error_percent)
    if recorder := target.recorder:
        recorder.watch(plan.table, list(plan.key), replaces=mode == "replace")

    keys = None if deletions is None else read_keys(deletions, plan, target)
    batches = spool(shaped.batches()) if target.blocks_reader(source) else shaped.batches()
    if mode == "replace":
        counts.deleted = delete_all(target, plan.table)
    elif keys is not None:
        counts.deleted = delete_keys(target, plan, keys)
    # A row may refer to a later one, so such a table must be given all of them in one statement.
    staged = mode == "merge" or plan.table.refers_to_itself or (recorder and recorder.needs_statements)
    appender = Appender(target, plan.table.name, plan.targets, rejects)
    if staged or not appender.relay(shaped):
        with closing(read_ahead(screen(batches, plan, target), source.cancel)) as ready:
            if staged:
                Stage(target, plan, rejects, shaped.given[cursor] if cursor else None).load(
                    rejects.sift(ready)
                )
            else:
                appender.insert(rejects.sift(ready))
    rejects.conclude()

    if mode == "replace" and counts.deleted and not counts.loaded and not spec.allow_empty:
        raise StepError(
            "empty_source",
            f"No rows came from {origin}, so {plan.table.name} keeps the rows it has. "
            "If it should be emptied, add `allow_empty: true` to the copy.",
        )
    target.finish_load(plan.table, plan.names)
    return plan
