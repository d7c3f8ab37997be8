"""The panels that draw a run, or a workflow, from its nodes and its log."""

from typing import Any

from django.db.models import Q
from django.http import StreamingHttpResponse
from django.utils import timezone
from django.utils.http import content_disposition_header
from rest_framework import serializers

from apps.nodes.diagram import lay_out, sum_up_steps
from apps.nodes.log_reading import LEVELS, find_lines, read_lines, stream_lines
from apps.nodes.models import LogLine, Node
from apps.nodes.step_history import STEPS_SHOWN, find_step_history
from apps.nodes.timeline import draw_timeline
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.parts import RunPanel
from apps.runs.targets import read_definition
from apps.tenants.errors import Invalid, Refused
from apps.ui.api import read
from apps.ui.filters import MAX_NUMBER, MAX_TEXT_LENGTH
from apps.ui.panels import IDLE_REFRESH_SECONDS, Panel
from apps.ui.requests import TenantRequest
from apps.workflows.models import Workflow

LOG_PAGE_SIZE = 300


def find_node(member: Member, run: Run, number: object) -> Node | None:
    text = str(number)
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        return None
    return Node.objects.restrict(member).filter(run=run, pk=text).defer("trace", "outputs").first()


class NodePanel(RunPanel):
    """One that heeds the node chosen in the page's address."""

    def find_chosen(self) -> Node | None:
        return find_node(self.request.member, self.run, self.request.GET.get("node"))


class RunTimeline(NodePanel):
    id = "timeline"
    title = "Timeline"
    template_name = "nodes/timeline.html"

    def get_context(self) -> dict[str, Any]:
        definition = read_definition(self.run)
        nodes = Node.objects.restrict(self.request.member).filter(run=self.run)
        flows = definition.outline.flows if definition else {}
        now = self.run.finished_at or timezone.now()
        return {**super().get_context(), "timeline": draw_timeline(nodes, flows, now, self.find_chosen())}


class RunDiagram(RunPanel):
    id = "diagram"
    title = "Diagram"
    template_name = "nodes/diagram.html"

    @classmethod
    def explain_unavailable(cls, run: Run, member: Member) -> str:
        if not member.may(Action.VIEW_OBJECTS, run.type_id):
            return "The diagram needs the permission “view objects”."
        return "" if read_definition(run) else "This run has no valid definition to draw."

    def get_context(self) -> dict[str, Any]:
        member, run = self.request.member, self.run
        if refusal := self.explain_unavailable(run, member):
            return {"refusal": refusal}
        # A restart may have moved the run to a newer version. Nested workflows have steps of their own.
        versions = list(run.workflow.versions.values_list("pk", flat=True))
        nodes = Node.objects.restrict(member).filter(Q(version__in=versions) | Q(version=None), run=run)
        return {**super().get_context(), "frame": lay_out(run.definition, sum_up_steps(nodes))}


class LogQuerySerializer(serializers.Serializer[None]):
    after = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    before = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    node = serializers.IntegerField(min_value=0, max_value=MAX_NUMBER, required=False)
    level = serializers.ChoiceField(list(LEVELS), default="", allow_blank=True)
    q = serializers.CharField(max_length=MAX_TEXT_LENGTH, default="", allow_blank=True)


class LogQuery:
    """Some of a run's log, as a page or the API asks for it."""

    def __init__(self, member: Member, run: Run, query: Any) -> None:
        self.member, self.run, self.asked = member, run, read(LogQuerySerializer, query)
        asked = self.asked
        self.node = find_node(member, run, asked.get("node"))
        if "node" in asked and self.node is None:
            raise Invalid(f"This run has no node {asked['node']}.")
        self.lines = find_lines(member, run, node=self.node, level=asked["level"], text=asked["q"])
        for name, lookup in ("after", "pk__gt"), ("before", "pk__lt"):
            if name in asked:
                self.lines = self.lines.filter(Q((lookup, asked[name])))

    def read_page(self) -> dict[str, Any]:
        """The first lines after a given one, or else the last. `cursor` is where the tail goes on from."""
        newest = (
            LogLine.objects.filter(run=self.run).order_by("-pk").values_list("pk", flat=True).first() or 0
        )
        is_tail = "after" in self.asked
        ordered = self.lines.filter(pk__lte=newest).order_by("pk" if is_tail else "-pk")
        found = read_lines(self.member, ordered, LOG_PAGE_SIZE + 1, self.member.tenant.zone)
        has_more, lines = len(found) > LOG_PAGE_SIZE, found[:LOG_PAGE_SIZE]
        return {
            "run": self.run,
            "node": self.node,
            "lines": lines if is_tail else lines[::-1],
            "has_more": has_more,
            "cursor": lines[-1].id if is_tail and has_more else newest,
        }

    def download(self) -> StreamingHttpResponse:
        name = content_disposition_header(True, f"{self.run.workflow_name}-{self.run.pk}.log")
        text = stream_lines(self.member, self.lines, self.member.tenant.zone)
        return StreamingHttpResponse(text, "text/plain; charset=utf-8", headers={"Content-Disposition": name})


class RunLog(NodePanel):
    """Drawn once. Its script then asks only for the lines that it lacks."""

    id = "log"
    title = "Log"
    template_name = "nodes/log.html"

    def get_context(self) -> dict[str, Any]:
        given, node = self.request.GET, self.find_chosen()
        level = given["log-level"] if given.get("log-level") in LEVELS else ""
        text = given.get("log-q", "").replace("\0", "")[:MAX_TEXT_LENGTH]
        asked = {"level": level, "q": text, **({"node": node.pk} if node else {})}
        definition = read_definition(self.run)
        return {
            **LogQuery(self.request.member, self.run, asked).read_page(),
            "level": level,
            "text": text,
            "is_uncaptured": definition and not definition.capture_log,
        }


class WorkflowPanel(Panel):
    request: TenantRequest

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

    def get_context(self) -> dict[str, Any]:
        try:
            return {"frame": lay_out(self.workflow.definition)}
        except Refused as refusal:
            return {"refusal": str(refusal)}
