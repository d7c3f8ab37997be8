"""Applies a source's log to the tables of a replicate step, all in one transaction."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any
from uuid import uuid5

from apps.engine import ledger
from apps.engine.cdc import open_log
from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.changed_rows import ChangedRows
from apps.engine.cdc.log import LoggedTable
from apps.engine.cdc.positions import Follower, Positions, choose_options
from apps.engine.connectors import connect_database, find_endpoint
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.job import Job, Result, Table
from apps.engine.monitor import Activity, Counts
from apps.engine.steps.copy import create_journal, load_table

# Is told which table is loaded next, and returns its job, as with a place for its rejected rows.
Prepare = Callable[[Mapping[str, Any], Job], Job]


def run(
    spec: ReplicateSpec,
    items: Sequence[Mapping[str, Any]],
    job: Job,
    take_locks: Callable[[list[Table]], None] = lambda tables: None,
    prepare: Prepare = lambda item, job: job,
) -> Result:
    """Bring the tables that have joined the log to one snapshot of the source. `job.stream` is the step's.

    `take_locks` is called once, with the tables that have changes, before anything is written.
    The output `tables` has each one's `item`, `counts`, `warnings` and `outputs`.
    """
    job.monitor.activity = Activity.EXTRACTING
    with ExitStack() as stack:
        load = _LogLoad(spec, items, job, stack)
        changed = load.read_log()
        take_locks([load.target.identify(table.item["target"]) for table in changed])
        return load.apply(changed, prepare)


class _LogLoad:
    def __init__(
        self, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]], job: Job, stack: ExitStack
    ) -> None:
        self.job = job
        self.source, self.target = (
            stack.enter_context(connect_database(find_endpoint(job.endpoints, name), job.monitor))
            for name in (spec.source.connection, spec.target.connection)
        )
        self.changes = stack.enter_context(ChangedKeys())
        self.positions = Positions(spec, items, job, self.target)
        self.log = open_log(self.source, choose_options(spec, job, self.source, self.target))

    def read_log(self) -> list[Follower]:
        """Take the source's snapshot, and return the tables that may differ from it."""
        log, changes, names = self.log, self.changes, [table.source for table in self.positions.tables]
        log.prepare(names)
        self.logged = log.open_snapshot(names)
        self.joined = [one for one in self.positions.tables if one.state and one.source in self.logged]
        starts = {}
        for table in self.joined:
            start = self.positions.find_start(table)
            if reason := log.explain_lost(start):
                changes.lose(reason)
            elif reason := self._explain_comparing(table, self.logged[table.source]):
                changes.add_all(table.source, reason)
            else:
                starts[table.source] = start
        self.stretch = log.read(starts, changes)
        if changes.loss:
            self.job.monitor.warn(f"The log's position is lost, since {changes.loss}. All rows are compared.")
            for table in self.joined:
                changes.add_all(table.source, "the position in the log is lost")
        return [table for table in self.joined if table.source in changes]

    def _explain_comparing(self, table: Follower, logged: LoggedTable) -> str:
        wanted = table.make_state(logged, self.job, "")
        if wanted["shape"] != table.state["shape"]:
            return "it was altered at the source"
        if wanted["options"] != table.state["options"]:
            return "its options have changed"
        return "this is a repair" if table.item.get("repair") else logged.obstacle

    def apply(self, changed: Sequence[Follower], prepare: Prepare) -> Result:
        job, monitor, total, reports = self.job, self.job.monitor, Counts(), []
        seqs = {table.item["table"]: table.latest.seq for table in self.joined if table.latest}
        try:
            with ledger.writing(create_journal(self.target, job), job) as entry:
                for table in changed:
                    monitor.counts, monitor.schema_changes, warned = Counts(), [], len(monitor.warnings)
                    part = ledger.Entry(entry.ledger)
                    own = replace(job, stream=table.stream, claim=uuid5(job.claim, table.stream))
                    self._load(table, prepare(table.item, own), part)
                    seqs[table.item["table"]] = part.records[0].seq
                    entry.records += part.records
                    counts = asdict(monitor.counts)
                    total = Counts(**{name: value + counts[name] for name, value in asdict(total).items()})
                    about = {
                        "counts": counts,
                        "warnings": monitor.warnings[warned:],
                        "outputs": part.result.outputs,
                    }
                    reports.append({"item": table.item, **about})
                self.log.check_snapshot([table.source for table in changed])
                monitor.counts = total
                self.positions.advance(entry, self.stretch.end, seqs)
                entry.result = Result({"tables": reports})
        except BaseException:
            monitor.counts = Counts()
            raise
        self.log.confirm(self.stretch.end)
        return entry.result

    def _load(self, table: Follower, job: Job, entry: ledger.Entry) -> None:
        logged, copy = self.logged[table.source], table.copy
        assert copy.replica
        state = table.make_state(logged, job, self.stretch.end)
        copy = copy.as_replica(replace(copy.replica, log_state=state)).with_scope_columns()
        if reason := self.changes.reasons.get(table.source):
            job.monitor.log(f"Comparing all rows of {copy.source.label}, since {reason}.")
        keys = None if reason else partial(self.changes.read, table.source, logged.key)
        rows = ChangedRows(self.source.read(copy.source, job.parameters), self.target, logged.key, keys)
        load_table(copy, job, self.source, self.target, entry, rows)
        rows.finish()
