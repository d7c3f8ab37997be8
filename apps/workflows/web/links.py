"""What a workflow waits for and what it starts, on its page and in its diagram."""

from typing import Any

from django.urls import reverse
from django.utils.functional import cached_property

from apps.execution.agents import is_scheduler_running
from apps.execution.triggers.after.links import InputState, InputStatus, Link, Links
from apps.nodes.web.diagram import Box
from apps.nodes.web.panels import WorkflowPanel
from apps.portal.web import watches as watch
from apps.ui.panels import IDLE_REFRESH_SECONDS
from apps.ui.templatetags.ui import render_badge

LOOKS = {
    InputState.WAITING: ("muted", "schedule"),
    InputState.ARRIVED: ("good", "check_circle"),
    InputState.LOADING: ("busy", "progress_activity"),
    InputState.PARTIAL: ("bad", "cancel"),
    InputState.HIDDEN: ("muted", "block"),
}


class WorkflowLinks(WorkflowPanel):
    id = "after"
    title = "Dependencies"
    template_name = "workflows/links.html"
    watches = (*watch.HEALTH, watch.steps, watch.outbox, watch.processes)

    @cached_property
    def links(self) -> Links:
        return Links(self.request.member)

    @cached_property
    def inputs(self) -> list[InputStatus]:
        return self.links.list_inputs(self.workflow)

    @cached_property
    def started(self) -> list[Link]:
        return self.links.list_started(self.workflow)

    def get_context(self) -> dict[str, Any]:
        context = {"workflow": self.workflow, "started": self.started}
        if not self.inputs:
            return context
        return context | {
            "inputs": [
                (one, _find_url(one), render_badge(*LOOKS[one.state], one.state.label)) for one in self.inputs
            ],
            "summary": self.links.summarise(self.workflow, self.inputs),
            "refusal": self.request.member.explain_denial("run", self.workflow.type_id),
            "is_scheduler_missing": self.workflow.schedule.is_enabled and not is_scheduler_running(),
            "refresh_seconds": IDLE_REFRESH_SECONDS,
        }

    def make_boxes(self) -> tuple[list[Box], list[Box]]:
        """Return the diagram's boxes before the steps, and those after them."""
        before = [
            Box(
                f"after:{at}",
                one.table or one.label,
                f"input {'table' if one.table else 'workflow'}",
                url=_find_url(one),
            )
            for at, one in enumerate(self.inputs)
        ]
        after = [
            Box(f"starts:{name}", name, "waits for this one", url=reverse("tenant:workflow", args=[name]))
            for name in dict.fromkeys(one.workflow for one in self.started)
        ]
        return before, after


def _find_url(one: InputStatus) -> str:
    if one.table_id:
        return reverse("tenant:table", args=[one.table_id])
    return reverse("tenant:workflow", args=[one.workflow]) if one.workflow and not one.warning else ""
