"""Record what a log node did to each table as a node of that table. The caller holds the run's lock.

So all that shows tables, or acts on them, treats them as it does tables that loaded alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from apps.core.db.prepared import execute, fetch, insert, insert_all, store
from apps.engine.job import Table
from apps.engine.limits import make_storable
from apps.engine.monitor import Counts
from apps.execution.models import TableLoad
from apps.execution.orchestration import new_data, retry
from apps.execution.orchestration.create_nodes import make_iteration
from apps.nodes.counts import add_counts, set_counts
from apps.nodes.logs import write_each
from apps.nodes.models import TABLES, Node
from apps.runs.status import SUCCEEDED, Status
from apps.verification.records import store_outputs

Report = Mapping[str, Any]  # an entry of the engine's output `tables`


def record_tables(log: Node, reports: Sequence[Report], now: datetime) -> None:
    """Give each table that a log node has committed its load, counts, rejected rows and schema changes."""
    execute(f"DELETE FROM {TableLoad._meta.db_table} WHERE node_id = %s", log.pk)
    if not (notable := [report for report in reports if _is_notable(report)]):
        return
    tables, recorded = _TableNodes(log, now), []
    for report in notable:
        new = {"new_data_at": now} if report["counts"]["loaded"] or report["counts"]["deleted"] else {}
        if node := tables.find_loaded(report["item"]):
            _add_load(node, report, new)
        else:
            counts, warning = Counts(**report["counts"]), make_storable(" ".join(report["warnings"]))
            status, outputs = Status.WARNING if warning else Status.SUCCESS, report["outputs"]
            node = tables.add(report["item"], status, counts, warning=warning, outputs=outputs, **new)
        recorded.append((node, report))
    tables.conclude()
    if any(node.new_data_at == now for node, _ in recorded):
        new_data.mark_parents(log, now)
    loads = [TableLoad(node=node, identity=Table(**one["table"]).digest) for node, one in recorded]
    insert_all(loads, on_conflict="DO NOTHING")
    for node, report in recorded:
        store_outputs(node, report["outputs"], now)
        if report["counts"]["failed"]:
            log.reject_parts.filter(table=node.label).update(node=node)
    write_each(log, [(node, _describe(report)) for node, report in recorded])


def record_failure(log: Node, item: Mapping[str, Any], identity: str, now: datetime, **error: str) -> str:
    """Give the table that failed a log node a node with the error, and return its path.

    A table that has loaded in this run keeps that node, and "" is returned.
    """
    tables = _TableNodes(log, now)
    if tables.find_loaded(item):
        return ""
    rejected = sum(part.rows for part in log.reject_parts.all())
    fields = {name: make_storable(text) for name, text in error.items()}
    node = tables.add(item, Status.FAILED, Counts(received=rejected, failed=rejected), **fields)
    tables.conclude()
    log.reject_parts.update(node=node)
    log.table_loads.filter(identity=identity).update(node=node)
    return node.path


def _is_notable(report: Report) -> bool:
    changed = any(report["counts"][name] for name in ("loaded", "deleted", "failed"))
    return bool(changed or report["warnings"] or report["outputs"].get("schema_changes"))


def _add_load(node: Node, report: Report, fields: Mapping[str, Any]) -> None:
    """Add the log's changes to a table that has loaded in this run. Rows that both read count once."""
    before, added = node.counts, report["counts"]
    sums = {
        name: getattr(before, name) + added[name] for name in ("loaded", "inserted", "updated", "deleted")
    }
    if report["is_whole"]:
        node.reject_parts.all().delete()
    failed = added["failed"] + (0 if report["is_whole"] else before.failed)
    counts = replace(before, **sums, failed=failed, received=sums["loaded"] + before.skipped + failed)
    outputs = {**node.outputs, "rows": counts.loaded, **asdict(counts)}
    if changes := report["outputs"].get("schema_changes"):
        outputs["schema_changes"] = [*node.outputs.get("schema_changes", ()), *changes]
    warnings = [node.warning, *(text for text in report["warnings"] if text not in node.warning)]
    warning = make_storable(" ".join(warnings).strip())
    status = Status.WARNING if warning else node.status
    set_counts(node, counts, outputs=outputs, warning=warning, status=status, **fields)


def _describe(report: Report) -> str:
    names = ("received", "inserted", "updated", "skipped", "failed", "deleted")
    counts = ", ".join(f"{report['counts'][name]:,} {name}" for name in names)
    return f"Committed to {report['table']['name']} with the change log: {counts}."


class _TableNodes:
    """Adds nodes that have ended already beside a log node."""

    def __init__(self, log: Node, now: datetime) -> None:
        assert log.parent_id
        self.log, self.now, self.loop = log, now, fetch(Node, log.parent_id)
        self.loop.run = log.run
        if self.loop.version_id == log.version_id:
            self.loop.version = log.version
        self.added: list[Node] = []
        self.latest = {node.label: node for node in self.loop.children.filter(TABLES).order_by("pk")}

    def find_loaded(self, item: Mapping[str, Any]) -> Node | None:
        node = self.latest.get(item["table"])
        return node if node and node.is_current and node.status in SUCCEEDED else None

    def add(self, item: Mapping[str, Any], status: Status, counts: Counts, **fields: Any) -> Node:
        log, loop = self.log, self.loop
        node = make_iteration(loop, loop.iterations_started + len(self.added), dict(item), self.now)
        node.version_id, node.queued_at, node.started_at = log.version_id, log.queued_at, log.started_at
        node.worker, node.has_begun, node.is_current = log.worker, True, loop.is_current
        for name, value in (asdict(counts) | fields).items():
            setattr(node, name, value)
        node.status, node.finished_at = status, self.now  # The duration stays with the log node.
        if previous := self.latest.get(node.label):
            node.attempt, node.previous, node.is_automatic = previous.attempt + 1, previous, log.is_automatic
            if previous.is_active:  # A restart is under way, and this is a lost worker's commit.
                node.is_current = False
            elif previous.is_current:
                retry.retire(previous)
        insert(node)
        self.added.append(node)
        return node

    def conclude(self) -> None:
        add_counts(self.added)
        # While a restart has items to start, this number is its place among them.
        if self.added and self.loop.iterations == self.loop.iterations_started:
            total = self.loop.iterations_started + len(self.added)
            store(self.loop, iterations=total, iterations_started=total)
