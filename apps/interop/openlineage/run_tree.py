"""Keeping runs and nodes in the shape that the reports give them. The caller holds the tenant's lock.

An event costs a walk from its run up to the root. Only a run that gets another parent moves what is under it.
"""

from datetime import datetime
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet

from apps.core.db.prepared import fetch, prepared, store
from apps.core.errors import Invalid
from apps.execution.actions.delete import erase_runs
from apps.execution.outbox import publish_end, publish_recount
from apps.interop.models import Report
from apps.interop.openlineage.events import Facts, merge
from apps.interop.openlineage.jobs import drop_if_unused, find_workflow
from apps.interop.openlineage.summary import add_up, describe
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Trigger
from apps.runs.status import ACTIVE
from apps.tenants.models import Tenant

MAX_DEPTH = 30
MAX_STEP_LENGTH = 300


class RunTree:
    """The reports of a tenant, or those of one step's program, whose roots stand under the step's node."""

    def __init__(self, tenant: Tenant, host: Node | None = None, sender: User | None = None) -> None:
        self.tenant, self.host, self.sender = tenant, host, sender
        self._owner = {"tenant": tenant, "host": host.pk if host else 0}
        self._reports = Report.objects.filter(**self._owner)

    def take(self, found: list[tuple[str, Facts]], now: datetime) -> None:
        """Take in one event's facts."""
        unsettled = []
        for uid, facts in found:
            [report] = self._read(uid) or [Report(uid=uid, totals=[0, 0, 0], below=[0, 0, 0], **self._owner)]
            earlier, report.facts = report.facts, merge(report.facts, facts)
            if earlier and earlier.get("parent") != report.facts.get("parent") and report.above:
                # That may open a cycle, whose root then has a parent after all.
                unsettled += [one.uid for one in self._climb(report.above)]
            report.save()
        uids = [uid for uid, _ in found]
        for uid in (*uids, *unsettled):
            self._settle(uid)
        refreshed: set[str] = set()
        for uid in uids:
            if uid not in refreshed:
                refreshed.update(self.refresh(uid, now))

    def refresh(self, uid: str, heard_at: datetime | None = None) -> list[str]:
        """Show what is known of a report, and of each above it. Returns their ids."""
        change, way = [0, 0, 0], self._climb(uid)
        for report in way:
            report.below = _add(report.below, change)
            totals = add_up(report)
            change = _add(totals, report.totals, -1)
            heard = None if "end" in report.facts else heard_at or report.heard_at
            store(report, below=report.below, totals=totals, heard_at=heard)
            fields = describe(report, Node.objects.filter(run=report.run_id, parent=report.node_id))
            if report.node_id:
                Node.objects.filter(pk=report.node_id).update(**fields)
            else:
                self._show_run(report, fields)
        return [report.uid for report in way]

    def _read(self, uid: str) -> list[Report]:
        """The report, if there is one."""
        return _read_report(self.tenant.pk, self.host.pk if self.host else 0, uid)

    def _climb(self, uid: str) -> list[Report]:
        """The report and those that it stands under at present."""
        way = self._read(uid)
        while way[-1].above:
            way += self._read(way[-1].above)
        return way

    def _trace(self, uid: str) -> list[str]:
        """The ids from the root down to this one, as the facts have it. A cycle's least id is its root."""
        way = [uid]
        while parent := self._read(way[-1])[0].facts.get("parent"):
            if parent[1] in way:
                return way[way.index(min(way[way.index(parent[1]) :])) :: -1]
            way.append(parent[1])
            _check_depth(len(way))
        return way[::-1]

    def _settle(self, uid: str) -> None:
        above = None
        for one in self._trace(uid):
            [report] = self._read(one)
            is_renamed = report.node_id and fetch(Node, report.node_id).step != _name_step(report)
            if report.run_id is None or report.above != (above.uid if above else "") or is_renamed:
                self._move(report, above)
            above = report

    def _move(self, report: Report, above: Report | None) -> None:
        former, old_run, old_node = report.above, report.run, report.node
        report.above = above.uid if above else ""
        for uid, sign in ((former, -1), (report.above, 1)):
            for one in self._reports.filter(uid=uid):
                self._reports.filter(uid=uid).update(below=_add(one.below, report.totals, sign))
        if (holder := above or self.host) is None:
            report.run, report.node = self._create_run(report), None
        else:
            parent = above.node if above else self.host
            report.run_id = holder.run_id
            report.node = old_node or self._make_node()
            _hang(report.node, report, parent)
            report.node.save()
            if parent:
                Node.objects.filter(pk=parent.pk).update(has_reports=True)
        report.save(update_fields=["above", "run", "node"])
        if old_run:
            self._carry_descendants(report)
        if old_node and not report.node:
            old_node.delete()
        elif old_run and not old_node:
            publish_recount(old_run.pk, is_deletion=True)
            erase_runs([old_run.pk])
            drop_if_unused(old_run.workflow_id)
        if former:
            [left] = self._read(former)
            Node.objects.filter(pk=left.node_id or 0).update(
                has_reports=self._reports.filter(above=former).exists()
            )
            self.refresh(former)
        if old_run:
            self.refresh(report.uid)

    def _carry_descendants(self, top: Report) -> None:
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
                _hang(child.node, child, above.node)
                child.node.save(update_fields=["run", "parent", "ancestors", "step", "path", "error_step"])
                if child.node.has_reports:
                    pending.append(child)

    def _make_node(self) -> Node:
        # The planner, restarts and the run's sums go by current nodes, so they pass over a program's reports.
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

    def _show_run(self, report: Report, fields: dict[str, Any]) -> None:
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
            drop_if_unused(run.workflow_id)
        if fields["status"] not in ACTIVE:
            publish_end(run.pk, fields["status"])
        elif not run.is_active:
            publish_recount(run.pk)


@prepared
def _read_report(tenant_id: int, host: int, uid: str) -> QuerySet[Report]:
    return Report.objects.filter(tenant=tenant_id, host=host, uid=uid)


def _hang(node: Node, report: Report, parent: Node | None) -> None:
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
