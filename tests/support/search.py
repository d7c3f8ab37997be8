"""A site on which each piece of text is a word of its own, so that a search shows where a row was found."""

import re
from itertools import count
from types import SimpleNamespace

import pytest
from django.utils import timezone

from apps.alerts.models import Incident
from apps.connections.models import Connection
from apps.locks.models import Lock
from apps.nodes.nested_workflows import NESTED_ERROR, NESTED_FAILED
from apps.permissions.models import AuditEvent
from apps.permissions.roles import save_role
from apps.runs.models import Run
from apps.workflows.models import TableUse, Watermark, Workflow
from tests.support.cast import connect, join
from tests.support.pages import add_log, add_node, add_run, add_workflow

MARK = re.compile(r"zq\w*?\d{3}")


class Marks:
    """Makes up words, and remembers the area of each."""

    def __init__(self):
        self.numbers, self.areas = count(100), {}

    def make(self, area, letters="Éж"):
        word = f"zq{letters}{next(self.numbers)}"
        self.areas[word] = area
        return word


def add_story(tenant, marks, area, *, type="lake", starter=None, nested_area=None):
    """Add a workflow with a warning, a failure, and all that lists show about them."""
    now = timezone.now()

    def text():
        return marks.make(area)

    # A role that is limited to its own runs sees every workflow of its types.
    shared = "open" if area == "own" or area == "others" else area
    workflow = add_workflow(tenant, marks.make(shared, "w"), type)
    Workflow.objects.filter(pk=workflow.pk).update(source_module=marks.make(shared))
    name = f"warehouse: {marks.make(shared)}"
    use = {"identity": f"{workflow.pk:064x}", "label": name, "name": name, "is_copy": True, "used_at": now}
    TableUse.objects.create(workflow=workflow, version=workflow.version, **use)
    mark = {name: marks.make(shared) for name in ("stream", "target", "column", "value")}
    Watermark.objects.create(workflow=workflow, moved_at=now, **mark)

    details = {name: text() for name in ("note", "external_id", "started_by", "warning")}
    add_run(workflow, "warning", starter=starter, parameters={text(): text()}, **details)
    step = text()
    problem = {"error": f"The column `{text()}` is missing.", "error_code": marks.make(area, "c")}
    if nested_area:
        problem = {"error": NESTED_ERROR, "error_code": NESTED_FAILED}
    run = add_run(workflow, "failed", starter=starter, error_step=step, **problem)
    node = add_node(run, step, "failed", finished_at=now, **problem)
    add_log(run, text(), node=node)
    if nested_area:
        path, error = f"{step}/{marks.make(nested_area)}", marks.make(nested_area)
        inner = add_node(run, path, "failed", nested_types="warehouse ", error=error, finished_at=now)
        add_log(run, marks.make(nested_area), node=inner)
    Lock.objects.create(node=node, key=f"{node.pk}", label=text(), state="held", requested_at=now)
    owner = {"tenant": tenant, "workflow": workflow, "type_id": type, "starter": starter, "run": run}
    Incident.objects.create(kind="failed", reason=text(), opened_at=now, **owner)
    Incident.objects.create(
        kind="failed", reason=text(), recovery=text(), opened_at=now, closed_at=now, **owner
    )
    return run


@pytest.fixture
def marked_site(acme, globex, warehouse, tenant_admin, site_admin):
    """`viewers` has, for each kind of user, the areas whose words they may find."""
    save_role(member=tenant_admin, name="lake-only", grants={"lake": ["view"]})
    save_role(member=tenant_admin, name="own-only", grants={"lake": ["view", "run"]}, own_runs_only=True)
    lake_only, own_only = join(acme, "lake-only", "lake-only"), join(acme, "own-only", "own-only")
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    marks = Marks()
    runs = [
        add_story(acme, marks, "own", starter=own_only.user, nested_area="hidden"),
        add_story(acme, marks, "others"),
        add_story(acme, marks, "hidden", type="warehouse"),
        add_story(globex, marks, "globex"),
    ]
    # It has moved to a hidden type, and been renamed there. Its earlier run keeps the type and the name.
    moved = add_workflow(acme, marks.make("hidden", "w"), "warehouse")
    earlier = add_run(moved)
    Run.objects.filter(pk=earlier.pk).update(type="lake", workflow_name=marks.make("others", "w"))
    for tenant, area in (acme, "hidden"), (globex, "globex"):
        place = {"description": marks.make(area), "path": f"/{marks.make(area, 'p')}.db"}
        Connection.objects.create(tenant=tenant, name=marks.make(area, "c"), scheme="sqlite", **place)
        details = {"reason": marks.make(area)}
        AuditEvent.objects.create(tenant=tenant, channel="api", subject=marks.make(area), details=details)

    lake = {"open", "own", "others"}
    viewers = {
        "own": (own_only, {"open", "own"}),
        "lake": (lake_only, lake),
        "admin": (tenant_admin, {*lake, "hidden"}),
        "site": (site_admin, {*lake, "hidden", "globex"}),
    }
    return SimpleNamespace(areas=marks.areas, runs=runs, viewers=viewers)
