"""Keep runs and nodes in the tree that their reports describe. The caller holds the tenant's lock.

An event costs a walk from its run up to the root. Descendants move only when a run's parent changes.
"""

from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet

from apps.core.db.prepared import fetch, prepared, store
from apps.core.errors import Invalid
from apps.execution.actions.delete import erase_runs
from apps.execution.orchestration.freshness import record_reported_end
from apps.execution.outbox import publish_end, publish_recount
from apps.interop.models import Report
from apps.interop.openlineage.events import Facts, merge
from apps.interop.openlineage.jobs import delete_if_unused, find_workflow
from apps.interop.openlineage.summary import compute_fields, sum_counts
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Trigger
from apps.runs.status import ACTIVE
from apps.tenants.models import Tenant

MAX_DEPTH = 30
MAX_STEP_LENGTH = 300


class RunTree:
    """A tenant's reports, or those of one step's program, whose roots are children of the step's node."""

    def __init__(self, tenant: Tenant, host: Node | None = None, sender: User | None = None) -> None:
        self.tenant, self.host, self.sender = tenant, host, sender
        self._owner = {"tenant": tenant, "host": host.pk if host else 0}
        self._reports = Report.objects.filter(**self._owner)

    def apply_event(self, found: list[tuple[str, Facts]], now: datetime) -> None:
        """Merge one event's facts into the reports, and update their runs and nodes."""
        misplaced = []
        for uid, facts in found:
            [report] = self._read(uid) or [Report(uid=uid, totals=[0, 0, 0], below=[0, 0, 0], **self._owner)]
            earlier, report.facts = report.facts, merge(report.facts, facts)
            if earlier and earlier.get("parent") != report.facts.get("parent") and report.above:
                # The change may break a cycle, whose root then has a parent after all.
                misplaced += [one.uid for one in self._list_ancestry(report.above)]
            report.save()
        uids = [uid for uid, _ in found]
        for uid in (*uids, *misplaced):
            self._place(uid)
        refreshed: set[str] = set()
        for uid in uids:
            if uid not in refreshed:
                refreshed.update(self.refresh(uid, now))

    def refresh(self, uid: str, heard_at: datetime | None = None) -> list[str]:
        """Update the run or node of a report and of each of its ancestors. Return their ids."""
        change, path = [0, 0, 0], self._list_ancestry(uid)
        for report in path:
            report.below = _add(report.below, change)
            totals = sum_counts(report)
            change = _add(totals, report.totals, -1)
            heard = None if "end" in report.facts else heard_at or report.heard_at
            store(report, below=report.below, totals=totals, heard_at=heard)
            fields = compute_fields(report, Node.objects.filter(run=report.run_id, parent=report.node_id))
            if report.node_id:
                Node.objects.filter(pk=report.node_id).update(**fields)
            else:
                self._update_run(report, fields)
        return [report.uid for report in path]

    def _read(self, uid: str) -> list[Report]:
        """Return a list of the report with this id, which is empty if there is none."""
        return _read_report(self.tenant.pk, self.host.pk if self.host else 0, uid)

    def _list_ancestry(self, uid: str) -> list[Report]:
        """Return the report and its current ancestors, nearest first."""
        path = self._read(uid)
        while path[-1].above:
            path += self._read(path[-1].above)
        return path

    def _find_path(self, uid: str) -> list[str]:
        """Return the ids from the root down to this one, by the facts. A cycle's least id is its root."""
        path = [uid]
        while parent := self._read(path[-1])[0].facts.get("parent"):
            if parent[1] in path:
                return path[path.index(min(path[path.index(parent[1]) :])) :: -1]
            path.append(parent[1])
            _check_depth(len(path))
        return path[::-1]

    def _place(self, uid: str) -> None:
        above = None
        for one in self._find_path(uid):
            [report] = self._read(one)
            is_renamed = report.node_id and fetch(Node, report.node_id).step != _name_step(report)
            if report.run_id is None or report.above != (above.uid if above else "") or is_renamed:
                self._move(report, above)
            above = report

    def _move(self, report: Report, above: Report | None) -> None:
        old_parent, old_run, old_node = report.above, report.run, report.node
        report.above = above.uid if above else ""
        for uid, sign in ((old_parent, -1), (report.above, 1)):
            for one in self._reports.filter(uid=uid):
                self._reports.filter(uid=uid).update(below=_add(one.below, report.totals, sign))
        if (holder := above or self.host) is None:
            report.run, report.node = self._create_run(report), None
        else:
            parent = above.node if above else self.host
            report.run_id = holder.run_id
            report.node = old_node or self._make_node()
            _attach(report.node, report, parent)
            report.node.save()
            if parent:
                Node.objects.filter(pk=parent.pk).update(has_reports=True)
        report.save(update_fields=["above", "run", "node"])
        if old_run:
            self._move_descendants(report)
        if old_node and not report.node:
            old_node.delete()
        elif old_run and not old_node:
            publish_recount(old_run.pk, is_deletion=True)
            erase_runs([old_run.pk])
            delete_if_unused(old_run.workflow_id)
        if old_parent:
            [left] = self._read(old_parent)
            Node.objects.filter(pk=left.node_id or 0).update(
                has_reports=self._reports.filter(above=old_parent).exists()
            )
            self.refresh(old_parent)
        if old_run:
            self.refresh(report.uid)

    def _move_descendants(self, top: Report) -> None:
        pending = [top]
        while pending:
            above = pending.pop()
            children = self._reports.filter(above=above.uid)
            if not children.update(run=top.run_id):
                continue
            if above.node:
                Node.objects.filter(pk=above.node.pk).update(has_reports=True)
            for child in children.select_related("node"):
                assert child.node is not None
                _attach(child.node, child, above.node)
                child.node.save(update_fields=["run", "parent", "ancestors", "step", "path", "error_step"])
                if child.node.has_reports:
                    pending.append(child)

    def _make_node(self) -> Node:
        # The planner, restarts and the run's sums use only current nodes, so they skip a program's reports.
        return Node(
            tenant=self.tenant,
            kind=Kind.EXTERNAL,
            is_current=self.host is None,
            nested_types=self.host.nested_types if self.host else "",
        )

    def _create_run(self, report: Report) -> Run:
        workflow = find_workflow(self.tenant.pk, report.facts["job"][1])
        return Run.objects.create(
            tenant=self.tenant,
            workflow=workflow,
            type_id=workflow.type_id,
            trigger=Trigger.EXTERNAL,
            external_id=report.uid,
            agent="",
            starter=self.sender,
            started_by=str(self.sender or ""),
        )

    def _update_run(self, report: Report, fields: dict[str, Any]) -> None:
        run, (_, job, namespace) = report.run, report.facts["job"]
        assert run is not None
        nominal = report.facts.get("nominal")
        moment = datetime.fromisoformat(nominal[1]) if nominal else fields["started_at"]
        fields["for_date"] = moment.astimezone(self.tenant.zone).date()
        fields["parameters"] = {"job": job, "namespace": namespace}
        if run.parameters.get("job", job) != job:
            workflow = find_workflow(self.tenant.pk, job)
            fields |= {"workflow_id": workflow.pk, "workflow_name": workflow.name}
        if all(getattr(run, name) == value for name, value in fields.items()):
            return
        Run.objects.filter(pk=run.pk).update(**fields)
        if "workflow_id" in fields:
            delete_if_unused(run.workflow_id)
        if fields["status"] not in ACTIVE:
            record_reported_end(Run.objects.get(pk=run.pk))
            publish_end(run.pk, fields["status"])
        elif not run.is_active:
            publish_recount(run.pk)


@prepared
def _read_report(tenant_id: int, host: int, uid: str) -> QuerySet[Report]:
    return Report.objects.filter(tenant=tenant_id, host=host, uid=uid)


def _attach(node: Node, report: Report, parent: Node | None) -> None:
    assert report.run_id is not None
    node.run_id, node.parent, node.step = report.run_id, parent, _name_step(report)
    node.ancestors = [*parent.ancestors, parent.pk] if parent else []
    _check_depth(len(node.ancestors))
    path = f"{parent.path}/{node.step}" if parent else node.step
    node.error_step = node.error_step and path + node.error_step.removeprefix(node.path)
    node.path = path


def _name_step(report: Report) -> str:
    name: str = report.facts["job"][1]
    return name.replace("/", "∕")[:MAX_STEP_LENGTH]  # a real slash separates the parts of a path


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Invalid(f"Runs may nest {MAX_DEPTH} deep. Give this one a parent nearer the root.")


def _add(one: list[int], other: list[int], sign: int = 1) -> list[int]:
    return [left + sign * right for left, right in zip(one, other, strict=True)]
