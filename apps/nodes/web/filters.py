"""A request for some of a run's log, which pages and the API read alike."""

from typing import Any

from django.db.models import Q
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from rest_framework import serializers

from apps.core.errors import Invalid
from apps.nodes.log_reader import LEVELS, find_lines, read_lines, stream_lines
from apps.nodes.models import LogLine, Node
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.ui.api.base import read
from apps.ui.filters import MAX_NUMBER, MAX_TEXT_LENGTH

LOG_PAGE_SIZE = 300


def find_node(member: Member, run: Run, number: object) -> Node | None:
    text = str(number)
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        return None
    return Node.objects.restrict(member).filter(run=run, pk=text).defer("trace", "outputs").first()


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
