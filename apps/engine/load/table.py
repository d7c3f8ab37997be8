"""Loads an open source into a table, inside the caller's transaction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from apps.engine.columns import Batch, find_name
from apps.engine.compare.last_load import LoadRecorder
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.replicate import TARGET_SYSTEMS
from apps.engine.job import Job
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.deletes import delete_all, delete_keys, read_keys, refuse_empty_source
from apps.engine.load.differences import Referrers, Subset, load_differences, must_delete_last
from apps.engine.load.fingerprint import Fingerprint
from apps.engine.load.history import TargetHistory
from apps.engine.load.insert import Appender
from apps.engine.load.key_clashes import check_staged_keys
from apps.engine.load.marks import add_mark_column, may_have_marks
from apps.engine.load.ownership import Owners, OwnershipGuard
from apps.engine.load.parent_rows import ParentRows
from apps.engine.load.plan import Plan, make_plan
from apps.engine.load.predecessors import check_table_is_clear
from apps.engine.load.prefetch import read_ahead, spool
from apps.engine.load.reject_order import RejectOrder
from apps.engine.load.rejects import Rejects
from apps.engine.load.scope import match_scope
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
    record: LoadRecorder
    fingerprint: Fingerprint | None = None  # sees the rows of a load that does not compare
    # Whether to write only the differences, which needs all the source's rows. By default the copy decides.
    compares: bool | None = None
    # Deletes what the source lacks, in a load that does not compare.
    remove_extra: Callable[[OwnershipGuard, Plan], None] | None = None
    # Is told whether the target has rows, and may confine the comparison to some of the source's.
    narrow: Callable[[TransformedReader, Plan, bool], Subset | None] | None = None
    referrers: Referrers | None = None
    parents: ParentRows | None = None  # is told what becomes of each row, if the copy has child tables
    unread: int = 0  # the source's rows that are known to be equal, which count for `max_error_percent`
    # Whether a rejected row may be older than another with its key. A load sets it, and a reload is told.
    may_be_superseded: bool = False

    def run(
        self, reader: Reader, deletions: Reader | None = None, reread: Reread | None = None
    ) -> Plan | None:
        """Transform and write the reader's rows. Return None if the table is missing and was not created.

        `deletions` lists keys to delete first, so that a key which was deleted and inserted again survives.
        With `reread`, a merge also fills a new column in the rows that it loaded earlier.
        """
        target, spec, counts = self.target, self.spec, self.job.monitor.counts
        mode, transformed = spec.target.mode, self._transform(reader)
        if self.parents:
            self.parents.carry_arrays(transformed)
        if not (plan := make_plan(transformed, target, spec, self.fed, self.history)):
            return None
        if self.parents:
            self.parents.begin(plan)
        if spec.deletes == "mark":
            plan = add_mark_column(target, plan)
            self.history.state["has_marks"] = True
        owners = Owners(self.history, self.job)
        guard = OwnershipGuard(target, plan.table, owners, spec.constants, plan.scope, plan.key)
        check_table_is_clear(guard)
        rejects = Rejects(self.job, spec.max_error_percent, transformed.redact, plan)
        rejects.unread, rejects.on_refusal = self.unread, self.record.note_refused
        # A replace whose deletions would cascade is left to be refused.
        compares = self._compares and not (mode == "replace" and plan.table.cascades_to)
        if recorder := target.recorder:
            replaces = mode == "replace" and not compares
            recorder.watch(plan.table, list(plan.key), replaces=replaces, scope=plan.scope)

        scope = match_scope(plan.scope)
        has_rows = compares and target.has_rows(plan.table.name, scope)
        if subset := self.narrow(transformed, plan, has_rows) if self.narrow else None:
            self.record.is_whole = self.record.rereads_refused = False
            rejects.unread = subset.table_rows
        self.record.begin(plan, transformed)
        with self._watch_order(transformed, plan, rejects):
            if has_rows:
                options = spec.model_copy(update={"deletes": "remove"}) if mode == "replace" else spec
                load_differences(
                    guard,
                    plan,
                    options,
                    transformed,
                    rejects,
                    self.record,
                    has_marks=self._has_marks,
                    subset=subset,
                    referrers=self.referrers,
                    parents=self.parents,
                )
            else:
                self._write(guard, plan, transformed, rejects, deletions, reread)
            rejects.conclude()

        may_be_empty = mode == "replace" and counts.deleted and not counts.loaded and not spec.allow_empty
        if may_be_empty and not (compares and target.has_rows(plan.table.name, scope)):
            raise refuse_empty_source(spec.source.label, plan.table.name)
        if counts.loaded:
            guard.note_load()
        target.finish_load(plan.table, plan.names)
        return plan

    @contextmanager
    def _watch_order(self, transformed: TransformedReader, plan: Plan, rejects: Rejects) -> Iterator[None]:
        """Set `may_be_superseded` after a merge whose source can have several rows with one key."""
        if self.spec.target.mode != "merge" or not plan.key or plan.keeps_source_key or self.job.reload:
            yield
            return
        with closing(RejectOrder(transformed, plan, self.target)) as order:
            rejects.on_batch = order.add
            yield
            has_refusals = bool(self.record.refused or self.parents)
            self.may_be_superseded = order.may_be_superseded(has_refusals=has_refusals)

    def _write(
        self,
        guard: OwnershipGuard,
        plan: Plan,
        transformed: TransformedReader,
        rejects: Rejects,
        deletions: Reader | None,
        reread: Reread | None,
    ) -> None:
        """Write all of the reader's rows."""
        target, counts, cursor = self.target, self.job.monitor.counts, transformed.cursor_column
        keys = None
        if deletions is not None:
            loaded = dict(zip(plan.names, plan.sources, strict=True))
            own = [loaded[name].name for name in plan.key if name not in plan.scope]
            keys = read_keys(transformed.mask_keys(deletions, own), plan, target)
        # Read now, since writing may lock a source in the same file.
        refill = self._read_new_columns(plan, reread) if reread and plan.new else None
        batches = spool(transformed.batches()) if target.blocks_reader(self.source) else transformed.batches()
        if self.spec.target.mode == "replace":
            counts.deleted = delete_all(guard)
        elif keys is not None:
            counts.deleted = delete_keys(guard, plan, keys, marks=self.spec.deletes == "mark")
        if self.remove_extra and not must_delete_last(plan):
            self.remove_extra(guard, plan)
        staged = self._needs_stage(guard, plan)
        appender = None if staged else Appender(target, plan.table.name, plan.targets, rejects)
        if appender and appender.relay(transformed, self.fingerprint):
            self.record.note_relayed(target, counts.loaded)
        else:
            rows = self.record.watch(cast_batches(batches, plan, target))
            rows = self.fingerprint.watch(transformed, rows) if self.fingerprint else rows
            with closing(read_ahead(rows, self.source.cancel)) as ready:
                if appender:
                    appender.insert(rejects.sift(ready))
                else:
                    stage = Stage(
                        guard,
                        plan,
                        rejects,
                        cursor,
                        overwrites=self.overwrites,
                        unmarks=self._has_marks,
                        parents=self.parents,
                    )
                    check = partial(check_staged_keys, plan) if self._compares else None
                    stage.load(rejects.sift(ready), stage.check_order if self.may_be_superseded else check)
        if self.remove_extra and must_delete_last(plan) and not rejects.too_many:
            self.remove_extra(guard, plan)
        if refill and not rejects.too_many:
            part, values = refill
            Stage(guard, part, rejects, cursor, inserts=False).load(rejects.sift(values))

    def _needs_stage(self, guard: OwnershipGuard, plan: Plan) -> bool:
        recorder = self.target.recorder
        # A row may refer to a later one, so such a table must be given all of them in one statement.
        if plan.table.refers_to_itself or (recorder and recorder.needs_statements) or self.parents:
            return True
        # A load that would compare has found its scope empty, so rows with distinct keys can be appended.
        return bool(plan.key) and not (
            self._compares and self._has_distinct_keys(plan) and not guard.records_keys
        )

    def _has_distinct_keys(self, plan: Plan) -> bool:
        """Return whether the source's primary key reaches the target's unchanged."""
        pairs = zip(plan.sources, plan.targets, strict=True)
        return bool(plan.keeps_source_key and plan.table.key and not self.spec.cast) and all(
            source.kind is column.kind and column.name in plan.fed
            for source, column in pairs
            if column.name in plan.key and column.name not in plan.scope
        )

    @property
    def _compares(self) -> bool:
        spec, job = self.spec, self.job
        if self.target.system not in TARGET_SYSTEMS and spec.deletes == "keep":
            return False
        if self.compares is not None:
            return self.compares
        is_partial = spec.incremental or job.reload or job.window
        if job.is_repair and not is_partial and not spec.explain_unverifiable():
            return True
        return spec.target.mode == "merge" and bool(spec.replica or spec.deletes != "keep") and not is_partial

    @property
    def _has_marks(self) -> bool:
        return may_have_marks(self.spec, self.history)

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
