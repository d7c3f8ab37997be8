"""Compares a copy's target with its source as a load would, and writes nothing."""

from dataclasses import dataclass, field, replace
from typing import Any

from apps.engine.columns import find_name
from apps.engine.compare.differences import Differences, Sift
from apps.engine.compare.digest import Digest
from apps.engine.compare.last_load import LastLoad, plan_verification
from apps.engine.compare.matching import Outcome
from apps.engine.compare.target_rows import begin_comparing
from apps.engine.connectors import connect, connect_database, find_endpoint
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.postgresql.row_versions import is_untouched
from apps.engine.connectors.sql.embedded import EmbeddedDatabase
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.incremental.cursor import Cursor
from apps.engine.incremental.replica import choose_cursor
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job, Result, Table
from apps.engine.load.marks import may_have_marks
from apps.engine.load.plan import Plan, make_plan
from apps.engine.load.scope import find_column, match_scope
from apps.engine.monitor import Activity
from apps.engine.replicate.presence import describe_gone
from apps.engine.replicate.schema_changes import SchemaHistory
from apps.engine.transform.reader import TransformedReader
from apps.engine.verify import notes
from apps.engine.verify.evidence import Evidence, add_rejected, add_rows
from apps.engine.verify.logged_changes import LoggedChanges, LogPeek
from apps.engine.verify.newest_rows import keep_newest
from apps.engine.verify.report import PROBLEMS, REAL_PROBLEMS, Report
from apps.engine.verify.second_read import SecondRead


def find_tables(spec: CopySpec, job: Job) -> list[Table]:
    """Return the table to lock, so that no load of it commits while it is compared."""
    with _connect_target(spec, job) as target:
        _begin(target, job)
        return [target.identify(spec.target.table or "")]


def run(spec: CopySpec, job: Job) -> Result:
    monitor = job.monitor
    if spec.replica and spec.replica.is_gone:
        monitor.log(describe_gone(spec))
        return Result({"gone": True})
    monitor.activity = Activity.EXTRACTING
    with (
        _connect_target(spec, job) as target,
        connect(find_endpoint(job.endpoints, spec.source.connection), monitor) as connector,
    ):
        _begin(target, job)
        source = SqlSource.require(connector)
        spec = choose_cursor(spec.with_scope_columns(), source, job)
        found = _Verify(
            spec, job, source, target, Stream(target, target.open_ledger(), spec, job.stream)
        ).run()
    monitor.counts.received = monitor.counts.skipped = found["rows"]
    for name, reason in found["left_out"].items():
        monitor.log(f"{name} was not compared. {reason}")
    for note in found["notes"]:
        monitor.log(note)
    counts = ", ".join(f"{found[name]:,} {name.replace('_', ' ')}" for name in PROBLEMS if found[name])
    verdict = "they are equal" if found["is_equal"] else counts or "the table or a column is missing"
    monitor.log(f"Compared {found['table']} with {found['rows']:,} rows of {found['source']}: {verdict}.")
    return Result({"verification": found})


def _connect_target(spec: CopySpec, job: Job) -> Database:
    if reason := spec.explain_unverifiable():
        raise StepError("cannot_verify", f"This copy cannot be verified. {reason}")
    return connect_database(find_endpoint(job.endpoints, spec.target.connection), job.monitor)


def _begin(target: Database, job: Job) -> None:
    if isinstance(target, EmbeddedDatabase) and not target.path.exists():
        target.begin_test_run(job.claim)  # an empty database then stands in for the file
    else:
        begin_comparing(target)


@dataclass
class _Verify:
    spec: CopySpec
    job: Job
    source: SqlSource
    target: Database
    stream: Stream
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True  # whether the target has the table, and every column that a load would write

    def run(self) -> dict[str, Any]:
        spec, stream, reader = self.spec, self.stream, self._read_source()
        if plan := make_plan(reader, self.target, spec, stream.fed, stream.history, preview=True):
            plan = plan_verification(plan, reader, spec, self.source)
            self.left_out = notes.list_left_out(plan, spec)
            report = self._compare(plan, reader)
        else:
            report = self._count_all_missing(reader)
        found = report.to_output()
        found["is_equal"] &= self.is_complete
        about = {"table": stream.destination, "source": spec.source.label}
        return about | found | {"left_out": self.left_out, "notes": [*filter(None, self.notes)]}

    def _read_source(self, plan: Plan | None = None) -> TransformedReader:
        """Open the source. With a plan, also select its columns."""
        spec = self.spec
        rows = self.source.read(spec.source, self.job.parameters)
        column = spec.incremental and spec.incremental.column
        reader = TransformedReader(rows, spec, self.job, find_name(column, rows.names) if column else None)
        if plan:
            reader.select({given.name: held for given, held in zip(plan.sources, plan.targets, strict=True)})
        return reader

    def _start_report(self, key: list[str], masked: list[str]) -> Report:
        sampled = set(PROBLEMS if self.spec.diagnostics else ())
        if notes.has_other_tenants(self.stream, self.job):
            sampled -= {"extra", "different", "changed_since", "kept"}  # they may show other tenants' rows
        return Report(key, masked, sampled)

    def _count_all_missing(self, reader: TransformedReader) -> Report:
        self.is_complete = False
        self.notes.append(f"{self.stream.destination} does not exist, so all rows are missing.")
        if self.spec.replica and self.spec.replica.is_new:
            # Not `changed_since`, which would pass a new table on which every load fails.
            self.notes.append("The table is new at the source. The next run, or Repair, copies it.")
        reader.select(dict.fromkeys(reader.names))
        key = [
            found for name in self.spec.target.key or reader.key if (found := find_name(name, reader.names))
        ]
        report = self._start_report(key, list(reader.masks))
        for batch in reader.batches():
            self.job.monitor.check()
            report.add("missing", batch.data, None)
            report.add_rejects(batch.rejects, reader.redact, reader.copied)
        report.rows = report.counts.total()
        return report

    def _compare(self, plan: Plan, reader: TransformedReader, newest: Sift | None = None) -> Report:
        """Compare both sides. If the source repeats a key, compare again as the load treats such rows."""
        digest, is_replace = Digest(), self.spec.target.mode == "replace"
        has_marks = may_have_marks(self.spec, self.stream.history)
        with Differences(self.target, plan, for_report=True, has_marks=has_marks) as found:
            found.compare(reader, sift=newest or iter, observe=digest.add)
            has_repeats = found.source.count(Outcome.SUPERSEDED)
            if has_repeats and is_replace:
                plan = replace(plan, key=[])
            elif has_repeats and reader.cursor and not newest:
                rows = self.source.read(self.spec.source, self.job.parameters)
                newest = keep_newest(found, Cursor(rows, reader.cursor, None, None))
            else:
                again = SecondRead(self.source, found, self.spec, reader, newest or iter)
                return self._report(found, reader, digest, again)
        return self._compare(plan, self._read_source(plan), newest)

    def _report(
        self, found: Differences, reader: TransformedReader, digest: Digest, again: SecondRead
    ) -> Report:
        last = LastLoad.read(self.stream.state)
        evidence = self._gather_evidence(found, last, digest, again)
        if (replica := self.spec.replica) and replica.follows_log and "log" in self.stream.state:
            differs = bool(found.missing or found.different or found.extra)
            logged = LogPeek(replica, self.job, self.target).read(found.plan, reader, with_keys=differs)
            self._add_logged(evidence, logged)
        report = self._count(found, reader, evidence, again)
        evidence.settled = again.find_settled()
        if len(evidence.settled):
            report = self._count(found, reader, evidence, again)
        if report.real:
            self._explain(report, evidence)
        self._add_altered_columns(report, found, reader, last)
        return report

    def _gather_evidence(
        self, found: Differences, last: LastLoad, now: Digest, again: SecondRead
    ) -> Evidence:
        spec, plan, evidence = self.spec, found.plan, Evidence(refused=set(last.refused))
        if spec.target.mode == "merge" and spec.deletes == "keep":
            # A merge that leaves out `deletes` loads alike, but its author may not know that rows pile up.
            evidence.undeleted = "kept" if "deletes" in spec.model_fields_set else "extra"
        if not (found.missing or found.different or found.extra):
            return evidence
        layout = LastLoad.describe(plan)
        if (last.scope, last.key) == (layout.scope, layout.key):
            keys, rows = last.read_sums(self.stream.parts)
            if rows and last.columns == layout.columns:
                evidence.compare_sums(found, rows, now.rows, keys_only=False)
            elif keys and plan.key:
                evidence.compare_sums(found, keys, now.keys, keys_only=True)
        if last.writer and (last.scope, last.columns) == (layout.scope, layout.columns):
            scope = match_scope(plan.scope)
            evidence.is_untouched = is_untouched(self.target, plan.table.name, scope, last.writer, last.rows)
        evidence.pending, evidence.deleted = again.find_pending(self.stream)
        return evidence

    def _add_logged(self, evidence: Evidence, logged: LoggedChanges) -> None:
        self.notes.append(notes.explain_log(logged))
        evidence.named = logged.rows
        # Sums of the rows tell more, if the last load has left some and they settle every difference.
        is_clear = evidence.changes and not (evidence.keys_only or evidence.changes.is_unclear)
        if logged.reason and not (logged.loss or is_clear):
            evidence.is_rewritten = True
            self.notes.append(notes.explain_rewritten(logged.reason))

    def _count(
        self, found: Differences, reader: TransformedReader, evidence: Evidence, again: SecondRead
    ) -> Report:
        plan, layout = found.plan, LastLoad.describe(found.plan)
        pairs = zip(plan.sources, plan.targets, strict=True)
        masked = [held.name for given, held in pairs if given.name in reader.masks]
        report = self._start_report(layout.key if plan.key else [], masked)
        report.rows = found.source_rows + found.rejected
        add_rejected(report, found, reader, layout.columns)
        for problem, rows, chosen in evidence.classify(found, reader):
            add_rows(report, problem, rows, chosen, layout.columns)
            if problem in REAL_PROBLEMS:
                again.suspect(rows, chosen)
        return report

    def _explain(self, report: Report, evidence: Evidence) -> None:
        """Add the notes that may explain real differences."""
        spec, changes = self.spec, evidence.changes
        self.notes += [notes.explain_sharing(self.stream, self.job), notes.explain_selection(spec)]
        if evidence.undeleted == "extra" and report.counts["extra"]:
            self.notes.append(notes.NEVER_DELETES)
        if not self.stream.state:
            self.notes.append(notes.NOT_LOADED)
        elif evidence.named:
            return  # The log has left no doubt.
        elif changes and not evidence.keys_only:
            self.notes += [notes.UNCLEAR] if changes.is_unclear else []
        elif spec.incremental:
            self.notes.append(notes.explain_watermark(spec))
            if report.counts["extra"] and not (changes or evidence.undeleted):
                self.notes.append(notes.NO_SUMS)
        else:
            self.notes.append(notes.NO_SUMS)

    def _add_altered_columns(
        self, report: Report, found: Differences, reader: TransformedReader, last: LastLoad
    ) -> None:
        """Count the rows that are equal but for a column that the target lacks, or has narrowed."""
        spec, table, compared = self.spec, found.plan.table, [given.name for given in found.plan.sources]
        names = [name for name in reader.names if name not in (*compared, *spec.stamps)]
        lacking = [name for name in names if not find_column(table, name)]
        loaded = [*dict.fromkeys([*(self.stream.fed or ()), *last.columns])]
        dropped = [name for name in lacking if find_name(name, loaded)]
        new = [name for name in lacking if name not in dropped]
        equal, narrowed = found.source.count(Outcome.EQUAL), self._list_narrowed(found.plan)
        if new and spec.target.new_columns != "add":
            self.left_out |= dict.fromkeys(new, "The target has no such column, and the step adds none.")
        elif new:
            self.is_complete = False
            report.counts["changed_since"] += 0 if dropped or narrowed else equal
            self.notes.append(f"{table.name} has no column {', '.join(new)} yet. The next load adds it.")
        if dropped or narrowed:
            self.is_complete = False
            # The values that a narrowed column no longer takes were loaded before it was narrowed.
            report.counts["different"] += equal + (report.counts.pop("rejected", 0) if narrowed else 0)
            report.columns += dict.fromkeys([*dropped, *narrowed], report.counts["different"])
        if dropped:
            self.notes.append(f"{table.name} has lost the column {', '.join(dropped)}, so every row differs.")
        if narrowed:
            report.samples.pop("rejected", None)
            self.notes.append(
                f"{', '.join(narrowed)} of {table.name} was given a type that does not hold all of the "
                "source's values, so every row differs."
            )

    def _list_narrowed(self, plan: Plan) -> list[str]:
        """Return a replica's columns that the next load must widen since their type was changed by hand."""
        widened = [change.column for change in plan.changes if change.kind == "column_widened"]
        if not widened:
            return []
        loaded = SchemaHistory(self.stream.history, self.spec).types
        types = {column.name: column.native_type for column in plan.table.columns}
        return [name for name in widened if loaded.get(name) and loaded[name] != types[name]]
