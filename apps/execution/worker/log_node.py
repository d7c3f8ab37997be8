"""Runs the node that applies a source's log to the tables of a replicate step."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from apps.engine.endpoints import scrub
from apps.engine.errors import StepError
from apps.engine.job import Job, Result, Table
from apps.execution.orchestration.finish import Outcome, count_rolled_back, succeed
from apps.execution.orchestration.replicas import FAILED_TABLE
from apps.execution.worker import jobs
from apps.execution.worker.heartbeat import Heartbeat
from apps.execution.worker.recovery import settle_each
from apps.execution.worker.replicate_items import is_wanted, make_step_job, recall_tables
from apps.execution.worker.table_loaders import find_loaders
from apps.execution.worker.traces import format_trace
from apps.locks.services import find_unsettled
from apps.nodes.models import LISTING, Node
from apps.nodes.rejects import RejectWriter
from apps.runs.status import Status
from apps.workflows.models import TableUse


class _MustSettle(Exception):
    """A claim of unknown outcome may have written one of the tables, and moved the position."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes


def apply_log(node: Node, heartbeat: Heartbeat, take_locks: Callable[[list[Table]], None]) -> Outcome:
    return _LogNode(node, heartbeat, take_locks).run()


class _LogNode:
    def __init__(self, node: Node, heartbeat: Heartbeat, take_locks: Callable[[list[Table]], None]) -> None:
        self.node, self.take_locks = node, take_locks
        self.spec, job = make_step_job(node, heartbeat)
        self.job = replace(job, prepare_commit=self._save_rejects)
        self.keepers: dict[str, RejectWriter] = {}  # by table
        self.identities: dict[str, str] = {}  # of the tables' copies

    def run(self) -> Outcome:
        from apps.engine.cdc.joining import follows_log

        node, monitor = self.node, self.job.monitor
        items: list[dict[str, Any]] = [
            item | {"repair": True} if self._must_compare(item) else item
            for item in recall_tables(node, self.spec, self.job)
            if follows_log(self.spec, item)
        ]
        try:
            result = self._apply(items)
        except StepError as error:
            return self._fail(error, {item["table"]: item for item in items})
        for report in result.outputs["tables"]:
            report["warnings"] = [*map(self._scrub, report["warnings"])]
        return succeed(monitor.counts, [*map(self._scrub, monitor.warnings)], result)

    def _must_compare(self, item: Mapping[str, Any]) -> bool:
        is_restarted = item["table"] in self.node.context[LISTING]["repair"]
        return is_restarted or (jobs.repairs(self.node) and is_wanted(self.node, item))

    def _apply(self, items: list[dict[str, Any]]) -> Result:
        from apps.engine.steps import log

        # An earlier attempt that did commit has left no changes, so no lock would lead to it.
        doubted = self.node.doubted_claims
        unsettled = list(self.node.run.nodes.filter(claim__in=doubted)) if doubted else []
        while True:
            if unsettled:
                self._disconnect()  # Settling needs a connection too, and the user may be allowed only one.
                settle_each(unsettled, self.node, self.job.endpoints[self.spec.target.connection])
            try:
                return log.run(self.spec, items, self.job, self._lock, self._prepare)
            except _MustSettle as found:
                unsettled = found.nodes
                self.job.monitor.warnings.clear()

    def _lock(self, tables: list[Table]) -> None:
        if self.keepers:  # The engine has started over.
            self.keepers.clear()
            self.node.reject_parts.all().delete()
        self.take_locks(tables)
        if tables and (unsettled := find_unsettled(self.node)):
            raise _MustSettle(unsettled)

    def _prepare(self, item: Mapping[str, Any], job: Job, table: Table) -> Job:
        self._save_rejects()  # so that memory does not grow with the number of tables
        copy, name = self.spec.make_copy(item), item["table"]
        self.identities[name] = TableUse.digest(table)
        keeper = self.keepers[name] = RejectWriter(self.node, keep_rows=copy.diagnostics, table=name)
        return replace(job, keep_rejects=keeper.add, find_loaders=partial(find_loaders, self.node, [table]))

    def _save_rejects(self) -> None:
        for keeper in self.keepers.values():
            keeper.save()

    def _fail(self, error: StepError, items: Mapping[str, Any]) -> Outcome:
        """Keep only the rejected rows that may explain the failure, which are those of its table."""
        self._disconnect()
        name = getattr(error, "table", "")
        self.node.reject_parts.exclude(table=name).delete()
        if name in self.keepers:
            with suppress(StepError):  # the step's own error matters more
                self.keepers[name].save()
        return Outcome(
            Status.FAILED,
            count_rolled_back(self.job.monitor.counts),
            Result({FAILED_TABLE: items[name], "identity": self.identities.get(name, "")} if name else {}),
            error_code=error.code,
            error=self._scrub(error.message),
            trace=format_trace(error),
        )

    def _disconnect(self) -> None:
        if pool := self.job.monitor.pool:
            pool.close()

    def _scrub(self, text: str) -> str:
        return scrub(text, self.job.endpoints)
