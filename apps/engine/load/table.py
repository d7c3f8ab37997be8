"""Loads an open source into a table, inside the caller's transaction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from apps.engine.columns import Batch, find_name
from apps.engine.compare.differences import Differences
from apps.engine.compare.target_rows import read_target
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import CopySpec
from apps.engine.job import Job
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.deletes import delete_all, delete_keys, read_keys, refuse_empty_source
from apps.engine.load.history import TargetHistory
from apps.engine.load.insert import Appender
from apps.engine.load.ownership import Owners, OwnershipGuard
from apps.engine.load.plan import Plan, make_plan
from apps.engine.load.prefetch import read_ahead, spool
from apps.engine.load.rejects import Rejects
from apps.engine.load.staging import Stage
from apps.engine.transform.reader import TransformedReader

# Opens all the rows of the source that have these columns, whatever the watermark. None if there are none.
Reread = Callable[[Sequence[str]], Reader | None]


@dataclass
class TableLoad:
    source: Connector
    target: Database
    spec: CopySpec
    job: Job
    history: TargetHistory
    fed: Mapping[str, str] | None  # the last committed `Plan.fed`
    overwrites: bool  # if set, a merge also replaces the rows whose cursor is newer

    def run(
        self, reader: Reader, deletions: Reader | None = None, reread: Reread | None = None
    ) -> Plan | None:
        """Transform and write the reader's rows. Return None if the table is missing and was not created.

        `deletions` lists keys to delete first, so that a key which was deleted and inserted again survives.
        With `reread`, a merge also fills a new column in the rows that it loaded earlier.
        """
        target, spec, counts = self.target, self.spec, self.job.monitor.counts
        mode, transformed = spec.target.mode, self._transform(reader)
        if not (plan := make_plan(transformed, target, spec, self.fed, self.history)):
            return None
        owners = Owners(self.history, self.job)
        guard = OwnershipGuard(target, plan.table, owners, spec.constants, plan.scope, plan.key)
        rejects = Rejects(self.job, spec.max_error_percent, transformed.redact, plan)
        if recorder := target.recorder:
            recorder.watch(plan.table, list(plan.key), replaces=mode == "replace", scope=plan.scope)

        keys = None if deletions is None else read_keys(deletions, plan, target)
        # Read now, since writing may lock a source in the same file.
        refill = self._read_new_columns(plan, reread) if reread and plan.new else None
        batches = spool(transformed.batches()) if target.blocks_reader(self.source) else transformed.batches()
        if spec.replica or spec.deletes != "keep":
            self._load_differences(guard, plan, rejects, batches)
            return plan
        if mode == "replace":
            counts.deleted = delete_all(guard)
        elif keys is not None:
            counts.deleted = delete_keys(guard, plan, keys)
        # A row may refer to a later one, so such a table must be given all of them in one statement.
        staged = mode == "merge" or plan.table.refers_to_itself or (recorder and recorder.needs_statements)
        appender = Appender(target, plan.table.name, plan.targets, rejects)
        if staged or not appender.relay(transformed):
            with closing(read_ahead(cast_batches(batches, plan, target), self.source.cancel)) as ready:
                if staged:
                    stage = Stage(guard, plan, rejects, transformed.cursor_column, overwrites=self.overwrites)
                    stage.load(rejects.sift(ready))
                else:
                    appender.insert(rejects.sift(ready))
        if refill and not rejects.too_many:
            part, values = refill
            Stage(guard, part, rejects, transformed.cursor_column, inserts=False).load(rejects.sift(values))
        rejects.conclude()

        if mode == "replace" and counts.deleted and not counts.loaded and not spec.allow_empty:
            raise refuse_empty_source(spec.source.label, plan.table.name)
        if counts.loaded:
            guard.note_load()
        target.finish_load(plan.table, plan.names)
        return plan

    def _load_differences(
        self, guard: OwnershipGuard, plan: Plan, rejects: Rejects, batches: Iterator[Batch]
    ) -> None:
        target, counts = self.target, self.job.monitor.counts
        key = [plan.names.index(name) for name in plan.key]
        compared = [place for place, name in enumerate(plan.names) if name not in plan.stamps]
        if not key:
            counts.deleted = delete_all(guard)
        with Differences() as found:
            found.compare(cast_batches(batches, plan, target), read_target(target, plan), key, compared)
            if found.extra and self.spec.deletes == "remove":
                own = [name for name in plan.key if name not in plan.scope]
                keys = (replace(batch, data=batch.data.select(own)) for batch in found.read_extra())
                counts.deleted = delete_keys(guard, plan, keys)
            Stage(guard, plan, rejects, None).load(rejects.sift(found.read_changed()))
        rejects.conclude()
        if counts.loaded:
            guard.note_load()
        target.finish_load(plan.table, plan.names)

    def _transform(self, reader: Reader) -> TransformedReader:
        """Wrap the reader in the copy's transforms. A merge also needs the cursor, to keep the newest row."""
        spec = self.spec
        column = spec.incremental.column if spec.incremental and spec.target.mode == "merge" else None
        return TransformedReader(
            reader, spec, self.job, cursor=find_name(column, reader.names) if column else None
        )

    def _read_new_columns(self, plan: Plan, reread: Reread) -> tuple[Plan, Iterator[Batch]] | None:
        monitor, new = self.job.monitor, ", ".join(plan.new)
        if self.spec.target.mode != "merge":
            monitor.log(f"The rows that were appended earlier have no value for {new}.")
            return None
        if not (reader := reread([plan.fed[name] for name in plan.new if name in plan.fed])):
            return None
        monitor.log(f"Reading all rows again, to fill {new} in those that were loaded earlier.")
        transformed, pairs = self._transform(reader), list(zip(plan.sources, plan.targets, strict=True))
        wanted = {source.name: column for source, column in pairs if column.name in (*plan.key, *plan.new)}
        part = replace(plan, sources=transformed.select(wanted), targets=list(wanted.values()))
        names = {source.name for source, column in pairs if column.name in plan.new}
        names |= {transformed.copied[name] for name in names if name in transformed.copied}

        def skip_known_rejects(batch: Batch) -> Batch:
            """Skip rows that are bad in another column, since they were rejected when they were new."""
            rejects = tuple(reject for reject in batch.rejects if reject.column in names)
            return replace(batch, rejects=rejects, skipped=batch.skipped + len(batch.rejects) - len(rejects))

        return part, spool(map(skip_known_rejects, cast_batches(transformed.batches(), part, self.target)))
