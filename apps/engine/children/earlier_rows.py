"""Finds the records of earlier loads again, to fill a child table or column that they lack."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from apps.engine.children.rows import has_column_to_fill
from apps.engine.columns import Batch, find_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.definition.children import ChildSpec
from apps.engine.incremental.selection import make_quiet_monitor
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.ownership import Owners, OwnershipGuard
from apps.engine.load.parent_rows import ParentRows, list_keys
from apps.engine.load.plan import plan_keys
from apps.engine.load.prefetch import spool
from apps.engine.load.rejects import Rejects
from apps.engine.load.scope import find_column
from apps.engine.load.staging import Stage
from apps.engine.transform.reader import TransformedReader


def list_unfilled(stream: Stream, added: list[str]) -> list[ChildSpec]:
    """Return the children that have work to do even if no record is new."""
    spec = stream.spec

    def lacks_column(child: ChildSpec) -> bool:
        own = Stream(stream.target, stream.ledger, spec.make_child(child), stream.step)
        return has_column_to_fill(own, [*child.list_added(spec.parent_key), *own.state.get("names", ())])

    return [child for child in spec.children if child.table in added or lacks_column(child)]


def find_earlier(earlier: ParentRows, reader: Reader, loaded: ParentRows, stream: Stream, job: Job) -> None:
    """Give `earlier` the reader's records that the table holds, other than those that were just loaded."""
    spec, target = stream.spec, stream.target
    assert isinstance(target, Database) and stream.table
    if not reader.names or not (table := target.inspect(stream.table)):
        return
    cursor = find_name(spec.incremental.column or "", reader.names) if spec.incremental else None
    rows = TransformedReader(reader, spec, job, cursor=cursor)
    earlier.carry_arrays(rows)
    key = [name for one in (*spec.target.scope, *spec.parent_key) if (name := find_name(one, rows.names))]
    names = [*key, *(name for name, source in rows.copied.items() if source == cursor)]
    pairs = {name: column for name in names if (column := find_column(table, name))}
    plan = plan_keys(rows, table, pairs, len(key), spec)
    earlier.begin(plan)
    done = {key for batch in loaded.read() for key in list_keys(batch.data)}

    def read_others() -> Iterator[Batch]:
        for batch in spool(cast_batches(rows.batches(), plan, target)):
            is_other = [key not in done for key in list_keys(batch.data.select(earlier.places))]
            if any(is_other):
                yield batch.filter(pa.array(is_other))

    # A record that cannot be staged was rejected when it was new.
    quiet = replace(job, monitor=make_quiet_monitor(job.monitor), keep_rejects=lambda rejects: None)
    rejects = Rejects(quiet, 100, rows.redact)
    guard = OwnershipGuard(target, table, Owners(stream.history, job), spec.constants, plan.scope, plan.key)
    Stage(guard, plan, rejects, rows.cursor_column, parents=earlier).match(read_others())
