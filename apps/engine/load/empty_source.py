"""Loads a source that has no rows and names no columns, such as a JSON file that holds `[]`."""

from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import CopySpec
from apps.engine.formats.write.target import empty_file, holds_rows
from apps.engine.job import Job
from apps.engine.load.deletes import delete_all, refuse_empty_source
from apps.engine.load.history import TargetHistory
from apps.engine.load.ownership import Owners, OwnershipGuard
from apps.engine.load.scope import read_scope


def load_empty_source(
    reader: Reader, target: Database | FileStore, spec: CopySpec, job: Job, history: TargetHistory
) -> None:
    """Handle a source with no columns. A replace empties its target, and no table or file is created."""
    reader.select({})
    for _ in reader.batches():  # so that the files are counted, and checked for changes
        pass
    job.monitor.log(f"{spec.source.label} holds no rows.")
    if spec.deletes != "keep":
        job.monitor.warn(
            f"No rows of {spec.target.table} were deleted, since {spec.source.label} has no rows and names "
            "no columns. To empty the table, use `mode: replace` with `allow_empty: true`."
        )
    if spec.target.mode != "replace":
        return
    if isinstance(target, Database):
        if table := target.inspect(target.locate(spec.target.table or "")):
            scope = read_scope(table, spec.target.scope)
            if recorder := target.recorder:
                recorder.watch(table, [], replaces=True, scope=scope)
            guard = OwnershipGuard(target, table, Owners(history, job), spec.constants, scope)
            job.monitor.counts.deleted = delete_all(guard)
        had_rows = bool(job.monitor.counts.deleted)
    elif had_rows := holds_rows(target, spec.target):
        empty_file(target, spec.target)
    if had_rows and not spec.allow_empty:
        raise refuse_empty_source(spec.source.label, spec.target.table or spec.target.path)
