"""A workflow's page."""

from collections.abc import Sequence
from typing import Any

from django.urls import reverse
from django.utils.functional import cached_property

from apps.cdc.web.parts import WorkflowLog
from apps.execution.agents import is_scheduler_running
from apps.execution.orchestration.same_work import uses_date
from apps.health.web.status import WorkflowHealth
from apps.nodes.web.panels import WorkflowDiagram, WorkflowPanel, WorkflowSteps
from apps.permissions.actions import Action
from apps.portal.web import watches as watch
from apps.runs.web.backfills.panels import WorkflowCalendar
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.ui.views import Page
from apps.workflows.models import RUNS_ELSEWHERE, Schedule, Workflow
from apps.workflows.validity import get_valid_definition
from apps.workflows.web.alter_table import AlterTable
from apps.workflows.web.links import WorkflowLinks
from apps.workflows.web.parts import WorkflowRuns, WorkflowWatermarks
from apps.workflows.web.tables import list_buttons
from apps.workflows.web.views import RunWithOptions, get_workflow, make_trail


class WorkflowSchedule(WorkflowPanel):
    """A schedule's state and switch. Those of `after` are among the workflow's dependencies."""

    id = "schedule"
    title = "Schedule"
    template_name = "workflows/schedule.html"
    watches = (*watch.RUNS, watch.processes)

    def get_context(self) -> dict[str, Any]:
        schedule = self.workflow.schedule
        return {
            "workflow": self.workflow,
            "schedule": schedule,
            "refusal": self.request.member.explain_denial(Action.RUN, self.workflow.type_id),
            "suspension": self.request.tenant.explain_inactive(),
            "is_scheduler_missing": schedule.next_slot and not is_scheduler_running(),
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }


class WorkflowPage(Page):
    request: TenantRequest
    template_name = "workflows/workflow.html"
    gone_url_name = "workflows"

    @cached_property
    def workflow(self) -> Workflow:
        return get_workflow(self.request, self.kwargs["name"])

    @property
    def schedule(self) -> Schedule | None:
        return getattr(self.workflow, "schedule", None)

    def get_panels(self) -> Sequence[Panel]:
        panels: list[Panel] = [
            WorkflowSteps(self.request, self.workflow),
            WorkflowRuns(self.request, self.workflow),
        ]
        if uses_date(self.workflow.version):
            panels.insert(1, WorkflowCalendar(self.request, self.workflow))
        definition = get_valid_definition(self.workflow)
        replicates = definition.replicates.values() if definition else ()
        if any(spec.follows_log for spec in replicates) or self.workflow.subscriptions.exists():
            panels.insert(0, WorkflowLog(self.request, self.workflow))
        links = WorkflowLinks(self.request, self.workflow)
        if links.inputs or links.started:
            panels.insert(0, links)
        if not self.workflow.archived_at:
            if self.schedule and self.schedule.is_timed:
                panels.insert(0, WorkflowSchedule(self.request, self.workflow))
            panels.insert(0, WorkflowHealth(self.request, self.workflow))
        if definition and definition.steps_with_watermarks:
            panels.append(WorkflowWatermarks(self.request, self.workflow))
        if self.workflow.version and self.request.member.may(Action.VIEW_OBJECTS, self.workflow.type_id):
            panels.append(WorkflowDiagram(self.request, self.workflow, links.make_boxes()))
        return panels

    def get_context(self) -> dict[str, Any]:
        member, workflow = self.request.member, self.workflow
        buttons = list_buttons(member, workflow)
        for label, icon, page, action in (
            ("Edit", "edit", "tenant:edit_workflow", Action.EDIT),
            ("Change a table", "table_edit", "tenant:alter", AlterTable.action),
            ("Run with options", "tune", "tenant:run_options", RunWithOptions.action),
        ):
            refusal = member.explain_denial(action, workflow.type_id) if workflow.version else RUNS_ELSEWHERE
            buttons["lesser_buttons"].append((label, icon, reverse(page, args=[workflow.name]), refusal))
        return {
            "title": workflow.name,
            "schedule": self.schedule,
            "trail": make_trail(None),
            "may_view_objects": member.may("view_objects", workflow.type_id),
            "may_edit": member.may(Action.EDIT, workflow.type_id),
            **buttons,
        }
