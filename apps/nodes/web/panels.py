"""The panels that draw a run, or a workflow, from its nodes and its log."""

from typing import Any

from django.db.models import Q
from django.utils import timezone

from apps.core.errors import Refused
from apps.nodes.log_reader import LEVELS
from apps.nodes.models import Node
from apps.nodes.web.diagram import Links, lay_out, summarise_steps
from apps.nodes.web.log_query import LogQuery, find_node
from apps.nodes.web.step_history import STEPS_SHOWN, find_step_history
from apps.nodes.web.timeline import draw_timeline
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.portal.web import watches as watch
from apps.runs.models import Run
from apps.runs.web.parts import RunPanel
from apps.ui.filters import MAX_TEXT_LENGTH
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition


class NodePanel(RunPanel):
    """A run panel that follows the node selected in the page's URL."""

    def find_chosen(self) -> Node | None:
        return find_node(self.request.member, self.run, self.request.GET.get("node"))


class RunTimeline(NodePanel):
    id = "timeline"
    title = "Timeline"
    template_name = "nodes/timeline.html"

    def get_context(self) -> dict[str, Any]:
        definition = get_valid_definition(self.run)
        nodes = Node.objects.restrict(self.request.member).filter(run=self.run)
        flows = definition.outline.flows if definition else {}
        if self.run.is_active:
            self.max_age_seconds = 2  # Its bars grow with the clock.
        now = self.run.finished_at or timezone.now()
        return {**super().get_context(), "timeline": draw_timeline(nodes, flows, now, self.find_chosen())}


def _is_narrow(request: TenantRequest) -> bool:
    """On a phone, diagram.js asks for the diagram again, laid out to fit."""
    return request.GET.get("narrow") == "1"


class RunDiagram(RunPanel):
    id = "diagram"
    title = "Diagram"
    template_name = "nodes/diagram.html"

    @classmethod
    def explain_unavailable(cls, run: Run, member: Member) -> str:
        if not member.may(Action.VIEW_OBJECTS, run.type_id):
            return "The diagram needs the permission “view objects”."
        return "" if get_valid_definition(run) else "This run has no valid definition to draw."

    def get_context(self) -> dict[str, Any]:
        member, run = self.request.member, self.run
        if refusal := self.explain_unavailable(run, member):
            return {"refusal": refusal}
        # A restart may have moved the run to a newer version. Nested workflows have steps of their own.
        versions = list(run.workflow.versions.values_list("pk", flat=True))
        nodes = Node.objects.restrict(member).filter(Q(version__in=versions) | Q(version=None), run=run)
        frame = lay_out(run.definition, summarise_steps(nodes), is_narrow=_is_narrow(self.request))
        return {**super().get_context(), "frame": frame}


class RunLog(NodePanel):
    """The log. It is rendered once, and its script then fetches only the missing lines."""

    id = "log"
    title = "Log"
    template_name = "nodes/log.html"

    def get_context(self) -> dict[str, Any]:
        given, node = self.request.GET, self.find_chosen()
        level = given["log-level"] if given.get("log-level") in LEVELS else ""
        text = given.get("log-q", "").replace("\0", "")[:MAX_TEXT_LENGTH]
        options = {"level": level, "q": text, **({"node": node.pk} if node else {})}
        definition = get_valid_definition(self.run)
        return {
            **LogQuery(self.request.member, self.run, options).read_page(),
            "level": level,
            "text": text,
            "is_uncaptured": definition and not definition.capture_log,
        }


class WorkflowPanel(Panel):
    request: TenantRequest
    watches: watch.Watchers = (*watch.RUNS, watch.steps)

    def __init__(self, request: TenantRequest, workflow: Workflow) -> None:
        super().__init__(request)
        self.workflow = workflow


class WorkflowSteps(WorkflowPanel):
    id = "steps"
    title = "Steps by run"
    template_name = "nodes/step_history.html"

    def get_context(self) -> dict[str, Any]:
        history = find_step_history(self.request.member, self.workflow)
        return {"history": history, "limit": STEPS_SHOWN, "refresh_seconds": IDLE_REFRESH_SECONDS}


class WorkflowDiagram(WorkflowPanel):
    id = "diagram"
    title = "Diagram"
    template_name = "nodes/diagram.html"

    def __init__(self, request: TenantRequest, workflow: Workflow, links: Links) -> None:
        super().__init__(request, workflow)
        self.links = links

    def get_context(self) -> dict[str, Any]:
        try:
            return {
                "frame": lay_out(
                    self.workflow.definition, links=self.links, is_narrow=_is_narrow(self.request)
                )
            }
        except Refused as refusal:
            return {"refusal": str(refusal)}
